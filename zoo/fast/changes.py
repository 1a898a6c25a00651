"""Noticing that a callback has changed something that the engine's plans were recorded from.

Numbers that the engine reads anew for each update, such as rates, coefficients and weights, need no check.
"""

import operator
from itertools import chain
from typing import Any

import torch
from stable_baselines3.common.policies import BaseModel
from torch import nn
from torch.utils.hooks import RemovableHandle

from zoo.agents.stock import is_sb3
from zoo.fast.optimizers import UNSUPPORTED_OPTIONS

NETWORKS = ("actor", "actor_target", "critic", "critic_target", "q_net", "q_net_target")
_OF_THE_MODEL = (
    *NETWORKS,
    *("policy", "device", "n_envs", "use_sde", "rollout_buffer", "ent_coef_optimizer", "log_ent_coef"),
    *("adaptive_kl", "top_quantiles_to_drop_per_net", "predict", "_sample_action", "_store_transition", "_on_step"),
)
_SETTINGS = {"optimizer", "action_dist", "use_sde", "share_features_extractor", "q_networks"}
_SETTINGS |= {"eps", "alpha", "negative_slope", "min_val", "max_val", "use_expln", "learn_features", "bijector"}
_OF_ANY_MODULE = vars(nn.Module()).keys()
_requires_grad = operator.attrgetter("requires_grad")


def _is_users(module: Any) -> bool:
    """Any attribute of such a module may steer its traced code."""
    kind = type(module)
    return not (isinstance(module, BaseModel) or is_sb3(kind) or kind.__module__.startswith("torch."))


class ChangeDetector:
    """It runs before every update, so it only compares identities and lengths, in loops that are not Python's."""

    def __init__(self, model: Any, optimizers: list[torch.optim.Optimizer]) -> None:
        self.modules = list(model.policy.modules())
        parts = [*self.modules, *(module.action_dist for module in self.modules if hasattr(module, "action_dist"))]
        entries = [(vars(model), key) for key in _OF_THE_MODEL]
        self._collections: list[Any] = []
        for part in parts:
            keys = vars(part).keys() - _OF_ANY_MODULE if isinstance(part, nn.Module) and _is_users(part) else _SETTINGS
            entries += [(vars(part), key) for key in vars(part).keys() & keys]
        for module in self.modules:
            self._collections += [held.values() for held in (module._modules, module._parameters) if held]
        for optimizer in optimizers:
            group = optimizer.param_groups[0]
            entries += [(vars(optimizer), key) for key in ("state", "param_groups", "step")]
            entries += [(group, key) for key in ("params", *UNSUPPORTED_OPTIONS) if key in group]
            self._collections += [optimizer.param_groups, group["params"], optimizer.state.values()]
            self._collections += [state.values() for state in optimizer.state.values()]
        self._dicts, self._keys = zip(*entries, strict=True)
        self._sized = [vars(part) for part in parts if isinstance(part, nn.Module)]  # a method of its own adds a key
        self._tensors = [tensor for optimizer in optimizers for tensor in optimizer.param_groups[0]["params"]]
        self._objects, self._numbers = self._look()

    def _look(self) -> tuple[list[Any], list[int]]:
        objects = [*map(dict.get, self._dicts, self._keys), *chain.from_iterable(self._collections)]
        hooks_so_far = RemovableHandle.next_id  # torch numbers every hook, whatever it is put on
        return objects, [len(objects), hooks_so_far, *map(len, self._sized), *map(_requires_grad, self._tensors)]

    def changed(self) -> bool:
        objects, numbers = self._look()
        return numbers != self._numbers or not all(map(operator.is_, objects, self._objects))
