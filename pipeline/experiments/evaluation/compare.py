"""Whether one head or run is better than others, judged image by image, and that as a table."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from pipeline.experiments.dataset import current_split
from pipeline.experiments.evaluation.paired import Outcome, paired_test
from pipeline.experiments.evaluation.printout import Printout, grid_of, mean_and_sd, plus_minus
from pipeline.experiments.record import flattened
from pipeline.experiments.results import Results
from pipeline.experiments.run import Run
from pipeline.experiments.workspace import Workspace
from pipeline.heads.metrics import wilson_interval
from pipeline.runtime.errors import UserError
from pipeline.store.artefacts import Info
from pipeline.store.hashes import as_image_hashes

MOST_SETTING_COLUMNS = 4  # more would not fit a page, so they get a line each


@dataclass(frozen=True)
class _Scored:
    run: Run
    head: str
    settings: Info
    outcome: Outcome

    def summary(self) -> Info:
        right, total = int(self.outcome.correct.sum()), len(self.outcome.correct)
        return {
            "run": self.run.name,
            "head": self.head,
            "split": self.run.record.request.split,
            "seed": self.outcome.seed,
            "top1": 100 * right / total,
            "top1_interval": wilson_interval(right, total),
        }

    def repeats(self, other: "_Scored") -> bool:
        """Whether this is the experiment of `other` again, on another split or seed."""
        ours, theirs = self.run.record, other.run.record
        if self.settings != other.settings:
            return False
        if ours.request.split != theirs.request.split:
            return True
        return ours.fingerprint == theirs.fingerprint and ours.request.seed != theirs.request.seed


def is_pattern(text: str) -> bool:
    """Whether `text` has a shell's wildcards."""
    return any(character in text for character in "*?[")


def compare(first: str, second: str, run_name: str | None = None) -> Info:
    """Two heads' accuracies on one test set, their difference, its interval and McNemar's p.

    Args:
        first, second: each is HEAD, RUN or RUN:HEAD. The difference is second minus first.
        run_name: the run of a bare HEAD; by default the current run.
    """
    scored = [_score(*side) for text in (first, second) for side in _resolve(text, run_name)]
    a, b = (each.outcome for each in scored)
    if a.images != b.images:
        raise UserError(
            f"Runs {scored[0].run.name} and {scored[1].run.name} have different test sets "
            f"({len(a.images)} and {len(b.images)} images, "
            f"{len(set(a.images) & set(b.images))} in common): compare runs of one dataset and "
            "split, or add --format text for a table."
        )
    test = paired_test([a], [b])
    assert test is not None
    return {
        "a": scored[0].summary(),
        "b": scored[1].summary(),
        "n_test": len(a.images),
        "only_a_right": int((a.correct & ~b.correct).sum()),
        "only_b_right": int((b.correct & ~a.correct).sum()),
        **{key: test[key] for key in ("difference", "difference_interval", "p_value")},
    }


def compare_many(texts: Sequence[str], run_name: str | None = None) -> Info:
    """A row for each variant, over its seeds and splits, with paired tests against the first.

    Args:
        texts: each is HEAD, RUN or RUN:HEAD, and may have wildcards.
        run_name: the run of a bare HEAD; by default the current run.
    """
    sides = [side for text in texts for side in _resolve(text, run_name)]
    distinct = {(run.name, run.require_head(head)): (run, head) for run, head in sides}
    variants: list[list[_Scored]] = []
    for scored in (_score(*side) for side in distinct.values()):
        same = next((each for each in variants if all(map(scored.repeats, each))), None)
        if same:
            same.append(scored)
        else:
            variants.append([scored])
    keys = differing([variant[0].settings for variant in variants])
    return {"settings": keys, "rows": [_row(variant, variants[0], keys) for variant in variants]}


def _row(variant: list[_Scored], first: list[_Scored], keys: list[str]) -> Info:
    runs = [scored.summary() for scored in variant]
    top1, sd = mean_and_sd([run["top1"] for run in runs])
    outcomes = ([scored.outcome for scored in side] for side in (first, variant))
    return {
        "settings": {key: variant[0].settings.get(key) for key in keys},
        "runs": runs,
        "top1": top1,
        "top1_sd": sd,
        "against_first": None if variant is first else paired_test(*outcomes),
    }


