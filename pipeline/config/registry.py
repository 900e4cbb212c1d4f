"""Heads, losses and backbones by name. The built-in ones and a plug-in's register alike.

Only the modules listed here, and the files given to `load_plugin`, are ever imported. A name in
a recipe or a stored file is only looked up.
"""

import ast
import hashlib
import inspect
import sys
import traceback
from collections.abc import Callable, Iterator
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

from pipeline.runtime.errors import UserError

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_IMPORTS = (ast.Import, ast.ImportFrom)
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
        self._code_ids: dict[str, str] = {}

    def register(self, *names: str) -> Callable[[Entry], Entry]:
        """A decorator that files its class or function under each of `names`.

        Example:
            >>> @register_loss("squared-logits")  # a class takes register_head or register_backbone
            ... def squared_logits(outputs, labels):
            ...     return outputs["logits"].square().mean()
        """
        if not names or not all(isinstance(name, str) for name in names):
            raise UserError(f'Give the {self._what} a name: @register_{self._what}("my-name").')

        def add(entry: Entry) -> Entry:
            if not (inspect.isclass(entry) or inspect.isfunction(entry)):
                raise UserError(f"Only a class or a function can be registered as {names[0]}.")
            code_id = _code_id(entry)  # now, as the file may be edited while a long command runs
            for name in names:
                if not is_built_in(entry) and name in self:
                    self._require_replaceable(name, entry)
                self.entries[name], self._code_ids[name] = entry, code_id
            return entry

        return add

    def _require_replaceable(self, name: str, entry: Callable[..., Any]) -> None:
        if is_built_in(self[name]):
            raise UserError(f"{name} is a built-in {self._what}: choose another name.")
        if (file := _file_of(self[name])) and file != _file_of(entry):
            raise UserError(f"{file} has a {self._what} {name} already: choose another name.")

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
        """A hash of the code of the entry `name`, if a plug-in defines it; otherwise empty."""
        return "" if is_built_in(self[name]) else self._code_ids[name]

    def require_unchanged(self, name: str, code_id: str, way_out: str) -> None:
        """Refuse weights that were made with other code, which would give wrong results silently.

        Args:
            name: the entry.
            code_id: its `code_id` when the weights were made.
            way_out: how to make them again.
        """
        if self.code_id(name) == code_id:
            return
        if not code_id:
            raise UserError(
                f"This was made with the built-in {self._what} {name!r}, and a plug-in has taken "
                "that name: leave the plug-in out, or choose another name in it."
            )
        raise UserError(
            f"The {self._what} {name!r} has been edited since this was made: load the plug-in as "
            f"it was then, or {way_out}."
        )


def is_built_in(entry: Callable[..., Any]) -> bool:
    """Whether the class or function `entry` is this package's, and not a plug-in's."""
    return entry.__module__.startswith("pipeline.")


def _file_of(entry: Callable[..., Any]) -> Path | None:
    file = Path(getattr(sys.modules.get(entry.__module__), "__file__", None) or "")
    return file.resolve() if file.suffix == ".py" and file.is_file() else None


def _code_id(entry: Callable[..., Any]) -> str:
    if is_built_in(entry):
        return ""
    if (file := _file_of(entry)) is None:  # defined in a notebook
        return entry.__name__
    return code_hash(file.read_bytes(), entry.__qualname__.partition(".")[0])


HEADS = Registry(
    "head", "pipeline.methods.gms2f", "pipeline.methods.fosnet", "pipeline.heads.anchored"
)
LOSSES = Registry("loss", "pipeline.training.losses", "pipeline.methods.fosnet")
BACKBONES = Registry(
    "backbone",
    "pipeline.nets.caffe_net",
    "pipeline.nets.siglip",
    "pipeline.nets.timm_backbone",
)
register_head = HEADS.register
register_loss = LOSSES.register
register_backbone = BACKBONES.register


def load_plugin(path: Path) -> None:
    """Run the user's Python file at `path`, which registers heads, losses or backbones."""
    if path.suffix != ".py":
        raise UserError(f"The plug-in {path} must be a .py file.")
    file, source = str(path.absolute()), path.read_bytes()
    # Named by its path, so that it can shadow no library and no other plug-in.
    module = ModuleType(f"plugin_{hashlib.sha256(bytes(path.resolve())).hexdigest()[:16]}")
    module.__file__, sys.modules[module.__name__] = file, module
    try:
        # Not imported: cached bytecode misses an edit of the same length in the same second.
        exec(compile(source, file, "exec"), module.__dict__)
    except Exception as error:
        raise UserError(f"Plug-in {path}{_place_and_cause(error, file)}") from error


def _place_and_cause(error: Exception, file: str) -> str:
    if isinstance(error, SyntaxError) and error.filename == file:
        return f", line {error.lineno}: {type(error).__name__}: {error.msg}"
    lines = [f.lineno for f in traceback.extract_tb(error.__traceback__) if f.filename == file]
    cause = str(error) if isinstance(error, UserError) else f"{type(error).__name__}: {error}"
    return f", line {lines[-1]}: {cause}" if lines else f": {cause}"


def code_hash(source: bytes | str, name: str) -> str:
    """A hash of the module `source`, as far as it can bear on the top-level definition `name`.

    Layout, comments and docstrings do not count, nor do the functions, classes and imports that
    nothing else uses. So a second head in the file does not outdate a backbone's fine-tune.
    """
    statements = [part for node in ast.parse(source).body for part in _single_imports(node)]
    kept: list[ast.stmt] = []
    while True:
        names = (n for node in kept for n in ast.walk(node) if isinstance(n, ast.Name))
        used = {None, "*", name, *(n.id for n in names)}
        reached = [node for node in statements if _name_defined_by(node) in used]
        if len(reached) == len(kept):
            break
        kept = reached
    imports = sorted({repr(_outline(node)) for node in kept if isinstance(node, _IMPORTS)})
    code = _outline([node for node in kept if not isinstance(node, _IMPORTS)])
    return hashlib.sha256(repr((imports, code)).encode()).hexdigest()[:16]


def _single_imports(node: ast.stmt) -> list[ast.stmt]:
    if isinstance(node, ast.ImportFrom):
        return [ast.ImportFrom(node.module, [alias], node.level) for alias in node.names]
    return [ast.Import([alias]) for alias in node.names] if isinstance(node, ast.Import) else [node]


def _name_defined_by(node: ast.stmt) -> str | None:
    if isinstance(node, _IMPORTS):
        return node.names[0].asname or node.names[0].name.partition(".")[0]
    return node.name if isinstance(node, _DEFINITIONS) else None


def _outline(node: Any) -> Any:
    """As `ast.dump`, but for docstrings and the empty fields in which Python's versions differ."""
    if isinstance(node, list):
        return [_outline(each) for each in node if not _is_docstring(each)]
    if not isinstance(node, ast.AST):
        return node
    fields = {key: _outline(value) for key, value in ast.iter_fields(node)}
    return type(node).__name__, {k: v for k, v in fields.items() if v is not None and v != []}


def _is_docstring(node: Any) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
