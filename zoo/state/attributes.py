"""Following what a run changes in the attributes of a user's objects, and putting that back."""

import functools
import hashlib
import itertools
import pickle
import sys
import sysconfig
import time
import weakref
from collections import Counter, deque
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum
from pathlib import Path
from types import BuiltinFunctionType, FunctionType, GeneratorType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.monitor import ResultsWriter
from stable_baselines3.common.vec_env import VecEnv

from zoo.state.snapshot import MAPPINGS, PLAIN, NotDataError, as_data, from_data, is_stateful

_FUNCTIONS = (FunctionType, BuiltinFunctionType, MethodType)
_NO_STATE = (type, ModuleType, BaseAlgorithm, Logger, ResultsWriter, gym.envs.registration.EnvSpec)
_HOOKS = ("step", "reset", "step_async", "step_wait", "__getstate__", "zoo_recorder")  # that a run puts on objects
_NOT_STATE = (*_HOOKS, "class_attributes", "_saved_kwargs", "locals", "globals")
_COMPARABLE = ("builtins", "collections", "functools", "itertools", "numpy", "pandas")  # their pickles hold no caches
_HOUR, _WEEK, _STARTED = 3600, 7 * 86_400, time.time()
_OPEN_LIBRARIES = ("gymnasium.", "stable_baselines3.", "sb3_contrib.", "zoo.")
_SIMULATORS = ("gymnasium.envs.box2d.", "gymnasium.envs.mujoco.", "gymnasium_robotics.", "panda_gym.")
_LIBRARY_FOLDERS = [Path(sysconfig.get_path(kind)).resolve() for kind in ("stdlib", "purelib", "platlib", "scripts")]
_MAX_OBJECTS = 10_000  # that are looked into
_SMALL = 2**16  # bytes


@functools.cache
def is_users_file(path: str | None) -> bool:
    """Whether a module's file is neither Python's nor an installed package's. A notebook has none."""
    resolved = Path(path or "notebook").resolve()
    return not ({"site-packages", "dist-packages"} & {*resolved.parts} or {*_LIBRARY_FOLDERS} & {*resolved.parents})


@dataclass(frozen=True)
class _Leaf:
    """A value that is not looked into. Without a digest, it is not data and there is no telling whether it changed."""

    value: Any
    digest: str | None
    is_data: bool = False
    data: Any = None
    size: int = 0


@dataclass
class RestoreReport:
    """The names of the attributes that a restore left other than they were."""

    edited: list[str] = field(default_factory=list)  # the script builds them differently now
    lost: list[str] = field(default_factory=list)  # the run had changed them, and they are not data
    unknown: list[str] = field(default_factory=list)  # there is no telling, as for a simulator or a file


Place = tuple[str, str]  # the path of an object or container, and a key of it
# For objects that a notebook hands to a second run: each changed place's digest at the end, and its leaf at the start,
# whose value only says whether the place still holds the same object.
_EARLIER: dict[int, dict[Place, tuple[str | None, _Leaf | None]]] = {}


