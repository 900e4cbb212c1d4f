"""From a request to a run's record: its data, its weights, and the keys of its nets."""

import platform
from importlib.metadata import version
from pathlib import Path

import numpy as np

from pipeline.config.registry import HEADS
from pipeline.config.schema import HeadSpec, NetSpec, Recipe
from pipeline.datasets.sources import is_local
from pipeline.datasets.split import Split, save_split
from pipeline.encoding import DECODING_VERSION
from pipeline.encoding.int8 import int8_pays
from pipeline.encoding.lazy_net import LazyNet, net_key, weights_hash
from pipeline.experiments.dataset import prepare_split, stamp, substitute_source, unchanged_split
from pipeline.experiments.evaluation.caveats import describe_split
from pipeline.experiments.preflight import (
    WorkspaceNeeds,
    check_leakage,
    fetch_sources,
    starting_net,
    try_net,
)
from pipeline.experiments.record import HeadRecord, NetRecord, Record, Request
from pipeline.experiments.run import Run
from pipeline.experiments.workspace import run_holding
from pipeline.heads.base import resolve_head
from pipeline.nets.base import Net
from pipeline.nets.siglip_text import TextEncoder
from pipeline.nets.weights import find_weights, has_second_source, is_published, weights_source
from pipeline.runtime.console import log
from pipeline.runtime.device import best_device, best_dtype
from pipeline.runtime.errors import UserError
from pipeline.store.artefacts import digest

PACKAGES = ("scene-pipeline", "torch", "timm", "pillow", "liblinear-official")


def plan_run(
    run: Run, request: Request, recipe: Recipe, force: bool, extracts: bool
) -> dict[str, Net]:
    """Write the record and the split of a run. Every refusal comes before the first write.

    Returns the frozen nets that are not stored yet, as checking them has loaded them.

    Args:
        run: a new run, or one that keeps its split as long as the dataset is unchanged.
        request: the dataset and other options of the command.
        recipe: the recipe of `request`.
        force: split anew, and discard what was trained.
        extracts: whether the command goes on to the features, which must then fit the disk too.
    """
    local = is_local(request.dataset)
    source = str(Path(request.dataset).expanduser().absolute()) if local else request.dataset
    root = Path(request.root).expanduser().absolute() if request.root else None
    continued = None if force else run
    if continued and (mirror := substitute_source(continued, request)):
        source = mirror
        log(
            f"This run began on the mirror {mirror}, and stays on it. For the official "
            "partition, give another --name, or replace the run with --force."
        )
    fetch_sources([recipe], [(source, root, request.split)])
    weights = {name: find_weights(spec, name) for name, spec in recipe.nets.items()}
    for name, net in recipe.nets.items():
        if donor := run_holding(net.weights):
            log(f"Net {name} starts from run {donor}.")
    earlier = run.record if run.record_path.exists() else None
    kept = None
    if earlier and run.split_path.exists() and not force:
        kept = unchanged_split(run, source, root, request.split, recipe)
    split = kept or prepare_split(source, root, request.split, recipe)
    if len(np.unique(split.with_classes_only().train.labels)) < 2:  # as the other heads need
        heads = {name: recipe.heads[name] for name in recipe.taggers}
        recipe = recipe.model_copy(update={"heads": heads, "default_head": tuple(heads)})
    describe_split(split)
    for path in filter(None, weights.values()):
        check_leakage(path, split, by_folds=bool(recipe.folds))

    dtype = best_dtype(best_device())
    if earlier and earlier.recipe.precision == "auto" and not force:
        dtype = earlier.precision  # a run keeps its choice, on whatever machine it goes on
    nets = _planned_nets(recipe, weights, split, request.seed, continued)
    record = Record(
        request=request,
        recipe=recipe,
        precision=dtype if recipe.precision == "auto" else recipe.precision,
        nets=_with_int8(nets, recipe, None if force else earlier),
        heads={name: _head_record(spec, recipe) for name, spec in recipe.heads.items()},
        fingerprint=split.fingerprint(),
        fit_fingerprint=_fit_fingerprint(split, recipe),
        source=source,
        source_root=str(root) if root else None,
        images=str(split.root),
        workspace=str(run.workspace),
        stamp=stamp(split, source),
        versions={"python": platform.python_version()} | {n: version(n) for n in PACKAGES},
        forcing=force,
        classes_only=not recipe.taggers,
    )
    if earlier and not force:
        _refuse_to_replace(run, record)
    loaded = _check_nets(run, record, split, extracts)

    if earlier:
        # Where the earlier record was forced too, this is the same command being resumed.
        if force and (_outdated_nets(earlier, record) or not earlier.forcing):
            run.update(ready=False, extracted="")
            run.discard_training()
        run.update(ready=False)
        record = record.model_copy(update={"extracted": run.record.extracted})
    save_split(run.split_path, split)
    run.save(record)
    return loaded


def _fit_fingerprint(split: Split, recipe: Recipe) -> str:
    """Hash the data that shapes a head: the images, which of them were picked, and their groups."""
    rows = split.fingerprint("train", "val")
    if split.picked:
        rows = digest(rows, [split.is_picked(part).tolist() for part in (split.train, split.val)])
    if split.unasked and recipe.taggers:
        rows = digest(rows, [split.unasked.get(path) for path in split.train.paths])
    if not recipe.folds or np.array_equal(split.train.groups, split.train.hashes):
        return rows
    return digest(rows, split.train.groups.tobytes().decode())


