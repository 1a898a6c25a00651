"""The constructor arguments of a live env or wrapper, as far as they can be known without guessing."""

import ast
import dis
import functools
import inspect
import textwrap
from collections import Counter
from typing import Any

import numpy as np
from sb3_contrib.common.wrappers import ActionMasker

from zoo.envs.ids import id_of
from zoo.recipes.allow_list import current_name, is_allowed
from zoo.recipes.env_settings import MAX_VALUES, UNKNOWN
from zoo.recipes.values import Name


def recorded_name(value: object) -> Name:
    return Name(current_name(id_of(value).replace(":", ".")), value)


def recipe_value(value: Any, *, names: bool = False) -> Any:
    """A copy of `value` that a recipe can hold, or UNKNOWN. With `names`, classes and functions go by their names."""
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or type(value) in (bool, int, float, str):
        return value
    if type(value) in (list, tuple, dict) and len(value) <= MAX_VALUES:
        parts = [recipe_value(part, names=names) for part in (value.items() if isinstance(value, dict) else value)]
        return UNKNOWN if UNKNOWN in parts else type(value)(parts)
    if names and (inspect.isclass(value) or inspect.isfunction(value)) and "<" not in value.__qualname__:
        return recorded_name(value)
    return UNKNOWN


def constructor_arguments(instance: object, *, wrapper: bool) -> dict[str, Any]:
    """The arguments that differ from their defaults. Those that can't be known or are not data are UNKNOWN."""
    init = type(instance).__init__
    parameters = list(inspect.signature(init).parameters.values())[1 + wrapper :] if inspect.isfunction(init) else []
    saved = _saved_arguments(instance)
    arguments = {}
    for parameter in parameters:
        name = parameter.name
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            if saved is None:
                arguments[name] = UNKNOWN
            elif parameter.kind is parameter.VAR_KEYWORD:
                extra = saved.keys() - inspect.signature(init).parameters.keys()
                arguments |= {key: recipe_value(saved[key], names=wrapper) for key in sorted(extra)}
            continue
        value = saved[name] if saved and name in saved else _stored_argument(instance, name)
        data = recipe_value(value, names=wrapper)
        if name != "render_mode" and value is not parameter.default and not _is_default(data, parameter.default):
            arguments[name] = data
    return arguments


def adds_wrappers(wrapper: object) -> bool:
    """Whether a wrapper's constructor puts other wrappers on its env, which a record would then hold twice."""
    tree = syntax_of(type(wrapper).__init__)
    if tree is None or len(tree.args.args) < 2 or is_allowed(recorded_name(type(wrapper)).path):
        return False
    env = tree.args.args[1].arg
    inits = [node for node in ast.walk(tree) if isinstance(node, ast.Call) and "__init__" in ast.unparse(node.func)]
    passed = [part for call in inits for part in (*call.args, *(keyword.value for keyword in call.keywords))]
    nested = [ast.unparse(argument) for part in passed if isinstance(part, ast.Call) for argument in part.args]
    return env in _assigned(tree) or env in nested


def _is_default(data: Any, default: Any) -> bool:
    return data != UNKNOWN and data == recipe_value(default)


def _saved_arguments(instance: Any) -> dict[str, Any] | None:
    """What Gymnasium's EzPickle or RecordConstructorArgs kept, if this class's own constructor handed it over."""
    init = type(instance).__init__
    called = init.__code__.co_names if inspect.isfunction(init) else ()
    if "RecordConstructorArgs" in called:
        return getattr(instance, "_saved_kwargs", None)
    if "EzPickle" in called and hasattr(instance, "_ezpickle_args"):
        names = list(inspect.signature(init).parameters)[1:]
        return dict(zip(names, instance._ezpickle_args, strict=False)) | instance._ezpickle_kwargs
    return None


def _stored_argument(instance: object, parameter: str) -> Any:
    kind: type = type(instance)
    if kind is ActionMasker:  # it takes a function, or the name of a method of its env
        masks = vars(instance)["_action_mask_fn"]
        return masks.__name__ if inspect.ismethod(masks) and masks.__self__ is vars(instance)["env"] else masks
    # The listed wrappers keep each argument under its own name.
    attributes = (
        [parameter, f"_{parameter}"]
        if is_allowed(recorded_name(kind).path)
        else _storing_attributes(kind).get(parameter, [])
    )
    return next((vars(instance)[name] for name in attributes if name in vars(instance)), UNKNOWN)


@functools.cache
def _storing_attributes(kind: Any) -> dict[str, list[str]]:
    """For each parameter, the attributes that get it unchanged, as in `self.size = size`, and are set nowhere else."""
    tree = syntax_of(kind.__init__)
    if tree is None:
        return {}
    methods = [value for base in kind.__mro__ for value in vars(base).values() if inspect.isfunction(value)]
    stores = Counter(
        op.argval for method in methods for op in dis.get_instructions(method) if op.opname == "STORE_ATTR"
    )
    attributes: dict[str, list[str]] = {}
    for statement in tree.body:
        match statement:
            case ast.Assign(targets=[ast.Tuple(elts=targets)], value=ast.Tuple(elts=values)):
                pairs = list(zip(targets, values, strict=False))
            case (
                ast.Assign(targets=[target, *_], value=value) | ast.AnnAssign(target=target, value=ast.expr() as value)
            ):
                pairs = [(target, value)]
            case _:
                pairs = []
        for pair in pairs:
            match pair:
                case ast.Attribute(value=ast.Name(id="self"), attr=attribute), ast.Name(id=parameter):
                    if stores[attribute] == 1 and parameter not in _assigned(tree):
                        attributes.setdefault(parameter, []).append(attribute)
    return attributes


def _assigned(tree: ast.AST) -> set[str]:
    return {node.id for node in ast.walk(tree) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}


@functools.cache
def syntax_of(function: Any) -> ast.FunctionDef | None:
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
    except (OSError, TypeError, SyntaxError):
        return None
    return tree if isinstance(tree, ast.FunctionDef) else None
