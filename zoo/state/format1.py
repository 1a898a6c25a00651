"""Reading resume points of format 1, which held a script's attributes as plain data under dotted paths."""

import functools
import random
import re
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Collection, Sequence
from enum import Enum, EnumType
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.utils import FloatSchedule
from stable_baselines3.common.vec_env import VecEnv

from zoo.agents.schedules import sb3_schedule
from zoo.envs.layers import local_envs, vec_layers
from zoo.recipes.parse import parse_value
from zoo.recipes.values import Schedule
from zoo.state.contents import LostError
from zoo.state.packing import loaded
from zoo.state.slots import is_stateful

_SEQUENCES = {kind.__name__: kind for kind in (tuple, set, frozenset, bytes)}
_MAPPINGS = (dict, OrderedDict, defaultdict, Counter)
_BIT_GENERATORS = ("PCG64", "PCG64DXSM", "MT19937", "Philox", "SFC64")


def from_data(data: Any, like: Any = None) -> Any:
    """`like` is the value that it replaces, which lends what has no name."""
    match data:
        case list():
            likes = like if isinstance(like, list) and like else [None]
            return [from_data(item, likes[min(index, len(likes) - 1)]) for index, item in enumerate(data)]
        case {"dict": pairs, "kind": kind}:
            made = like.copy() if type(like) in _MAPPINGS else _empty_mapping(kind)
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
                raise LostError(path)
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
    if mapping := next((each for each in _MAPPINGS if each.__name__ == kind), None):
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


def upgrade(tree: dict[str, Any], steps: int, encode_data: Callable[[Any], dict[str, Any]]) -> dict[str, Any]:
    """The same point with the keys of format 2. Values in format 1's encoding lie under the key `format1`."""
    books, chance, episodes = (loaded(tree[key]) for key in ("books", "chance", "episodes"))
    journal, script, run = books.get("journal", {}), loaded(tree.get("script")), tree["run"]
    ended_early = bool(run.get("ended_early") or episodes.get("obstacle"))
    logged = {key: [from_data(value), *rest] for key, (value, *rest) in journal.get("unwritten", {}).items()}
    records = [
        record | {key: _marked(record[key]) for key in ("states", "start_states") if key in record}
        for record in episodes.get("records", ())
    ]
    for record in records:
        record["globals"] = record.get("globals") and dict(
            zip(("python", "numpy"), from_data(record["globals"]), strict=True)
        )
    around = {key: episodes.get(key) for key in ("last", "normalize", "monitor", "frames", "lstm")}
    return {
        "format": 1,
        "run": run
        | {
            "steps": steps,
            "ended_early": ended_early,
            "has_ended": ended_early or steps >= run.get("horizon", steps + 1),
        },
        "logs": {
            "offsets": journal,
            "evaluations": books.get("evaluations", {}),
            "evaluates": books.get("evaluates", True),
        },
        "logger": encode_data(logged),
        "callbacks": {
            "numbers": books.get("callbacks", []),
            "classes": books.get("callback_classes"),
            "states": _marked(books.get("callback_states", ())),
        },
        "generators": {
            "global": chance["generators"],
            **{key: chance.get(key) for key in ("action_space", "noise", "sde")},
        },
        "episodes": {"records": records, "states": _marked(episodes.get("states", ())), "around": encode_data(around)},
        "buffer": tree["buffer"],
        "round": script
        and {"index": 0, "step_offset": 0, **{key: script[key] for key in ("description", "first_weights")}},
        "objects": None,
        "format1": script,
    }


def _marked(states: Sequence[Sequence[Any]]) -> list[list[Any]]:
    return [[name, {"format1": state}] for name, state in states]


def constants(venv: VecEnv, saved: dict[str, Any], records: Sequence[dict[str, Any]]) -> dict[int, Collection[str]]:
    """By each env's id, the attributes that were still as built. The point has only their names."""
    layers = [(layer, saved["attributes"].get(f"vec {depth}")) for depth, layer in enumerate(vec_layers(venv))]
    envs = [(env, record.get("attributes")) for env, record in zip(local_envs(venv), records, strict=False)]
    return {id(holder): attributes["constant"] for holder, attributes in (*layers, *envs) if attributes}


