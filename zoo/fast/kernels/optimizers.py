"""Adam with gradient clipping, and Polyak averaging, over flat arrays."""

import numpy as np

from zoo.fast.kernels.base import ONE, ZERO, Matrix64, Vector, Vector64, f32, kernel, summing_kernel

RATE, BETA1, BETA2, EPSILON, DECAY, DECOUPLED = range(6)
"""The entries of Adam's `settings`."""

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
def count_step(corrections: Vector, steps: Vector, settings: Vector64) -> None:
    """Find the bias corrections of Adam's next step. Torch keeps a count for each tensor."""
    for i in range(len(steps)):
        steps[i] += ONE
    for which in range(2):
        power, square, exponent = 1.0, settings[BETA1 + which], int(steps[0])
        while exponent > 0 and power > 1e-20:
            power *= square if exponent & 1 else 1.0
            square = square * square if square > 1e-20 else 0.0
            exponent >>= 1
        corrections[which] = 1 / (1 - power)


@kernel
def adam(
    weights: Vector, gradient: Vector, means: Vector, squares: Vector, settings: Vector64, corrections: Vector
) -> None:
    step_size, correction = f32(settings[RATE] * corrections[0]), np.sqrt(corrections[1])
    rate1, rate2, epsilon = f32(1 - settings[BETA1]), f32(1 - settings[BETA2]), f32(settings[EPSILON])
    penalty = ZERO if settings[DECOUPLED] else f32(settings[DECAY])
    shrink = f32(1 - settings[RATE] * settings[DECAY] * settings[DECOUPLED])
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
