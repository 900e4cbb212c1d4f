"""Loading a plug-in's file, and the hash of its code. tests/test_plugins.py puts one to work."""

from pathlib import Path

import pytest

from pipeline.config.loading import load_recipe
from pipeline.config.registry import LOSSES, code_hash, load_plugin
from pipeline.runtime.errors import UserError

LOSS = """from pipeline import register_loss
@register_loss("mine")
def mine(outputs, labels, power: float = 1):
    return 1
"""


@pytest.fixture(autouse=True)
def loaded(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("mine.py").write_text(LOSS)
    load_plugin(Path("mine.py"))
    yield
    del LOSSES.entries["mine"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("x = 1\ndef (", "bad.py, line 2: SyntaxError"),
        ("\nimport absent_module", "bad.py, line 2: ModuleNotFoundError: No module named"),
        ("import json\ndef f():\n    json.loads('')\nf()", "bad.py, line 3: JSONDecodeError"),
        (LOSS.replace('("mine")', ""), "line 2: Give the loss a name"),
        (LOSS.replace('"mine"', '"scl"'), "scl is a built-in loss"),
        (LOSS, "mine.py has a loss mine already"),
    ],
    ids=["syntax", "import", "call", "no name", "built-in name", "taken name"],
)
def test_a_plugin_that_cannot_load_says_where(text, cause):
    Path("bad.py").write_text(text)
    with pytest.raises(UserError, match=cause):
        load_plugin(Path("bad.py"))


@pytest.mark.parametrize(
    ("old", "new", "power", "cause"),
    [
        (", labels, power: float = 1", "", "2", "a function of .outputs, labels"),
        ("power:", "weight:", "2", "rename it"),
        ("power:", "exponent:", "2", "mine.power: unknown key"),
        ("", "", "'2'", "mine.power: Input should be a valid number"),
    ],
)
def test_a_loss_is_checked_against_its_recipe(old, new, power, cause):
    Path("mine.py").write_text(LOSS.replace(old, new))
    load_plugin(Path("mine.py"))
    with pytest.raises(UserError, match=cause):
        load_recipe("gms2f", sets=[f"nets.scene.losses.mine.power={power}"])


def test_an_edit_counts_from_the_next_load_on():
    Path("mine.py").write_text(LOSS.replace("return 1", "return 2"))
    before = LOSSES.code_id("mine")
    load_plugin(Path("mine.py"))
    assert before == code_hash(LOSS, "mine") != LOSSES.code_id("mine")
    assert LOSSES["mine"](None, None) == 2


SOURCE = """
from math import sin
SCALE = 2
def helper(x):
    return sin(x)
def entry(x):
    return SCALE * helper(x)
"""


@pytest.mark.parametrize(
    ("old", "new", "counts"),
    [
        ("= 2", "= 3", True),
        ("sin(x)", "sin(-x)", True),
        ("math", "numpy", True),
        ("import sin", "import cos, sin\nfrom math import sin", False),
        ("SCALE = 2", "SCALE = (2)  # why\nclass Other: size = 1", False),
        ("def entry(x):", 'def entry(x):\n    """Words."""', False),
    ],
)
def test_the_hash_follows_what_an_entry_uses(old, new, counts):
    assert (code_hash(SOURCE.replace(old, new), "entry") != code_hash(SOURCE, "entry")) == counts