def _head_record(spec: HeadSpec, recipe: Recipe) -> HeadRecord:
    cls, settings = resolve_head(spec)
    shared = cls.shared_settings(recipe)
    return HeadRecord(settings=settings.stated(), shared_settings=shared, step=cls.step(settings))


def _planned_nets(
    recipe: Recipe, weights: dict[str, Path | None], split: Split, seed: int, continued: Run | None
) -> dict[str, NetRecord]:
    """The records of the recipe's nets.

    A net that has begun keeps its record if its weights now come from another host. That happens
    on another machine or with an emptied cache, and must not cost its training.
    """
    hashes = {name: weights_hash(path) for name, path in weights.items()}
    nets = _net_records(recipe, weights, hashes, split, seed)
    if continued is None or not continued.record_path.exists():
        return nets
    old = {name: net for name, net in continued.record.nets.items() if name in nets}
    for name, net in old.items():
        if has_second_source(net.weights) and net.weights == nets[name].weights:
            hashes[name] = net.weights_hash
    as_before = _net_records(recipe, weights, hashes, split, seed)
    for name, net in old.items():
        snapshots = continued.unfinished_folder.glob(f"*{net.key}*")
        if as_before[name].key == net.key and (continued.net_path(name).exists() or any(snapshots)):
            nets[name] = as_before[name]
    return nets


def _with_int8(
    nets: dict[str, NetRecord], recipe: Recipe, earlier: Record | None
) -> dict[str, NetRecord]:
    """`nets`, with those marked that run in int8. A net keeps what the `earlier` record chose."""

    def chosen(name: str, spec: NetSpec) -> bool:
        is_eligible = recipe.precision == "auto" and not recipe.is_tuned(name)
        if not (is_eligible and LazyNet.pretrained(spec, recipe.views.crop).has_int8):
            return False
        if earlier and earlier.recipe.precision == "auto" and name in earlier.nets:
            return earlier.nets[name].int8
        return int8_pays(best_device())

    return {
        name: nets[name].model_copy(update={"int8": chosen(name, spec)})
        for name, spec in recipe.nets.items()
    }


def _net_records(
    recipe: Recipe, weights: dict[str, Path | None], hashes: dict[str, str], split: Split, seed: int
) -> dict[str, NetRecord]:
    training = (
        split.fingerprint("train"),
        recipe.views.stated("count", "dense"),
        DECODING_VERSION,
        recipe.precision,
        seed,
    )
    keys = {
        name: net_key(
            spec, weights[name], hashes[name], recipe.views.crop, spec.solver and training
        )
        for name, spec in recipe.nets.items()
    }
    if recipe.joint_head:
        head = recipe.heads[recipe.joint_head]
        stated = recipe.stated()
        joint = (
            resolve_head(head)[1].stated(),
            stated["fusion"],
            stated["joint_solver"],
            stated.get("views"),
        )
        code = filter(None, [HEADS.code_id(head.kind)])
        together = digest([keys[name] for name in head.nets], joint, training, *code)
        keys |= {name: digest(name, together) for name in head.nets}
    sources = {name: weights_source(spec) for name, spec in recipe.nets.items()}
    return {
        name: NetRecord(
            key=keys[name],
            weights=source if is_published(source) else Path(source).name,
            weights_hash=hashes[name],
            published=is_published(source),
        )
        for name, source in sources.items()
    }


def _check_nets(run: Run, record: Record, split: Split, extracts: bool) -> dict[str, Net]:
    """Try each net whose weights, views or heads are new, before anything is written."""
    planned, recipe = Run(run.workspace, run.name), record.recipe
    planned.record = record
    old = run.recipe if run.record_path.exists() else None
    same_use = old and (old.heads, old.views) == (recipe.heads, recipe.views)
    needs, loaded = WorkspaceNeeds(run.workspace), {}
    for name in recipe.nets:
        if same_use and not record.forcing and planned.net_state(name) == "done":
            continue
        net = starting_net(recipe, name, split.classes)
        needs.add(run, recipe, name, try_net(recipe, name, net), split)
        if not (recipe.is_tuned(name) or planned.net_path(name).exists()):
            loaded[name] = net
    needs.check(extracts)
    for head in recipe.heads.values():
        if head.kind == "anchored":
            TextEncoder(recipe.nets[head.nets[0]]).state()
    return loaded


def _outdated_nets(old: Record, new: Record) -> list[str]:
    tuned = [name for name in old.nets if old.recipe.is_tuned(name)]
    return [n for n in tuned if n not in new.nets or new.nets[n].key != old.nets[n].key]


def _refuse_to_replace(run: Run, new: Record) -> None:
    old = run.record
    way_out = "Add --force to replace it. To keep both, give `finetune` or `run` a --name."
    if any(run.net_path(name).exists() for name in _outdated_nets(old, new)):
        raise UserError(
            f"Run {run.name} holds a finished fine-tune from other data, weights or settings. "
            + way_out
        )
    if Path(old.source).is_absolute() and old.fingerprint != new.fingerprint:
        source = run.relocated(old.source)
        if source.exists() and source.resolve() != Path(new.source).resolve():
            raise UserError(f"Run {run.name} belongs to another dataset, {source}. {way_out}")
