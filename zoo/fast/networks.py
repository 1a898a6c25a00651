"""The forward and backward passes of an MLP over a tile."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from torch import nn

from zoo.fast.batches import Tile, whole_vectors
from zoo.fast.kernels.layers import ELU, IDENTITY, RELU, TANH, activate, activate_backward, multiply_vector
from zoo.fast.parameters import Parameters

ACTIVATIONS = {nn.ReLU: RELU, nn.Tanh: TANH, nn.ELU: ELU}


@dataclass(frozen=True)
class Layer:
    weight: np.ndarray
    bias: np.ndarray
    gradients: list[tuple[np.ndarray, np.ndarray]]  # of the weight and the bias, for each lane
    activation: int = IDENTITY


Network = Sequence[Layer]


def network(parameters: Parameters, *modules: nn.Module) -> Network:
    """The layers of torch modules that are applied one after another."""
    layers = []
    for module in modules:
        for part in module if isinstance(module, nn.Sequential) else [module]:
            if isinstance(part, nn.Linear):
                gradients = zip(parameters.gradients_of(part.weight), parameters.gradients_of(part.bias), strict=True)
                layers.append(Layer(parameters.value_of(part.weight), parameters.value_of(part.bias), list(gradients)))
            else:
                layers[-1] = replace(layers[-1], activation=ACTIVATIONS[type(part)])
    return layers


def _multiply(
    tile: Tile, out: np.ndarray, a: np.ndarray, b: np.ndarray, bias: np.ndarray | int = 0, accumulate: bool = False
) -> None:
    a_row, a_column = (stride // a.itemsize for stride in a.strides)
    (m, n), depth = out.shape, len(b)
    tile.call_native("multiply", out, n, a, a_row, a_column, b, b.shape[1], bias, accumulate, m, n, depth)


def forward(tile: Tile, layers: Network, x: np.ndarray, out: np.ndarray | None = None) -> list[np.ndarray]:
    """Return the input and every layer's output, which `backward` needs. The last is written to `out`, if given."""
    values = [x]
    for layer in layers:
        y = out if out is not None and layer is layers[-1] else tile.new(len(layer.bias))
        if tile.width == 1:
            tile.call(multiply_vector, y.reshape(-1), layer.weight, values[-1].reshape(-1), layer.bias)
        else:
            _multiply(tile, y, layer.weight, values[-1], layer.bias)
        if layer.activation != IDENTITY:
            tile.call(activate, y.reshape(-1), layer.activation)
        values.append(y)
    return values


def infer(tile: Tile, layers: Network, x: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
    """Return the output alone."""
    if not layers:
        return x
    out = tile.new(len(layers[-1].bias)) if out is None else out
    with tile.scope():
        forward(tile, layers, x, out)
    return out


def _learn(tile: Tile, layer: Layer, x: np.ndarray, d_y: np.ndarray) -> None:
    d_weight, d_bias = layer.gradients[tile.side]
    with tile.scope():
        transposed = tile.new(tile.width, whole_vectors(len(x)))
        tile.call_native("transpose", transposed, transposed.shape[1], x, tile.width, len(x), tile.width)
        _multiply(tile, d_weight, d_y, transposed, accumulate=tile.accumulate)
    tile.call_native("sum_rows", d_bias, d_y, tile.accumulate, len(d_y), tile.width)


def backward(
    tile: Tile,
    layers: Network,
    values: list[np.ndarray],
    d_output: np.ndarray,
    d_input: np.ndarray | None = None,
    *,
    add: bool = False,
    learn: bool = True,
) -> None:
    """Carry the gradient of the output, which is overwritten, back through what `forward` returned.

    With `learn`, the parameters get their gradients. `d_input` gets the gradient of as many of the input's last rows
    as it has (a critic's are the action); with `add`, on top of what it holds.
    """
    d_y = d_output
    with tile.scope():
        for index, layer in reversed(list(enumerate(layers))):
            x, y = values[index : index + 2]
            if layer.activation != IDENTITY:
                tile.call(activate_backward, d_y.reshape(-1), y.reshape(-1), layer.activation)
            if learn:
                _learn(tile, layer, x, d_y)
            d_x = tile.new(len(x)) if index else d_input
            if d_x is not None:
                _multiply(tile, d_x, layer.weight.T[-len(d_x) :], d_y, accumulate=add and not index)
                d_y = d_x


def backward_heads(
    tile: Tile,
    trunk: Network,
    values: list[np.ndarray],
    *heads: tuple[Network, list[np.ndarray], np.ndarray],
) -> None:
    """`backward` for heads, each given as (layers, values, gradient of the output), and the trunk that they share."""
    d_shared = tile.new(len(values[-1])) if trunk else None
    for index, (layers, head_values, d_output) in enumerate(heads):
        backward(tile, layers, head_values, d_output, d_shared, add=index > 0)
    if d_shared is not None:
        backward(tile, trunk, values, d_shared)