class Attributes:
    """Follows what a run changes in an object and in those that it holds.

    What stays as the script built it, such as a setting or a data set, is neither saved nor overwritten.
    """

    def __init__(self, root: object, skip: Collection[str] = (), apart: Sequence[object] = (), whole: bool = False):
        """`skip` names attributes of `root`, and `apart` objects, that are saved elsewhere. `whole` saves the rest."""
        self.root, self._skip, self._apart = root, skip, apart
        leaves = {} if whole else dict(self._leaves())
        self._built = {
            place: leaf if leaf.size < _SMALL else _Leaf(leaf.value, leaf.digest) for place, leaf in leaves.items()
        }
        self._restored: set[Place] = set()
        self._added: list[Place] = []  # by an earlier run on the same object
        for place, (left_with, first) in _EARLIER.get(id(root), {}).items():
            if place in leaves and leaves[place].digest == left_with:  # otherwise the user has set it since
                value = self._built.pop(place).value
                self._built |= {place: replace(first, value=value if first.value else None)} if first else {}
                self._added += [] if first else [place]

    def release(self) -> None:
        """The run has ended."""
        changes: dict[Place, tuple[str | None, _Leaf | None]] = {}
        for place, leaf in self._leaves():
            built = self._built.get(place)
            if leaf.is_data and (built is None or built.digest != leaf.digest):
                changes[place] = leaf.digest, replace(built, value=built.value is leaf.value) if built else None
        weakref.finalize(self.root, _EARLIER.pop, id(self.root), None)
        _EARLIER[id(self.root)] = changes

    def capture(self) -> dict[str, Any]:
        """`changed` has values. `constant` and `lost` have digests: of what is as built, and of what isn't data."""
        saved: dict[str, Any] = {"changed": [], "constant": {}, "lost": {}}
        arrays: dict[Place, np.ndarray] = {}
        for place, leaf in self._leaves():
            built = self._built.get(place)
            if leaf.digest and built and built.digest == leaf.digest and place not in self._restored:
                saved["constant"][_name(place)] = leaf.digest
            elif leaf.is_data:
                saved["changed"].append([*place, leaf.data, bool(built and built.value is leaf.value)])
                arrays |= {place: leaf.value} if isinstance(leaf.value, np.ndarray) else {}
            else:
                saved["lost"][_name(place)] = leaf.digest
        return saved | {"views": _views(arrays)}

    def restore(self, saved: dict[str, Any]) -> RestoreReport:
        """Put back all that can be."""
        wanted = {
            place: (leaf.data, True)
            for place, leaf in self._built.items()
            if leaf.is_data and _name(place) in saved["constant"]
        }
        changed = {(path, key): (data, was_kept) for path, key, data, was_kept in saved["changed"]}
        self._restored |= changed.keys()
        holders, report = dict(self._holders()), RestoreReport()
        for path, key in set(self._added) - changed.keys() - wanted.keys():
            if isinstance(holders.get(path), dict) and _name((path, key)) not in saved["constant"]:
                holders[path].pop(key, None)
        views = set(saved["views"]).intersection(_views(self._arrays()))
        for place, (data, was_kept) in (wanted | changed).items():
            try:
                self._put(holders[place[0]], place, data, was_kept, is_view=_name(place) in views)
            except (KeyError, NotDataError):
                report.lost.append(_name(place))
        report.unknown += sorted(set(saved["views"]) - views)

        now = {_name(place): leaf for place, leaf in self._leaves()}
        for kind, names in (("constant", report.edited), ("lost", report.lost)):
            for name, digest in saved[kind].items():
                leaf = now.get(name)
                if leaf is None or digest is None or leaf.digest != digest:
                    (names if leaf and _can_tell(leaf, digest) else report.unknown).append(name)
        return report

    def _put(self, holder: Any, place: Place, data: Any, was_kept: bool, is_view: bool) -> None:
        if place[1] == "#":
            if len(holder) != data:
                raise KeyError(place)
            return
        key = next((key for key, _ in _items(holder) if str(key) == place[1]), place[1])
        if isinstance(holder, list | tuple) and isinstance(key, str):
            raise KeyError(place)
        current: Any = holder.get(key) if isinstance(holder, dict) else holder[key]
        leaf = _leaf(current)
        if leaf.is_data and leaf.digest == _digest(data)[0] and (not isinstance(holder, dict) or key in holder):
            return
        if _has_own_state(current):
            current.load_state_dict(from_data(data))
            return
        value = from_data(data, current)
        if (is_view or isinstance(current, torch.nn.Parameter)) and _copy_into(current, value):
            return
        # What the script built and the run changed in place may be shared with other envs, or with a callback.
        built = self._built.get(place)
        if was_kept and built and _copy_into(built.value, value):
            value = built.value
        if value is not current:
            if isinstance(holder, tuple):
                raise KeyError(place)
            holder[key] = value

    def _arrays(self) -> dict[Place, np.ndarray]:
        return {place: leaf.value for place, leaf in self._leaves() if isinstance(leaf.value, np.ndarray)}

    def _holders(self) -> Iterator[tuple[str, Any]]:
        for path, holder, _ in self._walk():
            yield path, holder

    def _leaves(self) -> Iterator[tuple[Place, _Leaf]]:
        for path, _, leaves in self._walk():
            yield from (((path, key), leaf) for key, leaf in leaves.items())

    def _walk(self) -> Iterator[tuple[str, Any, dict[str, _Leaf]]]:
        """Each object's attributes, and each container that holds objects, with its path and its leaves."""
        seen = {id(self.root), *map(id, self._apart)}
        if _is_simulator(self.root):
            yield "", {}, {"simulator": _Leaf(None, None)}
            return
        waiting: deque[tuple[str, Any, bool]] = deque([("", vars(self.root), False)])
        while waiting:
            path, holder, is_container = waiting.popleft()
            leaves = {"#": _leaf(len(holder))} if is_container else {}
            for key, value in _items(holder):
                skipped = key in _NOT_STATE or (not path and key in self._skip)
                if skipped or issubclass(type(value), _NO_STATE) or id(value) in seen or _is_a_time(value):
                    continue
                inner = None if len(seen) > _MAX_OBJECTS else _inside(value)
                if inner is None:
                    leaves[str(key)] = _leaf(value)
                else:
                    seen.add(id(value))
                    waiting.append((_name((path, str(key))), inner, inner is value))
            yield path, holder, leaves


