"""Torch modules as the lists of layers that the engine runs. What is not provably such a list is `UnsupportedError`."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
from torch import nn

from zoo.fast.kernels.layers import ELU, HARDTANH, IDENTITY, LEAKY_RELU, RELU, SIGMOID, TANH


class UnsupportedError(Exception):
    """Its message is a clause that says what the engine can't run."""


Activation = tuple[int, float]  # the last arguments of `activate`
LINEAR: Activation = (IDENTITY, 0.0)


@dataclass(frozen=True)
class Weighted:
    module: nn.Linear | nn.LayerNorm
    activation: Activation = LINEAR


@dataclass(frozen=True)
class Columns:
    """Some of the input's features, or by default all."""

    start: int = 0
    stop: int | None = None
    activation: Activation = LINEAR


@dataclass(frozen=True)
class Concatenation:
    """Branches that each begin with the observation. So it only ever comes first."""

    branches: tuple["Layers", ...]
    activation: ClassVar[Activation] = LINEAR


Layers = tuple[Weighted | Columns | Concatenation, ...]


def _activation(module: nn.Module) -> Activation | None:
    """Those whose derivative follows from their output."""
    if type(module) is nn.ELU and module.alpha > 0:
        return ELU, module.alpha
    if type(module) is nn.LeakyReLU and module.negative_slope >= 0:
        return LEAKY_RELU, module.negative_slope
    if type(module) is nn.Hardtanh and module.min_val == -module.max_val:
        return HARDTANH, module.max_val
    return {nn.ReLU: (RELU, 0.0), nn.Tanh: (TANH, 0.0), nn.Sigmoid: (SIGMOID, 0.0)}.get(type(module))


def followed_by(layers: Layers, *modules: nn.Module) -> Layers:
    """Add modules that are applied, one after another, to a flat input."""
    for module in modules:
        if type(module) is nn.Sequential:
            layers = followed_by(layers, *module)
        elif type(module) is nn.Linear and not module.weight.numel():
            raise UnsupportedError("a layer has no units")
        elif type(module) is nn.Linear or (type(module) is nn.LayerNorm and len(module.normalized_shape) == 1):
            layers += (Weighted(module),)
        elif activation := _activation(module):
            # It works in place, so it gets a copy of any output that a backward pass still needs.
            if not layers or layers[-1].activation != LINEAR or isinstance(layers[-1], Concatenation):
                layers += (Columns(),)
            last: Any = layers[-1]
            layers = (*layers[:-1], replace(last, activation=activation))
        elif type(module) is not nn.Identity:
            raise UnsupportedError(f"the policy uses {type(module).__name__}")
    return layers


def chain(*modules: nn.Module) -> Layers:
    return followed_by((), *modules)


def output_size(layers: Layers, size: int) -> int:
    """Of layers that are given `size` features."""
    for layer in layers:
        match layer:
            case Weighted(nn.Linear(weight=weight)):
                size = len(weight)
            case Columns(start, stop):
                size = len(range(size)[start:stop])
            case Concatenation(branches):
                size = sum(output_size(branch, size) for branch in branches)
    return size


def tensors_of(layers: Layers) -> Iterator[torch.Tensor]:
    for layer in layers:
        match layer:
            case Weighted(module):
                yield from (tensor for tensor in (module.weight, module.bias) if tensor is not None)
            case Concatenation(branches):
                for branch in branches:
                    yield from tensors_of(branch)
