"""From a checkpoint's inert values to real ones. Only allowed or trusted names are imported."""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.noise import ActionNoise, NormalActionNoise, OrnsteinUhlenbeckActionNoise

from zoo.agents.schedules import sb3_schedule
from zoo.checkpoint.formats.inert import Function, Instance, names_needed
from zoo.checkpoint.formats.spaces import Space, read_space
from zoo.checkpoint.formats.tensors import Tensor
from zoo.checkpoint.hyperparameters import NOISES
from zoo.envs.spaces import build_space
from zoo.errors import ZooError
from zoo.recipes.trust import NO_TRUST, Trust
from zoo.recipes.values import Curve, Linear, Name


@dataclass(frozen=True)
class MissingSchedule:
    """Stands in for a schedule that couldn't be recovered, so that training with it fails instead of guessing."""

    key: str

    def __call__(self, progress_remaining: float) -> float:
        raise ZooError(f"This agent's {self.key} is unknown. Use `zoo resume` with --hyperparams {self.key}:VALUE.")


def instantiate(value: Any, trust: Trust = NO_TRUST) -> Any:
    """A checkpoint's or a recipe's value as SB3 takes it."""
    match value:
        case dict():
            return {key: instantiate(item, trust) for key, item in value.items()}
        case list() | tuple():
            return type(value)(instantiate(item, trust) for item in value)
        case Name():
            return trust.resolve_names(value)
        case Function():
            return trust.import_name(next(names_needed(value)))
        case Linear() | Curve():
            return sb3_schedule(value)
        case Tensor():
            return torch.from_numpy(value.array())
        case np.ndarray():
            return value.copy()
        case Instance(path="functools.partial", state=(function, args, keywords, *_)):
            return functools.partial(
                instantiate(function, trust), *instantiate(args, trust), **instantiate(keywords or {}, trust)
            )
        case Instance():
            return _instance(value, trust)
    return value


def _instance(stored: Instance, trust: Trust) -> Any:
    """A space, or an object with its attributes put back. The call that the pickle asks for is not made."""
    if stored.is_space and isinstance(space := read_space(stored), Space):
        return build_space(space)
    cls: Any = trust.import_name(stored.path)
    if not isinstance(cls, type) or stored.args or not isinstance(stored.state or {}, dict):
        raise ZooError(f"The source asks to call {stored.path}, and no stored call is run. Load it with your own code.")
    made: Any = object.__new__(cls)
    vars(made).update(instantiate(stored.state or {}, trust))
    return made


def instantiate_noise(stored: Instance) -> ActionNoise:
    """One of SB3's own noises."""
    state = stored.state
    mean, sigma = (np.array(state[key], dtype=float) for key in ("_mu", "_sigma"))
    if NOISES[stored.path] == "normal":
        return NormalActionNoise(mean, sigma)
    start = None if state.get("initial_noise") is None else np.array(state["initial_noise"], dtype=float)
    return OrnsteinUhlenbeckActionNoise(mean, sigma, float(state["_theta"]), float(state["_dt"]), start)