def _resolve(text: str, run_name: str | None) -> list[tuple[Run, str | None]]:
    """The runs and heads that `text` names. None stands for a run's default head."""
    workspace, (name, colon, head) = Workspace(), text.partition(":")
    runs = [run for run in workspace.runs() if fnmatchcase(run.name, name)]
    if colon and not runs:
        raise UserError(f"There is no run {name} in {workspace.folder}. See: pipeline status")
    if runs:
        return [(run, each or None) for run in runs for each in _heads(run, head) or [head]]
    run = workspace.open(run_name)
    if not (heads := _heads(run, text)):
        raise UserError(
            f"{text} is neither a run (see: pipeline status) nor a head of {run.name}: "
            f"{', '.join(_heads(run, '*'))}."
        )
    return [(run, each) for each in heads]


def _heads(run: Run, pattern: str) -> list[str]:
    return [head for head in (*run.recipe.heads, *run.kept_heads()) if fnmatchcase(head, pattern)]


def _score(run: Run, named: str | None) -> _Scored:
    head, split = run.require_head(named), current_split(run).with_classes_only()
    if not (test := split.test):
        raise UserError(f"Run {run.name} has no test images: give its dataset a test part.")
    correct = Results(run, split).log_probabilities(head).argmax(1) == test.labels
    names = [split.classes[label] for label in test.labels]
    images = list(zip(as_image_hashes(test.hashes).tolist(), names, strict=True))
    order = sorted(range(len(images)), key=images.__getitem__)
    outcome = Outcome([images[row] for row in order], correct[order], run.record.request.seed)
    # Seeds of one recipe may choose different default heads, and are still one variant.
    candidates = [each for each in run.fitted_heads() if each in run.recipe.candidates]
    heads = candidates if named is None and head in candidates else [head]
    return _Scored(run, head, {"dataset": split.dataset} | settings_of(run, heads), outcome)


def settings_of(run: Run, heads: Sequence[str]) -> Info:
    """The settings that shape the `heads` of `run`, by --set's keys, without seed and split."""
    recipe, record = run.recipe, run.record
    table = recipe.model_dump(mode="json")
    used = {key: table[key] for key in ("end_to_end", "folds", "validation", "views")}
    used["precision"] = record.precision
    used["nets"] = {
        net: _net_settings(run, net)
        for head in heads
        for net in (*run.head_spec(head).nets, *recipe.joint_nets)
    }
    # As fitted, which `svm --cost` can make other than the recipe says.
    used["heads"] = {head: run.head_info(head)["spec"] for head in heads}
    if recipe.end_to_end:
        used["joint_solver"] = table["joint_solver"]
    if recipe.end_to_end or any(run.head_record(head).shared_settings for head in heads):
        used["fusion"] = table["fusion"]
    return dict(flattened(used))


def differing(rows: Sequence[Info]) -> list[str]:
    """The keys whose values differ among `rows`, which are from `settings_of`.

    A net or head that only some rows have is compared among those. Its arch tells the rows apart.
    """
    parts = [set(map(_part, row)) for row in rows]

    def differs(key: str) -> bool:
        values = [
            row.get(key)
            for row, own in zip(rows, parts, strict=True)
            if _part(key) in own or key.endswith(".arch")
        ]
        return any(value != values[0] for value in values)

    return list(filter(differs, dict.fromkeys(key for row in rows for key in row)))


def _part(key: str) -> str:
    first, *rest = key.split(".")
    return f"{first}.{rest[0]}" if first in ("nets", "heads") else first


def _net_settings(run: Run, net: str) -> Info:
    spec = run.recipe.nets[net]
    return spec.model_dump(mode="json") | {
        "arch": spec.arch_name,
        "weights": _weights(run, net),
        "int8": run.record.nets[net].int8,
        # A multiplier of 1 is the same as none.
        "param": {name: rule.stated() for name, rule in spec.param.items()},
    }


def _weights(run: Run, net: str) -> str:
    record = run.record.nets[net]
    if record.weights == f"hf:timm/{run.recipe.nets[net].arch}":
        return "published"  # the arch says which
    if record.published or not record.weights_hash:
        return record.weights
    return f"{record.weights} ({record.weights_hash[:6]})"  # files of one name may differ


# The result as a table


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


def _head_names(row: Info) -> str:
    return ", ".join(dict.fromkeys(run["head"] for run in row["runs"]))


def _cells(number: int, row: Info, columns: dict[str, str]) -> dict[str, str]:
    test = row["against_first"] or {}
    interval = test.get("difference_interval", ())
    return {
        "head": f"{number}: {_head_names(row)}",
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
        "head": _head_names(row),
        **{key: _text(x) if isinstance(x, list) else x for key, x in row["settings"].items()},
        "runs": len(row["runs"]),
        **{key: value and round(value, 3) for key, value in figures.items()},
        **{key: test.get(key) for key in ("p_value", "p_value_runs")},
        "run_names": " ".join(run["run"] for run in row["runs"]),
    }
