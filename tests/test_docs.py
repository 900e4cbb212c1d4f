"""Pages that must keep up with the code."""

import doctest
import pkgutil
import re
import runpy
from pathlib import Path

import pipeline

DOCS = Path(__file__).parents[1] / "docs"
METHODS = (DOCS / "methods.md").read_text(encoding="utf-8")


def test_the_command_reference_is_up_to_date():
    expected = runpy.run_path(str(DOCS / "generate_commands.py"))["page"]()
    assert (DOCS / "commands.md").read_text(encoding="utf-8") == expected, "Run: make docs"


def test_all_code_that_the_methods_page_names_exists():
    names = [name for name in re.findall(r"`(\w+(?:\.\w+)+)`", METHODS) if ".toml" not in name]
    assert len(names) > 25
    for name in names:
        assert callable(pkgutil.resolve_name(f"pipeline.{name}")), name
    for file in re.findall(r"`([\w/]+\.py)`", METHODS):
        assert (DOCS.parent / file).is_file(), file


def test_the_methods_page_has_each_of_fosnets_equations_once():
    cells = re.findall(r"^\| Eq\. ([\d, ]+) \|", METHODS, re.M)
    assert [int(number) for cell in cells for number in cell.split(",")] == list(range(1, 14))


def test_each_exported_name_has_an_example_of_its_use():
    for name in pipeline.__all__:
        examples = doctest.DocTestParser().get_examples(getattr(pipeline, name).__doc__)
        source = "".join(example.source for example in examples)
        assert name.lower() in source.lower(), name
        compile(source, name, "exec")
