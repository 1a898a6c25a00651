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
_CHANGE_THEIR_ARGUMENT = frozenset({"at", "copyto", "fill_diagonal", "heappop", "heappush", "insort", "shuffle"})
_LEAD_INSIDE = frozenset({"at", "flat", "get", "iat", "iloc", "items", "loc", "ravel", "setdefault", "values"})
_START_SOMETHING = frozenset({"connect", "Popen", "set_mode"})
_WRITE_MODES = frozenset({"w", "w+", "wb", "a", "ab", "x"})


@dataclass(frozen=True)
class Usage:
    named: frozenset[str]  # by the code that plays an episode
    ignored: frozenset[str]  # state, and what only concerns drawing
    filled: frozenset[str]  # its contents change, so it is state unless it is an object with attributes of its own
    constructor_has_effects: bool  # it writes a file, or opens a window, a connection or a process
    shared: tuple[tuple[dict[str, object] | type, str], ...]  # the globals and class attributes that it names


@functools.lru_cache(64)
def usage_of(classes: tuple[type, ...]) -> Usage:
    """Of the classes of an env, its wrappers and the objects that they hold."""
    playing = _reachable(classes, _PLAYING, avoid="render")
    drawing = _reachable(classes, ["render", "close", *(name for name in _names(playing) if "render" in name)])
    building = _reachable(classes, ["__init__"], avoid="render")
    changed = {name for function in (*playing, *drawing) for name in _assigned(function)}
    filled = frozenset(name for function in (*playing, *drawing) for name in _filled(function))
    for_drawing = {name for function in building for name in _set_for_drawing(function)}
    named, built = _names(playing).union(_PLAYING), _names(building)
    has_effects = bool(built & _START_SOMETHING or ("open" in built and built & _WRITE_MODES))
    shared = [(function.__globals__, name) for function in building for name in _names([function])]
    owners = [(base, name) for kind in classes for base in kind.__mro__[:-1] for name in built & vars(base).keys()]
    members = [member for kind in classes for base in kind.__mro__ for member in vars(base).items()]
    cached = {name for name, value in members if isinstance(value, functools.cached_property)}
    ignored = changed | cached | for_drawing | (_names(drawing) - named)
    shared = [(place, name) for place, name in shared if name in place]
    return Usage(named, frozenset(ignored), filled, has_effects, (*shared, *owners))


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
def _assigned(function: FunctionType) -> set[str]:
    if (tree := syntax_of(function)) is None:
        return _operands(function, "STORE_ATTR")
    attributes = [node for node in _without_options(tree) if isinstance(node, ast.Attribute)]
    return {node.attr for node in attributes if not isinstance(node.ctx, ast.Load)}


@functools.cache
def _filled(function: FunctionType) -> set[str]:
    """The attributes whose contents it changes, as far as its source shows."""
    if (tree := syntax_of(function)) is None:
        return set()
    aliases: dict[str, ast.expr] = {}
    changed: list[ast.expr] = []
    for node in _without_options(tree):
        match node:
            case ast.Assign(targets=[ast.Name(id=name)], value=value) | ast.For(target=ast.Name(id=name), iter=value):
                aliases[name] = value
            case ast.For(target=ast.Tuple(elts=[*_, ast.Name(id=name)]), iter=ast.Call() as value):
                aliases[name] = value  # as with `enumerate` and `items`
            case ast.Subscript(ctx=ast.Store() | ast.Del(), value=value):
                changed.append(value)
            case ast.Call(func=ast.Attribute(attr=method, value=value)) if _changes_its_owner(method):
                changed.append(value)
            case ast.Call(func=ast.Attribute(attr=name) | ast.Name(id=name), args=[value, *_]):
                changed += [value] * (name in _CHANGE_THEIR_ARGUMENT)
            case ast.keyword(arg="out", value=value):
                changed.append(value)
    names = set()
    for node in (node for each in changed for node in _holders(each)):
        holders = _holders(aliases.get(node.id, node)) if isinstance(node, ast.Name) else [node]
        names |= {holder.attr for holder in holders if isinstance(holder, ast.Attribute)}
    return names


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


def _holders(node: ast.expr) -> list[ast.expr]:
    """The container that an item belongs to. `table.loc` is a view and `robot.loc` an attribute, so both count."""
    match node:
        case ast.Subscript(value=value) | ast.Call(func=ast.Name(id="enumerate"), args=[value, *_]):
            return _holders(value)
        case ast.Call(func=ast.Attribute(attr=name, value=value)) if name in _LEAD_INSIDE:
            return _holders(value)
        case ast.Attribute(attr=name, value=value) if name in _LEAD_INSIDE:
            return [node, *_holders(value)]
    return [node]


def _changes_its_owner(method: str) -> bool:
    """With torch's `add_` and its like, and a set's `difference_update`."""
    return method in _CHANGE_THEIR_OWNER or bool(re.fullmatch(r"[a-z]\w*_|(difference|intersection)_update", method))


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
