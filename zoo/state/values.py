"""Making an object anew. Each is the result of one of the `BUILDERS`, and no other call is ever stored.

A builder gives an immutable value whole, and a mutable object blank, to have its slots written.
"""

import datetime
import decimal
import fractions
import functools
import itertools
import json
import operator
import random
import re
import types
import uuid
import warnings
import weakref
import zoneinfo
from collections import deque
from collections.abc import Callable, Iterator
from enum import Enum
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch

from zoo.envs.families import mujoco
from zoo.state import tables

Call = tuple[str, list[Any]]  # a builder's name, and its arguments

_BIT_GENERATORS = ("PCG64", "PCG64DXSM", "MT19937", "Philox", "SFC64")
_REDUCED = (
    *(range, slice, datetime.date, datetime.time, datetime.datetime, datetime.timedelta, datetime.timezone),
    *(decimal.Decimal, fractions.Fraction, operator.itemgetter, torch.Size),
)
_ITERATORS = (iter, reversed, zip, enumerate, map, filter)
_ITERTOOLS = "accumulate chain count cycle islice product permutations combinations repeat zip_longest"
_REDUCERS: dict[str, Any] = {
    each.__name__: each for each in (*_REDUCED, *_ITERATORS, *operator.attrgetter(*_ITERTOOLS.split())(itertools))
}
_VALUES = (
    *_REDUCED,
    *(int, float, complex, str, bytes, tuple, frozenset, Enum, PurePath, uuid.UUID, re.Pattern, zoneinfo.ZoneInfo),
    *(np.generic, np.dtype, torch.dtype, torch.device, functools.partial, weakref.ref),
    *(types.MethodType, types.BuiltinMethodType, types.MethodWrapperType, staticmethod, classmethod, property),
)


class Word(str):
    """Text that names a type or a builder, and tells nothing of the user."""


def is_iterator(kind: type) -> bool:
    """Whether it is one of Python's own, which can't be set, and so is replaced by another in the same place."""
    is_pythons = kind.__module__ in ("builtins", "itertools", "collections", "_collections")
    return is_pythons and issubclass(kind, Iterator) and "__reduce__" in vars(kind)


def is_value_type(kind: type) -> bool:
    return issubclass(kind, _VALUES) or is_iterator(kind) or tables.is_pandas(kind)


def call_for_value(value: Any) -> Call | None:
    kind = type(value)
    if tables.is_pandas(kind):
        parts = tables.take_apart(value)
        return parts and (parts[0], [*map(Word, parts[1]), *parts[2]])
    if kind in _REDUCED or is_iterator(kind):
        return _by_reduce(value)
    match value:
        case Enum():
            return "member", [kind, Word(value.name) if value.name in kind.__members__ else value.value]
        case np.str_() | np.bytes_():
            return "text scalar", [value.item()]
        case np.generic():
            return "scalar", [np.array(value)]
        case tuple() | frozenset() | int() | float() | str() if not getattr(value, "__dict__", None):
            base: Any = next(each for each in (tuple, frozenset, int, float, str) if isinstance(value, each))
            plain = tuple(sorted(value, key=repr)) if isinstance(value, frozenset) else base(value)
            return "subclass", [Word(base.__name__), kind, plain]
        case complex() if kind is complex:
            return "complex", [value.real, value.imag]
        case PurePath():
            return "path", [str(value)]
        case uuid.UUID():
            return "uuid", [value.hex]
        case re.Pattern():
            return "pattern", [value.pattern, value.flags]
        case zoneinfo.ZoneInfo():
            return "zone", [Word(value.key)]
        case np.dtype():
            return "dtype", [describe_dtype(value)]
        case torch.dtype() | torch.device():
            return f"torch {kind.__name__}", [Word(value)]
        case functools.partial():
            return "partial", [value.func, value.args, value.keywords]
        case weakref.ref() if kind is weakref.ref and value() is not None:
            return "weak reference", [value()]
        case types.MethodType() if not _is_own_method(value):
            return "method", [value.__func__, value.__self__]
        case types.MethodType() | types.BuiltinMethodType() | types.MethodWrapperType():
            return "own method", [value.__self__, Word(value.__name__)]
        case staticmethod() | classmethod():
            return kind.__name__, [value.__func__]
        case property():
            return "property", [value.fget, value.fset, value.fdel]
    return None


def _is_own_method(method: Any) -> bool:
    """Whether its object's class has it under its own name."""
    return getattr(type(method.__self__), getattr(method, "__name__", ""), None) is method.__func__


def _by_reduce(value: Any) -> Call | None:
    function: Any
    try:
        with warnings.catch_warnings(action="ignore"):  # itertools can't be pickled from Python 3.14 on
            function, arguments, *state = value.__reduce__()
    except TypeError:
        return None
    name = function.__name__
    if _REDUCERS.get(name) is not function:
        return None
    if isinstance(value, datetime.date | datetime.time):
        arguments = (np.frombuffer(arguments[0], np.uint8).copy(), *arguments[1:])  # which is not text
    return "iterator" if isinstance(value, Iterator) else "reduced", [Word(name), arguments, *state[:1]]


def _from_reduce(name: str, arguments: tuple[Any, ...], state: Any = None) -> Any:
    if name in ("date", "time", "datetime"):
        arguments = (arguments[0].tobytes(), *arguments[1:])
    value = _REDUCERS[name](*arguments)
    if state is not None:
        value.__setstate__(state)
    return value


def _reduced(name: str, *rest: Any) -> Any:
    if _REDUCERS[name] not in _REDUCED:
        raise TypeError(name)
    return _from_reduce(name, *rest)


def describe_dtype(dtype: np.dtype[Any]) -> Word:
    return Word(json.dumps(np.lib.format.dtype_to_descr(dtype)))


