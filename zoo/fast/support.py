"""Which models the fast engine takes. It takes a model only if it knows all the code that it would replace."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from gymnasium import spaces
from sb3_contrib import TQC, MaskablePPO
from sb3_contrib.common.maskable.buffers import MaskableDictRolloutBuffer, MaskableRolloutBuffer
from sb3_contrib.common.maskable.distributions import MaskableCategorical
from stable_baselines3 import A2C, DQN, PPO, SAC, TD3
from stable_baselines3.common.buffers import DictRolloutBuffer, RolloutBuffer
from stable_baselines3.common.distributions import SquashedDiagGaussianDistribution, StateDependentNoiseDistribution
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.policies import BaseModel
from stable_baselines3.common.preprocessing import is_image_space
from torch import nn

from zoo.agents.stock import changed_in_sb3, is_listed, is_sb3, own_methods
from zoo.algorithms import dsac, off_policy, ppo
from zoo.fast.actor_critic import policy_layers
from zoo.fast.changes import NETWORKS
from zoo.fast.distributions import DISTRIBUTIONS
from zoo.fast.dqn import FastDQN
from zoo.fast.layers import UnsupportedError, chain, tensors_of
from zoo.fast.optimizers import MOMENTS, UNSUPPORTED_OPTIONS
from zoo.fast.ppo import FastA2C, FastPPO
from zoo.fast.sac import FastDSAC, FastSAC, FastTQC
from zoo.fast.td3 import FastTD3
from zoo.fast.tracing import extractor_layers

_ENGINES: dict[type, type] = {
    **dict.fromkeys((PPO, ppo.PPO, MaskablePPO), FastPPO),
    A2C: FastA2C,
    **dict.fromkeys((SAC, off_policy.SAC), FastSAC),
    **dict.fromkeys((TQC, off_policy.TQC), FastTQC),
    dsac.DSAC: FastDSAC,
    **dict.fromkeys((TD3, off_policy.TD3, off_policy.DDPG), FastTD3),  # SB3's DDPG is a TD3
    DQN: FastDQN,
}
_ROLLOUT_BUFFERS = (RolloutBuffer, DictRolloutBuffer, MaskableRolloutBuffer, MaskableDictRolloutBuffer)
_MODULE_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


def _known_class(model: Any) -> Any:
    return next((base for base in type(model).__mro__ if base in _ENGINES), None)


def engine_class(model: Any) -> Any:
    return _ENGINES[_known_class(model)]


def _space_obstacles(model: Any) -> Iterator[str]:
    space = model.observation_space
    for part in space.values() if isinstance(space, spaces.Dict) else [space]:
        if is_image_space(part):
            yield "the observations are images"
        if not isinstance(part, spaces.Box | spaces.Discrete | spaces.MultiBinary | spaces.MultiDiscrete):
            yield f"the observations are {type(part).__name__}"


def _code_obstacles(model: Any, known: type) -> Iterator[str]:
    """Code that the engine would pass over."""
    yield from own_methods(model, known, allowed=() if known is DQN else ["_on_step"])
    policy = model.policy
    modules = list(policy.modules())
    distributions = [module.action_dist for module in modules if hasattr(module, "action_dist")]
    for part in [*(module for module in modules if isinstance(module, BaseModel)), *distributions]:
        if not is_listed(stock := next(filter(is_sb3, type(part).__mro__), type(part))):
            yield f"the policy uses {stock.__name__}"
        yield from own_methods(part)
    if isinstance(model, OnPolicyAlgorithm):
        if type(model.rollout_buffer) not in _ROLLOUT_BUFFERS:
            yield f"the rollout buffer is {type(model.rollout_buffer).__name__}"
        yield from own_methods(model.rollout_buffer)
    others = [getattr(model, "rollout_buffer", None), getattr(model, "replay_buffer", None), model._vec_normalize_env]
    for kind in dict.fromkeys(map(type, [model, *modules, *distributions, *others])):
        yield from changed_in_sb3(kind)
    if known is MaskablePPO:
        yield from changed_in_sb3(MaskableCategorical)

    hooks = [getattr(module, name) for module in modules for name in _MODULE_HOOKS]
    hooks += [getattr(nn.modules.module, f"_global{name}") for name in _MODULE_HOOKS]
    hooks += [tensor._backward_hooks or tensor._post_accumulate_grad_hooks for tensor in policy.parameters()]
    if any(hooks) or any("forward" in vars(module) for module in modules):
        yield "the policy has hooks"


def _distribution_obstacles(model: Any, owner: Any, kinds: Any) -> Iterator[str]:
    kind = type(owner.action_dist)
    if kind not in kinds:
        yield f"the policy uses {kind.__name__}"
    if len({kind is StateDependentNoiseDistribution, bool(model.use_sde), getattr(owner, "use_sde", False)}) > 1:
        yield "the model and its policy disagree on use_sde"
    if kind is StateDependentNoiseDistribution:
        learns = owner is not model.policy
        if owner.action_dist.learn_features != learns or (learns and owner.action_dist.bijector is None):
            yield "gSDE has other settings than SB3 gives it"


def _optimizer_obstacles(optimizer: Any, tensors: list[torch.Tensor]) -> Iterator[str]:
    """`tensors` are those that get a gradient."""
    if type(optimizer) not in MOMENTS:
        yield f"the optimizer is {type(optimizer).__name__}"
    yield from changed_in_sb3(type(optimizer))
    if len(optimizer.param_groups) > 1:
        yield "the optimizer has several parameter groups"
    yield from (f"the optimizer uses {key}" for key in UNSUPPORTED_OPTIONS if optimizer.param_groups[0].get(key))
    if optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks or "step" in vars(optimizer):
        yield "the optimizer has hooks"
    stepped = Counter(id(tensor) for tensor in optimizer.param_groups[0]["params"] if tensor.requires_grad)
    if any(stepped[id(tensor)] != 1 for tensor in tensors):
        yield "some weights are frozen"
    if any(tensor.dtype != torch.float32 for tensor in tensors):
        yield "the weights are not float32"
    if len({float(optimizer.state.get(tensor, {}).get("step", 0)) for tensor in tensors}) > 1:
        yield "the optimizer has stepped some weights more often than others"


def _unused_weights(owner: nn.Module, layers: Any) -> Iterator[str]:
    used = {id(tensor) for tensor in (*tensors_of(layers), owner._parameters.get("log_std")) if tensor is not None}
    if used != set(map(id, owner.parameters())):
        yield f"{type(owner).__name__} has weights that its layers don't use"


def _on_policy_obstacles(model: Any) -> Iterator[str]:
    policy = model.policy
    yield from _distribution_obstacles(model, policy, DISTRIBUTIONS)
    hidden, last, critic = policy_layers(policy)
    yield from _unused_weights(policy, hidden + last + critic)
    yield from _optimizer_obstacles(policy.optimizer, list(policy.parameters()))


def _off_policy_obstacles(model: Any) -> Iterator[str]:
    networks = {name: getattr(model, name) for name in NETWORKS if hasattr(model, name)}
    if any(network is not getattr(model.policy, name) for name, network in networks.items()):
        yield "the model's networks are not its policy's"
    for name, network in networks.items():
        heads = [getattr(network, head, None) for head in ("latent_pi", "mu", "log_std", "q_net")]
        heads = getattr(network, "q_networks", [head for head in heads if isinstance(head, nn.Module)])
        layers = extractor_layers(network.features_extractor, network.observation_space) + chain(*heads)
        yield from _unused_weights(network, layers)
        online = networks[name.removesuffix("_target")]
        if [tensor.shape for tensor in network.parameters()] != [tensor.shape for tensor in online.parameters()]:
            yield "a target network has other layers than the one that it follows"
    if "q_net" in networks:
        yield from _optimizer_obstacles(model.policy.optimizer, list(model.q_net.parameters()))
        return

    actor, critic = model.actor, model.critic
    shared = list(critic.features_extractor.parameters()) if critic.share_features_extractor else []
    expected = {id(tensor) for tensor in shared}
    if "actor_target" in networks and shared:
        expected |= set(map(id, model.actor_target.features_extractor.parameters()))
    holders = Counter(id(tensor) for network in networks.values() for tensor in network.parameters())
    if {key for key, count in holders.items() if count > 1} != expected or (
        shared and critic.features_extractor is not actor.features_extractor
    ):
        yield "the networks share weights in another way than share_features_extractor does"
    yield from _optimizer_obstacles(actor.optimizer, list(actor.parameters()))
    yield from _optimizer_obstacles(critic.optimizer, [t for t in critic.parameters() if id(t) not in expected])
    if hasattr(model, "ent_coef_optimizer"):
        kinds = (SquashedDiagGaussianDistribution, StateDependentNoiseDistribution)
        yield from _distribution_obstacles(model, actor, kinds)
        if model.ent_coef_optimizer is not None and model.log_ent_coef is not None:
            yield from _optimizer_obstacles(model.ent_coef_optimizer, [model.log_ent_coef])


def _obstacles(model: Any) -> Iterator[str]:
    known = _known_class(model)
    if known is None:
        yield f"it has no {type(model).__name__} update"
    yield from _space_obstacles(model)
    yield from _code_obstacles(model, known)
    yield from (_on_policy_obstacles if isinstance(model, OnPolicyAlgorithm) else _off_policy_obstacles)(model)
    if model.device.type != "cpu":  # last, so that the remedy works
        yield f'the model is on {model.device.type}. Build or load it with device="cpu" (--device cpu)'


def first_obstacle(model: Any) -> str | None:
    try:
        return next(_obstacles(model), None)
    except UnsupportedError as error:
        return str(error)
