"""`pipeline evaluate`: the accuracy of the heads fitted so far."""

from pipeline.data.duplicates import shared_with_test
from pipeline.evaluation.metrics import measure
from pipeline.evaluation.papers.departures import departures
from pipeline.evaluation.papers.figures import paper_figures
from pipeline.steps.dataset import current_split
from pipeline.steps.results import Results
from pipeline.store.artefacts import Info
from pipeline.store.run import Run


def evaluate(run: Run) -> Info:
    """What `evaluate --json` prints for `run`."""
    run.require_features()
    return summarise(Results(run, current_split(run)))


def summarise(results: Results) -> Info:
    """The figures of every fitted head in `results`, and the facts of its split."""
    run, split = results.run, results.split
    run.require_features()
    infos = {name: run.head_info(name) for name in run.fitted_heads()}
    if not infos:
        run.require_head(None)
    figures = paper_figures(run.recipe.paper, run.record.source)
    heads = {}
    for name, info in infos.items():
        scores = measure(results.log_probabilities(name), split.test.labels) if split.test else {}
        heads[name] = scores | {
            "paper_top1": figures.get(name),
            "calibrated": bool(info["held_out"]),
            "held_out": info["held_out"],
            "trained": info["trained"],
            "width": sum(info["widths"]),
        }
        heads[name] |= info["chosen"]
    return {
        "run": run.name,
        "dataset": split.dataset,
        "split": split.number,
        "protocol": split.protocol,
        "official": split.official,
        "recipe": run.record.request.recipe,
        "precision": run.record.precision,
        "n_classes": len(split.classes),
        "n_train": len(split.train) + len(split.val),
        "n_validation": len(split.val),
        "n_test": len(split.test),
        "n_test_also_in_train": len(shared_with_test(split)),
        "near_duplicates_checked": split.has_near_groups,
        "unreadable": dict(split.unreadable),
        "default_head": run.default_head(),
        "heads": heads,
        "not_fitted": [name for name in run.recipe.heads if name not in heads],
        "departures": departures(run.record, split, infos),
    }
