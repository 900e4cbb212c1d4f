"""`pipeline fuse`, and the fitting of heads that it shares with the other steps."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from pipeline.config.registry import HEADS
from pipeline.config.schema import HeadSpec
from pipeline.datasets.duplicates import train_hashes
from pipeline.datasets.split import NO_SAMPLES, Split
from pipeline.experiments.dataset import current_split
from pipeline.experiments.results import Results
from pipeline.experiments.run import Run
from pipeline.heads.base import Head, resolve_head
from pipeline.heads.classifier import SHIPPED, Classifier, calibrated, fit_classifier
from pipeline.heads.table import FeatureTable, FitData
from pipeline.heads.tagger import fit_tagger
from pipeline.nets.siglip_text import TextEncoder
from pipeline.runtime.console import log
from pipeline.runtime.device import seeded
from pipeline.runtime.errors import UserError
from pipeline.store.artefacts import Info, read_tensors, save_tensors
from pipeline.store.features import FeatureStore
from pipeline.training.distributed import DistContext


def fit_step(run: Run, names: Sequence[str]) -> dict[str, Info]:
    """Lock `run` and fit its heads `names` as the recipe says."""
    with run.locked():
        run.require_features()
        specs = {name: run.recipe.heads[name] for name in names}
        return fit_heads(Results(run, current_split(run)), specs)


def fit_remaining(run: Run, heads: Collection[str] = ()) -> None:
    """Do the steps `svm` and `fuse` for the `heads` of `run`, or for all."""
    names = [*run.heads_of("svm"), *run.heads_of("fuse")]
    fit_step(run, [name for name in names if not heads or name in heads])


def fit_heads(results: Results, specs: Mapping[str, HeadSpec]) -> dict[str, Info]:
    """Fit and save the heads `specs`, by name, and return each one's description."""
    run, whole = results.run, results.whole
    results.table_of(whole.all_rows)  # refuses missing features
    for name, spec in specs.items():
        if is_fitted_as(run, name, spec):
            continue
        log(f"Fitting {name}.")
        classifier = _fit(results, name, spec, whole)
        state, info = classifier.state_dict(), classifier.info
        if ignored := info["chosen"].get("ignored_names"):
            log(
                f"{len(ignored)} of {len(whole.classes)} class names, such as {ignored[0]!r}, do "
                "not describe their images: those classes are learnt from their labels alone."
            )
        if whole.was_undivided and whole.test and run.recipe.is_frozen:
            rows = whole.with_parts({**whole.parts, "val": NO_SAMPLES}).all_rows
            shipped = _fit(results, name, spec, replace(whole, train=rows, test=NO_SAMPLES))
            state |= shipped.state_dict(prefix=f"{SHIPPED}.")
            info |= {SHIPPED: shipped.info, "fingerprint": whole.fingerprint()}
        if not all(value.isfinite().all() for value in state.values()):
            raise UserError(f"Head {name} came out not finite: lower its cost or learning rate.")
        info |= {
            "key": run.head_key(name),
            "features": {net: run.features_key(net) for net in spec.nets},
            "trained": "end to end" if name == run.recipe.joint_head else classifier.head.trained,
        }
        save_tensors(run.head_path(name), "head", state, info)
    for name in specs:
        results.note_top1(name)
    return {name: run.head_info(name) for name in specs}


def _fit(results: Results, name: str, spec: HeadSpec, split: Split) -> Classifier:
    run = results.run
    if name in run.recipe.taggers:
        text = TextEncoder(run.recipe.nets[spec.nets[0]])
        classifier = fit_tagger(text, split, results.stores, spec, run.recipe).classifier
    else:
        split = split.with_classes_only()
        data = FitData.of(split, results.stores, run.recipe, run.record.request.seed)
        is_joint = name == run.recipe.joint_head
        classifier = _joint_classifier(run, spec, data) if is_joint else fit_classifier(spec, data)
    classifier.info["witnesses"] = train_hashes(split.train)
    classifier.info["keeps_labels"] = run.recipe.is_frozen and not split.official
    return classifier


def is_fitted_as(run: Run, name: str, spec: HeadSpec) -> bool:
    """Whether the head `name` is up to date, and was fitted with `spec` and today's code."""
    if run.head_state(name) != "done":
        return False
    info = run.head_info(name)
    if SHIPPED in info and info["fingerprint"] != run.record.fingerprint:
        return False  # its key covers the training rows alone
    same_code = info.get("plugin", "") == HEADS.code_id(spec.kind)
    return same_code and resolve_head(HeadSpec(**info["spec"])) == resolve_head(spec)


def starting_head(
    run: Run, spec: HeadSpec, folders: Mapping[str, Path], split: Split, dist: DistContext
) -> Head:
    """The head that end-to-end training starts from, fitted on the frozen nets' features.

    The main process fits it once. The other processes, and a resumed run, read its file.

    Args:
        run: gives the recipe and the seed.
        spec: the head's table in the recipe.
        folders: each net's features of the training rows. A folder is named by its net's key,
            which covers the head's settings.
        split: its training rows are read.
        dist: the processes that need the head.
    """
    cls, settings = resolve_head(spec)
    path = folders[spec.nets[-1]] / "head.safetensors"

    def fit_if_missing() -> None:
        if not path.exists():
            stores = {net: FeatureStore(folder) for net, folder in folders.items()}
            table, seed = FeatureTable(stores, split.train), run.record.request.seed
            data = FitData(table, table.take(np.arange(0)), None, split.classes, seed, run.recipe)
            state = cls.fitted(settings, data).state_dict()
            save_tensors(path, "head", state, {"widths": data.widths(spec.inputs)})

    dist.run_on_main(fit_if_missing)
    state, info = read_tensors(path, "head")
    with seeded(0):  # building a head draws random numbers
        return cls.restore(settings, info["widths"], len(split.classes), state)


def _joint_classifier(run: Run, spec: HeadSpec, data: FitData) -> Classifier:
    """Calibrate the head that `finetune` trained together with the nets."""
    cls, settings = resolve_head(spec)
    state = read_tensors(run.joint_head_path, "head")[0]
    head = cls.restore(settings, data.widths(spec.inputs), len(data.classes), state)
    return calibrated(settings, head, data, data.val.apply(head, head.inputs))


def fuse(run: Run, heads: Sequence[str] = ()) -> dict[str, Info]:
    """Fit `heads` of `run`, or all heads of this step, and return each one's description."""
    known = [name for name in run.recipe.heads if run.head_record(name).step != "svm"]
    if unknown := [name for name in heads if name not in known]:
        offer = ", ".join(known) or "none, as its heads are SVMs"
        raise UserError(f"This recipe has no head {unknown[0]} to fuse. It has: {offer}.")
    return fit_step(run, heads or run.heads_of("fuse"))
