"""The state of a user's objects as data: what their `state_dict()` gives, and the attributes that a run changed.

Nothing is pickled into a snapshot, and no class is named in one, so restoring it runs no stored code.
"""

import hashlib
import pickle
import random
import sys
import sysconfig
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum
from pathlib import Path, PurePath
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.monitor import ResultsWriter

from zoo.errors import ZooError

_PLAIN = frozenset({bool, int, float, str, type(None)})
_SEQUENCES = {kind.__name__: kind for kind in (tuple, set, frozenset, bytes)}
_MAPPINGS = (dict, OrderedDict, defaultdict, Counter)
_BIT_GENERATORS = ("PCG64", "PCG64DXSM", "MT19937", "Philox", "SFC64")
_CODE = (type, FunctionType, BuiltinFunctionType, MethodType, ModuleType)
_NO_STATE = (*_CODE, BaseAlgorithm, Logger, ResultsWriter, gym.envs.registration.EnvSpec)
_NOT_STATE = ("t_start", "class_attributes", "_saved_kwargs", "zoo_recorder")
_OPEN_LIBRARIES = ("gymnasium.", "stable_baselines3.", "sb3_contrib.", "torch.nn.", "zoo.")
_SIMULATORS = ("gymnasium.envs.box2d.", "gymnasium.envs.mujoco.", "gymnasium_robotics.", "panda_gym.")
_LIBRARY_FOLDERS = [Path(sysconfig.get_path(kind)).resolve() for kind in ("stdlib", "purelib", "platlib", "scripts")]
_MAX_OBJECTS = 10_000  # that are looked into
_SMALL = 2**16  # bytes


class NotDataError(Exception):
    """A value that only a pickle could hold."""


def as_data(value: Any) -> Any:
    """A copy that JSON and arrays can hold, from which `from_data` gives every type and bit back."""
    kind = type(value)
    if kind in _PLAIN:
        return value
    if isinstance(value, Enum):
        return {"enum": value.name}
    if isinstance(value, list):
        return list(value) if _PLAIN.issuperset(map(type, value)) else [as_data(item) for item in value]
    if kind in _MAPPINGS:
        return {"dict": [[as_data(key), as_data(item)] for key, item in value.items()]}
    if kind in _SEQUENCES.values() or kind is deque:
        return {kind.__name__: as_data(list(value)), **({"maxlen": value.maxlen} if kind is deque else {})}
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
        return {"array" if isinstance(value, np.ndarray) else "scalar": np.array(value)}
    if isinstance(value, torch.Tensor) and value.dtype != torch.bfloat16 and not value.is_sparse:
        return {"tensor": value.detach().cpu().numpy().copy()}
    if isinstance(value, PurePath):
        return {"path": str(value)}
    if kind is np.random.Generator:
        return {"generator": as_data(value.bit_generator.state)}
    if kind is np.random.RandomState:
        return {"random_state": as_data(value.get_state(legacy=False))}
    if kind is random.Random:
        return {"random": as_data(value.getstate())}
    raise NotDataError(kind.__name__)


def from_data(data: Any, like: Any = None) -> Any:
    """The inverse of `as_data`. `like` is the value that it replaces, which gives an enum its class."""
    match data:
        case list():
            return [from_data(item) for item in data]
        case {"dict": pairs}:
            made = like.copy() if type(like) in _MAPPINGS else {}
            earlier = dict(made)
            made.clear()
            for key, item in ((from_data(key), item) for key, item in pairs):
                made[key] = from_data(item, earlier.get(key))
            return made
        case {"deque": items, "maxlen": length}:
            return deque(from_data(items), length)
        case {"array": array} | {"scalar": array}:
            return np.array(array) if "array" in data else array[()]
        case {"tensor": array}:
            return torch.tensor(array, device=like.device if isinstance(like, torch.Tensor) else None)
        case {"path": text}:
            return Path(text)
        case {"enum": name}:
            if not isinstance(like, Enum):
                raise NotDataError("Enum")
            return type(like)[name]
        case {"generator": _} | {"random_state": _} | {"random": _}:
            return _generator(*next(iter(data.items())), like)
        case dict():
            ((name, items),) = data.items()
            return _SEQUENCES[name](from_data(items))
    return data


