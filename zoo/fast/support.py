"""Which models the fast engine takes. It takes a model only if it knows all the code that it would replace."""

from collections.abc import Iterator
from typing import Any

import torch
from gymnasium import spaces
from sb3_contrib import TQC
from stable_baselines3 import DQN, PPO, SAC, TD3
from stable_baselines3.common import torch_layers
from stable_baselines3.common.buffers import DictRolloutBuffer, RolloutBuffer
from stable_baselines3.common.preprocessing import is_image_space
from torch import nn

from zoo.agents import dsac, ppo
from zoo.fast.dqn import FastDQN
from zoo.fast.networks import ACTIVATIONS
from zoo.fast.ppo import FastPPO
from zoo.fast.sac import FastDSAC, FastSAC, FastTQC
from zoo.fast.td3 import FastTD3

# A subclass comes before its base. DDPG is a TD3.
_ENGINES: dict[type, type] = {
    ppo.PPO: FastPPO,
    PPO: FastPPO,
    SAC: FastSAC,
    dsac.DSAC: FastDSAC,
    TQC: FastTQC,
    TD3: FastTD3,
    DQN: FastDQN,
}
_BYPASSED = ("train", "collect_rollouts", "predict", "_sample_action", "_store_transition", "_step")
_PLAIN_LAYERS = (nn.Linear, nn.Sequential, nn.ModuleDict, nn.Flatten, *ACTIVATIONS)
_LIBRARIES = ("stable_baselines3.", "sb3_contrib.")


def _known_class(model: Any) -> Any:
    return next((known for known in _ENGINES if isinstance(model, known)), None)


def engine_class(model: Any) -> Any:
    return _ENGINES[_known_class(model)]


def _space_obstacles(model: Any) -> Iterator[str]:
    if not isinstance(model.action_space, spaces.Box | spaces.Discrete):
        yield f"the actions are {type(model.action_space).__name__}"
    space = model.observation_space
    for part in space.values() if isinstance(space, spaces.Dict) else [space]:
        if is_image_space(part):
            yield "the observations are images"
        if not isinstance(part, spaces.Box | spaces.Discrete | spaces.MultiBinary):
            yield f"the observations are {type(part).__name__}"


def _policy_obstacles(policy: nn.Module) -> Iterator[str]:
    for module in policy.modules():
        kind = type(module)
        if kind is torch_layers.NatureCNN:
            yield "the policy is a CNN"
        if kind not in _PLAIN_LAYERS and not kind.__module__.startswith(_LIBRARIES):
            yield f"the policy {'is' if module is policy else 'uses'} {kind.__name__}"
        if isinstance(module, nn.ELU) and module.alpha != 1:
            yield "the policy's ELU has an alpha other than 1"
        if isinstance(module, nn.Linear) and (module.bias is None or not module.weight.numel()):
            yield "a layer has no bias or no units"
        if module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or "forward" in vars(module):
            yield "the policy has hooks"
    if any(tensor.dtype != torch.float32 for tensor in policy.parameters()):
        yield "the weights are not float32"


def _optimizer_obstacles(owner: Any) -> Iterator[str]:
    optimizer = owner.optimizer
    if type(optimizer) not in (torch.optim.Adam, torch.optim.AdamW):
        yield f"the optimizer is {type(optimizer).__name__}"
    if len(optimizer.param_groups) > 1:
        yield "the optimizer has several parameter groups"
    for option in ("amsgrad", "maximize", "differentiable"):
        if optimizer.param_groups[0].get(option):
            yield f"the optimizer uses {option}"
    stepped = {id(tensor) for tensor in optimizer.param_groups[0]["params"] if tensor.requires_grad}
    tensors = list(getattr(owner, "q_net", owner).parameters())  # DQN's policy also holds the target network
    if any(id(tensor) not in stepped for tensor in tensors):
        yield "some weights are frozen"
    if len({float(optimizer.state.get(tensor, {}).get("step", 0)) for tensor in tensors}) > 1:
        yield "the optimizer has stepped some weights more often than others"


def _obstacles(model: Any) -> Iterator[str]:
    known = _known_class(model)
    if known is None:
        yield f"it has no {type(model).__name__} update"
    for name in (*_BYPASSED, "_on_step") if known is DQN else _BYPASSED:
        if name in vars(model) or getattr(type(model), name, None) is not getattr(known, name, None):
            yield f"{type(model).__name__} has its own {name}()"
    if model.device.type != "cpu":
        yield f"the model is on {model.device.type}"
    if model.use_sde:
        yield "the model explores with gSDE"
    yield from _space_obstacles(model)
    yield from _policy_obstacles(model.policy)
    for owner in [model.actor, model.critic] if hasattr(model, "critic") else [model.policy]:
        yield from _optimizer_obstacles(owner)
    if isinstance(model, PPO) and type(model.rollout_buffer) not in (RolloutBuffer, DictRolloutBuffer):
        yield f"the rollout buffer is {type(model.rollout_buffer).__name__}"


def why_not_fast(model: Any) -> str | None:
    """The first thing that keeps a model off the fast engine, as a clause, or None."""
    return next(_obstacles(model), None)
