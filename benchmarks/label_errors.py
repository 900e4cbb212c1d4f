"""How many flipped labels the audit ranks first, beside cleanlab on frozen-fast's probabilities.

pip install cleanlab
python -m benchmarks.label_errors DATASET
"""

from collections import defaultdict
from dataclasses import replace

import click
import numpy as np

from pipeline.config.loading import load_recipe
from pipeline.datasets.sources import load_split
from pipeline.datasets.splitting import fold_numbers
from pipeline.encoding.extraction import Encoder
from pipeline.encoding.lazy_net import LazyNet
from pipeline.heads.base import resolve_head
from pipeline.heads.calibration import fit_temperature
from pipeline.heads.label_errors import audit_head, check_out_of_fold, find_problems
from pipeline.heads.table import FitData
from pipeline.tagging.photo_features import store_images

SHARE, SEEDS = 0.05, (11, 12, 13)


def flip(rows, n_classes, seed):
    """`rows` with `SHARE` of their labels changed to another class, and which those are."""
    rng, labels = np.random.default_rng(seed), rows.labels.copy()
    flipped = rng.choice(len(rows), round(SHARE * len(rows)), replace=False)
    labels[flipped] = (labels[flipped] + rng.integers(1, n_classes, len(flipped))) % n_classes
    return replace(rows, labels=labels), flipped


def audit_ranking(recipe_name, table, rows, classes):
    """The rows that `pipeline audit` lists as conflict or wrong-label, in its order."""
    recipe = load_recipe(recipe_name)
    found = find_problems(rows, check_out_of_fold(audit_head(recipe), table, rows, classes, recipe))
    return [*(row for group in found.conflicts for row in group), *found.wrong_labels]


def cleanlab_rankings(table, rows, classes):
    """cleanlab's rankings from the calibrated out-of-fold probabilities of frozen-fast's SVM."""
    from cleanlab.filter import find_label_issues
    from cleanlab.rank import get_label_quality_scores

    recipe, table = load_recipe("frozen-fast"), table.take(np.arange(len(rows)))
    table.labels = rows.labels
    folds = fold_numbers(rows, recipe.folds)
    data = FitData(table, table.take(np.arange(0)), folds, classes, 0, recipe)
    cls, settings = resolve_head(recipe.heads["dinov2"])
    scores = cls.cross_fit(settings, data)[1].double()
    probabilities = (scores / fit_temperature(scores, data.held_out_labels)[0]).softmax(1).numpy()
    given = rows.labels, probabilities
    return {
        "cleanlab, find_label_issues": find_label_issues(
            *given, return_indices_ranked_by="self_confidence", n_jobs=1
        ),
        "cleanlab, every row by label quality": get_label_quality_scores(*given).argsort(),
    }


def print_table(tables, rows, classes):
    """Print each method's means over `SEEDS`. `tables` has the features of `rows` by recipe."""
    results = defaultdict(list)
    for seed in SEEDS:
        noisy, flipped = flip(rows, len(classes), seed)
        rankings = {
            f"audit, {name}": audit_ranking(name, table, noisy, classes)
            for name, table in tables.items()
        }
        if "frozen-fast" in tables:
            rankings |= cleanlab_rankings(tables["frozen-fast"], noisy, classes)
        for method, ranking in rankings.items():
            hits, n = np.isin(ranking, flipped), len(flipped)
            results[method].append(
                [100 * hits[:n].sum() / n, 100 * hits[: 2 * n].sum() / n, len(hits)]
            )
    click.echo(f"| Method | In the first {n}, % | In the first {2 * n}, % | Rows listed |")
    click.echo("| --- | --- | --- | --- |")
    for method, values in results.items():
        first, second, listed = np.mean(values, axis=0)
        click.echo(f"| {method} | {first:.1f} | {second:.1f} | {listed:.0f} |")


@click.command(help=__doc__)
@click.argument("dataset")
def main(dataset):
    split = load_split(dataset)
    rows, tables = split.all_rows, {}
    for name in ("frozen-siglip", "frozen-fast"):
        recipe = load_recipe(name)
        nets = {
            net: Encoder.fastest(LazyNet.pretrained(spec, recipe.views.crop), recipe.views)
            for net, spec in recipe.nets.items()
        }
        stored = store_images(nets, list(map(str, split.files(rows))))
        if stored.errors:
            raise click.ClickException(f"{len(stored.errors)} image(s) could not be read.")
        tables[name] = stored.table.take(stored.rows)
    print_table(tables, rows, split.classes)


if __name__ == "__main__":
    main()
