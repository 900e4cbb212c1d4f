"""Imports point down the list in docs/architecture.md."""

import ast
from pathlib import Path

import pipeline

LAYERS = [
    {"__init__", "__main__", "cli", "estimators"},
    {"tagging"},
    {"experiments"},
    {"methods", "heads", "encoding", "nets", "datasets", "images", "training"}
    | {"store", "downloads", "config", "runtime"},
]
# The two products meet only where a run's model, or the labels behind it, is loaded.
MEETINGS = {"tagging/predictor.py", "tagging/review/start.py", "experiments/steps/report.py"}


def imports():
    """(file, its part of the package, a part that it imports), also within functions."""
    package = Path(pipeline.__file__).parent
    for path in package.rglob("*.py"):
        file = path.relative_to(package)
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("pipeline."):
                yield file.as_posix(), file.parts[0].removesuffix(".py"), node.module.split(".")[1]


def test_imports_point_down_and_the_products_meet_in_few_places():
    depth = {part: number for number, layer in enumerate(LAYERS) for part in layer}
    crossing = {
        file
        for file, own, other in imports()
        if depth[other] < depth[own] or {own, other} == {"tagging", "experiments"}
    }
    assert crossing <= MEETINGS


def test_encoding_knows_nothing_of_heads():
    assert not [file for file, own, other in imports() if (own, other) == ("encoding", "heads")]
