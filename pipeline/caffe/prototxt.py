"""A Caffe solver.prototxt as a recipe's solver table."""

import re
from pathlib import Path
from typing import Any

from google.protobuf import text_format

from pipeline.caffe.schema import message_class
from pipeline.runtime.errors import UserError

_USED = {
    "double": "base_lr gamma power momentum weight_decay clip_gradients",
    "int32": "max_iter stepsize *stepvalue iter_size",
    "string": "lr_policy type regularization_type solver_type",
}
# These say where Caffe finds its net, and how it tests, logs and saves. The run decides all that.
_IGNORED = {
    "int64": "*test_iter test_interval display snapshot device_id random_seed average_loss",
    "string": "net train_net *test_net snapshot_prefix solver_mode snapshot_format *weights",
    "bool": "test_initialization test_compute_loss snapshot_after_train snapshot_diff debug_info "
    "layer_wise_reduce",
}
_BARE_ENUM = re.compile(r"\b(solver_mode|solver_type|snapshot_format)(\s*:\s*)(\w+)")


def read_solver(path: Path) -> dict[str, Any]:
    """The solver file at `path` as the keys of `Solver`, but for `batch_size`."""
    solver = _parse(path)
    kind = solver.type or solver.solver_type or "SGD"
    if kind not in ("SGD", "0") or solver.regularization_type not in ("", "L2"):
        raise UserError(f"{path}: of Caffe's solvers only SGD with L2 decay is implemented.")
    used = " ".join(_USED.values()).replace("*", "").split()
    table = {field.name: value for field, value in solver.ListFields() if field.name in used}
    for key in ("type", "solver_type", "regularization_type"):
        table.pop(key, None)
    if table.get("clip_gradients", 0) < 0:  # Caffe's way to say "off"
        del table["clip_gradients"]
    return table | {"stepvalue": list(solver.stepvalue)}


def _parse(path: Path) -> Any:
    typed = [
        (name, kind)
        for group in (_USED, _IGNORED)
        for kind, names in group.items()
        for name in names.split()
    ]
    fields = {name: (number, kind) for number, (name, kind) in enumerate(typed, 1)}
    try:
        text = _BARE_ENUM.sub(r'\1\2"\3"', path.read_text(encoding="utf-8-sig"))
        return text_format.Parse(text, message_class("Solver", {"Solver": fields})())
    except FileNotFoundError:
        raise UserError(f"There is no solver file {path}.") from None
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text: save it as UTF-8.") from None
    except text_format.ParseError as error:
        raise UserError(f"{path} is not a solver that can be used: {error}") from None
