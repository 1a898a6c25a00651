"""What an env's code does with its attributes, read from that code without running it.

An attribute that playing changes is state, and any other is a setting. Names are not told apart by their owner.
"""

import ast
import dis
import functools
import inspect
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from types import CodeType, FunctionType

from zoo.envs.record.arguments import syntax_of

_PLAYING = ("reset", "step", "action_masks", "compute_reward", "__call__", "__getitem__", "__setitem__", "__next__")
_CHANGE_THEIR_OWNER = frozenset(
    [
        "add",
        "append",
        "appendleft",
        "clear",
        "discard",
        "extend",
        "extendleft",
        "fill",
        "insert",
        "pop",
        "popitem",
        "popleft",
        "put",
        "remove",
        "reverse",
        "rotate",
        "setdefault",
        "sort",
        "update",
    ]
)
_CHANGE_THEIR_ARGUMENT = frozenset({"copyto", "heappop", "heappush", "insort", "shuffle"})
_START_SOMETHING = frozenset({"connect", "Popen", "set_mode"})
_WRITE_MODES = frozenset({"w", "w+", "wb", "a", "ab", "x"})


@dataclass(frozen=True)
class Usage:
    named: frozenset[str]  # by the code that plays an episode
    ignored: frozenset[str]  # state, and what only concerns drawing
    constructor_has_effects: bool  # it writes a file, or opens a window, a connection or a process
    shared: tuple[tuple[dict[str, object] | type, str], ...]  # the globals and class attributes that it names


@functools.lru_cache(64)
def usage_of(classes: tuple[type, ...]) -> Usage:
    """Of the classes of an env, its wrappers and the objects that they hold."""
    playing = _reachable(classes, _PLAYING, avoid="render")
    drawing = _reachable(classes, ["render", "close", *(name for name in _names(playing) if "render" in name)])
    building = _reachable(classes, ["__init__"], avoid="render")
    changed = {name for function in (*playing, *drawing) for name in _changed(function)}
    for_drawing = {name for function in building for name in _set_for_drawing(function)}
    named, built = _names(playing).union(_PLAYING), _names(building)
    has_effects = bool(built & _START_SOMETHING or ("open" in built and built & _WRITE_MODES))
    shared = [(function.__globals__, name) for function in building for name in _names([function])]
    owners = [(base, name) for kind in classes for base in kind.__mro__[:-1] for name in built & vars(base).keys()]
    ignored = changed | for_drawing | (_names(drawing) - named)
    return Usage(named, frozenset(ignored), has_effects, (*((g, name) for g, name in shared if name in g), *owners))


def _reachable(classes: tuple[type, ...], starts: Collection[str], avoid: str | None = None) -> set[FunctionType]:
    """The methods of these names, and the methods and the functions of their own package that they name in turn."""
    bases = {base for kind in classes for base in kind.__mro__}
    found: set[FunctionType] = set()
    waiting = [function for name in starts for function in _methods(bases, name)]
    while waiting:
        if (function := waiting.pop()) in found:
            continue
        found.add(function)
        for name in _names([function]):
            if not (avoid and avoid in name):
                waiting += _methods(bases, name)
                value = function.__globals__.get(name) if name in _operands(function, "LOAD_GLOBAL") else None
                waiting += [value] if inspect.isfunction(value) and _package(value) == _package(function) else []
    return found


def _package(function: FunctionType) -> str:
    return str(function.__module__).partition(".")[0]


def _methods(bases: set[type], name: str) -> Iterator[FunctionType]:
    for base in bases:
        match vars(base).get(name):
            case property(fget=function) | staticmethod(__func__=function) | classmethod(__func__=function) | function:
                if inspect.isfunction(function):
                    yield from filter(inspect.isfunction, (function, inspect.unwrap(function)))


def _nested(code: CodeType) -> list[CodeType]:
    return [code, *(part for inner in code.co_consts if isinstance(inner, CodeType) for part in _nested(inner))]


@functools.cache
def _operands(function: FunctionType, operation: str) -> set[str]:
    operations = (each for code in _nested(function.__code__) for each in dis.get_instructions(code))
    return {each.argval for each in operations if each.opname == operation}


def _names(functions: Collection[FunctionType]) -> frozenset[str]:
    """With the text that is written in them, since `getattr` takes that."""
    codes = [code for function in functions for code in _nested(function.__code__)]
    return frozenset(name for code in codes for name in (*code.co_names, *code.co_consts) if isinstance(name, str))


@functools.cache
def _changed(function: FunctionType) -> set[str]:
    """The attributes that it assigns, and where it has a source, those whose contents it changes."""
    if (tree := syntax_of(function)) is None:
        return _operands(function, "STORE_ATTR")
    aliases: dict[str, ast.expr] = {}
    changed: list[ast.expr] = []
    for node in _without_options(tree):
        match node:
            case ast.Attribute(ctx=ast.Store() | ast.Del()):
                changed.append(node)
            case ast.Assign(targets=[ast.Name(id=name)], value=value) | ast.For(target=ast.Name(id=name), iter=value):
                aliases[name] = value
            case ast.Subscript(ctx=ast.Store() | ast.Del(), value=value):
                changed.append(value)
            case ast.Call(func=ast.Attribute(attr=method, value=value)) if method in _CHANGE_THEIR_OWNER:
                changed.append(value)
            case ast.Call(func=ast.Attribute(attr=name) | ast.Name(id=name), args=[value, *_]):
                changed += [value] * (name in _CHANGE_THEIR_ARGUMENT)
            case ast.keyword(arg="out", value=value):
                changed.append(value)
    holders = [
        _holder(aliases.get(node.id, node)) if isinstance(node, ast.Name) else node for node in map(_holder, changed)
    ]
    return {node.attr for node in holders if isinstance(node, ast.Attribute)}


def _without_options(node: ast.AST) -> Iterator[ast.AST]:
    """All nodes, bar what is done only with a reset's `options`. Training passes none, so that changes settings."""
    children = list(ast.iter_child_nodes(node))
    if isinstance(node, ast.If) and re.match(
        r"options( is not None)?($| and )|\S+ in \(?options", ast.unparse(node.test)
    ):
        children = list(node.orelse)
    yield node
    for child in children:
        yield from _without_options(child)


def _holder(node: ast.expr) -> ast.expr:
    return _holder(node.value) if isinstance(node, ast.Subscript) else node


def _set_for_drawing(function: FunctionType) -> set[str]:
    """The attributes that it sets by the render mode, which is no part of a record."""
    tree, names = syntax_of(function), set()
    for statement in tree.body if tree else ():
        match statement:
            case (
                ast.If(test=cause) | ast.Assign(value=ast.Compare() | ast.BoolOp() | ast.IfExp() | ast.Name() as cause)
            ):
                stored = [node for node in ast.walk(statement) if isinstance(node, ast.Attribute)]
                if "render_mode" in ast.unparse(cause):
                    names |= {node.attr for node in stored if isinstance(node.ctx, ast.Store)}
    return names
