"""`pipeline evaluate`: the accuracy of the heads fitted so far."""

from pipeline.datasets.duplicates import shared_with_test
from pipeline.experiments.dataset import current_split
from pipeline.experiments.evaluation.caveats import caveats
from pipeline.experiments.evaluation.departures import departures
from pipeline.experiments.evaluation.papers import paper_figures
from pipeline.experiments.results import Results
from pipeline.experiments.run import Run
from pipeline.heads.classifier import SHIPPED, load_classifier
from pipeline.heads.metrics import measure, measure_tagging
from pipeline.store.artefacts import Info


def evaluate(run: Run) -> Info:
    """What `evaluate --json` prints for `run`."""
    run.require_features()
    results = Results(run, current_split(run))
    summary = summarise(results)
    for name in summary["heads"]:
        results.note_top1(name)
    standing = [run.head_info(name) for name in summary["heads"]]
    kept = {name: run.head_info(name) for name in run.kept_heads()}
    others = {n: _figures(results, n, info) for n, info in kept.items() if info not in standing}
    return summary | {"kept_heads": others}


def _figures(results: Results, head: str, info: Info, paper_top1: float | None = None) -> Info:
    test = results.split.test
    scores = measure(results.log_probabilities(head), test.labels) if test else {}
    facts = {
        "paper_top1": paper_top1,
        "calibrated": info.get("calibrated", bool(info["held_out"])),
        "held_out": info["held_out"],
        "trained": info["trained"],
        "width": sum(info["widths"]),
    }
    return scores | facts | info["chosen"]


def _why_default(run: Run, infos: dict[str, Info]) -> str:
    """Why the default head of `run` is that, given the fitted heads' `infos`."""
    head, candidates = run.default_head(), run.recipe.candidates
    if head not in candidates:
        return f"it stands in until {candidates[0]} is fitted"
    if len(fitted := infos.keys() & candidates) == 1:
        return "the recipe names it" if len(candidates) == 1 else "no other candidate is fitted"
    if all(infos[name]["held_out"] for name in fitted):
        return "chosen by its log loss on held-out training images"
    return "the first listed, as no images were held out to compare the heads on"


def summarise(results: Results) -> Info:
    """The figures of every fitted head in `results`, and the facts of its split."""
    run, split = results.run, results.split
    infos = {name: run.head_info(name) for name in run.fitted_heads()}
    if not infos:
        run.require_head(None)
    figures = paper_figures(run.recipe.paper, run.record.source)
    heads = {name: _figures(results, name, info, figures.get(name)) for name, info in infos.items()}
    whole, classifier = results.whole, load_classifier(run.head_path(run.default_head()))
    tagging = {}
    if classifier.info.get("is_tagger"):
        outputs = results.table_of(whole.test).arrays(classifier.outputs, classifier.inputs)
        tagging = measure_tagging(outputs, whole.test, classifier.info["tags"])
    return tagging | {
        "run": run.name,
        "dataset": split.dataset,
        "split": split.number,
        "protocol": split.protocol,
        "official": split.official,
        "recipe": run.record.request.recipe,
        "precision": run.record.precision,
        "int8": [name for name, net in run.record.nets.items() if net.int8],
        "n_classes": len(split.classes),
        "n_train": len(whole.train) + len(whole.val),
        "n_validation": len(whole.val),
        "n_test": len(whole.test),
        "n_test_also_in_train": len(shared_with_test(whole)),
        "near_duplicates_checked": split.has_near_groups,
        "unreadable": dict(split.unreadable),
        "default_head": run.default_head(),
        "default_head_reason": _why_default(run, infos),
        "warnings": list(caveats(whole)),
        "heads": heads,
        "ships_every_label": SHIPPED in classifier.info,
        "not_fitted": [name for name in run.recipe.heads if name not in heads],
        "departures": departures(run.record, split, infos),
    }
