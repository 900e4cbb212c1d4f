"""The report as one HTML file that needs nothing else."""

import base64
import io
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from PIL import Image

from pipeline.experiments.evaluation.report import charts
from pipeline.experiments.evaluation.report.content import (
    HeadScores,
    shareable,
)
from pipeline.store.artefacts import Info

MARK = "scene-pipeline report"  # near the top of every report, so that --out can recognise one


def render(summary: Info, answers: HeadScores | None, histories: Info, **sections: Any) -> bytes:
    """The page, as UTF-8.

    Args:
        summary: what `evaluate --json` prints.
        answers: the default head's scores, or None if there are no test images.
        histories: the training log of each fine-tuned net, by title.
        sections: the other values that page.html lists at its top.
    """
    environment = Environment(
        loader=PackageLoader("pipeline.experiments.evaluation.report", "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(data_url=_data_url, shareable=shareable)
    if answers:
        heads = summary["heads"].values()
        figures = [end for head in heads for end in (*head["top1_interval"], head["paper_top1"])]
        sections |= {
            "accuracy_axis": charts.Axis.around([x for x in figures if x is not None]),
            "confusion": charts.Confusion(answers),
            "confidence": [charts.reliability(answers), charts.precision_by_coverage(answers)],
        }
    curves = {name: list(charts.learning_curves(history)) for name, history in histories.items()}
    template = environment.get_template("page.html")
    page = template.render(sections, summary=summary, answers=answers, curves=curves, mark=MARK)
    return page.encode(errors="replace")  # a file's name need not be UTF-8


def _data_url(thumbnail: Image.Image) -> str:
    bare = thumbnail.copy()
    bare.info.clear()  # a photo's metadata may name its owner or place
    bare.save(encoded := io.BytesIO(), "JPEG", quality=82)
    return f"data:image/jpeg;base64,{base64.b64encode(encoded.getvalue()).decode()}"
