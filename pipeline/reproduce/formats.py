"""A filled table as text, Markdown, CSV or LaTeX."""

import re
from collections.abc import Iterator, Sequence

from pipeline.data.sources import dataset_name
from pipeline.evaluation.papers.figures import Entry
from pipeline.reproduce.aggregate import Cell, FilledTable
from pipeline.reproduce.layout import Block
from pipeline.store.spreadsheets import csv_line

NOT_RUN = "not run"
DEPARTURES = "Differs from the paper:"
_LATEX = {character: f"\\{character}" for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",
    "]": "{]}",
    "±": r"$\pm$",
    "\n": " ",
}
_CSV_COLUMNS = (
    "block,method,head,paper_dataset,paper_top1,paper_top5,dataset,status,runs,top1,top1_sd,"
    "top1_low,top1_high,top5,top5_sd,gap,departures"
)


def _ours(cell: Cell, key: str) -> str:
    mean, spread = cell.mean(key), cell.spread(key)
    if mean is None:
        return NOT_RUN
    return f"{mean:.2f}" if spread is None else f"{mean:.2f} ± {spread:.2f}"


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


def _grids(table: FilledTable) -> Iterator[tuple[str, list[Sequence[str]]]]:
    """Each block's title, and its header and rows without the columns that are empty."""
    entries = [e for _, cells in table.blocks for cell in cells for e in cell.row.paper.values()]
    with_top5 = all(entry.top5 for entry in entries)
    for block, cells in table.blocks:
        rows = [_columns(block, cell, with_top5) for cell in cells]
        header = [name for name in rows[0] if any(row[name] for row in rows)]
        yield block.title, [header, *([row[name] for name in header] for row in rows)]


def text(table: FilledTable) -> Iterator[str]:
    """The lines of `table` in aligned columns."""
    yield table.title
    for title, grid in _grids(table):
        yield f"\n{title}"
        widths = [max(map(len, column)) for column in zip(*grid, strict=True)]
        for label, *figures in grid:
            yield "  ".join([label.ljust(widths[0]), *map(str.rjust, figures, widths[1:])]).rstrip()
    yield from ("", *table.notes)
    if table.departures:
        yield from (DEPARTURES, *(f"  {line}" for line in table.departures))


def markdown(table: FilledTable) -> Iterator[str]:
    """The lines of `table` as Markdown."""

    def plain(words: str) -> str:
        return re.sub(r"([\\`*_\[\]<>|&~$])", r"\\\1", words).replace("\n", " ")

    yield f"### {plain(table.title)}"
    for title, grid in _grids(table):
        header, *rows = (f"| {' | '.join(map(plain, row))} |" for row in grid)
        rule = "| --- |" + " ---: |" * (len(grid[0]) - 1)
        yield from (f"\n**{plain(title)}**\n", header, rule, *rows)
    yield "\n" + plain(" ".join(table.notes))
    if table.departures:
        yield from (f"\n{DEPARTURES}\n", *(f"- {plain(line)}" for line in table.departures))


def latex(table: FilledTable) -> Iterator[str]:
    """The lines of `table` as LaTeX that needs no package."""

    def plain(words: str) -> str:
        return words.translate(str.maketrans(_LATEX))

    def stacked(heading: str) -> str:
        words = map(plain, re.split(r" |(?<=\w{4}-)", heading))
        return r"\shortstack[r]{" + r"\\".join(words) + "}"

    yield rf"\paragraph{{{plain(table.title)}}} {plain(' '.join(table.notes))}"
    for title, grid in _grids(table):
        cells = [map(stacked, grid[0]), *(map(plain, row) for row in grid[1:])]
        header, *rows = (" & ".join(row) + r" \\" for row in cells)
        yield f"\n\\medskip\\noindent\\textbf{{{plain(title)}}}\n"
        yield r"\noindent{\scriptsize\setlength{\tabcolsep}{2.5pt}%"  # ten columns on a page
        yield rf"\begin{{tabular}}{{p{{0.24\linewidth}}{'r' * (len(grid[0]) - 1)}}}"
        yield from (r"\hline", header, r"\hline", *rows, r"\hline", r"\end{tabular}}")
    if table.departures:
        items = (rf"\item {plain(line)}" for line in table.departures)
        yield from (f"\n{DEPARTURES}", r"\begin{itemize}", *items, r"\end{itemize}")


def csv(table: FilledTable) -> Iterator[str]:
    """One line for each row of `table` and value of the paper's, with numbers as numbers."""
    yield _CSV_COLUMNS
    for block, cells in table.blocks:
        for cell in cells:
            for dataset in cell.row.paper or [""]:
                line = [*_csv_cells(block, cell, dataset), " | ".join(table.departures)]
                yield csv_line(line).removesuffix("\n")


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


FORMATS = {"text": text, "markdown": markdown, "csv": csv, "latex": latex}
