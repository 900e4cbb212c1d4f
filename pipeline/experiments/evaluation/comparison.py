"""The result of `compare` on any number of runs, as a table to print."""

from collections.abc import Iterator, Sequence
from typing import Any

from pipeline.experiments.evaluation.printout import Printout, grid_of, plus_minus
from pipeline.store.artefacts import Info

MOST_SETTING_COLUMNS = 4  # more would not fit a page, so they get a line each


def comparison_table(result: Info) -> Printout:
    """The `result` of `compare_many` as a table, with rows numbered from 1."""
    rows, keys = result["rows"], result["settings"]
    names = {key: _short_name(key, keys) for key in keys}
    columns = names if len(keys) <= MOST_SETTING_COLUMNS else {}
    cells = [_cells(number, row, columns) for number, row in enumerate(rows, 1)]
    grids = [("Top-1 in per cent", grid_of(cells))]
    if keys and not columns:
        header = ["setting", *(str(number) for number in range(1, len(rows) + 1))]
        lines = ([key, *(_text(row["settings"][key]) for row in rows)] for key in keys)
        grids.append(("Settings that differ", [header, *lines]))
    members = [", ".join(run["run"] for run in row["runs"]) for row in rows]
    runs = [f"{number}: {each}" for number, each in enumerate(members, 1)]
    if len(set(members)) == 1:
        runs = members[:1]
    records = [_record(number, row) for number, row in enumerate(rows, 1)]
    return Printout("Comparison", grids, list(_notes(rows)), "Runs:", runs, records)


def _short_name(key: str, keys: Sequence[str]) -> str:
    """The shortest ending of `key` that no other of `keys` has."""
    parts = key.split(".")
    endings = (".".join(parts[start:]) for start in reversed(range(len(parts))))
    others = [f".{other}" for other in keys if other != key]
    return next((e for e in endings if not any(o.endswith(f".{e}") for o in others)), key)


def _text(value: Any) -> str:
    if isinstance(value, list):
        return ", ".join(map(_text, value)) or "-"
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float):
        return f"{value:.12g}"
    return "-" if value is None else str(value)


def _heads(row: Info) -> str:
    return ", ".join(dict.fromkeys(run["head"] for run in row["runs"]))


def _cells(number: int, row: Info, columns: dict[str, str]) -> dict[str, str]:
    test = row["against_first"] or {}
    interval = test.get("difference_interval", ())
    return {
        "head": f"{number}: {_heads(row)}",
        **{name: _text(row["settings"][key]) for key, name in columns.items()},
        "runs": str(len(row["runs"])),
        "top-1": plus_minus(row["top1"], row["top1_sd"]),
        "difference": f"{test['difference']:+.2f}" if test else "",
        "95% interval": " to ".join(f"{end:+.2f}" for end in interval),
        "p (images)": f"{test['p_value']:.2g}" if test else "",
        "p (runs)": "" if test.get("p_value_runs") is None else f"{test['p_value_runs']:.2g}",
    }


def _notes(rows: list[Info]) -> Iterator[str]:
    if any(len(row["runs"]) > 1 for row in rows):
        yield "Top-1 is the mean ± the standard deviation over seeds and splits."
    tests = [row["against_first"] for row in rows if row["against_first"]]
    if tests:
        yield "Each difference is from row 1. p (images) and the interval cover the test images."
    if any(test["p_value_runs"] is not None for test in tests):
        yield "p (runs) covers training: it pairs the runs of one split and seed."
    for number, row in enumerate(rows[1:], 2):
        splits = {run["split"] for side in (rows[0], row) for run in side["runs"]}
        if not (test := row["against_first"]):
            yield f"Row {number} has other test images than row 1, so it is not tested."
        elif test["test_sets"] < len(splits):
            yield f"Row {number} is tested on the {test['test_sets']} split(s) that row 1 has too."


def _record(number: int, row: Info) -> Info:
    test = row["against_first"] or {}
    figures = {key: (row | test).get(key) for key in ("top1", "top1_sd", "difference")}
    interval = test.get("difference_interval", (None, None))
    figures["difference_low"], figures["difference_high"] = interval
    return {
        "row": number,
        "head": _heads(row),
        **{key: _text(x) if isinstance(x, list) else x for key, x in row["settings"].items()},
        "runs": len(row["runs"]),
        **{key: value and round(value, 3) for key, value in figures.items()},
        **{key: test.get(key) for key in ("p_value", "p_value_runs")},
        "run_names": " ".join(run["run"] for run in row["runs"]),
    }
