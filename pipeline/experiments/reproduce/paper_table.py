"""A paper's table with our results, laid out for printing."""

from collections.abc import Iterator

from pipeline.datasets.sources import dataset_name
from pipeline.experiments.evaluation.papers import Entry
from pipeline.experiments.evaluation.printout import Grid, Printout, grid_of, mean_and_spread
from pipeline.experiments.reproduce.aggregate import Cell, FilledTable
from pipeline.experiments.reproduce.layout import Block

NOT_RUN = "not run"
_CSV_COLUMNS = (
    "block,method,head,paper_dataset,paper_top1,paper_top5,dataset,status,runs,top1,top1_sd,"
    "top1_low,top1_high,top5,top5_sd,gap,departures"
)


def paper_table(table: FilledTable) -> Printout:
    """`table` in cells of text. Its CSV has a line for each row and value of the paper's."""
    csv_rows = [
        [*_csv_cells(block, cell, dataset), " | ".join(table.departures)]
        for block, cells in table.blocks
        for cell in cells
        for dataset in cell.row.paper or [""]
    ]
    return Printout(
        table.title,
        list(_grids(table)),
        table.notes,
        "Differs from the paper:",
        table.departures,
        [_CSV_COLUMNS.split(","), *csv_rows],
    )


def _ours(cell: Cell, key: str) -> str:
    mean = cell.mean(key)
    return NOT_RUN if mean is None else mean_and_spread(mean, cell.spread(key))


def _theirs(entry: Entry, figure: float | None) -> str:
    return f"{figure:.3f}" if entry.backbone else f"{figure:.2f}"  # the digits that they print


def _columns(block: Block, cell: Cell, with_top5: bool) -> dict[str, str]:
    row, ours, gap = cell.row, dataset_name(block.dataset), cell.gap(block.dataset)
    columns = {"method": row.label}
    columns |= {f"paper top-1 ({name})": _theirs(e, e.top1) for name, e in row.paper.items()}
    columns[f"ours top-1 ({ours})"] = _ours(cell, "top1")
    columns["95% interval"] = "{:.1f} to {:.1f}".format(*cell.interval) if cell.interval else ""
    columns["gap"] = "" if gap is None else f"{gap:+.2f}"
    if with_top5:
        columns |= {f"paper top-5 ({name})": _theirs(e, e.top5) for name, e in row.paper.items()}
        columns[f"ours top-5 ({ours})"] = _ours(cell, "top5")
    columns["runs"] = f"{len(cell.scores)} of {len(row.requests)}" if row.requests else ""
    return columns


def _grids(table: FilledTable) -> Iterator[tuple[str, Grid]]:
    entries = [e for _, cells in table.blocks for cell in cells for e in cell.row.paper.values()]
    with_top5 = all(entry.top5 for entry in entries)
    for block, cells in table.blocks:
        yield block.title, grid_of([_columns(block, cell, with_top5) for cell in cells])


def _csv_cells(block: Block, cell: Cell, paper_dataset: str) -> list[object]:
    entry = cell.row.paper.get(paper_dataset)
    figures = [cell.mean("top1"), cell.spread("top1"), *(cell.interval or (None, None))]
    figures += [cell.mean("top5"), cell.spread("top5"), cell.gap(block.dataset)]
    return [
        *(block.title, cell.row.label, cell.row.head, paper_dataset),
        *((entry.top1, entry.top5) if entry else (None, None)),
        *(dataset_name(block.dataset), "done" if cell.is_complete else NOT_RUN, len(cell.scores)),
        *(None if figure is None else round(figure, 3) for figure in figures),
    ]
