"""A hash of the code behind one class or function in a user's file."""

import ast
import hashlib
from typing import Any

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_IMPORTS = (ast.Import, ast.ImportFrom)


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
