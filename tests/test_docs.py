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


def test_every_link_leads_to_a_file_and_a_heading():
    def prose(page):
        return re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.S)

    def anchors(page):
        headings = re.findall(r"^#+ (.*)", prose(page), re.M)
        return {re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings}

    broken = []
    for page in [*DOCS.glob("*.md"), *DOCS.parent.glob("*.md"), DOCS.parent / "features/README.md"]:
        for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
            target = page.parent / file if file else page
            if not target.is_file() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {file}#{anchor}")
    assert not broken


def test_the_readme_lists_every_page():
    readme = (DOCS.parent / "README.md").read_text(encoding="utf-8")
    assert not [page.name for page in DOCS.glob("*.md") if f"(docs/{page.name})" not in readme]
