"""Whether SB3's source is the one that `zoo` was checked against.

Definitions are compared by their syntax trees, so comments, docstrings and layout don't count. For each module,
`sources.json` has a digest of each definition, the constants, and a digest of the whole text, which spares the
parsing while that is unchanged. `python -m zoo.stock.sources` prints the file anew.
"""

import ast
import functools
import hashlib
import importlib
import inspect
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

_CHECKED = json.loads(Path(__file__).with_suffix(".json").read_text(encoding="utf-8"))
VERSION: str = _CHECKED["version"]


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:10]


def _outline(node: object) -> object:
    """A syntax tree as plain data. Empty fields are left out, since Python's releases differ in which they have."""
    if isinstance(node, list):
        return [_outline(part) for part in node if not _is_inert(part)]
    if not isinstance(node, ast.AST):
        return node
    fields = {name: _outline(value) for name, value in sorted(ast.iter_fields(node))}
    return type(node).__name__, {name: value for name, value in fields.items() if value not in (None, [])}


def _is_inert(node: object) -> bool:
    """Whether this is a docstring."""
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def _definitions(body: list[ast.stmt], prefix: str = "") -> Iterator[tuple[str, str]]:
    """The qualified name and the digest of each function and method."""
    for node in body:
        if isinstance(node, ast.ClassDef):
            yield from _definitions(node.body, f"{prefix}{node.name}.")
        elif isinstance(node, ast.FunctionDef):
            yield prefix + node.name, _digest(ascii([prefix, _outline(node)]))


@functools.cache
def _changed_definitions(module: str) -> set[str] | None:
    """None if the module is unknown, or has no source."""
    try:
        checked, text = _CHECKED["modules"][module], inspect.getsource(sys.modules[module])
    except (KeyError, OSError):
        return None
    if _digest(text) == checked["text"]:
        return set()
    return {name for name, digest in _definitions(ast.parse(text).body) if digest not in checked["definitions"]}


def is_checked_definition(module: str, qualified_name: str) -> bool:
    changed = _changed_definitions(module)
    return changed is not None and qualified_name not in changed


def is_checked_constant(module: str, name: str, value: object) -> bool:
    constants = _CHECKED["modules"].get(module, {}).get("constants", {})
    return isinstance(value, int | float | str) and constants.get(name) == value


def _describe(name: str) -> dict[str, Any]:
    module = importlib.import_module(name)
    text = inspect.getsource(module)
    return {
        "text": _digest(text),
        "definitions": " ".join(digest for _, digest in _definitions(ast.parse(text).body)),
        "constants": {
            key: value
            for key, value in vars(module).items()
            if isinstance(value, int | float | str) and not key.startswith("__")
        },
    }


if __name__ == "__main__":
    from stable_baselines3 import __version__

    modules = {name: _describe(name) for name in sorted(_CHECKED["modules"])}
    print(json.dumps({"version": __version__, "modules": modules}, indent=1))
