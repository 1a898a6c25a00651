"""PPO's loss. Each kernel writes gradients, and adds what is logged to `tallies`."""

import numpy as np

from zoo.fast.kernels.base import ONE, TWO, ZERO, Indices, Matrix, Vector, clamp, exp, f32, kernel, tanh

CLIP, CLIP_VALUE, ENTROPY_COEF, VALUE_COEF, SMOOTH, STANDARDIZE = range(6)
"""The entries of `settings`."""
POLICY_LOSS, VALUE_LOSS, ENTROPY, KL, CLIPPED, MOVED = range(6)
"""The rows of `tallies`."""


@kernel
def standardizer(out: Vector, values: Vector, rows: Indices, settings: Vector) -> None:
    """The mean of a minibatch's values, and one over their standard deviation."""
    if not settings[STANDARDIZE] or len(rows) == 1:
        out[0], out[1] = ZERO, ONE
        return
    mean = squares = 0.0
    for row in rows:
        mean += values[row]
    mean /= len(rows)
    for row in rows:
        squares += (values[row] - mean) * (values[row] - mean)
    out[0] = mean
    out[1] = 1 / (np.sqrt(squares / (len(rows) - 1)) + 1e-8)


@kernel
def surrogate_loss(
    d_log_prob: Vector,
    d_entropy: Vector,
    tallies: Matrix,
    log_prob: Vector,
    entropy: Vector,
    old_log_prob: Vector,
    advantages: Vector,
    standardize: Vector,
    share: Vector,
    settings: Vector,
) -> None:
    clip = settings[CLIP]
    smooth = settings[SMOOTH] * clip > ZERO
    for b in range(len(share)):
        advantage = (advantages[b] - standardize[0]) * standardize[1]
        log_ratio = log_prob[b] - old_log_prob[b]
        ratio = exp(log_ratio)
        curve = tanh((ratio - ONE) / clip)
        clamped = ONE + clip * curve if smooth else clamp(ratio, ONE - clip, ONE + clip)
        slope = ONE - curve * curve if smooth else ZERO
        free, bounded = advantage * ratio, advantage * clamped
        d_log_prob[b] = -share[b] * free * (slope if bounded < free else ONE)
        d_entropy[b] = -share[b] * settings[ENTROPY_COEF]
        tallies[POLICY_LOSS, b] -= share[b] * (bounded if bounded < free else free)
        tallies[ENTROPY, b] += share[b] * entropy[b]
        tallies[KL, b] += share[b] * (ratio - ONE - log_ratio)
        tallies[CLIPPED, b] += share[b] * f32(abs(ratio - ONE) > clip)


@kernel
def value_loss(
    d_value: Vector, tallies: Matrix, value: Vector, old_value: Vector, returns: Vector, share: Vector, settings: Vector
) -> None:
    clip = settings[CLIP_VALUE]
    for b in range(len(share)):
        change = value[b] - old_value[b]
        clipped = abs(change) > clip
        error = (old_value[b] + clamp(change, -clip, clip) if clipped else value[b]) - returns[b]
        d_value[b] = share[b] * settings[VALUE_COEF] * (ZERO if clipped else TWO * error)
        tallies[VALUE_LOSS, b] += share[b] * error * error


@kernel
def tally_movement(tallies: Matrix, latest: Vector, rows: Indices, log_prob: Vector, share: Vector) -> None:
    """The KL divergence from the policy that last scored these rows, whose log-probabilities are in `latest`."""
    for b in range(len(rows)):
        log_ratio = log_prob[b] - latest[rows[b]]
        latest[rows[b]] = log_prob[b]
        tallies[MOVED, b] += share[b] * (exp(log_ratio) - ONE - log_ratio)
