"""Heads, losses and backbones by name. The built-in ones and a plug-in's register alike.

Only the modules listed here, and the files given to `load_plugin`, are ever imported. A name in
a recipe or a stored file is only looked up.
"""

import ast
import hashlib
import inspect
import sys
from collections.abc import Callable, Iterator
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from typing import Any, TypeVar

from pipeline.runtime.errors import UserError

Entry = TypeVar("Entry", bound=Callable[..., Any])


class Registry:
    """A table of classes or functions by name.

    Args:
        what: "head", "loss" or "backbone", for messages.
        modules: the modules that register the built-in entries. They import torch, so they are
            loaded on the first look-up.
    """

    def __init__(self, what: str, *modules: str) -> None:
        self._what, self._modules = what, modules
        self.entries: dict[str, Any] = {}

    def register(self, *names: str) -> Callable[[Entry], Entry]:
        """A decorator that files its class or function under each of `names`."""
        if not names or not all(isinstance(name, str) for name in names):
            raise UserError(f'Give the {self._what} a name: @register_{self._what}("my-name").')

        def add(entry: Entry) -> Entry:
            for name in names:
                if not _is_built_in(entry) and name in self and _is_built_in(self[name]):
                    raise UserError(f"{name} is a built-in {self._what}: choose another name.")
                self.entries[name] = entry
            return entry

        return add

    def __iter__(self) -> Iterator[str]:
        for module in self._modules:
            import_module(module)
        return iter(sorted(self.entries))

    def __getitem__(self, name: str) -> Any:
        if name not in self:
            raise UserError(
                f"There is no {self._what} {name!r}. If a plug-in defines it, load that with "
                f"`pipeline --plugin FILE.py`, or import it in Python. Known: {', '.join(self)}."
            )
        return self.entries[name]

    def code_id(self, name: str) -> str:
        """A hash of a plug-in entry's code, so that editing it outdates what was made with it.

        It covers the entry's whole file, but for comments and the other registered entries that
        this one does not use. It is empty for a built-in entry.
        """
        entry = self[name]
        if _is_built_in(entry):
            return ""
        try:
            statements = ast.parse(inspect.getsource(sys.modules[entry.__module__])).body
        except (KeyError, OSError, TypeError):  # defined in a notebook
            return entry.__name__
        others = {e.__name__ for table in _ALL for e in table.entries.values()} - {entry.__name__}
        code = [ast.dump(node) for node in statements if getattr(node, "name", "") not in others]
        for node in reversed(statements):
            if (other := getattr(node, "name", "")) in others and f"id={other!r}" in "".join(code):
                code.append(ast.dump(node))
        return hashlib.sha256("".join(code).encode()).hexdigest()[:16]


def _is_built_in(entry: Callable[..., Any]) -> bool:
    return entry.__module__.startswith("pipeline.")


HEADS = Registry(
    "head", "pipeline.methods.gms2f", "pipeline.methods.fosnet", "pipeline.methods.anchored"
)
LOSSES = Registry("loss", "pipeline.training.losses", "pipeline.methods.fosnet")
BACKBONES = Registry(
    "backbone",
    "pipeline.models.googlenet",
    "pipeline.models.siglip",
    "pipeline.models.timm_backbone",
)
_ALL = (HEADS, LOSSES, BACKBONES)
register_head, register_loss, register_backbone = (table.register for table in _ALL)


def load_plugin(path: Path) -> None:
    """Run the user's Python file at `path`, which registers heads, losses or backbones."""
    # Named by its path, so that it can shadow no library and no other plug-in.
    name = f"plugin_{hashlib.sha256(bytes(path.resolve())).hexdigest()[:16]}"
    spec = spec_from_file_location(name, path.resolve())
    if spec is None or spec.loader is None:
        raise UserError(f"The plug-in {path} must be a .py file.")
    sys.modules[name] = module_from_spec(spec)
    spec.loader.exec_module(sys.modules[name])
