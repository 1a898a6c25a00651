"""Putting a resume point back into the objects that a script has just built, with no code taken from the point."""

import hashlib
import inspect
import re
from pathlib import Path
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.save_util import load_from_zip_file, recursive_getattr
from stable_baselines3.common.utils import FloatSchedule
from stable_baselines3.common.vec_env import VecNormalize

from zoo.agents.buffers import storage
from zoo.agents.schedules import sb3_schedule, schedules_of
from zoo.checkpoint.manifest import Manifest
from zoo.envs.layers import env_layers, vec_layers
from zoo.errors import ZooError
from zoo.recipes.parse import parse_value
from zoo.recipes.serialize import plain, serialize_recipe
from zoo.recipes.values import Curve, Name, Schedule
from zoo.state.attributes import Attributes, RestoreReport
from zoo.state.recorder import has_recorders
from zoo.state.snapshot import is_stateful
from zoo.training.resume.episodes import note_unrestored
from zoo.training.run import Run

_LISTED = 12
_NOT_PROGRESS = ("verbose", "tensorboard_log", "start_time", "observation_space", "action_space", "_last_lstm_states")
_REPLACED = ("train", "collect_rollouts", "dump_logs", "_setup_learn", "_excluded_save_params")  # while a run lasts
_LIBRARIES = ("torch.", "stable_baselines3.", "sb3_contrib.")
_ENV_PLUMBING = (
    "envs",
    "buf_obs",
    "buf_rews",
    "buf_dones",
    "buf_infos",
    "actions",
    "remotes",
    "work_remotes",
    "processes",
)
_VEC_PLUMBING = ("venv", "observation_space", "action_space", "render_mode", "metadata", "_seeds", "_options")


def describe(model: BaseAlgorithm, manifest: Manifest) -> dict[str, str]:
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
    settings = {
        key: value for key, value in settings.items() if key not in ("monitor_kwargs", "env_kwargs.render_mode")
    }
    leaves = {name: module for name, module in model.policy.named_modules() if not list(module.children())}
    settings |= {f"layer {name}": module for name, module in leaves.items()}
    for name, tensor in model.policy.state_dict().items():
        if not isinstance(leaves.get(name.rpartition(".")[0]), torch.nn.Linear):  # which shows its own shape
            settings[f"shape of {name}"] = tuple(tensor.shape)
    return {key: re.sub(r" at 0x\w+", "", str(value)) for key, value in settings.items()}


def _without_modules(value: Any) -> Any:
    """A class may move from the script into a module."""
    if isinstance(value, dict):
        return {key: _without_modules(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_without_modules, value))
    return Name(value.path.rpartition(".")[2]) if isinstance(value, Name) else value


def weights_digest(model: BaseAlgorithm) -> str | None:
    """Of a model that has been trained before. A new one's depend on the machine, or on no seed at all."""
    if not model.num_timesteps:
        return None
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
    values = {name: vars(model).get(name) for name in sorted(names - {*_NOT_PROGRESS, "learning_rate"})}
    return {name: value for name, value in values.items() if isinstance(value, int | float | str)}


def differences(saved: dict[str, str], now: dict[str, str]) -> list[str]:
    return [key for key in saved | now if saved.get(key) != now.get(key)]


def mismatch(folder: Path, saved: dict[str, str], now: dict[str, str], keys: list[str]) -> ZooError:
    lines = [f"  {key}: {saved.get(key, 'none')} in the folder, {now.get(key, 'none')} now" for key in keys[:_LISTED]]
    lines += [f"  and {len(keys) - _LISTED} more"] * (len(keys) > _LISTED)
    remedy = "To go on with that run, build the model as it was. To start a new one, pass another folder."
    return ZooError("\n".join([f"{folder} holds the run of another model:", *lines, remedy]))


