"""Flat arrays that share their memory with torch's parameters and Adam's state, and the updates that run over them."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from zoo.fast.batches import whole_vectors
from zoo.fast.kernels.optimizers import adam, clip_norm, count_step, measure, polyak
from zoo.fast.native.plan import Lane, Stage, aligned, single


class Parameters:
    """Moves the tensors' values into one array. Torch goes on reading and writing them there."""

    def __init__(self, tensors: Iterable[torch.Tensor]) -> None:
        self.tensors = list(tensors)
        self._starts, self.size = {}, 0
        for tensor in self.tensors:
            self._starts[id(tensor)] = self.size
            self.size += whole_vectors(tensor.numel())
        self.values = aligned(self.size)
        self.gradients = [aligned(self.size), aligned(self.size)]  # one for each lane; their sum ends in the first
        self._addresses: list[int] = []
        self.attach()

    def view(self, flat: np.ndarray, tensor: torch.Tensor) -> np.ndarray:
        start = self._starts[id(tensor)]
        return flat[start : start + tensor.numel()].reshape(tensor.shape)

    def value_of(self, tensor: torch.Tensor) -> np.ndarray:
        return self.view(self.values, tensor)

    def gradients_of(self, tensor: torch.Tensor) -> list[np.ndarray]:
        return [self.view(flat, tensor) for flat in self.gradients]

    def attach(self) -> None:
        """Share memory with the tensors, again if something has given them other memory."""
        if self._addresses == [tensor.data_ptr() for tensor in self.tensors]:
            return
        for tensor in self.tensors:
            self.value_of(tensor)[...] = tensor.detach().numpy()
            tensor.data = torch.from_numpy(self.value_of(tensor))
        self._addresses = [tensor.data_ptr() for tensor in self.tensors]

    def halves(self) -> tuple[slice, slice]:
        middle = whole_vectors(self.size // 2)
        return slice(0, middle), slice(middle, self.size)


class Target:
    """A target network's parameters, which trail those of `source`."""

    def __init__(self, tensors: Iterable[torch.Tensor], source: Parameters, tau: np.ndarray) -> None:
        self.parameters, self._source, self._tau = Parameters(tensors), source, tau

    def follow(self, stages: list[Stage]) -> list[Stage]:
        """Add a Polyak step to the last of some stages, which may be those of the source's optimizer."""
        for side, half in enumerate(self._source.halves()):
            lane = stages[-1][side % len(stages[-1])]
            lane.call(polyak, self.parameters.values[half], self._source.values[half], self._tau)
        return stages


class Adam:
    """Steps a torch Adam optimizer in place, for those of its tensors that are given."""

    def __init__(self, optimizer: torch.optim.Optimizer, tensors: Iterable[torch.Tensor]) -> None:
        self.optimizer = optimizer
        self.parameters = Parameters(tensors)
        self._means, self._squares = aligned(self.parameters.size), aligned(self.parameters.size)
        self._steps = np.zeros(len(self.parameters.tensors), np.float32)
        self._settings, self._corrections = np.zeros(6), aligned(2)
        self.max_norm = aligned(1)
        self._sizes = np.zeros((2, 8))  # a cache line for each half
        self._state: Any = None

    def attach(self) -> None:
        """Share memory with the parameters and the optimizer's state, again if a callback has loaded others."""
        parameters = self.parameters
        parameters.attach()
        if self.optimizer.state is self._state and self._state:
            return
        self._state = self.optimizer.state
        for index, tensor in enumerate(parameters.tensors):
            state = self._state[tensor]
            views = {
                "step": self._steps[index : index + 1].reshape(()),
                "exp_avg": parameters.view(self._means, tensor),
                "exp_avg_sq": parameters.view(self._squares, tensor),
            }
            for key, view in views.items():
                view[...] = np.asarray(state.get(key, 0))
                state[key] = torch.from_numpy(view)
            tensor.grad = torch.from_numpy(parameters.gradients_of(tensor)[0])

    def stages(self, lanes: int, clip: bool = False) -> list[Stage]:
        """A step with the gradients of `lanes` lanes."""
        parameters, settings = self.parameters, (self._settings, self._corrections)
        first = [Lane() for _ in range(lanes)]
        second = [Lane() for _ in range(lanes)] if clip else first  # clipping needs the norm of both halves
        for side, half in enumerate(parameters.halves()):
            gradient, other = (flat[half] for flat in parameters.gradients)
            first[side % lanes].call(measure, self._sizes[side], gradient, other if lanes == 2 else other[:0])
            lane = second[side % lanes]
            if clip:
                lane.call(clip_norm, gradient, self._sizes, self.max_norm)
            lane.call(adam, parameters.values[half], gradient, self._means[half], self._squares[half], *settings)
        count = single(count_step, self._corrections, self._steps, self._settings)
        return [count, first, second] if clip else [count, first]

    def configure(self) -> None:
        """Pass the optimizer's present settings to the kernels."""
        group = self.optimizer.param_groups[0]
        self._settings[:] = (
            group["lr"],
            *group["betas"],
            group["eps"],
            group["weight_decay"],
            group["decoupled_weight_decay"],
        )

    def gradient_size(self) -> tuple[float, float]:
        """The norm and the largest entry of the last step's gradient, before clipping."""
        first, second = self._sizes.tolist()
        return math.sqrt(first[0] + second[0]), max(first[1], second[1])
