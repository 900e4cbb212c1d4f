"""`pipeline fuse`: the product rule, FOSNet's fusions and a plug-in's heads."""

from collections.abc import Sequence

from pipeline.experiments.head_fitting import fit_step
from pipeline.experiments.run import Run
from pipeline.runtime.errors import UserError
from pipeline.store.artefacts import Info


def fuse(run: Run, heads: Sequence[str] = ()) -> dict[str, Info]:
    """Fit `heads` of `run`, or all heads of this step, and return each one's description."""
    known = [name for name in run.recipe.heads if run.head_step(name) != "svm"]
    if unknown := [name for name in heads if name not in known]:
        offer = ", ".join(known) or "none, as its heads are SVMs"
        raise UserError(f"This recipe has no head {unknown[0]} to fuse. It has: {offer}.")
    return fit_step(run, heads or run.heads_of("fuse"))
