"""The forward and backward passes of a network over a tile."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import nn

from zoo.fast.batches import Tile, whole_vectors
from zoo.fast.kernels import layers as kernels
from zoo.fast.layers import LINEAR, Columns, Concatenation, Layers, Weighted, output_size, tensors_of
from zoo.fast.parameters import Parameters


def multiply(
    tile: Tile, out: np.ndarray, a: np.ndarray, b: np.ndarray, bias: np.ndarray | None = None, add: bool = False
) -> None:
    """Record `out = a @ b`, plus a bias for each row or, with `add`, what `out` holds. `a` may be a transposed view."""
    (m, n), (depth, b_row) = out.shape, b.shape
    if a.shape != (m, depth) or b_row < n or not (out.flags.c_contiguous and b.flags.c_contiguous):
        raise TypeError(f"The product of {a.shape} and {b.shape} does not fill {out.shape}.")
    if bias is not None and bias.shape != (m,):
        raise TypeError(f"A bias of {bias.shape} does not suit {m} units.")
    a_row, a_column = (stride // a.itemsize for stride in a.strides)
    tile.call_native("multiply", out, n, a, a_row, a_column, b, b_row, 0 if bias is None else bias, add, m, n, depth)


def sum_outer_products(tile: Tile, out: np.ndarray, a: np.ndarray, b: np.ndarray, add: bool = False) -> None:
    """Record `out = a @ b.T`, a sum over the tile's samples."""
    with tile.scope():
        transposed = tile.new(tile.width, whole_vectors(len(b)))
        tile.call_native("transpose", transposed, transposed.shape[1], b, tile.width, len(b), tile.width)
        multiply(tile, out, a, transposed, add=add)


def copy(tile: Tile, out: np.ndarray, x: np.ndarray, add: bool = False) -> None:
    tile.call(kernels.copy, out.reshape(-1), x.reshape(-1), add)


def product(tile: Tile, x: np.ndarray, y: np.ndarray, scale: float = 1, add_to: np.ndarray | None = None) -> np.ndarray:
    """Record `scale * x * y`, entry by entry."""
    out = tile.new(*x.shape) if add_to is None else add_to
    tile.call(kernels.product, out.reshape(-1), x.reshape(-1), y.reshape(-1), scale, add_to is not None)
    return out


