"""Load a checkpoint's weights and optimizer state into a model, strictly."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from stable_baselines3.common.save_util import recursive_getattr
from torch.nn.modules.module import register_module_parameter_registration_hook

from zoo.agents.instantiate import instantiate
from zoo.checkpoint.formats.tensors import Tensor
from zoo.checkpoint.read import Checkpoint
from zoo.errors import ZooError
from zoo.notes import note
from zoo.recipes.values import Recipe

_ENTROPY = ("ent_coef_optimizer", "log_ent_coef", "ent_coef_tensor")


@contextmanager
def no_larger_than(checkpoint: Checkpoint) -> Iterator[None]:
    """Stop building networks as soon as they outgrow the stored weights, before that memory is touched."""
    room = 4 * sum(tensor.size + 1000 for tensor in checkpoint.weights.values()) + 2_000_000

    def count(module: torch.nn.Module, name: str, parameter: torch.Tensor | None) -> None:
        nonlocal room
        room -= 1000 + (0 if parameter is None else parameter.numel())
        if room < 0:
            raise _misfit(checkpoint, "the networks that it describes are far larger than its weights")

    with register_module_parameter_registration_hook(count):
        yield


def load_weights(model: Any, checkpoint: Checkpoint, overrides: Recipe) -> None:
    state_names, variable_names = model._get_torch_save_params()
    fresh = set(_ENTROPY) if "ent_coef" in overrides and _changes_entropy(checkpoint, overrides) else set()
    new_optimizer = (overrides.get("policy_kwargs") or {}).keys() & {"optimizer_class", "optimizer_kwargs"}
    if "optimizer_class" in new_optimizer:
        fresh |= {name for name in state_names if name.endswith(".optimizer")}
        note("the optimizer starts afresh, since its class was overridden")
    states = model.get_parameters()
    for name in state_names:
        if name in fresh:
            continue
        if name not in checkpoint.states:
            raise ZooError(f"{checkpoint.path} lacks {name}.pth. Get the whole zip that SB3 wrote.")
        target = recursive_getattr(model, name)
        check = _check_optimizer if isinstance(target, torch.optim.Optimizer) else _check_network
        if problem := check(target, checkpoint.states[name]):
            raise _misfit(checkpoint, f"in {name}.pth, {problem}")
        states[name] = instantiate(checkpoint.states[name])
        for group in states[name]["param_groups"] if check is _check_optimizer else ():
            if new_optimizer and name.endswith(".optimizer"):
                group.update(model.policy.optimizer_kwargs)
            if group.get("capturable") and model.device.type == "cpu":  # torch allows it only on a GPU
                group["capturable"] = False
    model.set_parameters(states, exact_match=True, device=model.device)
    _load_variables(model, checkpoint, [name for name in variable_names if name not in fresh])
    for name in checkpoint.states.keys() - {*state_names, *fresh, "pytorch_variables"}:
        note(f"dropped {name}.pth, which {checkpoint.algorithm} has no use for")
    if checkpoint.algorithm == "ars":
        _load_search_centre(model, checkpoint)


def _changes_entropy(checkpoint: Checkpoint, overrides: Recipe) -> bool:
    return overrides["ent_coef"] != checkpoint.data.get("ent_coef")


def _check_network(network: torch.nn.Module, stored: dict[str, Tensor]) -> str | None:
    wanted = network.state_dict()
    if missing := wanted.keys() - stored.keys():
        return f"{_some(missing)} missing"
    if extra := stored.keys() - wanted.keys():
        return f"{_some(extra)} not part of the network"
    for name, tensor in wanted.items():
        if stored[name].shape != tuple(tensor.shape):
            return f"{name} has the shape {stored[name].shape}, not {tuple(tensor.shape)}"
    return None


def _check_optimizer(optimizer: torch.optim.Optimizer, stored: dict[str, Any]) -> str | None:
    """torch itself checks only how many parameters there are."""
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    numbers = [number for group in stored["param_groups"] for number in group["params"]]
    if len(numbers) != len(parameters):
        return f"there is state for {len(numbers)} parameters, not {len(parameters)}"
    for number, parameter in zip(numbers, parameters, strict=True):
        for key, moment in stored["state"].get(number, {}).items():
            is_moment = isinstance(moment, Tensor) and key.startswith(("exp_avg", "square_avg", "momentum"))
            if is_moment and moment.shape != tuple(parameter.shape):
                return f"an {key} has the shape {moment.shape}, not {tuple(parameter.shape)}"
    return None


def _load_variables(model: Any, checkpoint: Checkpoint, names: list[str]) -> None:
    stored = checkpoint.states.get("pytorch_variables", {})
    for name in names:
        if isinstance(tensor := stored.get(name), Tensor):
            variable = recursive_getattr(model, name)
            variable.data.copy_(instantiate(tensor).reshape(variable.shape))
        elif name != "ent_coef_tensor":  # which follows from ent_coef
            raise ZooError(f"{checkpoint.path} lacks {name} in pytorch_variables.pth. Get the whole zip.")


def _load_search_centre(model: Any, checkpoint: Checkpoint) -> None:
    """ARS goes on from its `weights` vector, which its own `load` leaves at random values or zeros."""
    stored = checkpoint.data.get("weights")
    model.weights = torch.nn.utils.parameters_to_vector(model.policy.parameters()).detach()
    if isinstance(stored, Tensor) and stored.shape == tuple(model.weights.shape):
        model.weights.copy_(instantiate(stored))


def _some(names: Collection[str]) -> str:
    first = min(names)[:100]
    return f"{first} is" if len(names) == 1 else f"{first} and {len(names) - 1} more are"


def _misfit(checkpoint: Checkpoint, problem: str) -> ZooError:
    return ZooError(
        f"The weights in {checkpoint.path} don't fit its settings: {problem}. Check any --hyperparams or --trust "
        "given; otherwise the file is damaged, or its networks were changed after they were built."
    )
