"""`pipeline report`: gather what a run has to show, and write it as one HTML file."""

import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch
from PIL import Image

from pipeline.datasets.split import Split
from pipeline.experiments.dataset import current_split, stored_split
from pipeline.experiments.evaluation.report import (
    MARK,
    Fusion,
    HeadScores,
    Images,
    render,
    shareable,
)
from pipeline.experiments.record import flattened
from pipeline.experiments.results import Results
from pipeline.experiments.run import Run
from pipeline.experiments.steps.evaluate import summarise
from pipeline.heads.label_errors import (
    FOLDS,
    LabelCheck,
    audit_head,
    check_out_of_fold,
    check_scores,
    find_problems,
)
from pipeline.runtime.errors import UserError
from pipeline.store.artefacts import Info, digest, read_info
from pipeline.store.atomic import write_bytes

if TYPE_CHECKING:
    from pipeline.tagging.predictor import Predictor

MAX_AUDITED = 100_000  # images; every `run` ends with a report, which must stay quick
CHANGED = (
    "The dataset's files have changed or gone since this run, or could not be checked. "
    "The figures are for the images as they were then."
)


def report(run: Run, out: Path | None = None, summary: Info | None = None) -> Path:
    """Write the report of `run` to `out`, or else into its folder, and return the path.

    If `evaluate`'s `summary` is given, a report that was made from the same one is left as it is.
    """
    path = out or run.report_path
    top = _top_of(path)
    if out and out.exists() and f'<meta name="generator" content="{MARK}">' not in top:
        raise UserError(f"{out} exists and is not a report: choose another name.")
    run.require_features()
    if (key := digest(summary, run.record.model_dump(mode="json"))) in top and summary:
        return path
    try:
        split, warnings = current_split(run), []
    except UserError:  # the stored features still tell how the run did
        split, warnings = stored_split(run), [CHANGED]
    results, whole = Results(run, split), split
    split, images, head = results.split, Images(results.split), run.default_head()
    check, method = _check_labels(results, images)
    page = render(
        summary or summarise(results),
        _scores(results, head) if split.test else None,
        _histories(run),
        images=images,
        fusion=_fusion(results, head) if split.test else None,
        activation=_activation(run, head),
        check=check,
        findings=find_problems(images.rows, check),
        audit_method=method,
        provenance=_provenance(run, whole),
        recipe=dict(_settings(run)),
        warnings=warnings,
        key=key,
    )
    write_bytes(path, page)
    return path


def _top_of(path: Path) -> str:
    if not path.is_file():
        return ""
    with path.open(encoding="latin-1") as file:
        return file.read(512)


def _scores(results: Results, head: str) -> HeadScores:
    split, probabilities = results.split, np.exp(results.log_probabilities(head))
    return HeadScores(head, split.classes, split.test.labels, probabilities)


def _activation(run: Run, head: str) -> Callable[[Image.Image, int], Image.Image | None]:
    """A function that draws a class's activation map over an image. It loads the nets on use."""

    @cache
    def predictor() -> "Predictor":
        from pipeline.tagging.predictor import Predictor

        return Predictor.from_run(run, head)

    def draw(image: Image.Image, label: int) -> Image.Image | None:
        from pipeline.tagging.activation_maps import activation_map, overlay

        model = predictor()
        with suppress(UserError):  # a net with no layer to draw
            return overlay(image, activation_map(model, image, label))
        return None

    return draw


def _check_labels(results: Results, images: Images) -> tuple[LabelCheck, str]:
    """Check the labels of `images`. Also returns sentences on which were checked, and how."""
    run, rows, classes = results.run, images.rows, results.split.classes
    if not len(rows):
        return LabelCheck.unchecked(0), "The command “pipeline audit” checks the tags."
    head = audit_head(run.recipe)
    if head and len(rows) <= MAX_AUDITED:
        try:
            check = check_out_of_fold(head, results.table("all"), rows, classes, run.recipe)
        except UserError:  # a run that was moved to a machine without SigLIP's text encoder
            head = audit_head(run.recipe, use_names=False) or head
            check = check_out_of_fold(head, results.table("all"), rows, classes, run.recipe)
        return check, (
            f"{check.n_checked:,} of the {len(rows):,} labels were checked by {FOLDS}-fold "
            f"cross-validation on the frozen features of {' and '.join(head[1].nets)}. "
            "This changes no head and no figure."
        )
    name, check = run.default_head(), LabelCheck.unchecked(len(rows))
    if held_out := [p for p in ("val", "test") if 0 < len(results.split.parts[p]) <= MAX_AUDITED]:
        positions = np.flatnonzero(np.isin(images.parts, held_out))
        scores = np.concatenate([results.log_probabilities(name, part) for part in held_out])
        check = check_scores(torch.from_numpy(scores), rows.labels[positions])
        check = check.placed(positions, len(rows))
    too_many = f"there are over {MAX_AUDITED:,} images"
    reason = too_many if head else "a fine-tuned net has memorised its labels"
    return check, (
        f"{name} checked the labels of {check.n_checked:,} held-out images. The training images "
        f"were not checked, as {reason}: the command “pipeline audit” checks them."
    )


def _parts(run: Run, fused: str, heads: list[str]) -> list[str]:
    """For each net or stage that the head `fused` joins, the one of `heads` that reads only it."""
    specs = run.recipe.heads
    by = "nets" if len(specs[fused].nets) > 1 else "inputs"
    alone = {tuple(getattr(specs[head], by)): head for head in reversed(specs) if head in heads}
    sources = getattr(specs[fused], by)
    return [alone[source,] for source in sources if (source,) in alone and len(sources) > 1]


def _fusion(results: Results, default: str) -> Fusion | None:
    """Find a fused head whose parts have fitted heads too, preferring the `default` head."""
    heads = results.run.fitted_heads()
    for head in (default, *heads):
        if parts := _parts(results.run, head, heads):
            return Fusion(_scores(results, head), [_scores(results, part) for part in parts])
    return None


def _histories(run: Run) -> dict[str, list[Info]]:
    infos = {f"Net {net}": read_info(run.net_path(net), "net") for net in run.recipe.nets}
    if run.recipe.joint_head:
        infos[f"End to end, with {run.recipe.joint_head}"] = read_info(run.joint_head_path, "head")
    return {name: info["history"] for name, info in infos.items() if info.get("history")}


def _provenance(run: Run, split: Split) -> dict[str, str]:
    record, nets = run.record, {}
    for name, net in record.nets.items():
        state = "fine-tuned" if run.recipe.is_tuned(name) else "frozen"
        checksum = f" (SHA-256 {net.weights_hash[:16]}…)" if net.weights_hash else ""
        facts = f"{run.recipe.nets[name].arch_name}, {state}, in {record.dtype_of(name)}"
        nets[f"Net {name}"] = f"{facts}, from {net.weights}{checksum}"
    sizes = ", ".join(f"{len(rows):,} {part}" for part, rows in split.parts.items())
    return {
        "Command": record.request.command("run"),
        "Recipe": Path(record.request.recipe).name.removesuffix(".toml"),
        **nets,
        "Split": f"{split.protocol}; {sizes}; fingerprint {record.fingerprint}",
        "Seed": str(record.request.seed),
        "Versions": ", ".join(f"{name} {version}" for name, version in record.versions.items()),
    }


def _settings(run: Run) -> Iterator[tuple[str, str]]:
    for key, value in flattened(run.recipe.stated()):
        is_file = isinstance(value, str) and key.endswith((".weights", ".arch", ".mean"))
        yield key, json.dumps(shareable(value) if is_file else value, ensure_ascii=False)
