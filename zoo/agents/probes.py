"""The diagnostics that SB3 doesn't log: the gradient's norm and maximum, the TD error and the entropy.

The gradient is the critic's for an off-policy algorithm and the whole policy's otherwise, before any clipping.
"""

import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from types import FrameType
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.logger import Logger


@contextmanager
def replaced_methods(model: Any, **methods: Callable[..., Any]) -> Iterator[None]:
    """Give one model other methods for a while. They stay out of what it saves."""
    excluded = model._excluded_save_params
    methods["_excluded_save_params"] = lambda: [*excluded(), *methods]
    before = {name: vars(model)[name] for name in methods if name in vars(model)}
    vars(model).update(methods)
    try:
        yield
    finally:
        for name in methods:
            delattr(model, name)
        vars(model).update(before)


def record_gradients(logger: Logger, sizes: Sequence[tuple[float, float]]) -> None:
    """Log the mean norm and the largest entry of some steps' gradients, each given as (norm, largest entry)."""
    if sizes:
        norms, entries = zip(*sizes, strict=True)
        logger.record("train/grad_norm", sum(norms) / len(norms))
        logger.record("train/grad_max", max(entries))


def rollout_td_error(buffer: Any) -> float:
    """The mean size of a rollout's one-step TD errors, recovered from the advantages that were summed from them."""
    advantages, starts = (
        table if table.shape == buffer.rewards.shape else table.reshape(buffer.n_envs, -1).T  # flattened, env by env
        for table in (buffer.advantages, buffer.episode_starts)
    )
    errors = advantages.copy()
    errors[:-1] -= buffer.gamma * buffer.gae_lambda * (1 - starts[1:]) * advantages[1:]
    return float(np.abs(errors).mean())


def _update_variables(model: Any) -> dict[str, Any]:
    """The local variables of the model's method that is now stepping an optimizer.

    SB3 has no hook inside an update. Computing the same things again would be slow, and would use up random numbers.
    """
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_locals.get("self") is not model:
        frame = frame.f_back
    return {} if frame is None else frame.f_locals


def _td_error(variables: dict[str, Any]) -> torch.Tensor | None:
    if "current_quantiles" in variables:
        current, target = variables["current_quantiles"], variables["target_quantiles"]
        return (current.flatten(1).mean(dim=1) - target.flatten(1).mean(dim=1)).abs().mean()
    if "current_q_values" in variables:
        current = variables["current_q_values"]
        current = current if isinstance(current, torch.Tensor) else torch.cat(tuple(current), dim=1)
        return (current - variables["target_q_values"]).abs().mean()
    return None


class _Probe:
    """Watches one optimizer during SB3's own `train`."""

    def __init__(self, model: Any, optimizer: torch.optim.Optimizer) -> None:
        self._model, self._train, self._optimizer = model, model.train, optimizer
        self._on_policy = hasattr(model, "rollout_buffer")
        self._gradients: dict[int, torch.Tensor] = {}
        self._sizes: list[tuple[float, float]] = []
        self._figures: dict[str, list[float]] = defaultdict(list)

    @contextmanager
    def hooked(self) -> Iterator[None]:
        with ExitStack() as hooks:
            hooks.enter_context(self._optimizer.register_step_pre_hook(self._before_step))
            if hasattr(self._model, "max_grad_norm"):  # by the time of the step, the gradients have been clipped
                for tensor in self._tensors():
                    if tensor.requires_grad:
                        hooks.enter_context(tensor.register_post_accumulate_grad_hook(self._keep_gradient))
            yield

    def _tensors(self) -> list[torch.Tensor]:
        return [tensor for group in self._optimizer.param_groups for tensor in group["params"]]

    def _keep_gradient(self, tensor: Any) -> None:
        self._gradients[id(tensor)] = tensor.grad.clone()

    @torch.no_grad()
    def _before_step(self, *_: Any) -> None:
        kept, self._gradients = self._gradients, {}
        parts = [kept.get(id(tensor), tensor.grad) for tensor in self._tensors() if tensor.grad is not None]
        if parts:
            gradient = torch.cat([part.reshape(-1) for part in parts])
            self._sizes.append((gradient.norm().item(), gradient.abs().max().item()))
        if not self._on_policy:
            variables = _update_variables(self._model)
            if (error := _td_error(variables)) is not None:
                self._figures["td_error"].append(error.item())
            # CrossQ has only scored the next actions by now.
            if (log_prob := variables.get("next_log_prob" if "all_obs" in variables else "log_prob")) is not None:
                self._figures["entropy"].append(-log_prob.mean().item())

    def train(self, *args: Any, **kwargs: Any) -> None:
        self._sizes.clear()
        self._figures.clear()
        self._train(*args, **kwargs)
        logger = self._model.logger
        record_gradients(logger, self._sizes)
        for name, values in self._figures.items():
            logger.record(f"train/{name}", sum(values) / len(values))
        if self._on_policy:
            buffer = self._model.rollout_buffer
            logger.record("train/td_error", rollout_td_error(buffer))
            # TRPO logs no entropy loss, but the rollout's log-probabilities estimate it.
            logger.record(
                "train/entropy", -float(logger.name_to_value.get("train/entropy_loss", buffer.log_probs.mean()))
            )


@contextmanager
def probed(model: Any) -> Iterator[None]:
    """Inside the block, SB3's `train` also logs the diagnostics. It learns exactly as it would without them."""
    optimizer = getattr(getattr(model, "critic", model.policy), "optimizer", None)
    if optimizer is None or not hasattr(model, "train"):  # ARS has no gradients
        yield
        return
    probe = _Probe(model, optimizer)
    with probe.hooked(), replaced_methods(model, train=probe.train):
        yield
