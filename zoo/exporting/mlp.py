"""A policy's deterministic path as a plain list of torch layers, where it is one."""

import inspect
import itertools
from collections.abc import Iterator

import torch
from sb3_contrib.ars.policies import ARSPolicy
from sb3_contrib.common.maskable.policies import MaskableActorCriticPolicy
from sb3_contrib.common.recurrent.policies import RecurrentActorCriticPolicy
from sb3_contrib.common.torch_layers import BatchRenorm
from sb3_contrib.crossq.policies import CrossQPolicy
from sb3_contrib.qrdqn.policies import QRDQNPolicy
from sb3_contrib.tqc.policies import TQCPolicy
from stable_baselines3.common.policies import ActorCriticPolicy, BasePolicy
from stable_baselines3.common.torch_layers import CombinedExtractor
from stable_baselines3.dqn.policies import DQNPolicy
from stable_baselines3.sac.policies import SACPolicy
from stable_baselines3.td3.policies import TD3Policy
from torch import nn

from zoo.errors import ZooError

_STOCK = ("stable_baselines3", "sb3_contrib", "torch", "abc", "builtins")
_NO_EFFECT = (nn.Flatten, nn.Identity, nn.Dropout)  # on one flat observation, outside training


def not_an_mlp(cause: str) -> ZooError:
    return ZooError(f"A C header holds only an MLP, and {cause}. Export it to ONNX instead, with -o policy.onnx.")


def mlp_layers(policy: BasePolicy) -> list[nn.Module]:
    """The layers from the flattened observation to the action's mean, or to one score for each choice."""
    if isinstance(policy, RecurrentActorCriticPolicy):
        raise not_an_mlp("this policy has an LSTM")
    return [layer for module in _path(policy) for layer in _layers(module)]


def _path(policy: BasePolicy) -> list[nn.Module]:
    _require_stock(policy)
    match policy:
        case ActorCriticPolicy() | MaskableActorCriticPolicy():
            _require_stock(policy.mlp_extractor)
            path = [policy.pi_features_extractor, policy.mlp_extractor.policy_net, policy.action_net]
            return [*path, nn.Tanh()] if policy.squash_output else path
        case ARSPolicy():
            return [policy.features_extractor, policy.action_net]
        case SACPolicy() | TQCPolicy() | CrossQPolicy():
            _require_stock(actor := policy.actor)
            return [actor.features_extractor, actor.latent_pi, actor.mu, nn.Tanh()]
        case TD3Policy():
            _require_stock(policy.actor)
            return [policy.actor.features_extractor, policy.actor.mu]
        case DQNPolicy():
            _require_stock(policy.q_net)
            return [policy.q_net.features_extractor, policy.q_net.q_net]
        case QRDQNPolicy():
            _require_stock(net := policy.quantile_net)
            *hidden, last = net.quantile_net
            assert isinstance(last, nn.Linear)
            return [net.features_extractor, *hidden, _mean_of_quantiles(last, net.n_quantiles)]
    raise not_an_mlp(f"{type(policy).__name__} is not laid out as SB3's policies are")


def _require_stock(module: object) -> None:
    """A subclass may choose its layers, but any other method of its own could change what is done with them."""
    for kind in type(module).__mro__:
        own = [name for name, member in vars(kind).items() if inspect.isfunction(member) and name != "__init__"]
        if own and kind.__module__.partition(".")[0] not in _STOCK:
            raise not_an_mlp(f"{kind.__name__} has its own {own[0]}()")


def _mean_of_quantiles(last: nn.Linear, quantiles: int) -> nn.Linear:
    """QR-DQN acts on the mean of each action's quantiles, which is linear too."""
    mean = nn.Linear(last.in_features, last.out_features // quantiles, device="meta")
    mean.weight = nn.Parameter(last.weight.unflatten(0, (quantiles, -1)).mean(dim=0))
    mean.bias = nn.Parameter(last.bias.unflatten(0, (quantiles, -1)).mean(dim=0))
    return mean


def _layers(module: nn.Module) -> Iterator[nn.Module]:
    if type(module) is CombinedExtractor:
        if not all(type(part) is nn.Flatten for part in module.extractors.values()):
            raise not_an_mlp("this policy has a CNN")
    elif type(module) is nn.Sequential:
        for part in module:
            yield from _layers(part)
    elif isinstance(module, BatchRenorm) or type(module).__module__.startswith("torch.nn."):
        if not isinstance(module, _NO_EFFECT):
            yield module
    else:
        for part in _chain(module):
            yield from _layers(part)


def _chain(module: nn.Module) -> list[nn.Module]:
    """The layers of a features extractor that does nothing but call one after the other."""
    refusal = not_an_mlp(f"{type(module).__name__} does more than call one layer after another")
    try:
        nodes = list(torch.fx.symbolic_trace(module).graph.nodes)
    except Exception:  # a user's forward can raise anything
        raise refusal from None
    calls = nodes[1:-1]
    chained = all(node.args == (before,) for before, node in itertools.pairwise(nodes))
    if not chained or any(node.op != "call_module" for node in calls):
        raise refusal
    return [module.get_submodule(str(node.target)) for node in calls]
