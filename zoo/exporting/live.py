"""A copy of a model in memory, so that the user's own stays on its device, in its mode and untouched."""

import copy
from typing import Any

import torch
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecTransposeImage, unwrap_vec_wrapper
from torch import nn
from torch.overrides import TorchFunctionMode


class _CopiesToCpu(TorchFunctionMode):
    """torch refuses to copy a tensor that training has computed, such as those of a policy's last distribution."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.Tensor.__deepcopy__:
            return args[0].detach().to("cpu", copy=True)
        return function(*args, **(kwargs or {}))


def copy_of(model: BaseAlgorithm) -> BaseAlgorithm:
    """The policy is copied as it is now, with whatever the script has done to it. No class is imported by name."""
    copies: dict[int, Any] = {}
    with _CopiesToCpu():
        for module in reversed(list(model.policy.modules())):  # each after its parts
            if isinstance(uncompiled := module._modules.get("_orig_mod"), nn.Module):  # torch.compile can't be traced
                copies[id(module)] = copy.deepcopy(uncompiled, copies)
                continue
            for value in vars(module).values():
                if isinstance(value, torch.optim.Optimizer) or not _can_copy(value, copies):
                    copies[id(value)] = value
        policy = copy.deepcopy(model.policy, copies)
    copied = copy.copy(model)
    copied.policy, copied.device = policy.to("cpu"), torch.device("cpu")
    return copied


def _can_copy(value: object, copies: dict[int, Any]) -> bool:
    """A lock or an open file can't be copied, and is shared instead."""
    count = len(copies)
    try:
        copy.deepcopy(value, copies)
    except Exception:  # an object's own __reduce__ can raise anything
        for half_made in set(list(copies)[count:]) - {id(copies)}:  # under that key, deepcopy keeps the originals alive
            del copies[half_made]
        return False
    return True


def env_space_of(model: BaseAlgorithm) -> spaces.Space | None:
    """The observation space of the model's env, before SB3 moved its images' channels."""
    if model.env is None:
        return None
    transposing = unwrap_vec_wrapper(model.env, VecTransposeImage)
    return (transposing.venv if transposing else model.env).observation_space
