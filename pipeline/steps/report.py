"""`pipeline report`: gather what a run has to show, and write it as one HTML file."""

import json
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path, PurePosixPath

import numpy as np
from PIL import Image

from pipeline.data.decode import UnreadableImage, open_image
from pipeline.data.duplicates import duplicate_groups
from pipeline.data.split import Split
from pipeline.evaluation.report.content import Answers, Content, Example, Fusion
from pipeline.evaluation.report.page import MARK, render
from pipeline.runtime.errors import UserError
from pipeline.steps.dataset import current_split, stored_split
from pipeline.steps.evaluate import summarise
from pipeline.steps.results import Results
from pipeline.store.artefacts import Info, read_info
from pipeline.store.atomic import write_bytes
from pipeline.store.hashes import hashes_or_errors
from pipeline.store.run import Run

SHOWN_MISTAKES, SHOWN_FUSIONS = 8, 4
THUMBNAIL_SIDE = 320
CHANGED = (
    "The dataset's files have changed or gone since this run, or could not be checked. "
    "The figures are for the images as they were then."
)


def report(run: Run, out: Path | None = None) -> Path:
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
        duplicates=[
            [(part, _shareable(path), label) for part, path, label in group]
            for group in duplicate_groups(split)
        ],
        unreadable=[(_shareable(path), reason) for path, reason in split.unreadable.items()],
        provenance=_provenance(run, split),
        recipe=dict(_settings(run.recipe.stated())),
        warnings=warnings,
    )
    if not split.test:
        return content
    heads = sorted(run.fitted_heads(), key=lambda head: head != content.summary["default_head"])
    answers = _answers(results, heads[0])
    mistakes, fusion = _mistakes(results, answers), _fusion(results, heads)
    return replace(content, answers=answers, mistakes=mistakes, fusion=fusion)


def _shareable(path: str) -> str:
    """A path that leaves the dataset's folder may name the user, so only its last part is shown."""
    pure = PurePosixPath(path)
    return pure.name if pure.is_absolute() or ".." in pure.parts else path


def _answers(results: Results, head: str) -> Answers:
    test, probabilities = results.split.test, np.exp(results.log_probabilities(head))
    paths = list(map(_shareable, test.paths))
    return Answers(head, results.split.classes, paths, test.labels, probabilities)


def _example(split: Split, row: int) -> Example:
    """A file that now holds another picture is not shown under the old one's scores."""
    path = split.test.paths[row]
    if hashes_or_errors([path], split.root)[0] != split.test.hashes[row].decode():
        return Example(row, None)
    try:
        picture = open_image(split.root / path, at_least=THUMBNAIL_SIDE)
    except UnreadableImage:
        return Example(row, None)
    picture.thumbnail((THUMBNAIL_SIDE, THUMBNAIL_SIDE), Image.Resampling.LANCZOS)
    return Example(row, picture)


def _mistakes(results: Results, answers: Answers) -> list[Example]:
    examples = [_example(results.split, row) for row in answers.mistakes[:SHOWN_MISTAKES]]
    if not any(example.picture for example in examples):
        return examples
    from pipeline.inference.activation_maps import activation_map, overlay
    from pipeline.inference.predictor import Predictor

    predictor = Predictor.from_run(results.run, answers.head)

    def with_map(example: Example) -> Example:
        if example.picture is None:
            return example
        heat = activation_map(predictor, example.picture, int(answers.guesses[example.row]))
        return replace(example, activation=overlay(example.picture, heat))

    try:
        return list(map(with_map, examples))
    except UserError:  # a net with no layer to draw
        return examples


def _parts(run: Run, fused: str, heads: list[str]) -> list[str]:
    """The first head that reads each of a fusion's nets, or each stage of its one net, alone."""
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


def _provenance(run: Run, split: Split) -> dict[str, str]:
    record = run.record
    sizes = ", ".join(f"{len(rows):,} {part}" for part, rows in split.parts.items())
    weights = {
        f"Net {name}": f"{run.recipe.nets[name].arch}, "
        f"{'fine-tuned' if run.recipe.is_tuned(name) else 'frozen'}, from {net.weights}"
        + f" (SHA-256 {net.weights_hash[:16]}…)"
        * bool(net.weights_hash)
        for name, net in record.nets.items()
    }
    return {
        "Command": record.request.command("run"),
        "Recipe": Path(record.request.recipe).name.removesuffix(".toml"),
        **weights,
        "Split": f"{split.protocol}; {sizes}; fingerprint {record.fingerprint}",
        "Seed": str(record.request.seed),
        "Precision": record.precision,
        "Versions": ", ".join(f"{name} {version}" for name, version in record.versions.items()),
    }


def _settings(table: Info, prefix: str = "") -> Iterator[tuple[str, str]]:
    """Keys as --set takes them."""
    for key, value in table.items():
        if isinstance(value, dict):
            yield from _settings(value, f"{prefix}{key}.")
        else:
            shown = _shareable(value) if key == "weights" else value
            yield prefix + key, json.dumps(shown, ensure_ascii=False)
