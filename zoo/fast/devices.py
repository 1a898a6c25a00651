"""Moving a live model between devices in place, so that whatever refers to its parts goes on doing so."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from sb3_contrib.common.maskable.distributions import MaskableDistribution
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.buffers import BaseBuffer
from stable_baselines3.common.distributions import Distribution

_HOLDERS = (torch.nn.Module, BaseBuffer, Distribution, MaskableDistribution, torch.distributions.Distribution)


def _parts(value: Any, found: dict[int, Any]) -> dict[int, Any]:
    """Add to `found`, by identity, all that leads from `value` to a tensor. A model's env and logger don't."""
    if isinstance(value, torch.optim.Optimizer):
        on_device = any(group.get("fused") for group in value.param_groups)
        states = value.state.values()  # otherwise torch keeps its step counts on the CPU
        members: Any = [part for state in states for key, part in state.items() if on_device or key != "step"]
    elif isinstance(value, torch.Tensor):
        members = [value.grad] if value.is_leaf else []
    elif isinstance(value, dict | list | tuple):
        members = value.values() if isinstance(value, dict) else value
    elif isinstance(value, _HOLDERS) or not found:
        members = vars(value).values()
    else:
        return found
    if id(value) not in found:
        found[id(value)] = value
        for member in members:
            _parts(member, found)
    return found


def _move(model: BaseAlgorithm, device: torch.device, convert: Callable[[torch.Tensor], torch.Tensor]) -> None:
    previous = model.device
    for part in _parts(model, {}).values():
        if isinstance(part, torch.Tensor):
            part.data = convert(part)
        elif isinstance(part, BaseBuffer) and part.device == previous:
            part.device = device
    model.device = device


@contextmanager
def on_cpu(model: BaseAlgorithm) -> Iterator[None]:
    """Afterwards each tensor is where it was before, and each new one is with the policy's weights."""
    device, home = model.device, model.policy.device
    before = {key: (part, part.device) for key, part in _parts(model, {}).items() if isinstance(part, torch.Tensor)}
    _move(model, torch.device("cpu"), lambda tensor: tensor.data.to("cpu"))
    try:
        yield
    finally:
        _move(model, device, lambda tensor: tensor.data.to(before.get(id(tensor), (None, home))[1]))
