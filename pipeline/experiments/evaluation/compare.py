"""Whether one head or run is better than others, judged image by image."""

from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from pipeline.experiments.dataset import current_split
from pipeline.experiments.evaluation.paired import Outcome, paired_test
from pipeline.experiments.evaluation.printout import mean_and_sd
from pipeline.experiments.record import flattened
from pipeline.experiments.results import Results
from pipeline.experiments.run import Run
from pipeline.experiments.workspace import Workspace
from pipeline.heads.metrics import wilson_interval
from pipeline.runtime.errors import UserError
from pipeline.store.artefacts import Info
from pipeline.store.hashes import as_image_hashes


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
        """Whether this repeats `other`: equal settings, and another split or only another seed."""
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
    head, split = run.require_head(named), current_split(run)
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
