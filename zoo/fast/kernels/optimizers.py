"""Adam and RMSprop with gradient clipping, and Polyak averaging, over flat arrays."""

from typing import Annotated

import numpy as np

from zoo.fast.kernels.base import ONE, ZERO, Flat, Matrix64, Scalar, Vector, Vector64, f32, kernel, summing_kernel

RATE, BETA1, BETA2, EPSILON, DECAY, DECOUPLED = range(6)
"""The entries of `settings`. RMSprop's alpha is BETA2."""
STEPS, NORM, LARGEST = range(3)
"""The entries of the gradients' `summary`."""

Settings = Annotated[Vector64, "6"]
Corrections = Annotated[Vector, "2"]
Sizes = Annotated[Matrix64, "2 8"]  # a cache line for each half of the gradient

# The moments of a unit that gets no gradient decay into denormal numbers, which are a hundred times slower.
_TINY_MEAN, _TINY_SQUARE = f32(1e-25), f32(1e-34)


@summing_kernel
def gradient_norms(size: Annotated[Vector64, "8"], gradient: Flat, other: Vector) -> None:
    """Add the other lane's gradient, unless that is empty. Put the sum of squares and the largest entry in `size`."""
    for i in range(min(len(other), len(gradient))):
        gradient[i] += other[i]
    squares = ZERO
    largest = np.int32(0)
    for i in range(len(gradient)):
        squares += gradient[i] * gradient[i]
        largest = max(largest, f32(abs(gradient[i])).view(np.int32))  # positive floats sort as their bits do
    size[0] = squares
    size[1] = np.int32(largest).view(np.float32)


@kernel
def clip_norm(gradient: Flat, sizes: Sizes, limit: Scalar) -> None:
    """torch's `clip_grad_norm_`, given what `gradient_norms` found in the two halves of the whole gradient.

    Pascanu et al., "On the difficulty of training recurrent neural networks", 2013.
    """
    scale = f32(limit[0] / (np.sqrt(sizes[0, 0] + sizes[1, 0]) + 1e-6))
    if not scale >= ONE:
        for i in range(len(gradient)):
            gradient[i] *= scale


@kernel
def summarize_gradient(summary: Annotated[Vector64, "3"], sizes: Sizes) -> None:
    """Count a step, add its gradient's norm, and keep the largest entry."""
    summary[STEPS] += 1
    summary[NORM] += np.sqrt(sizes[0, 0] + sizes[1, 0])
    summary[LARGEST] = max(summary[LARGEST], sizes[0, 1], sizes[1, 1])


@kernel
def count_step(corrections: Corrections, steps: Vector, settings: Settings) -> None:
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
    weights: Flat, gradient: Flat, means: Flat, squares: Flat, settings: Settings, corrections: Corrections
) -> None:
    """Kingma and Ba, "Adam: A Method for Stochastic Optimization", 2015.

    With DECOUPLED it is AdamW: Loshchilov and Hutter, "Decoupled Weight Decay Regularization", 2019.
    """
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
def rmsprop(weights: Flat, gradient: Flat, squares: Flat, settings: Settings, like_tensorflow: int) -> None:
    """Tieleman and Hinton, "Neural Networks for Machine Learning", lecture 6.5, 2012.

    TensorFlow adds epsilon under the root, and torch after it.
    """
    rate, alpha, rest = f32(settings[RATE]), f32(settings[BETA2]), f32(1 - settings[BETA2])
    penalty, epsilon = f32(settings[DECAY]), f32(settings[EPSILON])
    under, after = (epsilon, ZERO) if like_tensorflow else (ZERO, epsilon)
    for i in range(len(weights)):
        g = gradient[i] + penalty * weights[i]
        square = squares[i] * alpha + rest * g * g
        square = ZERO if square < _TINY_SQUARE else square
        squares[i] = square
        weights[i] -= rate * g / (np.sqrt(square + under) + after)


@kernel
def polyak(target: Flat, source: Flat, tau: Scalar) -> None:
    """The soft target update: Lillicrap et al., "Continuous control with deep reinforcement learning", 2016."""
    for i in range(len(target)):
        target[i] = target[i] * (ONE - tau[0]) + tau[0] * source[i]
