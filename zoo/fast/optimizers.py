"""Steps of torch's optimizers, in place on their own state."""

from collections.abc import Iterable

import numpy as np
import torch
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.sb2_compat.rmsprop_tf_like import RMSpropTFLike

from zoo.agents.probes import record_gradients
from zoo.fast.kernels import optimizers as kernels
from zoo.fast.native.plan import Lane, Stage, aligned, single
from zoo.fast.parameters import Parameters
from zoo.stock.snapshot import Snapshot

_ADAM = {"exp_avg": 0, "exp_avg_sq": 0}
MOMENTS: dict[type, dict[str, int]] = {
    torch.optim.Adam: _ADAM,
    torch.optim.AdamW: _ADAM,
    torch.optim.RMSprop: {"square_avg": 0},
    RMSpropTFLike: {"square_avg": 1},
}
"""The optimizers that the engine has, with the value that each of their moments starts at."""
UNSUPPORTED_OPTIONS = ("amsgrad", "maximize", "differentiable", "capturable", "momentum", "centered")


def has_uneven_steps(optimizer: torch.optim.Optimizer, tensors: list[torch.Tensor]) -> bool:
    """The kernels count one number of steps for all tensors. A callback may freeze some, or step some by itself."""
    return len({float(optimizer.state.get(tensor, {}).get("step", 0)) for tensor in tensors}) > 1


class Optimizer:
    """Steps those of a torch optimizer's tensors that are given. Its state moves into flat arrays that torch shares."""

    def __init__(self, optimizer: torch.optim.Optimizer, tensors: Iterable[torch.Tensor], snapshot: Snapshot) -> None:
        self.optimizer, self.parameters = optimizer, Parameters(tensors)
        self.max_norm = aligned(1)
        self._is_adam = MOMENTS[type(optimizer)] is _ADAM
        self._moments = {key: aligned(self.parameters.size) for key in MOMENTS[type(optimizer)]}
        self._steps = np.zeros(len(self.parameters.tensors), np.float32)
        self._settings, self._corrections = np.zeros(6), aligned(2)
        self._sizes, self._summary = aligned(2, 16).view(np.float64), np.zeros(3)
        self._snapshot, self._shares_state, self._has_new_gradients = snapshot, False, False

    def _share_state(self) -> None:
        """Not before the first step, until which torch's optimizer has no state."""
        optimizer = self.optimizer
        for index, tensor in enumerate(self.parameters.tensors):
            views = {key: self.parameters.view(flat, tensor) for key, flat in self._moments.items()}
            state = optimizer.state[tensor]
            for key, view in {"step": self._steps[index : index + 1].reshape(()), **views}.items():
                view[...] = np.asarray(state.get(key, MOMENTS[type(optimizer)].get(key, 0)))
                state[key] = torch.from_numpy(view)
            self._snapshot.entries(state, list(state))
        self._snapshot.entries(vars(optimizer), ["state"])
        self._snapshot.members(optimizer.state.values())
        self._shares_state = True

    def publish_gradients(self, *parts: np.ndarray) -> None:
        """Give each tensor a new `grad`, as a backward pass does: the last step's, or else the sum of `parts`."""
        if self._has_new_gradients:
            self._has_new_gradients, parameters = False, self.parameters
            first, *others = parts or parameters.gradients[:1]
            flat = first.copy()
            for other in others:
                flat += other
            for tensor in parameters.tensors:
                tensor.grad = torch.from_numpy(parameters.view(flat, tensor))

    def stages(self, lanes: int, clip: bool = False) -> list[Stage]:
        """A step with the gradients of `lanes` lanes."""
        parameters = self.parameters
        first = [Lane() for _ in range(lanes)]
        second = [Lane() for _ in range(lanes)] if clip else first  # clipping needs the norm of both halves
        for side, half in enumerate(parameters.halves()):
            gradient, other = (flat[half] for flat in parameters.gradients)
            first[side % lanes].call(
                kernels.gradient_norms, self._sizes[side], gradient, other if lanes == 2 else other[:0]
            )
            lane, weights = second[side % lanes], parameters.values[half]
            *means, squares = (flat[half] for flat in self._moments.values())
            if clip:
                lane.call(kernels.clip_norm, gradient, self._sizes, self.max_norm)
            if self._is_adam:
                lane.call(kernels.adam, weights, gradient, means[0], squares, self._settings, self._corrections)
            else:
                lane.call(kernels.rmsprop, weights, gradient, squares, self._settings, self._like_tensorflow)
        count = single(kernels.count_step, self._corrections, self._steps, self._settings)
        return [count, first, second] if clip else [count, first]

    @property
    def _like_tensorflow(self) -> bool:
        return isinstance(self.optimizer, RMSpropTFLike)

    def summary_stage(self) -> Stage:
        """After a step, takes note of its gradient for `record_gradients`."""
        return single(kernels.summarize_gradient, self._summary, self._sizes)

    def begin_steps(self) -> None:
        """Pass the optimizer's present settings to the kernels."""
        if not self._shares_state:
            self._share_state()
        self._has_new_gradients = True
        group = self.optimizer.param_groups[0]
        betas = group["betas"] if self._is_adam else (0, group["alpha"])
        decay = group["weight_decay"], group.get("decoupled_weight_decay", False)
        self._settings[:] = (group["lr"], *betas, group["eps"], *decay)

    def record_gradients(self, logger: Logger) -> None:
        """Log the gradients since the last call, as they were before clipping."""
        record_gradients(logger, *self._summary.tolist())
        self._summary.fill(0)
