"""The statements of one Python file that some of its names can depend on.

Only a definition that nothing refers to is left out. Whatever could act by itself stays.
"""

import ast
import contextlib
import functools
import importlib.util
from collections.abc import Iterator
from typing import Any, NamedTuple

from cct_jax._support import files

EVERYTHING = "*"
_PURE_DECORATORS = {"dataclass", "jit", "vmap", "partial", "cache", "lru_cache", "jaxtyped"}
# With these, code can reach a definition without naming it.
_REFLECTION = {
    *("globals", "eval", "exec", "modules", "import_module", "__import__"),
    *("__getattr__", "__subclasses__", "__init_subclass__", "metaclass"),
}


class Excerpt(NamedTuple):
    checksum: str  # Comments, docstrings, layout and the order of imports do not count.
    imports: tuple[tuple[str, str], ...]  # each a module, and a name from it or EVERYTHING


@functools.lru_cache(1024)
def excerpt(content: bytes, package: str, names: frozenset[str]) -> Excerpt:
    statements = list(_statements(ast.parse(content)))
    mentioned = set().union(*map(_mentions, statements))
    kept = statements
    if EVERYTHING not in names and not _reflects(statements):
        kept, wanted = [], set(names)
        while more := [s for s in statements if s not in kept and _counts(s, wanted, mentioned)]:
            kept += more
            wanted = wanted.union(*map(_mentions, more))
    rest = [_meaning(s) for s in statements if s in kept and not _is_import(s)]
    found = tuple(pair for statement in kept for pair in _imports(statement, package))
    return Excerpt(files.digest([_bindings(kept), rest]), found)


def _statements(tree: ast.Module) -> Iterator[ast.stmt]:
    """With one statement for each imported name."""
    for node in tree.body:
        if isinstance(node, ast.Import):
            yield from (ast.Import([alias]) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (ast.ImportFrom(node.module, [alias], node.level) for alias in node.names)
        elif not _is_docstring(node) and not _runs_only_as_a_script(node):
            yield node


def _counts(node: ast.stmt, wanted: set[str], mentioned: set[str]) -> bool:
    if isinstance(node, ast.Import | ast.ImportFrom):
        name = _bound(node.names[0])
        for_its_effect = isinstance(node, ast.Import) and name not in mentioned
        return name in wanted or name == EVERYTHING or for_its_effect
    if isinstance(node, ast.FunctionDef | ast.ClassDef):
        decorators = (ast.unparse(d).partition("(")[0].split(".")[-1] for d in node.decorator_list)
        return node.name in wanted or not _PURE_DECORATORS.issuperset(decorators)
    if isinstance(node, ast.Assign | ast.AnnAssign):
        targets = node.targets if isinstance(node, ast.Assign) else [node.target]
        calls = any(isinstance(inner, ast.Call) for inner in ast.walk(node))
        return calls or any(not isinstance(t, ast.Name) or t.id in wanted for t in targets)
    return True


def _mentions(node: ast.AST) -> set[str]:
    return {inner.id for inner in ast.walk(node) if isinstance(inner, ast.Name)}


def _reflects(statements: list[ast.stmt]) -> bool:
    nodes = (node for statement in statements for node in ast.walk(statement))
    return any(
        getattr(node, field, None) in _REFLECTION
        for node in nodes
        for field in ("id", "attr", "name", "arg")
    )


def _imports(statement: ast.stmt, package: str) -> Iterator[tuple[str, str]]:
    for node in ast.walk(statement):
        if isinstance(node, ast.Import):
            yield from ((alias.name, EVERYTHING) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            with contextlib.suppress(ImportError):
                origin = importlib.util.resolve_name(
                    "." * node.level + (node.module or ""), package
                )
                yield from ((origin, alias.name) for alias in node.names)


def _bindings(statements: list[ast.stmt]) -> list[Any]:
    return sorted((_meaning(node) for node in statements if _is_import(node)), key=repr)


def _bound(alias: ast.alias) -> str:
    return alias.asname or alias.name.partition(".")[0]


def _meaning(node: Any) -> Any:
    """Leaves out empty fields, which differ between versions of Python."""
    if isinstance(node, list):
        return [_meaning(item) for item in node if not _is_docstring(item)]
    if isinstance(node, ast.Constant):
        return repr(node.value)
    if not isinstance(node, ast.AST):
        return node
    fields = {name: _meaning(value) for name, value in ast.iter_fields(node)}
    return [type(node).__name__, {name: value for name, value in fields.items() if value}]


def _is_import(node: ast.stmt) -> bool:
    return isinstance(node, ast.Import | ast.ImportFrom)


def _is_docstring(node: Any) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def _runs_only_as_a_script(node: ast.stmt) -> bool:
    if not isinstance(node, ast.If) or node.orelse:
        return False
    return ast.unparse(node.test) == "__name__ == '__main__'"
