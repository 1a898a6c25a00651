"""Layers that don't learn: choosing them by name, and finding those of a live model or of a checkpoint."""

import fnmatch
from collections.abc import Collection, Sequence

import torch
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.save_util import recursive_getattr
from torch import nn

from zoo.errors import ZooError, did_you_mean
from zoo.patching import patch_for_life

THAW = "none"  # as a pattern: leave nothing frozen that a parent had frozen
_MOVE_AS_ONE = ("ARS", "TRPO")
_STOCK = ("stable_baselines3.", "sb3_contrib.", "zoo.", "torch.")
_RUNNING_MEANS = ("running_mean", "ra_mean")  # of torch's batch normalisation, and of CrossQ's


def freeze_matching(model: BaseAlgorithm, patterns: Sequence[str]) -> list[str]:
    """Stop the layers with these names, or with names that match, from learning. Return their tensors' names."""
    names = [*_parameters(model), *_normalizers(model)]
    layers, frozen = layers_of(names), []
    for pattern in (pattern for pattern in patterns if pattern != THAW):
        if type(model).__name__ in _MOVE_AS_ONE:
            raise ZooError(f"{type(model).__name__} moves all its weights as one vector. Leave --freeze out.")
        if not (found := [name for name in names if fnmatch.fnmatchcase(f".{name}.", f"*.{pattern}.*")]):
            raise ZooError(
                f"The policy has no layer {pattern}.{did_you_mean(pattern, layers)} It has {', '.join(layers)}."
            )
        frozen += found
    freeze(model, frozen)
    return list(dict.fromkeys(frozen))


def freeze(model: BaseAlgorithm, names: Collection[str]) -> None:
    """Freeze those of these tensors that the policy has. A running mean stands for all of its layer's statistics."""
    for name, tensor in _parameters(model).items():
        if name in names:
            tensor.requires_grad_(False)
    for name, layer in _normalizers(model).items():
        if name in names:
            layer.eval()
            patch_for_life(layer, train=lambda mode=True, layer=layer: layer)


def require_something_to_learn(model: BaseAlgorithm) -> None:
    policy = model.policy
    learner = next(
        (policy._modules[key] for key in ("critic", "q_net", "quantile_net") if key in policy._modules), policy
    )
    assert learner is not None
    if not any(tensor.requires_grad for tensor in learner.parameters()):
        raise ZooError(
            f"All that the loss is learnt by is frozen: {', '.join(layers_of(frozen_tensors(model)))}. Freeze fewer "
            f"layers; `zoo finetune --freeze {THAW}` thaws those of the source."
        )


def frozen_tensors(model: BaseAlgorithm) -> list[str]:
    """The policy's tensors that take no gradient, and the running means of layers that stay out of training mode."""
    held = [name for name, layer in _normalizers(model).items() if "train" in vars(layer)]
    return [name for name, tensor in _parameters(model).items() if not tensor.requires_grad] + held


def frozen_to_record(model: BaseAlgorithm) -> tuple[str, ...]:
    """With those that the optimizers leave out, unless a subclass of the algorithm may have more optimizers."""
    stepped = _stepped(model)
    has_no_other = bool(stepped) and type(model).__module__.startswith(_STOCK)
    left_out = [name for name in _parameters(model) if has_no_other and name not in stepped and "_target" not in name]
    return tuple(dict.fromkeys([*frozen_tensors(model), *left_out]))


def freeze_as_recorded(model: BaseAlgorithm, recorded: Collection[str] | None) -> None:
    """For a model that has just been loaded. What its optimizers don't step anyway is left to the user's code."""
    names = _never_stepped(model) if recorded is None else recorded
    freeze(model, {*_stepped(model), *_normalizers(model)} & {*names})


def _stepped(model: BaseAlgorithm) -> set[str]:
    tensors = {id(tensor) for optimizer in _optimizers(model) for tensor in _tensors(optimizer)}
    return {name for name, tensor in _parameters(model).items() if id(tensor) in tensors}


def _never_stepped(model: BaseAlgorithm) -> list[str]:
    """What was frozen, for a zip that doesn't say: stock layers all get gradients, and then an optimizer's state."""
    is_stock = all(type(layer).__module__.startswith(_STOCK) for layer in model.policy.modules())
    if type(model).__name__ in _MOVE_AS_ONE or not is_stock:
        return []
    idle = {id(each) for used in _optimizers(model) if used.state for each in _tensors(used) if each not in used.state}
    return [name for name, tensor in _parameters(model).items() if id(tensor) in idle and "_target" not in name]


def layers_of(tensors: Collection[str]) -> list[str]:
    return list(dict.fromkeys(name.rpartition(".")[0] or name for name in tensors if "_target" not in name))


def _parameters(model: BaseAlgorithm) -> dict[str, nn.Parameter]:
    return dict(model.policy.named_parameters(remove_duplicate=False))


def _normalizers(model: BaseAlgorithm) -> dict[str, nn.Module]:
    """The layers that learn statistics without a gradient, by the name of their running mean."""
    names = [name for name, _ in model.policy.named_buffers(remove_duplicate=False) if name.endswith(_RUNNING_MEANS)]
    return {name: model.policy.get_submodule(name.rpartition(".")[0]) for name in names}


def _optimizers(model: BaseAlgorithm) -> list[torch.optim.Optimizer]:
    held = [recursive_getattr(model, name) for name in model._get_torch_save_params()[0]]
    return [each for each in held if isinstance(each, torch.optim.Optimizer)]


def _tensors(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return [tensor for group in optimizer.param_groups for tensor in group["params"]]
