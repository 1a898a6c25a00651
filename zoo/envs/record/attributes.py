"""The attributes in which two envs differ, and setting them on another.

A path such as `model.opt.gravity` leads from the bare env. One such as `ScaledReward:scale` leads from a wrapper.
"""

import inspect
import logging
import random
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from enum import Enum
from functools import partial
from pathlib import PurePath
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any

import gymnasium as gym
import numpy as np

from zoo.envs.families import mujoco
from zoo.envs.layers import env_layers
from zoo.envs.record.arguments import recipe_value
from zoo.envs.record.usage import Usage
from zoo.errors import ZooError
from zoo.patching import unpatched_vars
from zoo.recipes.env_settings import MAX_VALUES, UNKNOWN

_BOOKKEEPING = frozenset(
    [
        "env",
        "spec",
        "metadata",
        "render_mode",
        "_cached_spec",
        "_metadata",
        "_np_random",
        "_np_random_seed",
        "_saved_kwargs",
        "_ezpickle_args",
        "_ezpickle_kwargs",
    ]
)
_VALUES = (
    type(None),
    bool,
    int,
    float,
    complex,
    str,
    bytes,
    np.generic,
    np.dtype,
    Enum,
    PurePath,
    range,
    set,
    frozenset,
)
_SEQUENCES = (list, tuple, deque)
_NO_SETTINGS = (np.random.Generator, np.random.RandomState, random.Random, logging.Logger, gym.Wrapper)
_CODE = (type, ModuleType, FunctionType, MethodType, BuiltinFunctionType)
_DEPTH = 6
_ABSENT = object()


def parts_of(owner: object) -> dict[str, Any]:
    """An object's own attributes. Code and modules have none, so that no path leads out of an env."""
    if isinstance(owner, _CODE) or not type(owner).__dictoffset__:
        return {}
    ignored = _BOOKKEEPING if isinstance(owner, gym.Env) else ()
    return {name: value for name, value in unpatched_vars(owner).items() if name not in ignored}


def held_objects(roots: list[Any]) -> list[Any]:
    """`roots`, and all that their attributes and containers hold but for plain values."""
    found = {id(root): root for root in roots}
    level, closed = roots, (*_VALUES, *_NO_SETTINGS, gym.Space)
    for _ in range(_DEPTH):
        held = [part for owner in level for part in _contents(owner)]
        new = {id(part): part for part in held if not (isinstance(part, closed) or hasattr(type(part), "__array__"))}
        level = [part for key, part in new.items() if key not in found]
        found |= new
    return list(found.values())


def _contents(owner: object) -> list[Any]:
    if isinstance(owner, (dict, *_SEQUENCES)):
        return list(owner.values() if isinstance(owner, dict) else owner)[:MAX_VALUES]
    return list(parts_of(owner).values())


def differences(live: object, other: object, usage: Usage) -> dict[str, Any]:
    """The settings that `live` has and `other` doesn't, by path."""
    return dict(_Comparison(usage).of_objects(live, other, _DEPTH))