def follow(model: BaseAlgorithm, callbacks: list[BaseCallback], *, as_built: bool = True) -> dict[str, Attributes]:
    """Begin to follow the attributes of a script's objects. Its envs' are followed by their recorders.

    Of a model that is not `as_built` by the script, all attributes are saved.
    """
    assert model.env is not None
    stack, buffer = vec_layers(model.env), getattr(model, "replay_buffer", None)
    envs = [layer for env in getattr(stack[-1], "envs", ()) for layer in env_layers(env)]
    in_torch_files = [name.partition(".")[0] for names in model._get_torch_save_params() for name in names]
    apart = [*stack, *envs, model.policy, buffer, getattr(model, "rollout_buffer", None)]
    skipped = [*model._excluded_save_params(), *in_torch_files, *_NOT_PROGRESS, *_REPLACED]
    followed = {"model": Attributes(model, skipped, apart, whole=not as_built)}
    for name, module in model.policy.named_modules():
        if not type(module).__module__.startswith(_LIBRARIES):
            followed[f"module {name}"] = Attributes(
                module, [*vars(torch.nn.Module()), "optimizer", "action_dist", *_NOT_PROGRESS], apart
            )
    for depth, layer in enumerate(stack):
        plumbing = [*_VEC_PLUMBING, *_ENV_PLUMBING] if layer is stack[-1] and has_recorders(layer) else _VEC_PLUMBING
        followed[f"vec {depth}"] = Attributes(layer, plumbing, [*stack, *envs], whole=isinstance(layer, VecNormalize))
    if buffer is not None:
        arrays = {name.partition("/")[0] for name in storage(buffer)}
        followed["buffer"] = Attributes(buffer, [*arrays, "infos", "pos", "full", *_VEC_PLUMBING], stack)
    for rank, callback in enumerate(callbacks):
        name = f"{type(callback).__name__} {sum(type(other) is type(callback) for other in callbacks[:rank])}"
        followed[f"callback {name}"] = Attributes(callback, ["parent", "verbose"], [*apart, model.action_space])
    return followed


def capture_script(run: Run) -> dict[str, Any] | None:
    if run.script is None:
        return None
    now, built = schedules_of(run.model), run.script.description
    return {
        "description": built,
        "first_weights": run.script.first_weights,
        "frozen": [name for name, tensor in run.model.policy.named_parameters() if not tensor.requires_grad],
        "attributes": {name: attributes.capture() for name, attributes in run.script.attributes.items()},
        "schedules": {key: plain(value) for key, value in now.items() if _schedule_text(value) != built.get(key)},
    }


def restore_weights(model: BaseAlgorithm, point: Path) -> None:
    """torch reads only tensors and numbers here, and the pickles in the zip's `data` are left unread."""
    _, states, variables = load_from_zip_file(point, load_data=False, device=model.device)
    model.set_parameters(states, exact_match=True, device=model.device)
    for name, tensor in (variables or {}).items():
        if tensor is not None:
            recursive_getattr(model, name).data.copy_(tensor.data)


def restore_attributes(run: Run, saved: dict[str, Any]) -> dict[int, str]:
    """Return the layers of the VecEnv that are not as they were, each with an attribute that isn't."""
    assert run.script is not None
    inexact = {}
    for name, attributes in run.script.attributes.items():
        known = name in saved["attributes"]
        report = attributes.restore(saved["attributes"][name]) if known else RestoreReport(unknown=["state"])
        kind, _, label = name.partition(" ")
        if kind == "vec" and (wrong := [*report.lost, *report.unknown]):
            inexact[int(label)] = wrong[0]
        elif not run.script.is_done and not (kind == "callback" and is_stateful(attributes.root)):
            lost = [each for each in report.lost if not re.match(r"\w*(schedule|clip_range|learning_rate)", each)]
            note_unrestored(type(attributes.root).__name__, RestoreReport(lost=lost))
    for name, tensor in run.model.policy.named_parameters():
        tensor.requires_grad_(name not in saved["frozen"])
    now = schedules_of(run.model)
    for key, text in saved["schedules"].items():  # a callback has put other functions in their place
        value = parse_value(key, text)
        if key in now and _schedule_text(now[key]) != _schedule_text(value):
            function = FloatSchedule(sb3_schedule(value) if isinstance(value, Schedule) else value)
            setattr(run.model, {"learning_rate": "lr_schedule"}.get(key, key), function)
    return inexact
