"""Activations with their derivatives, and moving samples into and out of tiles."""

from zoo.fast.kernels.base import (
    ONE,
    ZERO,
    Indices,
    Matrix,
    Vector,
    Vector64,
    expm1,
    kernel,
    summing_kernel,
    tanh,
)

IDENTITY, RELU, TANH, ELU = range(4)


@kernel
def activate(x: Vector, activation: int) -> None:
    if activation == RELU:
        for i in range(len(x)):
            x[i] = ZERO if x[i] < ZERO else x[i]
    elif activation == TANH:
        for i in range(len(x)):
            x[i] = tanh(x[i])
    else:
        for i in range(len(x)):
            negative = expm1(x[i])
            x[i] = x[i] if x[i] > ZERO else negative


@kernel
def activate_backward(gradient: Vector, output: Vector, activation: int) -> None:
    if activation == RELU:
        for i in range(len(output)):
            g = gradient[i]
            gradient[i] = ZERO if output[i] <= ZERO else g
    elif activation == TANH:
        for i in range(len(output)):
            gradient[i] *= ONE - output[i] * output[i]
    else:
        for i in range(len(output)):
            gradient[i] *= ONE if output[i] > ZERO else output[i] + ONE


@kernel
def gather(tile: Matrix, table: Matrix, rows: Indices) -> None:
    """Fill a tile from a table's `rows`. The padding repeats the last sample."""
    for b in range(tile.shape[1]):
        sample = table[rows[min(b, len(rows) - 1)]]
        for i in range(tile.shape[0]):
            tile[i, b] = sample[i]


@kernel
def scatter(table: Matrix, tile: Matrix) -> None:
    for b in range(table.shape[0]):
        for i in range(table.shape[1]):
            table[b, i] = tile[i, b]


@summing_kernel
def drain(totals: Vector64, tallies: Matrix) -> None:
    """Sum each row of `tallies` into `totals`, and clear it."""
    for i in range(tallies.shape[0]):
        total = ZERO
        for b in range(tallies.shape[1]):
            total += tallies[i, b]
            tallies[i, b] = ZERO
        totals[i] = total


@summing_kernel
def multiply_vector(y: Vector, weight: Matrix, x: Vector, bias: Vector) -> None:
    """A layer applied to a single sample, which would leave a tile nearly empty."""
    for i in range(weight.shape[0]):
        total = bias[i]
        for j in range(weight.shape[1]):
            total += weight[i, j] * x[j]
        y[i] = total