def _generator(kind: str, data: Any, like: Any) -> Any:
    """A generator is often shared, so the one that is there gets the state."""
    state = from_data(data)
    if kind == "random":
        like = like if type(like) is random.Random else random.Random()
        like.setstate(state)
    elif kind == "random_state":
        like = like if type(like) is np.random.RandomState else np.random.RandomState()
        like.set_state(state)
    else:
        bits = getattr(np.random, _BIT_GENERATORS[_BIT_GENERATORS.index(state["bit_generator"])])
        if not (type(like) is np.random.Generator and type(like.bit_generator) is bits):
            like = np.random.Generator(bits())
        like.bit_generator.state = state
    return like


def is_stateful(holder: object) -> bool:
    """By its class, since a wrapper may answer for what it wraps."""
    return hasattr(type(holder), "state_dict") and hasattr(type(holder), "load_state_dict")


def state_dicts(holders: Sequence[Any]) -> list[list[Any]]:
    """The class name and the state of each holder that has `state_dict()` and `load_state_dict()`."""
    states = []
    for holder in filter(is_stateful, holders):
        try:
            states.append([type(holder).__name__, as_data(holder.state_dict())])
        except NotDataError as error:
            raise ZooError(
                f"{type(holder).__name__}.state_dict() holds a {error}, which can't be saved as data. Return numbers, "
                "strings, arrays, tensors or random generators, in lists, tuples, sets and dicts."
            ) from None
    return states


def load_state_dicts(holders: Sequence[Any], states: Sequence[Sequence[Any]]) -> None:
    waiting = [list(state) for state in states]
    for holder in filter(is_stateful, holders):
        if state := next((state for state in waiting if state[0] == type(holder).__name__), None):
            waiting = [other for other in waiting if other is not state]
            try:
                holder.load_state_dict(from_data(state[1]))
            except NotDataError:  # an enum, whose class only the holder knows
                holder.load_state_dict(from_data(state[1], holder.state_dict()))


def is_users_file(path: str | None) -> bool:
    """Whether a module's file is neither Python's nor an installed package's. A notebook has none."""
    resolved = Path(path or ".").resolve()
    return not ({"site-packages", "dist-packages"} & {*resolved.parts} or {*_LIBRARY_FOLDERS} & {*resolved.parents})


@dataclass(frozen=True)
class _Leaf:
    """A value that is not looked into. Without a digest, it is not data and there is no telling whether it changed."""

    value: Any
    digest: str | None
    is_data: bool = False
    data: Any = None
    size: int = 0


