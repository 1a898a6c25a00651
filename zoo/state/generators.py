"""A run's randomness: the process's generators, the action space's, and the action noise."""

from typing import Any

import torch
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.noise import OrnsteinUhlenbeckActionNoise, VectorizedActionNoise
from torch.utils.hooks import RemovableHandle

from zoo.agents.global_state import capture_generators, restore_generators


def capture_randomness(model: BaseAlgorithm) -> dict[str, Any]:
    return {
        "global": capture_generators(),
        "mps": torch.mps.get_rng_state().numpy() if model.device.type == "mps" else None,
        "cudnn": [torch.backends.cudnn.deterministic, torch.backends.cudnn.benchmark],  # SB3 sets these as it seeds
        "hooks": RemovableHandle.next_id,
        "action_space": model.action_space.np_random.bit_generator.state,
        "noise": [noise.noise_prev.copy() for noise in _drifting_noises(model)],
    }


def restore_randomness(model: BaseAlgorithm, saved: dict[str, Any], *, noise: bool = True) -> None:
    restore_generators(saved["global"])
    if saved.get("mps") is not None and model.device.type == "mps":
        torch.mps.set_rng_state(torch.tensor(saved["mps"]))
    if saved.get("cudnn"):
        torch.backends.cudnn.deterministic, torch.backends.cudnn.benchmark = map(bool, saved["cudnn"])
    RemovableHandle.next_id = max(RemovableHandle.next_id, int(saved.get("hooks", 0)))  # a restored hook keeps its id
    model.action_space.np_random.bit_generator.state = saved["action_space"]
    for each, previous in zip(_drifting_noises(model), saved["noise"] if noise else (), strict=False):
        each.noise_prev = previous


def _drifting_noises(model: BaseAlgorithm) -> list[OrnsteinUhlenbeckActionNoise]:
    noises = (
        model.action_noise.noises if isinstance(model.action_noise, VectorizedActionNoise) else [model.action_noise]
    )
    return [noise for noise in noises if isinstance(noise, OrnsteinUhlenbeckActionNoise)]