def _dtype(description: str) -> np.dtype[Any]:
    return np.lib.format.descr_to_dtype(json.loads(description))


def call_for_blank(value: Any, base: type) -> Call | None:
    """`base` is its nearest class that is written in C."""
    kind = type(value)
    if kind is np.ndarray:
        axes = sorted(range(value.ndim), key=lambda axis: -abs(value.strides[axis]) if value.shape[axis] > 1 else 0)
        is_plain = value.flags.c_contiguous
        return "array", [value.shape, describe_dtype(value.dtype), () if is_plain else tuple(axes)]
    if kind in (torch.Tensor, torch.nn.Parameter) and value.layout is torch.strided:
        strides = () if value.is_contiguous() else torch.empty_like(value, device="meta").stride()
        return "tensor", [
            tuple(value.shape),
            strides,
            *map(Word, (value.dtype, value.device)),
            kind is not torch.Tensor,
        ]
    if kind is np.random.Generator:
        return "numpy generator", [Word(type(value.bit_generator).__name__)]
    if kind in (np.random.RandomState, random.Random, types.CellType):
        return kind.__name__, []
    if kind is torch.Generator:
        return "torch generator", [Word(value.device)]
    if base is deque:
        return "instance", [kind, value.maxlen]
    return ("instance", [kind]) if base.__name__ in _BLANK_BASES else None


_BLANK_BASES = ("object", "SimpleNamespace", "dict", "OrderedDict", "defaultdict", "list", "set", "bytearray", "deque")


def _instance(kind: type, *length: int | None) -> Any:
    """No `__new__` or `__init__` of the class's own runs."""
    base: Any = next(each for each in kind.__mro__ if each.__name__ in _BLANK_BASES and each.__flags__ & 1 << 8)
    blank = base.__new__(kind)
    if base is deque:
        deque.__init__(blank, (), *length)
    return blank


def _array(shape: tuple[int, ...], dtype: str, axes: tuple[int, ...]) -> np.ndarray:
    """`axes` go from the slowest to the fastest. Sums over an array in another order would round differently."""
    if not axes:
        return np.zeros(shape, _dtype(dtype))
    return np.zeros([shape[axis] for axis in axes], _dtype(dtype)).transpose(np.argsort(axes))


def _view(base: np.ndarray, shape: Any, dtype: str, offset: int, strides: Any) -> np.ndarray:
    if _dtype(dtype).hasobject or base.dtype.hasobject:
        raise TypeError("a view of objects")
    return np.ndarray(shape, _dtype(dtype), base.ravel("K").view(np.uint8).data, offset, strides)


def _device(name: str) -> torch.device:
    device = torch.device(name)
    return device if device.type == "cpu" or torch.get_device_module(device).is_available() else torch.device("cpu")


def _torch_dtype(name: str) -> torch.dtype:
    if not isinstance(dtype := vars(torch).get(name.removeprefix("torch.")), torch.dtype):
        raise TypeError(name)
    return dtype


def _tensor(shape: Any, strides: Any, dtype: str, device: str, is_parameter: bool) -> torch.Tensor:
    how: dict[str, Any] = {"dtype": _torch_dtype(dtype), "device": _device(device)}
    tensor = torch.empty_strided(shape, strides, **how).zero_() if strides else torch.zeros(shape, **how)
    return torch.nn.Parameter(tensor, requires_grad=False) if is_parameter else tensor


def _member(kind: Any, name: Any) -> Enum:
    if not issubclass(kind, Enum):
        raise TypeError(kind)
    return kind[name] if isinstance(name, str) else kind(name)


def _subclass(base: str, kind: type, plain: Any) -> Any:
    bases: dict[str, Any] = {each.__name__: each for each in (tuple, frozenset, int, float, str)}
    if type(plain) not in bases.values():
        raise TypeError(plain)
    return bases[base].__new__(kind, plain)


def _own_method(owner: Any, name: str) -> Any:
    if not isinstance(
        function := getattr(type(owner), name),
        types.FunctionType | types.MethodDescriptorType | types.WrapperDescriptorType,
    ):
        raise TypeError(name)
    return function.__get__(owner)


DATA_BUILDERS: dict[str, Callable[..., Any]] = {
    **tables.BUILDERS,
    "reduced": _reduced,
    "member": _member,
    "scalar": lambda array: array[()],
    "text scalar": lambda text: np.array(text)[()],
    "subclass": _subclass,
    "complex": complex,
    "path": Path,
    "uuid": uuid.UUID,
    "zone": zoneinfo.ZoneInfo,
    "dtype": _dtype,
    "torch dtype": _torch_dtype,
    "torch device": _device,
    "instance": _instance,
    "array": _array,
    "view": _view,
    "tensor": _tensor,
    "detached": torch.Tensor.detach,
    "numpy generator": lambda name: np.random.Generator(
        vars(np.random)[_BIT_GENERATORS[_BIT_GENERATORS.index(name)]]()
    ),
    "RandomState": np.random.RandomState,
    "Random": random.Random,
    "torch generator": lambda device: torch.Generator(_device(device)),
}
"""These are all that a `state_dict()` may hold, and so all that is built from a stranger's resume point."""
BUILDERS = DATA_BUILDERS | {
    "iterator": _from_reduce,
    "pattern": re.compile,
    "partial": lambda function, arguments, keywords: functools.partial(function, *arguments, **keywords),
    "weak reference": weakref.ref,
    "method": types.MethodType,
    "own method": _own_method,
    "staticmethod": staticmethod,
    "classmethod": classmethod,
    "property": property,
    "field": lambda struct, name: mujoco.read_fields(struct)[name],
    "cell": types.CellType,
    "function": lambda found, *cells: types.FunctionType(found[0], found[1], closure=cells or None),
}