class Attributes:
    """Follows what a run changes in an object and in those that it holds.

    What stays as the script built it, such as a setting or a data set, is neither saved nor overwritten.
    """

    def __init__(self, root: object, skip: Collection[str] = (), apart: Sequence[object] = (), whole: bool = False):
        """`skip` names attributes of `root`, and `apart` objects, that are saved elsewhere. `whole` saves the rest."""
        self._root, self._skip, self._apart = root, skip, apart
        self._built = {
            place: leaf if leaf.size < _SMALL else _Leaf(leaf.value, leaf.digest)
            for place, leaf in ([] if whole else self._leaves())
        }
        self._restored: set[tuple[str, str]] = set()

    def capture(self) -> dict[str, Any]:
        """`changed` has the values. `constant` has digests of the rest, and `lost` names what is neither."""
        saved: dict[str, Any] = {"changed": [], "constant": {}, "lost": []}
        for place, leaf in self._leaves():
            built = self._built.get(place)
            if leaf.digest and built and built.digest == leaf.digest and place not in self._restored:
                saved["constant"][_name(place)] = leaf.digest
            elif leaf.is_data:
                saved["changed"].append([*place, leaf.data])
            else:
                saved["lost"].append(_name(place))
        return saved

    def restore(self, saved: dict[str, Any]) -> list[str]:
        """Put back all that can be, and return the names of the attributes that are still not as they were."""
        wanted = {place: leaf.data for place, leaf in self._built.items() if leaf.is_data}
        wanted = {place: data for place, data in wanted.items() if _name(place) in saved["constant"]}
        changed = {(path, key): data for path, key, data in saved["changed"]}
        self._restored |= changed.keys()
        holders, wrong = dict(self._holders()), list(saved["lost"])
        for place, data in (wanted | changed).items():
            try:
                self._put(holders[place[0]], place, data)
            except (KeyError, NotDataError):
                wrong.append(_name(place))
        now = {_name(place): leaf.digest for place, leaf in self._leaves()}
        return [*wrong, *(name for name, digest in saved["constant"].items() if now.get(name) != digest)]

    def _put(self, holder: Any, place: tuple[str, str], data: Any) -> None:
        if place[1] == "#":
            if len(holder) != data:
                raise KeyError(place)
            return
        key = next((key for key, _ in _items(holder) if str(key) == place[1]), place[1])
        if isinstance(holder, list | tuple) and isinstance(key, str):
            raise KeyError(place)
        current = holder.get(key) if isinstance(holder, dict) else holder[key]
        leaf = _leaf(current)
        if leaf.is_data and leaf.digest == _digest(data)[0] and (key in holder or not isinstance(holder, dict)):
            return
        value = from_data(data, current)
        # What the script built may be shared with other envs, or with a callback.
        built = place in self._built and self._built[place].value is current
        if not ((built or isinstance(current, torch.nn.Parameter)) and _copy_into(current, value)):
            if isinstance(holder, tuple):
                raise KeyError(place)
            holder[key] = value

    def _holders(self) -> Iterator[tuple[str, Any]]:
        for path, holder, _ in self._walk():
            yield path, holder

    def _leaves(self) -> Iterator[tuple[tuple[str, str], _Leaf]]:
        for path, _, leaves in self._walk():
            yield from (((path, key), leaf) for key, leaf in leaves.items())

    def _walk(self) -> Iterator[tuple[str, Any, dict[str, _Leaf]]]:
        """Each object's attributes, and each container that holds objects, with its path and its leaves."""
        seen = {id(self._root), *map(id, self._apart)}
        if _is_simulator(self._root):
            yield "", {}, {"simulator": _Leaf(None, None)}
            return
        waiting: deque[tuple[str, Any, bool]] = deque([("", vars(self._root), False)])
        while waiting:
            path, holder, is_container = waiting.popleft()
            leaves = {"#": _leaf(len(holder))} if is_container else {}
            for key, value in _items(holder):
                skipped = key in _NOT_STATE or (not path and key in self._skip)
                if skipped or issubclass(type(value), _NO_STATE) or id(value) in seen:
                    continue
                inner = None if len(seen) > _MAX_OBJECTS else _inside(value)
                if inner is None:
                    leaves[str(key)] = _leaf(value)
                else:
                    seen.add(id(value))
                    waiting.append((_name((path, str(key))), inner, inner is value))
            yield path, holder, leaves


def _name(place: tuple[str, str]) -> str:
    return ".".join(part for part in place if part not in ("", "#"))


def _items(holder: Any) -> list[tuple[Any, Any]]:
    return list(holder.items() if isinstance(holder, dict) else enumerate(holder))


def _is_simulator(value: object) -> bool:
    return type(value).__module__.startswith(_SIMULATORS) or getattr(type(value), "_zoo_opaque", False)


def _inside(value: Any) -> Any:
    """The attributes or items to look into. Other libraries' objects are left alone, as is plain data."""
    kind = type(value)
    if kind in (*_MAPPINGS, list, tuple):
        return None if _is_data(value) else value
    if kind in _PLAIN or _is_simulator(value) or isinstance(value, Enum | torch.Tensor | np.ndarray | dict | list):
        return None
    is_ours = isinstance(value, gym.Env | BaseCallback | SimpleNamespace) or kind.__module__.startswith(_OPEN_LIBRARIES)
    module = sys.modules.get(kind.__module__)
    is_users = kind.__module__ == "__main__" or is_users_file(getattr(module, "__file__", None))
    return getattr(value, "__dict__", None) if is_ours or is_users else None


def _is_data(value: Any) -> bool:
    try:
        as_data(value)
    except (NotDataError, RecursionError):
        return False
    return True


def _leaf(value: Any) -> _Leaf:
    try:
        data = as_data(value)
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
