"""From a request to a run's record: its data, its weights, and the keys of its nets."""

import platform
from importlib.metadata import version
from pathlib import Path

from pipeline.config.registry import BACKBONES, HEADS, LOSSES
from pipeline.config.schema import HeadSpec, NetSpec, Recipe
from pipeline.data.duplicates import duplicate_groups, shared_with_test
from pipeline.data.readers.listing import examples
from pipeline.data.sources import is_local
from pipeline.data.split import Split, save_split
from pipeline.heads.base import resolve_head
from pipeline.methods.nets import load_pretrained
from pipeline.models.backbone import backbone_name
from pipeline.models.weights import find_weights, is_published, weights_source
from pipeline.runtime.console import log
from pipeline.runtime.device import best_device, best_dtype
from pipeline.runtime.errors import UserError
from pipeline.steps.dataset import prepare_split, stamp
from pipeline.steps.leakage import check_leakage
from pipeline.store.artefacts import digest
from pipeline.store.hashes import content_hash, content_hashes
from pipeline.store.record import HeadRecord, NetRecord, Record, Request
from pipeline.store.run import DECODING_VERSION, Run

PACKAGES = ("scene-pipeline", "torch", "timm", "transformers", "pillow", "liblinear-official")
SHOWN_UNREADABLE = 10


def plan_run(run: Run, request: Request, recipe: Recipe, force: bool) -> None:
    """Write the run's record. Until that point, what the run held before is untouched."""
    # Weights first, those of fine-tuned nets before all: their failure should wait for no download.
    ordered = sorted(recipe.nets, key=lambda name: recipe.nets[name].solver is None)
    weights = {name: find_weights(recipe.nets[name], name) for name in ordered}
    local = is_local(request.dataset)
    source = str(Path(request.dataset).expanduser().absolute()) if local else request.dataset
    root = Path(request.root).expanduser().absolute() if request.root else None
    split = prepare_split(source, root, request.split, recipe)
    _describe(split)
    for path in filter(None, weights.values()):
        check_leakage(path, split, by_folds=bool(recipe.folds))

    earlier = run.record if run.record_path.exists() else None
    dtype = best_dtype(best_device())
    if earlier and earlier.recipe.precision == "auto" and not force:
        dtype = earlier.precision  # a run keeps its choice, on whatever machine it goes on
    record = Record(
        request=request,
        recipe=recipe,
        precision=dtype if recipe.precision == "auto" else recipe.precision,
        nets=_net_records(recipe, weights, split, request.seed),
        heads={name: _head_record(spec, recipe) for name, spec in recipe.heads.items()},
        fingerprint=split.fingerprint(),
        fit_fingerprint=split.fingerprint("train", "val"),
        source=source,
        source_root=str(root) if root else None,
        images=str(split.root),
        workspace=str(run.workspace),
        stamp=stamp(split, source),
        versions={"python": platform.python_version()} | {n: version(n) for n in PACKAGES},
        forcing=force,
    )
    if earlier:
        if force:  # nothing is cleared away for a net that cannot even start
            for name, spec in recipe.nets.items():
                load_pretrained(spec, weights[name], recipe.views.crop, split.classes)
        _make_way(run, record, force)
        run.update(ready=False)
        record = record.model_copy(update={"extracted": run.record.extracted})
    save_split(run.split_path, split)
    run.save(record)


def _describe(split: Split) -> None:
    sizes = ", ".join(f"{len(rows)} {part}" for part, rows in split.parts.items() if len(rows))
    log(f"{split.dataset}: {len(split.classes)} classes; {sizes} ({split.protocol}).")
    log(f"Classes: {examples(split.classes)}.")
    if torn := [g for g in duplicate_groups(split) if len({label for *_, label in g}) > 1]:
        example = " = ".join({label: f"{path} ({label})" for _, path, label in torn[0]}.values())
        log(f"{len(torn)} image(s) have more than one label, such as {example}.")
    if pairs := shared_with_test(split):
        example = " = ".join(pairs[0])
        log(f"{len(pairs)} test image(s) are identical to a training image, such as {example}.")
    if split.unreadable:
        log(f"Left out {len(split.unreadable)} file(s) or folder(s); see `evaluate --json`:")
        for path, reason in list(split.unreadable.items())[:SHOWN_UNREADABLE]:
            log(f"  {path}: {reason}")


def _head_record(spec: HeadSpec, recipe: Recipe) -> HeadRecord:
    cls, settings = resolve_head(spec)
    shared = cls.shared_settings(recipe)
    return HeadRecord(settings=settings.stated(), shared_settings=shared, step=cls.step(settings))


def _plugin_code(spec: NetSpec) -> list[str]:
    """The hashes of the plug-in code that shapes a net; none for a built-in one."""
    ids = [BACKBONES.code_id(backbone_name(spec.arch)), *map(LOSSES.code_id, spec.losses)]
    return list(filter(None, ids))


def _weights_hash(path: Path | None) -> str:
    if path and path.is_dir():
        return digest(content_hashes(sorted(path.rglob("*.caffemodel"))))
    return content_hash(path) if path else ""


def _net_records(
    recipe: Recipe, weights: dict[str, Path | None], split: Split, seed: int
) -> dict[str, NetRecord]:
    hashes = {name: _weights_hash(path) for name, path in weights.items()}
    training = (
        split.fingerprint("train"),
        recipe.views.stated("count", "dense"),
        DECODING_VERSION,
        recipe.precision,
        seed,
    )
    keys = {
        name: digest(
            spec.stated("weights"),
            hashes[name],
            recipe.views.crop,
            spec.solver and training,
            *_plugin_code(spec),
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


def _make_way(run: Run, new: Record, force: bool) -> None:
    """Refuse to replace finished work unasked; with `force`, clear it away."""
    old = run.record
    tuned = [name for name in old.nets if old.recipe.is_tuned(name)]
    outdated = [n for n in tuned if n not in new.nets or new.nets[n].key != old.nets[n].key]
    if force:
        if outdated or not old.forcing:  # otherwise this is the forced command, being resumed
            run.update(ready=False, extracted="")
            run.discard_training()
        return
    way_out = "Add --force to replace it. To keep both, give `finetune` or `run` a --name."
    if any(run.net_path(name).exists() for name in outdated):
        raise UserError(
            f"Run {run.name} holds a finished fine-tune from other data, weights or settings. "
            + way_out
        )
    if Path(old.source).is_absolute() and old.fingerprint != new.fingerprint:
        source = run.relocated(old.source)
        if source.exists() and source.resolve() != Path(new.source).resolve():
            raise UserError(f"Run {run.name} belongs to another dataset, {source}. {way_out}")
