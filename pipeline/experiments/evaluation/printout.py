"""A table of results as text, Markdown, CSV or LaTeX."""

import re
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from pipeline.datasets.spreadsheets import csv_line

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
Grid = Sequence[Sequence[str]]  # a header, then rows


@dataclass(frozen=True)
class Printout:
    """What is printed, in any format.

    Attributes:
        title: the heading.
        grids: each block's title and cells.
        notes: sentences below the blocks.
        list_title, items: a list below the notes.
        records: the CSV's rows, each by column, with numbers as numbers.
    """

    title: str
    grids: Sequence[tuple[str, Grid]]
    notes: Sequence[str]
    list_title: str
    items: Sequence[str]
    records: Sequence[dict[str, object]]


def grid_of(rows: Sequence[dict[str, str]]) -> Grid:
    """`rows`, each with its cells by heading, without the columns that are empty."""
    header = [name for name in rows[0] if any(row[name] for row in rows)]
    return [header, *([row[name] for name in header] for row in rows)]


def mean_and_sd(values: Sequence[float]) -> tuple[float, float | None]:
    """The mean of `values`, and their standard deviation if there are several."""
    return statistics.fmean(values), statistics.stdev(values) if len(values) > 1 else None


def plus_minus(mean: float, sd: float | None) -> str:
    """Such as "91.20 ± 0.31", or the `mean` alone if there is no `sd`."""
    return f"{mean:.2f}" if sd is None else f"{mean:.2f} ± {sd:.2f}"


def text(table: Printout) -> Iterator[str]:
    """The lines of `table` in aligned columns."""
    yield table.title
    for title, grid in table.grids:
        yield f"\n{title}"
        widths = [max(map(len, column)) for column in zip(*grid, strict=True)]
        for label, *figures in grid:
            yield "  ".join([label.ljust(widths[0]), *map(str.rjust, figures, widths[1:])]).rstrip()
    yield from ("", *table.notes)
    if table.items:
        yield from (table.list_title, *(f"  {line}" for line in table.items))


def markdown(table: Printout) -> Iterator[str]:
    """The lines of `table` as Markdown."""

    def plain(words: str) -> str:
        return re.sub(r"([\\`*_\[\]<>|&~$])", r"\\\1", words).replace("\n", " ")

    yield f"### {plain(table.title)}"
    for title, grid in table.grids:
        header, *rows = (f"| {' | '.join(map(plain, row))} |" for row in grid)
        rule = "| --- |" + " ---: |" * (len(grid[0]) - 1)
        yield from (f"\n**{plain(title)}**\n", header, rule, *rows)
    yield "\n" + plain(" ".join(table.notes))
    if table.items:
        yield from (f"\n{table.list_title}\n", *(f"- {plain(line)}" for line in table.items))


def latex(table: Printout) -> Iterator[str]:
    """The lines of `table` as LaTeX that needs no package."""

    def plain(words: str) -> str:
        return words.translate(str.maketrans(_LATEX))

    def stacked(heading: str) -> str:
        words = map(plain, re.split(r" |(?<=\w{4}-)", heading))
        return r"\shortstack[r]{" + r"\\".join(words) + "}"

    yield rf"\paragraph{{{plain(table.title)}}} {plain(' '.join(table.notes))}"
    for title, grid in table.grids:
        cells = [map(stacked, grid[0]), *(map(plain, row) for row in grid[1:])]
        header, *rows = (" & ".join(row) + r" \\" for row in cells)
        yield f"\n\\medskip\\noindent\\textbf{{{plain(title)}}}\n"
        yield r"\noindent{\scriptsize\setlength{\tabcolsep}{2.5pt}%"  # ten columns on a page
        yield rf"\begin{{tabular}}{{p{{0.24\linewidth}}{'r' * (len(grid[0]) - 1)}}}"
        yield from (r"\hline", header, r"\hline", *rows, r"\hline", r"\end{tabular}}")
    if table.items:
        items = (rf"\item {plain(line)}" for line in table.items)
        yield from (f"\n{table.list_title}", r"\begin{itemize}", *items, r"\end{itemize}")


def csv(table: Printout) -> Iterator[str]:
    """The lines of `table` as CSV."""
    rows = [table.records[0], *(record.values() for record in table.records)]
    return (csv_line(list(row)).removesuffix("\n") for row in rows)


FORMATS = {"text": text, "markdown": markdown, "csv": csv, "latex": latex}