class _Comparison:
    def __init__(self, usage: Usage) -> None:
        self._usage, self._seen = usage, set[int]()

    def of_objects(self, live: object, other: object, depth: int) -> Iterator[tuple[str, Any]]:
        if id(live) in self._seen or not depth:
            return
        self._seen.add(id(live))
        if mujoco.has_fields(type(live)):
            changed = mujoco.changed_settings(live, other).items()
            state = self._usage.ignored | self._usage.filled
            yield from (pair for pair in changed if pair[0].removeprefix("opt.") not in state)
            return
        theirs = parts_of(other)
        if type(theirs.get("this")).__name__ == "SwigPyObject":  # Box2D's, whose attributes only track its bodies
            return
        for name, value in parts_of(live).items():
            if name in self._usage.ignored or (name in self._usage.filled and not _is_record(value)):
                continue
            if (fresh := theirs.get(name, _ABSENT)) is _ABSENT:
                if name in self._usage.named and not self._same(value, vars(type(live)).get(name, _ABSENT), depth):
                    yield name, value
            elif value is not fresh and type(value) is type(fresh) and _is_record(value):
                yield from ((f"{name}.{path}", part) for path, part in self.of_objects(value, fresh, depth - 1))
            elif not self._same(value, fresh, depth - 1):
                yield name, value

    def _same(self, a: Any, b: Any, depth: int) -> bool:
        if a is b or not depth or isinstance(a, _NO_SETTINGS):
            return True
        if isinstance(a, _VALUES):
            return isinstance(b, _VALUES) and bool(a == b or (a != a and b != b))
        if type(a) is not type(b):
            return False
        if isinstance(a, np.ndarray) and not a.dtype.hasobject:
            return a.shape == b.shape and a.tobytes() == b.tobytes()
        if isinstance(a, gym.spaces.Box):  # quicker than its own comparison
            return self._same(a.low, b.low, depth) and self._same(a.high, b.high, depth)
        if isinstance(a, gym.Space):
            return isinstance(a, gym.spaces.Dict) or a == b  # VecNormalize rewrites the parts of a Dict in place
        if isinstance(a, (dict, *_SEQUENCES)):
            with suppress(ValueError, TypeError, RuntimeError):  # it holds arrays
                if a == b:
                    return True
        if isinstance(a, dict):
            return a.keys() == b.keys() and all(self._same(part, b[key], depth - 1) for key, part in a.items())
        if isinstance(a, _SEQUENCES):
            return len(a) == len(b) and all(self._same(*pair, depth - 1) for pair in zip(a, b, strict=True))
        if hasattr(type(a), "__array__"):  # a table or a tensor
            with suppress(TypeError, ValueError, RuntimeError):
                x, y = np.asarray(a), np.asarray(b)
                return x.shape == y.shape and bool(((x == y) | (x != x)).all())
            return True
        if inspect.ismethod(a):
            return a.__func__ is b.__func__
        if inspect.isfunction(a):
            return a.__code__ is b.__code__
        if isinstance(a, partial):
            return self._same((a.func, a.args, a.keywords), (b.func, b.args, b.keywords), depth)
        if isinstance(a, _CODE):
            return bool(a.__name__ == b.__name__)
        return not any(self.of_objects(a, b, depth))


def _is_record(value: object) -> bool:
    """Whether it is nothing but its attributes."""
    others = (*_VALUES, *_SEQUENCES, *_NO_SETTINGS, *_CODE, dict, partial, gym.Space)
    return not (isinstance(value, others) or hasattr(type(value), "__array__"))


def as_data(value: Any) -> Any:
    """A copy that a record can hold, or UNKNOWN."""
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf" and value.size <= MAX_VALUES:
        return {"array": value.tolist(), "dtype": value.dtype.name} if value.ndim else value.item()
    return recipe_value(value)


def _from_data(value: Any) -> Any:
    if isinstance(value, dict) and value.keys() == {"array", "dtype"} and np.dtype(value["dtype"]).kind in "biuf":
        return np.array(value["array"], value["dtype"])
    return recipe_value(value) if isinstance(value, list | tuple | dict) else value  # a copy for each env


def set_attributes(env: gym.Env, attributes: Any, *, of_wrappers: bool) -> None:
    """Give an env, or else the wrappers around it, the attributes of a record."""
    if not isinstance(attributes, Mapping):
        raise ZooError(f"set_attributes takes a dict, such as {{'gravity': 2.0}}, not {attributes!r:.80}.")
    for key, value in attributes.items():
        wrapper, _, path = str(key).rpartition(":")
        owners = [layer for layer in env_layers(env) if type(layer).__name__ == wrapper] if wrapper else [env.unwrapped]
        for owner in owners if bool(wrapper) == of_wrappers else ():
            try:
                set_path(owner, path, _from_data(value))
            except (AttributeError, LookupError, TypeError, ValueError) as error:
                raise ZooError(
                    f"Can't set the attribute {path:.80} of {type(owner).__name__}: {error!r}. Pass the env that the "
                    "agent trained on with --env, or correct set_attributes."
                ) from None


def set_path(owner: Any, path: str, value: Any) -> None:
    name, _, rest = path.partition(".")
    if mujoco.has_fields(type(owner)):
        mujoco.write_field(owner, path, np.asarray(value))
    elif rest:
        set_path(parts_of(owner)[name], rest, value)
    elif name.startswith("__") or name in _BOOKKEEPING or not (parts_of(owner) or isinstance(owner, gym.Env)):
        raise AttributeError(name)
    else:
        vars(owner)[name] = value


def is_known(value: object) -> bool:
    return not (isinstance(value, str) and value == UNKNOWN)