@dataclass(frozen=True)
class Network:
    layers: Layers
    parameters: Parameters  # where the layers' tensors are

    @property
    def learns(self) -> bool:
        return next(tensors_of(self.layers), None) is not None

    def values_of(self, tensor: torch.Tensor | None, size: int, default: float) -> np.ndarray:
        return np.full(size, default, np.float32) if tensor is None else self.parameters.value_of(tensor)

    def forward(self, tile: Tile, x: np.ndarray, out: np.ndarray | None = None) -> "Pass":
        """The output is written to `out`, if given."""
        if out is not None and not self.layers:
            return replace(self, layers=(Columns(),)).forward(tile, x, out)
        done = Pass(self, tile, [x], [])
        for index, layer in enumerate(self.layers, start=1):
            x, y, kept = done.output, out if index == len(self.layers) else None, None
            if isinstance(layer, Columns) and layer.activation == LINEAR and y is None:
                y = x[layer.start : layer.stop]
            else:
                y = tile.new(output_size((layer,), len(x))) if y is None else y
                kept = self._apply(tile, layer, x, y)
            if layer.activation != LINEAR:
                tile.call(kernels.activate, y.reshape(-1), *layer.activation)
            done.values.append(y)
            done.kept.append(kept)
        return done

    def _apply(self, tile: Tile, layer: Weighted | Columns | Concatenation, x: np.ndarray, y: np.ndarray) -> Any:
        """Fill `y`, and return what else the backward pass needs."""
        match layer:
            case Weighted(nn.Linear() as linear):
                weight, bias = self.parameters.value_of(linear.weight), self.values_of(linear.bias, len(y), 0)
                if tile.width == 1:
                    tile.call(kernels.multiply_vector, y.reshape(-1), weight, x.reshape(-1), bias)
                else:
                    multiply(tile, y, weight, x, bias)
            case Weighted(nn.LayerNorm() as norm):
                weight, bias = self.values_of(norm.weight, len(y), 1), self.values_of(norm.bias, len(y), 0)
                standard, scale = tile.new(len(y)), tile.row()
                tile.call(kernels.layer_norm, y, standard, scale, x, weight, bias, norm.eps)
                return standard, scale, weight
            case Columns(start, stop):
                copy(tile, y, x[start:stop])
            case Concatenation(branches):
                ends = np.cumsum([output_size(branch, len(x)) for branch in branches])
                places = zip(branches, np.split(y, ends[:-1]), strict=True)
                return [replace(self, layers=branch).forward(tile, x, place) for branch, place in places]
        return None

    def infer(self, tile: Tile, x: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
        """Return the output alone."""
        if out is None and not self.layers:
            return x
        out = tile.new(output_size(self.layers, len(x))) if out is None else out
        with tile.scope():
            self.forward(tile, x, out)
        return out


@dataclass(frozen=True)
class Pass:
    """A recorded forward pass."""

    network: Network
    tile: Tile
    values: list[np.ndarray]  # the input, and every layer's output
    kept: list[Any]

    @property
    def output(self) -> np.ndarray:
        return self.values[-1]

    def backward(
        self, d_output: np.ndarray, d_input: np.ndarray | None = None, *, add: bool = False, learn: bool = True
    ) -> None:
        """Carry the gradient of the output, which is overwritten, back through the layers.

        With `learn`, the parameters get their gradients. `d_input` gets the gradient of as many of the input's last
        rows as it has (a critic's are the action); with `add`, on top of what it holds.
        """
        tile, layers, d_y = self.tile, self.network.layers, d_output
        with tile.scope():
            for index, layer in reversed(list(enumerate(layers))):
                (x, y), kept = self.values[index : index + 2], self.kept[index]
                if layer.activation != LINEAR:
                    tile.call(kernels.activate_backward, d_y.reshape(-1), y.reshape(-1), *layer.activation)
                if isinstance(layer, Concatenation):
                    ends = np.cumsum([len(branch.output) for branch in kept])
                    for branch, d_branch in zip(kept, np.split(d_y, ends[:-1]), strict=True):
                        if branch.network.learns:
                            branch.backward(d_branch)
                if learn and isinstance(layer, Weighted):
                    self._learn(layer.module, x, d_y, kept)
                if d_input is None and not replace(self.network, layers=layers[:index]).learns:
                    return
                match layer:
                    case Weighted(nn.Linear(weight=weight)):
                        d_x = tile.new(len(x)) if index or d_input is None else d_input
                        transposed = self.network.parameters.value_of(weight).T
                        multiply(tile, d_x, transposed[-len(d_x) :], d_y, add=add and not index)
                        d_y = d_x
                    case Weighted(nn.LayerNorm()):
                        d_x = tile.new(len(x))
                        tile.call(kernels.layer_norm_backward, d_x, tile.row(), tile.row(), d_y, *kept)
                        d_y = d_x
            if d_input is not None and d_y is not d_input:
                copy(tile, d_input, d_y[-len(d_input) :], add)

    def _learn(self, module: nn.Linear | nn.LayerNorm, x: np.ndarray, d_y: np.ndarray, kept: Any) -> None:
        tile = self.tile
        for tensor in (module.weight, module.bias):
            if tensor is None:
                continue
            gradient = self.network.parameters.gradients_of(tensor)[tile.side]
            if gradient.ndim == 2:
                sum_outer_products(tile, gradient, d_y, x, tile.adds_to(gradient))
            else:
                terms = d_y if tensor is module.bias else product(tile, d_y, kept[0])
                tile.call_native("sum_rows", gradient, terms, tile.adds_to(gradient), len(gradient), tile.width)


def backward_heads(trunk: Pass, *heads: tuple[Pass, np.ndarray]) -> None:
    """`backward` for heads, each given with the gradient of its output, and for the trunk that they share."""
    d_shared = trunk.tile.new(len(trunk.output)) if trunk.network.learns else None
    for index, (head, d_output) in enumerate(heads):
        head.backward(d_output, d_shared, add=index > 0)
    if d_shared is not None:
        trunk.backward(d_shared)
