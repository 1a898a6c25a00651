"""Generalised state-dependent exploration (gSDE): Gaussian actions whose noise is linear in the features.

Raffin et al., "Smooth Exploration for Robotic Reinforcement Learning", 2021.
"""

from typing import Annotated

from zoo.fast.kernels.base import (
    HALF,
    LOG_SQRT_2PI,
    ONE,
    SQUASH_EPSILON,
    TWO,
    ZERO,
    Block,
    Indices,
    Matrix,
    Row,
    clamp,
    exp,
    f32,
    kernel,
    log,
    tanh,
)

_EPSILON = f32(1e-6)
_BELOW_ONE = f32(1 - 2**-23)  # where SB3 clamps a squashed action before it inverts the tanh

Weights = Annotated[Matrix, "features n"]


@kernel
def sde_std(std: Weights, slope: Weights, log_std: Annotated[Matrix, "features _"], expln: int) -> None:
    """The noise weights' sigmas and their derivatives. `log_std` has a column for each action, or one for all."""
    for j in range(std.shape[0]):
        for i in range(std.shape[1]):
            std[j, i] = log_std[j, min(i, log_std.shape[1] - 1)]
    for k in range(std.size):
        x = std.flat[k]
        grows_slowly = (expln != 0) & (x > ZERO)
        plain, shifted = exp(x), abs(x) + _EPSILON + ONE
        slow = log(shifted) + ONE
        std.flat[k] = slow if grows_slowly else plain
        slope.flat[k] = ONE / shifted if grows_slowly else plain


@kernel
def sde_explore(action: Block, latent: Annotated[Matrix, "features width"], weights: Matrix, rows: Indices) -> None:
    """Add each env's noise to the mean in `action`. A row of `weights` is an env's whole matrix."""
    n = action.shape[0]
    for b in range(len(rows)):
        for j in range(latent.shape[0]):
            for i in range(n):
                action[i, b] += latent[j, b] * weights[rows[b], j * n + i]


@kernel
def squash(action: Block) -> None:
    for i in range(action.shape[0]):
        for b in range(action.shape[1]):
            action[i, b] = tanh(action[i, b])


@kernel
def sde_score(
    log_prob: Row, entropy: Row, deviation: Block, mean: Block, variance: Block, action: Block, squashed: int
) -> None:
    """A squashed Gaussian's entropy has no formula, and minus the log-probability stands in for it."""
    for b in range(len(log_prob)):
        log_prob[b] = entropy[b] = ZERO
    for i in range(mean.shape[0]):
        for b in range(len(log_prob)):
            a = clamp(action[i, b], -_BELOW_ONE, _BELOW_ONE)
            unsquashed, correction = HALF * (log(ONE + a) - log(ONE - a)), log(ONE - a * a + SQUASH_EPSILON)
            d = deviation[i, b] = (unsquashed if squashed else action[i, b]) - mean[i, b]
            v = variance[i, b] + _EPSILON
            spread = HALF * log(v) + LOG_SQRT_2PI
            surprise = HALF * d * d / v + spread + (correction if squashed else ZERO)
            log_prob[b] -= surprise
            entropy[b] += surprise if squashed else HALF + spread


@kernel
def sde_backward(
    d_mean: Block, d_variance: Block, deviation: Block, variance: Block, d_log_prob: Row, d_entropy: Row, squashed: int
) -> None:
    for i in range(deviation.shape[0]):
        for b in range(deviation.shape[1]):
            d, precision = deviation[i, b], ONE / (variance[i, b] + _EPSILON)
            d_score = d_log_prob[b] - (d_entropy[b] if squashed else ZERO)
            d_spread = ZERO if squashed else d_entropy[b]
            d_mean[i, b] = d_score * d * precision
            d_variance[i, b] = HALF * precision * (d_score * (d * d * precision - ONE) + d_spread)


@kernel
def sde_sample_backward(d_noise: Block, d_mean: Block, d_action: Block, action: Block, d_log_prob: Row) -> None:
    """Add what flows through a squashed sample to the `d_mean` that `sde_backward` found."""
    for i in range(action.shape[0]):
        for b in range(action.shape[1]):
            a = action[i, b]
            slope = ONE - a * a
            through_score = d_log_prob[b] * TWO * a * slope / (slope + SQUASH_EPSILON) - d_mean[i, b]
            d_noise[i, b] = d_action[i, b] * slope + (ZERO if abs(a) > _BELOW_ONE else through_score)
            d_mean[i, b] += d_noise[i, b]


@kernel
def sde_std_backward(d_log_std: Annotated[Matrix, "features _"], d_std: Weights, slope: Weights, add: int) -> None:
    for j in range(d_std.shape[0]):
        for i in range(d_std.shape[1]):
            column = min(i, d_log_std.shape[1] - 1)
            old = d_log_std[j, column] if add or column < i else ZERO
            d_log_std[j, column] = old + d_std[j, i] * slope[j, i]
