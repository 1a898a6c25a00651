"""Adam with gradient clipping, and Polyak averaging, over flat arrays."""

import numpy as np

from zoo.fast.kernels.base import ONE, ZERO, Matrix64, Vector, Vector64, f32, kernel, summing_kernel

# The moments of a unit that gets no gradient decay into denormal numbers, which are a hundred times slower.
_TINY_MEAN, _TINY_SQUARE = f32(1e-25), f32(1e-34)


@summing_kernel
def measure(size: Vector64, gradient: Vector, other: Vector) -> None:
    """Add the other lane's gradient, unless that is empty. Put the sum of squares and the largest entry in `size`."""
    for i in range(len(other)):
        gradient[i] += other[i]
    squares = ZERO
    largest = np.int32(0)
    for i in range(len(gradient)):
        squares += gradient[i] * gradient[i]
        largest = max(largest, f32(abs(gradient[i])).view(np.int32))  # positive floats sort as their bits do
    size[0] = squares
    size[1] = np.int32(largest).view(np.float32)


@kernel
def clip_norm(gradient: Vector, sizes: Matrix64, limit: Vector) -> None:
    """torch's `clip_grad_norm_`, given what `measure` found in the two halves of the whole gradient."""
    scale = f32(limit[0] / (np.sqrt(sizes[0, 0] + sizes[1, 0]) + 1e-6))
    if not scale >= ONE:
        for i in range(len(gradient)):
            gradient[i] *= scale


@kernel
def adam(weights: Vector, gradient: Vector, means: Vector, squares: Vector, settings: Vector) -> None:
    step_size, correction, rate1, rate2 = settings[0], settings[1], settings[2], settings[3]
    epsilon, penalty, shrink = settings[4], settings[5], settings[6]
    for i in range(len(weights)):
        g = gradient[i] + penalty * weights[i]
        mean = means[i] + rate1 * (g - means[i])
        square = squares[i] + rate2 * (g * g - squares[i])
        mean = ZERO if abs(mean) < _TINY_MEAN else mean
        square = ZERO if square < _TINY_SQUARE else square
        means[i] = mean
        squares[i] = square
        weights[i] = weights[i] * shrink - step_size * mean / (np.sqrt(square) * correction + epsilon)


@kernel
def polyak(target: Vector, source: Vector, tau: Vector) -> None:
    for i in range(len(target)):
        target[i] = target[i] * (ONE - tau[0]) + tau[0] * source[i]
