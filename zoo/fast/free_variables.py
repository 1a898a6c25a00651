"""What the `forward` of a user's module reads besides its input: globals, closures and attributes.

A trace takes these for constants. So each is put in a snapshot, and one that could change unseen is refused.
"""

import argparse
import builtins
import dis
import enum
from collections.abc import Iterator
from contextlib import contextmanager
from types import BuiltinFunctionType, EllipsisType, FunctionType, MethodType, ModuleType, NoneType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import nn

from zoo.fast.layers import UnsupportedError
from zoo.stock.audit import is_library_class, names_in, nested_code, package_of, resolve, unwrapped
from zoo.stock.snapshot import Snapshot

_CONSTANTS = (
    *(NoneType, EllipsisType, int, float, str, bytes, slice, range, enum.Enum),
    *(np.generic, np.dtype, torch.dtype, torch.device, nn.Parameter),
)
_RECORDS = (nn.Module, spaces.Space, SimpleNamespace, argparse.Namespace)
_PURE_PACKAGES = (
    *("torch", "numpy", "gymnasium", "stable_baselines3", "sb3_contrib"),
    *("math", "operator", "_operator", "functools", "_functools", "itertools", "collections", "typing"),
)
_PURE_BUILTINS = ("abs", "all", "any", "isinstance", "iter", "len", "max", "min", "next", "round", "sorted", "sum")
_CALLED_UNNAMED = ("call", "getattr", "getattribute", "getitem", "iter", "len", "bool", "contains", "index", "enter")
_SIDE_EFFECTS = ("STORE_GLOBAL", "DELETE_GLOBAL", "STORE_ATTR", "DELETE_ATTR")
_MODES = {"is_grad_enabled", "is_inference_mode_enabled", "is_autocast_enabled"}


class _Reader:
    """It can't tell which object an attribute is read from, so it follows each name on every object that it meets."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        self._names = {"forward", "forward_actor", "forward_critic", *(f"__{name}__" for name in _CALLED_UNNAMED)}
        self._seen: dict[int, object] = {}
        self._owners: list[object] = []
        self.containers: list[tuple[Any, Any]] = []  # each with a copy

    def read(self, module: nn.Module) -> None:
        self._visit(module, type(module).__name__)
        size = None
        while size != (size := (len(self._names), len(self._owners))):
            for owner in list(self._owners):
                self._read_attributes(owner)

    def _read_attributes(self, owner: object) -> None:
        kind = owner if isinstance(owner, type) else type(owner)
        for base in kind.__mro__:
            for name in self._names & vars(base).keys():
                value = vars(base)[name]
                if not is_library_class(base) or (isinstance(value, FunctionType) and not name.startswith("__")):
                    self._snapshot.class_attribute(base, name)
                    self._snapshot.class_attribute(kind, name)
                    self._visit(value, name)
        if owner is not kind:
            attributes, names = vars(owner), self._names - {"training"}  # both modes are traced
            names = {name for name in names if not name.startswith("__")}
            self._snapshot.entries(attributes, [name for name in names if name in attributes or hasattr(kind, name)])
            for values in (attributes, owner._buffers if isinstance(owner, nn.Module) else {}):
                for name in names & values.keys():
                    self._visit(values[name], name)

    def _visit(self, value: Any, name: str) -> None:
        if isinstance(value, _CONSTANTS) or id(value) in self._seen:
            return
        self._seen[id(value)] = value
        for part in self._parts(value, name):
            self._visit(part, name)

    def _parts(self, value: Any, name: str) -> list[object]:
        kind = type(value)
        if isinstance(value, tuple | frozenset):
            return list(value)
        if isinstance(value, list | set | dict) and is_library_class(kind):
            self.containers.append((value, value.copy()))
            self._snapshot.members(value)
            if isinstance(value, dict):
                self._snapshot.members(value.values())
            return list(value.values() if isinstance(value, dict) else value)
        if isinstance(value, MethodType):
            return [value.__func__, value.__self__]
        if isinstance(value, property | staticmethod | classmethod):
            return unwrapped(value)
        if isinstance(value, FunctionType | ModuleType | BuiltinFunctionType | np.ufunc):
            package = str(value.__module__) if isinstance(value, BuiltinFunctionType) else package_of(value)
            if package.partition(".")[0] in _PURE_PACKAGES:
                return unwrapped(value)[1:]
            if isinstance(value, FunctionType):
                self._read_function(value)
                return [value.__defaults__, value.__kwdefaults__]
        elif isinstance(value, type) and is_library_class(value):
            if package_of(value) in (*_PURE_PACKAGES, "builtins"):
                return []
        elif isinstance(value, (type, *_RECORDS)) or (
            hasattr(value, "__dict__") and not any(map(is_library_class, kind.__mro__[:-1]))
        ):
            self._owners.append(value)
            return list(value.children()) if isinstance(value, nn.Module) else []
        raise UnsupportedError(f"reads {name}, which could change unseen")

    def _read_function(self, function: FunctionType) -> None:
        code = function.__code__
        for instruction in (each for part in nested_code(code) for each in dis.get_instructions(part)):
            is_nonlocal = instruction.opname == "STORE_DEREF" and instruction.argval in code.co_freevars
            if instruction.opname in _SIDE_EFFECTS or is_nonlocal:
                raise UnsupportedError(f"keeps state in {instruction.argval}")
            if instruction.opname == "IMPORT_NAME" or (
                isinstance(instruction.argval, str) and instruction.argval in _MODES
            ):
                raise UnsupportedError(f"reads {instruction.argval}, which could change unseen")
        names, paths = names_in(code)
        self._names |= names
        for path in paths:
            for namespace, name in resolve(function.__globals__, path):
                self._snapshot.entries(namespace, [name])
            if name in namespace:
                self._visit(namespace[name], name)
            elif name not in _PURE_BUILTINS and not isinstance(vars(builtins).get(name), type):
                raise UnsupportedError(f"uses {name}")
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            self._snapshot.attribute(cell, "cell_contents")
            self._visit(cell.cell_contents, name)


@contextmanager
def fixed_variables(module: nn.Module, snapshot: Snapshot) -> Iterator[None]:
    """For a block that traces the module. What the trace changes is put back, and the module is then refused."""
    reader = _Reader(snapshot)
    reader.read(module)
    try:
        yield
    finally:
        changed = [(container, before) for container, before in reader.containers if _ids(container) != _ids(before)]
        for container, before in changed:
            container.clear()
            (container.extend if isinstance(container, list) else container.update)(before)
    if changed:
        raise UnsupportedError("keeps state")


def _ids(container: Any) -> set[tuple[object, int]]:
    if isinstance(container, set):
        return {(None, id(member)) for member in container}
    return {
        (key, id(value)) for key, value in (container.items() if isinstance(container, dict) else enumerate(container))
    }
