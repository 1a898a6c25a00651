"""The diagnostics that SB3 doesn't log: the gradient's norm and maximum, the TD error and the entropy.

The gradient is the critic's for an off-policy algorithm and the whole policy's otherwise, before any clipping.
"""

import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import CodeType, FrameType
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.logger import Logger

from zoo.agents.stock import is_checked
from zoo.notes import note
from zoo.patching import patched


def record_gradients(logger: Logger, steps: float, sum_of_norms: float, largest_entry: float) -> None:
    """Log the mean norm and the largest entry of some steps' gradients."""
    if steps:
        logger.record("train/grad_norm", sum_of_norms / steps)
        logger.record("train/grad_max", largest_entry)


def rollout_td_error(buffer: Any) -> float:
    """The mean size of a rollout's one-step TD errors, recovered from the advantages that were summed from them."""
    advantages, starts = (
        table if table.shape == buffer.rewards.shape else table.reshape(buffer.n_envs, -1).T  # flattened, env by env
        for table in (buffer.advantages, buffer.episode_starts)
    )
    errors = advantages.copy()
    errors[:-1] -= buffer.gamma * buffer.gae_lambda * (1 - starts[1:]) * advantages[1:]
    return float(np.abs(errors).mean())


def _readable_updates(model: Any) -> set[CodeType]:
    """The code of the model's updates whose variables are known to mean what their names say."""
    classes = [base for base in type(model).__mro__ if is_checked(base) or base.__module__.startswith("zoo.")]
    return {vars(base)[name].__code__ for base in classes for name in ("train", "_step") if name in vars(base)}


def _update_variables(readable: set[CodeType]) -> dict[str, Any]:
    """The local variables of the update that is now stepping an optimizer, if it is a readable one.

    SB3 has no hook inside an update. Computing the same things again would be slow, and would use up random numbers.
    """
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code not in readable:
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


def _main_optimizer(model: Any) -> Any:
    return getattr(getattr(model, "critic", model.policy), "optimizer", None)


class Probe:
    """Watches a model's main optimizer during SB3's own `train`, and leaves no hook behind."""

    def __init__(self, model: Any, train: Callable[..., None]) -> None:
        self._model, self._train, self._readable = model, train, _readable_updates(model)
        self._on_policy = isinstance(getattr(model, "rollout_buffer", None), RolloutBuffer)
        self._gradients: dict[int, torch.Tensor] = {}
        self._figures: dict[str, list[float]] = defaultdict(list)
        self._sizes: list[tuple[float, float]] = []
        self._noted = False

    @contextmanager
    def _hooked(self) -> Iterator[None]:
        optimizer = _main_optimizer(self._model)
        self._tensors = [tensor for group in optimizer.param_groups for tensor in group["params"]]
        with ExitStack() as hooks:
            hooks.enter_context(optimizer.register_step_pre_hook(self._before_step))
            if hasattr(self._model, "max_grad_norm"):  # by the time of the step, the gradients have been clipped
                for tensor in self._tensors:
                    if tensor.requires_grad:
                        hooks.enter_context(tensor.register_post_accumulate_grad_hook(self._keep_gradient))
            yield

    def _keep_gradient(self, tensor: Any) -> None:
        self._gradients[id(tensor)] = tensor.grad.clone()

    @torch.no_grad()
    def _before_step(self, *_: Any) -> None:
        kept, self._gradients = self._gradients, {}
        parts = [kept.get(id(tensor), tensor.grad) for tensor in self._tensors if tensor.grad is not None]
        if parts:
            gradient = torch.cat([part.reshape(-1) for part in parts])
            self._sizes.append((gradient.norm().item(), gradient.abs().max().item()))
        if not self._on_policy:
            variables = _update_variables(self._readable)
            if (error := _td_error(variables)) is not None:
                self._figures["td_error"].append(error.item())
            elif not self._noted:
                self._noted, name = True, type(self._model).__name__
                note(f"train/td_error and train/entropy are not logged, as zoo doesn't know this {name}.train")
            # CrossQ has only scored the next actions by now.
            if (log_prob := variables.get("next_log_prob" if "all_obs" in variables else "log_prob")) is not None:
                self._figures["entropy"].append(-log_prob.mean().item())

    def train(self, *args: Any, **kwargs: Any) -> None:
        self._sizes.clear()
        self._figures.clear()
        with self._hooked():
            self._train(*args, **kwargs)
        logger = self._model.logger
        norms, entries = [size[0] for size in self._sizes], [size[1] for size in self._sizes]
        record_gradients(logger, len(norms), sum(norms), max(entries, default=0))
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
    if not (isinstance(_main_optimizer(model), torch.optim.Optimizer) and hasattr(model, "train")):  # as for ARS
        yield
        return
    with patched(model, train=Probe(model, model.train).train):
        yield
