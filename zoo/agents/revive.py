"""From a checkpoint's inert values to real ones. Only allowed or trusted names are imported."""

import functools
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.noise import ActionNoise, NormalActionNoise, OrnsteinUhlenbeckActionNoise
from stable_baselines3.common.utils import LinearSchedule

from zoo.checkpoint.hyperparameters import NOISES
from zoo.checkpoint.inert import Function, Instance, names_needed
from zoo.checkpoint.spaces import Space, read_space
from zoo.checkpoint.tensors import Tensor
from zoo.envs.spaces import build_space
from zoo.errors import ZooError
from zoo.recipes.names import import_name
from zoo.recipes.values import Linear, Name


@dataclass(frozen=True)
class MissingSchedule:
    """Stands in for a schedule that couldn't be recovered, so that training with it fails instead of guessing."""

    key: str

    def __call__(self, progress_remaining: float) -> float:
        raise ZooError(f"This agent's {self.key} is unknown. Use `zoo resume` with --hyperparams {self.key}:VALUE.")


def revive(value: Any, trust: Collection[str]) -> Any:
    match value:
        case dict():
            return {key: revive(item, trust) for key, item in value.items()}
        case list() | tuple():
            return type(value)(revive(item, trust) for item in value)
        case Name() | Function():
            return import_name(next(names_needed(value)), trust)
        case Linear():
            return LinearSchedule(value.start, value.end, value.end_fraction)
        case Tensor():
            return torch.from_numpy(value.array())
        case np.ndarray():
            return value.copy()
        case Instance(path="functools.partial", state=(function, args, keywords, *_)):
            return functools.partial(revive(function, trust), *revive(args, trust), **revive(keywords or {}, trust))
        case Instance():
            return _instance(value, trust)
    return value


def _instance(stored: Instance, trust: Collection[str]) -> Any:
    """A space, or an object with its attributes put back. The call that the pickle asks for is not made."""
    if stored.is_space and isinstance(space := read_space(stored), Space):
        return build_space(space)
    cls: Any = import_name(stored.path, trust)
    if not isinstance(cls, type) or stored.args or not isinstance(stored.state or {}, dict):
        raise ZooError(f"The source asks to call {stored.path}, and no stored call is run. Load it with your own code.")
    made: Any = object.__new__(cls)
    vars(made).update(revive(stored.state or {}, trust))
    return made


def revive_noise(stored: Instance, trust: Collection[str]) -> ActionNoise:
    if stored.path not in NOISES:
        return revive(stored, trust)
    state = stored.state
    mean, sigma = (np.array(state[key], dtype=float) for key in ("_mu", "_sigma"))
    if NOISES[stored.path] == "normal":
        return NormalActionNoise(mean, sigma)
    start = None if state.get("initial_noise") is None else np.array(state["initial_noise"], dtype=float)
    return OrnsteinUhlenbeckActionNoise(mean, sigma, float(state["_theta"]), float(state["_dt"]), start)
