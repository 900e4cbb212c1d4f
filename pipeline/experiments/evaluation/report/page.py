"""The report as one HTML file that needs nothing else."""

import base64
import io
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from PIL import Image

from pipeline.experiments.evaluation.report import charts
from pipeline.experiments.evaluation.report.charts import Confusion
from pipeline.experiments.evaluation.report.content import (
    SHOWN_GROUPS,
    SHOWN_LABELS,
    SHOWN_MEMBERS,
    Content,
    HeadScores,
)

MARK = "scene-pipeline report"  # near the top of every report, so that --out can recognise one
LISTED_FILES = 100  # of each kind, so that a dataset full of copies cannot swell the file


def render(content: Content) -> bytes:
    """The page for `content`, as UTF-8."""
    environment = Environment(
        loader=PackageLoader("pipeline.experiments.evaluation.report", "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["data_url"] = _data_url
    page = environment.get_template("page.html").render(
        **vars(content),
        **(_test_views(content, content.answers) if content.answers else {}),
        mark=MARK,
        limit=LISTED_FILES,
        curves={name: list(charts.learning_curves(h)) for name, h in content.histories.items()},
        shown_labels=SHOWN_LABELS,
        shown_groups=SHOWN_GROUPS,
        shown_members=SHOWN_MEMBERS,
    )
    return page.encode(errors="replace")  # a file's name need not be UTF-8


def _test_views(content: Content, answers: HeadScores) -> dict[str, Any]:
    heads = content.summary["heads"].values()
    figures = [end for head in heads for end in head["top1_interval"]]
    figures += [head["paper_top1"] for head in heads if head["paper_top1"]]
    return {
        "accuracy_axis": charts.Axis.around(figures),
        "confusion": Confusion(answers),
        "confidence_charts": [charts.reliability(answers), charts.precision_by_coverage(answers)],
    }


def _data_url(thumbnail: Image.Image) -> str:
    bare = thumbnail.copy()
    bare.info.clear()  # a photo's metadata may name its owner or place
    bare.save(encoded := io.BytesIO(), "JPEG", quality=82)
    return f"data:image/jpeg;base64,{base64.b64encode(encoded.getvalue()).decode()}"
