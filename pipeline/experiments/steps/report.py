"""`pipeline report`: gather what a run has to show, and write it as one HTML file."""

import json
from dataclasses import replace
from pathlib import Path, PurePosixPath

import numpy as np
import torch
from PIL import Image

from pipeline.datasets.duplicates import shared_with_test
from pipeline.datasets.split import Samples, Split
from pipeline.experiments.dataset import current_split, stored_split
from pipeline.experiments.evaluation.report.content import (
    SHOWN_GROUPS,
    SHOWN_LABELS,
    SHOWN_MEMBERS,
    Audit,
    Content,
    Example,
    Fusion,
    HeadScores,
    ListedImage,
)
from pipeline.experiments.evaluation.report.page import MARK, render
from pipeline.experiments.record import flattened
from pipeline.experiments.results import Results
from pipeline.experiments.run import MissingFeatures, Run
from pipeline.experiments.steps.evaluate import summarise
from pipeline.heads.label_errors import (
    FOLDS,
    LabelCheck,
    audit_head,
    check_out_of_fold,
    check_scores,
    find_problems,
)
from pipeline.heads.table import FeatureTable
from pipeline.images.decode import UnreadableImage, open_image
from pipeline.runtime.errors import UserError
from pipeline.store.artefacts import Info, read_info
from pipeline.store.atomic import write_bytes
from pipeline.store.hashes import hashes_or_errors

SHOWN_MISTAKES, SHOWN_FUSIONS = 8, 4
THUMBNAIL_SIDE, AUDIT_THUMBNAIL_SIDE = 320, 200
MAX_AUDITED = 100_000  # images; every `run` ends with a report, which must stay quick
CHANGED = (
    "The dataset's files have changed or gone since this run, or could not be checked. "
    "The figures are for the images as they were then."
)


def report(run: Run, out: Path | None = None) -> Path:
    """Write the report of `run` to `out`, or else into its folder, and return the path."""
    if out and out.exists() and not _is_report(out):
        raise UserError(f"{out} exists and is not a report: choose another name.")
    run.require_features()
    write_bytes(out or run.report_path, render(_content(run)))
    return out or run.report_path