def _name(place: Place) -> str:
    return ".".join(part for part in place if part not in ("", "#"))


def _views(arrays: dict[Place, np.ndarray]) -> list[str]:
    """The names of the arrays that share their memory with another of these."""
    owners = Counter(id(array if array.base is None else array.base) for array in arrays.values())
    return [
        _name(place) for place, array in arrays.items() if owners[id(array if array.base is None else array.base)] > 1
    ]


def _is_a_time(value: object) -> bool:
    """A reading of this process's clock, or a deadline set from one. A later process has its own."""
    return type(value) is float and _STARTED - _HOUR < value < time.time() + _WEEK


def _can_tell(leaf: _Leaf, digest: str | None) -> bool:
    """Whether another digest means another value."""
    if isinstance(leaf.value, GeneratorType | itertools.count | itertools.cycle):
        return True
    is_comparable = leaf.is_data or type(leaf.value).__module__.startswith(_COMPARABLE)
    return is_comparable and None not in (digest, leaf.digest)


def _items(holder: Any) -> list[tuple[Any, Any]]:
    return list(holder.items() if isinstance(holder, dict) else enumerate(holder))


def _is_simulator(value: object) -> bool:
    return type(value).__module__.startswith(_SIMULATORS) or getattr(type(value), "_zoo_opaque", False)


def _inside(value: Any) -> Any:
    """The attributes or items to look into. Other libraries' objects are left alone, as is plain data."""
    kind = type(value)
    if kind in (*MAPPINGS, list, tuple):
        return (
            None if _is_data(value) and not any(isinstance(v, torch.nn.Parameter) for _, v in _items(value)) else value
        )
    if _has_own_state(value):
        return None
    if (
        kind in PLAIN
        or kind in _FUNCTIONS
        or _is_simulator(value)
        or isinstance(value, Enum | torch.Tensor | np.ndarray | dict | list)
    ):
        return None
    is_ours = isinstance(value, gym.Env | BaseCallback | SimpleNamespace) or kind.__module__.startswith(_OPEN_LIBRARIES)
    module = sys.modules.get(kind.__module__)
    is_users = kind.__module__ == "__main__" or is_users_file(getattr(module, "__file__", None))
    return getattr(value, "__dict__", None) if is_ours or is_users else None


def _has_own_state(value: Any) -> bool:
    """As a network or an optimizer has. An env's or a callback's `state_dict()` may be only a part of its state."""
    return is_stateful(value) and not isinstance(value, gym.Env | BaseCallback | VecEnv)


def _is_data(value: Any) -> bool:
    try:
        as_data(value)
    except (NotDataError, RecursionError):
        return False
    return True


def _leaf(value: Any) -> _Leaf:
    if isinstance(value, _FUNCTIONS):
        return _Leaf(value, _digest(getattr(value, "__qualname__", ""))[0])
    try:
        data = as_data(value.state_dict() if _has_own_state(value) else value)
    except (NotDataError, RecursionError):
        return _Leaf(value, None if _is_simulator(value) else _digest(value)[0])
    digest, size = _digest(data)
    return _Leaf(value, digest, True, data, size)


def _digest(value: Any) -> tuple[str | None, int]:
    """Of its pickle, which is never stored, and that pickle's size."""
    digest, sizes = hashlib.sha256(), []

    def write(chunk: Any) -> None:
        digest.update(chunk)
        sizes.append(memoryview(chunk).nbytes)

    pickler = pickle.Pickler(SimpleNamespace(write=write), protocol=4)
    pickler.fast = True  # equal values give equal bytes, whichever of their parts are the same object
    try:
        pickler.dump(value)
    except Exception:  # an object's own __reduce__ can raise anything
        return None, 0
    return digest.hexdigest()[:16], sum(sizes)


def _copy_into(target: Any, value: Any) -> bool:
    if isinstance(target, np.ndarray | torch.Tensor):
        if (getattr(value, "shape", None), getattr(value, "dtype", None)) != (target.shape, target.dtype):
            return False
        if isinstance(target, torch.Tensor):
            target.data.copy_(value)
        elif target.flags.writeable:
            target[...] = value
        return isinstance(target, torch.Tensor) or target.flags.writeable
    if type(target) is not type(value) or not isinstance(target, dict | set | list | deque):
        return False
    target.clear()
    (target.update if isinstance(target, dict | set) else target.extend)(value)
    return True
