"""Results as lines of text."""

from collections.abc import Iterator, Sequence
from typing import Any

from pipeline.experiments.evaluation.printout import grid_of


def aligned(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    """The table `rows`, with its columns lined up."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        yield "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip()


def fitted_line(name: str, info: dict[str, Any]) -> str:
    """One line on the fitted head `name`, from its description `info`."""
    spec, held_out = info["spec"], info["held_out"]
    facts = [
        f"{sum(info['widths']):,} wide",
        f"{info['n_classes'] * info.get('has_classes', True)} classes",
    ]
    facts += [f"{len(info['tags'])} tags"] if info.get("tags") else []
    if spec["kind"] == "svm":
        facts += [spec["solver"], f"cost {info['chosen']['cost']:g}", f"bias {spec['bias']:g}"]
    elif spec["kind"] != "product":
        facts.append(f"trained {info['trained']}")
    if held_out:
        facts.append(f"{held_out['top1']:.1f}% on {held_out['rows']} held-out training images")
    return f"{name}: {', '.join(facts)}"


def evaluation_lines(summary: dict[str, Any]) -> Iterator[str]:
    """The `summary` of `evaluate`."""
    yield (
        f"{summary['dataset']}, {summary['protocol']}: {summary['n_train']} training and "
        f"{summary['n_test']} test images, {summary['n_classes']} classes"
    )
    rows = [
        {"head": f"{name} *" if name == summary["default_head"] else name}
        | _figures(head)
        | {"confidence": "calibrated" if head["calibrated"] else "uncalibrated"}
        | {"trained": head["trained"]}
        for name, head in (summary["heads"] | summary["kept_heads"]).items()
    ]
    yield from aligned(grid_of(rows))
    yield f"* the default head: {summary['default_head_reason']}"
    yield from _tagging_lines(summary)
    if summary["ships_every_label"]:
        yield "The model for predict and export has also learnt from the test images."
    if summary["not_fitted"]:
        yield f"Not fitted yet: {', '.join(summary['not_fitted'])}. See: pipeline status"
    yield from summary["warnings"]
    if summary["departures"]:
        yield "Differs from the paper:"
        yield from (f"  {departure}" for departure in summary["departures"])


def model_lines(summary: dict[str, Any]) -> Iterator[str]:
    """The `summary` of `evaluate --model`."""
    yield (
        f"{summary['dataset']}, {summary['protocol']}: {summary['n_test']} images, "
        f"{summary['n_classes']} classes"
    )
    if "top1" in summary:
        yield from aligned(grid_of([{"model": summary["model"]} | _figures(summary)]))
    yield from _tagging_lines(summary)
    if seen := summary["n_test_also_in_train"]:
        yield f"The model was trained on at least {seen} of these images, which flatters it."
    if unknown := summary["not_in_model"]:
        classes = ", ".join(f"{name} ({count})" for name, count in unknown.items())
        yield f"Not scored, as the model has no such class or tag: {classes}."
    if summary["unreadable"]:
        yield f"{len(summary['unreadable'])} file(s) or folder(s) are left out; --json lists them."


def _figures(head: dict[str, Any]) -> dict[str, str]:
    """The accuracies of `head` by heading. Those that it lacks are empty."""
    keys = {"top-1": "top1", "top-5": "top5", "mean class": "mean_class", "paper": "paper_top1"}
    found = {heading: head.get(key) for heading, key in keys.items()}
    found["held out"] = head.get("held_out", {}).get("top1")
    cells = {name: "" if figure is None else f"{figure:.2f}" for name, figure in found.items()}
    return {"top-1": "", "95% interval": _interval(head.get("top1_interval", ()))} | cells


def _tagging_lines(summary: dict[str, Any]) -> Iterator[str]:
    def shown(figure: float | None) -> str:
        return "-" if figure is None else f"{figure:.1f}"

    if unknown := summary.get("unknown"):
        right, classed, others = (shown(unknown[k]) for k in ("right", "of_a_class", "of_no_class"))
        count = unknown["n_of_no_class"]
        yield (
            f'With "unknown" as an answer, {right}% are right. It goes to {classed}% of the images '
            f"of a class{f', and {others}% of the {count} of none' if count else ''}."
        )
    if tags := summary.get("tags"):
        keys, each = ("precision", "recall", "f1", "ap"), tags["each"].items()
        rows = [[name, str(tag["yes"]), *(shown(tag[key]) for key in keys)] for name, tag in each]
        means = ["mean", "", "", "", shown(tags["macro_f1"]), shown(tags["map"])]
        yield from aligned([["tag", "yes", "precision", "recall", "F1", "AP"], *rows, means])


def _interval(ends: Sequence[float], form: str = ".1f") -> str:
    return " to ".join(format(end, form) for end in ends)


def comparison_lines(result: dict[str, Any]) -> Iterator[str]:
    """The `result` of `compare`."""
    rows = [
        [letter, f"{s['run']}:{s['head']}", f"{s['top1']:.2f}", _interval(s["top1_interval"])]
        for letter, s in (("A", result["a"]), ("B", result["b"]))
    ]
    yield from aligned([["", "head", "top-1", "95% interval"], *rows])
    yield (
        f"B - A: {result['difference']:+.2f} points, "
        f"95% interval {_interval(result['difference_interval'], '+.2f')}"
    )
    yield (
        f"Of {result['n_test']} test images, only A is right on {result['only_a_right']} and "
        f"only B on {result['only_b_right']}. McNemar's exact test: p = {result['p_value']:.2g}"
    )
    if result["p_value"] < 0.05:
        yield f"{'B' if result['difference'] > 0 else 'A'} is better, at the 5% level."
    else:
        yield "These test images do not show that either is better."