def restore_script(model: BaseAlgorithm, callbacks: Sequence[BaseCallback], saved: dict[str, Any]) -> dict[str, str]:
    """Put back what training had changed, but for the envs' attributes. Return what is lost, with the reasons."""
    assert model.env is not None
    roots: dict[str, Any] = {"model": model, "buffer": getattr(model, "replay_buffer", None)}
    roots |= {f"module {name}": module for name, module in model.policy.named_modules()}
    roots |= {f"vec {depth}": layer for depth, layer in enumerate(vec_layers(model.env))}
    for rank, callback in enumerate(callbacks):
        earlier = sum(type(other) is type(callback) for other in callbacks[:rank])
        roots[f"callback {type(callback).__name__} {earlier}"] = callback
    lost: dict[str, str] = {}
    for name, attributes in saved["attributes"].items():
        lost |= {} if roots.get(name) is None else restore_attributes(roots[name], attributes)
    for name, tensor in model.policy.named_parameters():
        tensor.requires_grad_(name not in saved["frozen"])
    for key, text in saved["schedules"].items():  # a callback had put other functions in their place
        value = parse_value(key, text)
        function = FloatSchedule(sb3_schedule(value) if isinstance(value, Schedule) else value)
        setattr(model, {"learning_rate": "lr_schedule"}.get(key, key), function)
    return {name: why for name, why in lost.items() if not re.search("schedule|clip_range|learning_rate", name)}


def restore_attributes(root: Any, saved: dict[str, Any]) -> dict[str, str]:
    names = [name for name, digest in saved["lost"].items() if digest]
    for path, key, data, was_kept in saved["changed"]:
        name = f"{path}.{key}".strip(".#")
        try:
            holder = _follow(root, path)
            if key != "#":
                _put(holder, key, data, was_kept or name in saved["views"])
            elif len(holder) != data:
                names.append(name)
        except (LookupError, TypeError, LostError):
            names.append(name)
    return {} if is_stateful(root) else {f"{type(root).__name__}'s {name}": "was not saved" for name in names}


def _follow(holder: Any, path: str) -> Any:
    """The container, or the attributes of the object, at a path. A key may have dots of its own."""
    holder = holder if isinstance(holder, dict | list | tuple) else vars(holder)
    if not path:
        return holder
    for key in holder if isinstance(holder, dict) else range(len(holder)):
        if f"{path}.".startswith(f"{key}."):
            return _follow(holder[key], path[len(f"{key}.") :])
    raise KeyError(path)


def _put(holder: Any, text: str, data: Any, in_place: bool) -> None:
    key = next((key for key in holder if str(key) == text), text) if isinstance(holder, dict) else int(text)
    current: Any = holder.get(key) if isinstance(holder, dict) else holder[key]
    if is_stateful(current) and not isinstance(current, gym.Env | BaseCallback | VecEnv):
        current.load_state_dict(from_data(data))
        return
    value = from_data(data, current)
    if isinstance(current, torch.Tensor) and (in_place or current.requires_grad) and current.shape == value.shape:
        current.data.copy_(value)
    elif in_place and isinstance(current, np.ndarray) and np.shape(value) == current.shape and current.flags.writeable:
        current[...] = value
    elif in_place and type(current) is type(value) and isinstance(current, dict | set | list | deque):
        current.clear()
        (current.update if isinstance(current, dict | set) else current.extend)(value)
    elif value is not current and not (isinstance(holder, tuple) and np.array_equal(value, current)):
        holder[key] = value


def restore_sde_noise(model: Any, noise: list[np.ndarray]) -> None:
    """A point of format 1 was taken just after gSDE had drawn the rollout's noise."""
    distribution = getattr(model, "actor", model.policy).action_dist
    if len(noise[1]) == model.n_envs:
        for name, array in zip(("exploration_mat", "exploration_matrices"), noise, strict=True):
            setattr(
                distribution, name, torch.tensor(array, device=model.device).reshape(getattr(distribution, name).shape)
            )
