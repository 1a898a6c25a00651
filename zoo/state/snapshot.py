"""The state of a user's objects as data, and their `state_dict()`.

Nothing is pickled into a snapshot, and restoring one imports nothing.
"""

import functools
import random
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Sequence
from contextlib import suppress
from enum import Enum, EnumType
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch

from zoo.errors import ZooError

PLAIN = frozenset({bool, int, float, str, type(None)})
_SEQUENCES = {kind.__name__: kind for kind in (tuple, set, frozenset, bytes)}
MAPPINGS = (dict, OrderedDict, defaultdict, Counter)
_BIT_GENERATORS = ("PCG64", "PCG64DXSM", "MT19937", "Philox", "SFC64")


class NotDataError(Exception):
    """A value that only a pickle could hold."""


def as_data(value: Any) -> Any:
    """A copy that JSON and arrays can hold, from which `from_data` gives every type and bit back."""
    kind = type(value)
    if kind in PLAIN:
        return value
    if isinstance(value, Enum):
        return {"enum": [kind.__module__, kind.__qualname__, value.name]}
    if isinstance(value, list):
        return list(value) if PLAIN.issuperset(map(type, value)) else [as_data(item) for item in value]
    if kind in MAPPINGS:
        factory = getattr(getattr(value, "default_factory", None), "__name__", None)
        return {
            "dict": [[as_data(key), as_data(item)] for key, item in value.items()],
            "kind": factory or kind.__name__,
        }
    if kind in _SEQUENCES.values() or kind is deque:
        items = sorted(value, key=repr) if isinstance(value, set | frozenset) else list(value)
        return {kind.__name__: as_data(items), **({"maxlen": value.maxlen} if kind is deque else {})}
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
    """The inverse of `as_data`. `like` is the value that it replaces, which lends what has no name."""
    match data:
        case list():
            likes = like if isinstance(like, list) and like else [None]
            return [from_data(item, likes[min(index, len(likes) - 1)]) for index, item in enumerate(data)]
        case {"dict": pairs, "kind": kind}:
            made = like.copy() if type(like) in MAPPINGS else _empty_mapping(kind)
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
        case {"enum": [module, path, name]}:
            named = functools.reduce(
                lambda owner, part: getattr(owner, part, None), path.split("."), sys.modules.get(module)
            )
            members: Any = type(like) if isinstance(like, Enum) else named
            if not isinstance(members, EnumType):
                raise NotDataError(path)
            return members[name]
        case {"generator": _} | {"random_state": _} | {"random": _}:
            ((kind, state),) = data.items()
            return _generator(kind, state, like)
        case dict():
            ((name, items),) = data.items()
            return _SEQUENCES[name](from_data(list(items)))
    return data


def _empty_mapping(kind: str) -> dict[Any, Any]:
    """`kind` names the class, or a defaultdict's factory."""
    if mapping := next((each for each in MAPPINGS if each.__name__ == kind), None):
        return mapping()
    return defaultdict(next((each for each in (int, float, list, set) if each.__name__ == kind), None))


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
            like = None
            with suppress(Exception):  # it may have no state to give before its first reset
                like = holder.state_dict()
            holder.load_state_dict(from_data(state[1], like))
