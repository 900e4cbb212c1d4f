"""Caffe's text files: parsing them, and a solver.prototxt as a recipe's solver table."""

import re
from pathlib import Path
from typing import Any

from google.protobuf import text_format

from pipeline.nets.caffe.schema import SOLVER_RULE, enum_name, message
from pipeline.runtime.errors import UserError

MAX_BYTES = 4_000_000  # the definition of ResNet-152 has 120 kB
_SOLVER_TYPES = {"SGD": "SGD", "Nesterov": "Nesterov", "NESTEROV": "Nesterov"}


def read_text(path: Path) -> str:
    """The content of the prototxt file at `path`."""
    if not path.is_file():
        raise UserError(f"There is no prototxt file {path}.")
    if path.stat().st_size > MAX_BYTES:
        raise UserError(f"{path} is over {MAX_BYTES // 10**6} MB: give Caffe's text file.")
    # Caffe reads bytes, so published files have comments in every encoding.
    text = path.read_text(encoding="utf-8-sig", errors="replace")
    if "\0" in text:
        raise UserError(f"{path} is not UTF-8 text: save it as UTF-8.")
    return text


def parse(text: str, kind: str, source: str) -> Any:
    """`text` as a message of this `kind`, "Net" or "Solver". `source` names it in errors."""
    parsed = message(kind)
    try:
        return text_format.Parse(text, parsed)
    except text_format.ParseError as error:
        cause = str(error).partition(" : ")[2] or str(error)
        if unknown := re.search(r'has no field named "(.*)"', cause):
            cause = f"{unknown[1]} is not supported"
        elif repeated := re.search(r'should not have multiple "(.*)" fields', cause):
            cause = f"{repeated[1]} is given twice"
        elif unknown := re.search(r'Enum type "\w+\.(\w+)_values" has no value \w+ (\S+)\.', cause):
            cause = f"{unknown[1]}: {unknown[2]} is not supported"
        place = f"{source}, line {error.GetLine()}" if error.GetLine() else source
        # The parser fills the message as it goes, so the last layer is the one at fault or before.
        layers = [*parsed.layer, *parsed.layers] if kind == "Net" else []
        if layers and layers[-1].name:
            place += f" (at the {layer_type(layers[-1])} layer {layers[-1].name!r})"
        cause = cause if len(cause) < 200 else f"{cause[:60]} ... {cause[-120:]}"
        raise UserError(f"{place}: {' '.join(cause.split()).rstrip('.')}.") from None


def layer_type(layer: Any) -> str:
    """The type of a `layer` in any of the three formats, as its file spells it."""
    return layer.type if isinstance(layer.type, str) else enum_name(layer, "type")


def read_solver(path: Path) -> dict[str, Any]:
    """The solver file at `path` as the keys of `Solver`, but for `batch_size`."""
    solver = parse(read_text(path), "Solver", str(path))
    kind = solver.type or enum_name(solver, "solver_type")
    if kind not in _SOLVER_TYPES:
        raise UserError(f"{path}: only SGD and Nesterov are supported, not {kind}.")
    if solver.regularization_type != "L2":
        raise UserError(f"{path}: {solver.regularization_type} decay is not supported: use L2.")
    keys = re.findall(r"(\w+):", SOLVER_RULE)
    table = {field.name: value for field, value in solver.ListFields() if field.name in keys}
    if table.get("clip_gradients", 0) < 0:  # Caffe's way to say "off"
        del table["clip_gradients"]
    return table | {"type": _SOLVER_TYPES[kind], "stepvalue": list(solver.stepvalue)}


def solver_net(path: Path) -> str:
    """The file of the net that the solver file at `path` trains, as it is written there."""
    solver = parse(read_text(path), "Solver", str(path))
    return solver.train_net or solver.net