def _is_report(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return f'<meta name="generator" content="{MARK}">'.encode() in file.read(512)


def _content(run: Run) -> Content:
    try:
        split, warnings = current_split(run), []
    except UserError:  # the stored features still tell how the run did
        split, warnings = stored_split(run), [CHANGED]
    results = Results(run, split)
    content = Content(
        summarise(results),
        histories=_histories(run),
        audit=_audit(results),
        unreadable=[(_shareable(path), reason) for path, reason in split.unreadable.items()],
        provenance=_provenance(run, split),
        recipe={key: _setting(key, value) for key, value in flattened(run.recipe.stated())},
        warnings=warnings,
    )
    if not split.test:
        return content
    heads = sorted(run.fitted_heads(), key=lambda head: head != content.summary["default_head"])
    answers = _answers(results, heads[0])
    mistakes, fusion = _mistakes(results, answers), _fusion(results, heads)
    return replace(content, answers=answers, mistakes=mistakes, fusion=fusion)


def _shareable(path: str) -> str:
    """Shorten a path that leaves the dataset's folder to its last part: it may name the user."""
    pure = PurePosixPath(path)
    return pure.name if pure.is_absolute() or ".." in pure.parts else path


def _setting(key: str, value: object) -> str:
    is_file = isinstance(value, str) and key.endswith((".weights", ".arch", ".mean"))
    return json.dumps(_shareable(str(value)) if is_file else value, ensure_ascii=False)


def _answers(results: Results, head: str) -> HeadScores:
    test, probabilities = results.split.test, np.exp(results.log_probabilities(head))
    paths = list(map(_shareable, test.paths))
    return HeadScores(head, results.split.classes, paths, test.labels, probabilities)


def _thumbnail(root: Path, rows: Samples, row: int, side: int) -> Image.Image | None:
    """The thumbnail of `row`, or None if its file is gone or now holds another image."""
    path = rows.paths[row]
    if hashes_or_errors([path], root)[0] != rows.hashes[row].decode():
        return None
    try:
        thumbnail = open_image(root / path, at_least=side)
    except UnreadableImage:
        return None
    thumbnail.thumbnail((side, side), Image.Resampling.LANCZOS)
    return thumbnail


def _example(split: Split, row: int) -> Example:
    return Example(row, _thumbnail(split.root, split.test, row, THUMBNAIL_SIDE))


def _audit(results: Results) -> Audit:
    split, rows = results.split, results.split.all_rows
    parts = np.repeat(list(split.parts), [len(each) for each in split.parts.values()])
    check, method = _check_labels(results, rows, parts)
    findings = find_problems(rows, check)

    def listed(row: int, is_shown: bool) -> ListedImage:
        thumbnail = _thumbnail(split.root, rows, row, AUDIT_THUMBNAIL_SIDE) if is_shown else None
        label = split.classes[rows.labels[row]]
        return ListedImage(_shareable(rows.paths[row]), str(parts[row]), label, thumbnail)

    def listed_groups(groups: list[list[int]]) -> list[list[ListedImage]]:
        return [
            [
                listed(row, rank < SHOWN_GROUPS and place < SHOWN_MEMBERS)
                for place, row in enumerate(_labels_first(group, rows.labels))
            ]
            for rank, group in enumerate(groups)
        ]

    wrong_labels = [
        replace(
            listed(row, rank < SHOWN_LABELS),
            suggestion=split.classes[check.suggestions[row]],
            score=check.probability(row),
        )
        for rank, row in enumerate(findings.wrong_labels)
    ]
    conflicts, copies = listed_groups(findings.conflicts), listed_groups(findings.copies)
    n_identical = len(shared_with_test(split, identical_only=True))
    return Audit(method, wrong_labels, conflicts, copies, n_identical)


def _labels_first(group: list[int], labels: np.ndarray) -> list[int]:
    """Put one row of each label first, so that the few that are shown include the conflict."""
    firsts = np.sort(np.unique(labels[group], return_index=True)[1])
    return list(dict.fromkeys([*(group[place] for place in firsts), *group]))


def _check_labels(results: Results, rows: Samples, parts: np.ndarray) -> tuple[LabelCheck, str]:
    """Check the labels of `rows`, whose parts are `parts` [rows]. Also returns how, in words."""
    run, classes = results.run, results.split.classes
    head = audit_head(run.recipe)
    if head is None:
        return _check_held_out(results, rows, parts, "a fine-tuned net has memorised its labels")
    if len(rows) > MAX_AUDITED:
        return _check_held_out(results, rows, parts, f"there are over {MAX_AUDITED:,} images")
    table = FeatureTable(results.stores, rows)
    if not table.is_complete:
        raise MissingFeatures(run)
    try:
        check = check_out_of_fold(head, table, rows, classes, run.recipe)
    except UserError:  # a run that was moved to a machine without SigLIP's text tower
        head = audit_head(run.recipe, use_names=False) or head
        check = check_out_of_fold(head, table, rows, classes, run.recipe)
    return check, (
        f"{check.n_checked:,} of the {len(rows):,} labels were checked by {FOLDS}-fold "
        f"cross-validation on the frozen features of {' and '.join(head[1].nets)}. "
        "This changes no head and no figure."
    )


def _check_held_out(
    results: Results, rows: Samples, parts: np.ndarray, reason: str
) -> tuple[LabelCheck, str]:
    """Check the validation and test labels by the default head. `reason` says why only those."""
    head, check = results.run.default_head(), LabelCheck.unchecked(len(rows))
    held_out = [p for p in ("val", "test") if 0 < len(results.split.parts[p]) <= MAX_AUDITED]
    if held_out:
        positions = np.flatnonzero(np.isin(parts, held_out))
        scores = np.concatenate([results.log_probabilities(head, part) for part in held_out])
        check = check_scores(torch.from_numpy(scores), rows.labels[positions])
        check = check.placed(positions, len(rows))
    return check, (
        f"{head} checked the labels of {check.n_checked:,} held-out images. The training images "
        f"were not checked, as {reason}: the command “pipeline audit” checks them."
    )


def _mistakes(results: Results, answers: HeadScores) -> list[Example]:
    examples = [_example(results.split, row) for row in answers.mistakes[:SHOWN_MISTAKES]]
    if not any(example.thumbnail for example in examples):
        return examples
    from pipeline.tagging.activation_maps import activation_map, overlay
    from pipeline.tagging.predictor import Predictor

    predictor = Predictor.from_run(results.run, answers.head)

    def with_map(example: Example) -> Example:
        if example.thumbnail is None:
            return example
        heat = activation_map(predictor, example.thumbnail, int(answers.guesses[example.row]))
        return replace(example, activation=overlay(example.thumbnail, heat))

    try:
        return list(map(with_map, examples))
    except UserError:  # a net with no layer to draw
        return examples


def _parts(run: Run, fused: str, heads: list[str]) -> list[str]:
    """The `heads` that each read just one of the nets, or else stages, that `fused` joins."""
    specs = run.recipe.heads
    by = "nets" if len(specs[fused].nets) > 1 else "inputs"
    alone = {tuple(getattr(specs[head], by)): head for head in reversed(specs) if head in heads}
    sources = getattr(specs[fused], by)
    return [alone[source,] for source in sources if (source,) in alone and len(sources) > 1]


def _fusion(results: Results, heads: list[str]) -> Fusion | None:
    for head in heads:
        if parts := _parts(results.run, head, heads):
            fusion = Fusion(_answers(results, head), [_answers(results, part) for part in parts])
            rows = fusion.put_right[:SHOWN_FUSIONS]
            return replace(fusion, examples=[_example(results.split, row) for row in rows])
    return None


def _histories(run: Run) -> dict[str, list[Info]]:
    infos = {f"Net {net}": read_info(run.net_path(net), "net") for net in run.recipe.nets}
    if run.recipe.joint_head:
        infos[f"End to end, with {run.recipe.joint_head}"] = read_info(run.joint_head_path, "head")
    return {name: info["history"] for name, info in infos.items() if info.get("history")}


def _describe_net(run: Run, name: str) -> str:
    net, state = run.record.nets[name], "fine-tuned" if run.recipe.is_tuned(name) else "frozen"
    checksum = f" (SHA-256 {net.weights_hash[:16]}…)" if net.weights_hash else ""
    state += f", in {run.record.dtype_of(name)}"
    return f"{run.recipe.nets[name].arch_name}, {state}, from {net.weights}{checksum}"


def _provenance(run: Run, split: Split) -> dict[str, str]:
    record = run.record
    sizes = ", ".join(f"{len(rows):,} {part}" for part, rows in split.parts.items())
    weights = {f"Net {name}": _describe_net(run, name) for name in record.nets}
    return {
        "Command": record.request.command("run"),
        "Recipe": Path(record.request.recipe).name.removesuffix(".toml"),
        **weights,
        "Split": f"{split.protocol}; {sizes}; fingerprint {record.fingerprint}",
        "Seed": str(record.request.seed),
        "Versions": ", ".join(f"{name} {version}" for name, version in record.versions.items()),
    }
