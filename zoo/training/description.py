"""What defines a script's model, so that a folder is not continued by another."""

import hashlib
import inspect
import re
from pathlib import Path
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.base_class import BaseAlgorithm
from torch.optim import Optimizer

from zoo.agents.describe import describe_model
from zoo.agents.schedules import schedules_of
from zoo.checkpoint.manifest import Manifest
from zoo.errors import ZooError
from zoo.privacy import is_same_text
from zoo.recipes.env_settings import ATTRIBUTES, UNKNOWN
from zoo.recipes.serialize import plain, serialize_recipe
from zoo.recipes.values import Curve, Name, Schedule

_LISTED = 12
_MAY_CHANGE = ("monitor_kwargs", "env_kwargs.render_mode", f"env_kwargs.{ATTRIBUTES}")  # a resume point has the last


def _describe(model: BaseAlgorithm, manifest: Manifest) -> dict[str, str]:
    """All that must be the same for a script's model to go on with a run, as text that can be shown."""
    settings = {
        "algorithm": type(model).__name__,
        "env": (manifest.env_id or "").rpartition(":")[2],
        "seed": manifest.seed,
        "observation space": model.observation_space,
        "action space": model.action_space,
        **{f"env_kwargs.{key}": value for key, value in _without_modules(manifest.env_kwargs).items()},
        **serialize_recipe(_without_modules(manifest.recipe), brief=True),
        **{key: _schedule_text(value) for key, value in schedules_of(model).items()},
        **_own_arguments(model),
    }
    settings = {key: value for key, value in settings.items() if key not in _MAY_CHANGE}
    leaves = {name: module for name, module in model.policy.named_modules() if not list(module.children())}
    settings |= {f"layer {name}": module for name, module in leaves.items()}
    for name, tensor in model.policy.state_dict().items():
        if not isinstance(leaves.get(name.rpartition(".")[0]), torch.nn.Linear):  # which shows its own shape
            settings[f"shape of {name}"] = tuple(tensor.shape)
    return {key: re.sub(r" at 0x\w+", "", str(value)) for key, value in settings.items()}


def _without_modules(value: Any) -> Any:
    """A class may move from the script into a module. The function that masks actions is code, like a lambda."""
    if isinstance(value, dict):
        return {key: UNKNOWN if key == "action_mask_fn" else _without_modules(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_without_modules, value))
    return Name(value.path.rpartition(".")[2]) if isinstance(value, Name) else value


def is_trained(model: BaseAlgorithm) -> bool:
    """`set_parameters` leaves the step count at 0, but loads the optimizers too."""
    holders = (value for module in model.policy.modules() for value in vars(module).values())
    states = (state for each in holders if isinstance(each, Optimizer) for state in each.state.values())
    return bool(model.num_timesteps) or any(state.get("step", 1) for state in states)


def weights_digest(model: BaseAlgorithm) -> str:
    digest = hashlib.sha256()
    for tensor in model.policy.parameters():
        digest.update(tensor.detach().cpu().float().numpy().tobytes())
    return digest.hexdigest()


def _schedule_text(schedule: float | Schedule) -> str:
    if not (isinstance(schedule, Curve) and schedule.shape == "table"):
        return str(plain(schedule))
    values = [f"{schedule(progress):.4g}" for progress in np.linspace(1, 0, 101)]
    digest = hashlib.sha256(" ".join(values).encode()).hexdigest()[:6]
    return f"a function from {values[0]} through {values[50]} to {values[-1]} ({digest})"


def _own_arguments(model: BaseAlgorithm) -> dict[str, Any]:
    """The plain arguments that a user's subclass adds."""
    own = [cls for cls in type(model).__mro__ if not cls.__module__.startswith(("stable_baselines3", "sb3_contrib"))]
    names = {
        name for cls in own if "__init__" in vars(cls) for name in inspect.signature(vars(cls)["__init__"]).parameters
    }
    values = {name: vars(model).get(name) for name in sorted(names - {"verbose", "tensorboard_log", "learning_rate"})}
    return {name: value for name, value in values.items() if isinstance(value, int | float | str)}


def differences(saved: dict[str, str], now: dict[str, str]) -> list[str]:
    return [key for key in saved | now if not is_same_text(saved.get(key, "none"), now.get(key, "none"))]


def mismatch(folder: Path, lines: list[str], round_index: int = 0) -> ZooError:
    """`lines` say what differs."""
    lines = [*lines[:_LISTED], *[f"and {len(lines) - _LISTED} more"] * (len(lines) > _LISTED)]
    lead = f"{folder} holds the run of another model{f', from round {round_index + 1} on' * bool(round_index)}:"
    remedy = (
        "To go on with that run, build the model as it was. To start a new one, pass another folder (and another "
        "push_to, if you have one), or force=True."
    )
    return ZooError("\n".join([lead, *(f"  {line}" for line in lines), remedy]))


def describe_live(model: BaseAlgorithm) -> tuple[Manifest, dict[str, str]]:
    manifest = describe_model(model)
    return manifest, _describe(model, manifest)
