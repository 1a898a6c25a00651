"""The minibatches and losses of PPO and A2C. Each loss writes gradients, and adds what is logged to `tallies`."""

from typing import Annotated

import numpy as np

from zoo.fast.kernels.base import (
    ONE,
    TWO,
    ZERO,
    Counter,
    Indices,
    Matrix,
    Matrix64,
    Row,
    Vector,
    Vector64,
    clamp,
    exp,
    f32,
    kernel,
    summing_kernel,
    tanh,
)

CLIP, CLIP_VALUE, ENTROPY_COEF, VALUE_COEF, SMOOTH, STANDARDIZE, KL_LIMIT = range(7)
"""The entries of `settings`."""
POLICY_LOSS, VALUE_LOSS, ENTROPY, KL, CLIPPED, STEP_KL = range(6)
"""The rows of `tallies`."""

Settings = Annotated[Vector, "7"]
Tallies = Annotated[Matrix, "6 width"]
Pair = Annotated[Vector, "2"]


@kernel
def next_minibatch(rows: Indices, order: Indices, counter: Counter, batch_size: int) -> None:
    for b in range(len(rows)):
        rows[b] = order[min(counter[0] * batch_size + b, len(order) - 1)]


@summing_kernel
def advantage_moments(out: Pair, values: Vector, rows: Indices, settings: Settings) -> None:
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
def end_minibatch(
    history: Annotated[Matrix64, "_ 6"], counter: Counter, means: Annotated[Vector64, "6"], settings: Settings
) -> None:
    """Keep the minibatch's figures, and end the loop before its step if the policy has moved too far."""
    for i in range(len(means)):
        history[min(counter[0], len(history) - 1), i] = means[i]
    if means[KL] > settings[KL_LIMIT]:
        counter[1] = counter[0]


@kernel
def policy_gradient_loss(
    d_log_prob: Row,
    d_entropy: Row,
    tallies: Tallies,
    log_prob: Row,
    entropy: Row,
    advantages: Row,
    standardize: Pair,
    share: Row,
    settings: Settings,
) -> None:
    """A2C's loss: Mnih et al., "Asynchronous Methods for Deep Reinforcement Learning", 2016."""
    for b in range(len(share)):
        d_log_prob[b] = -share[b] * (advantages[b] - standardize[0]) * standardize[1]
        d_entropy[b] = -share[b] * settings[ENTROPY_COEF]
        tallies[POLICY_LOSS, b] += d_log_prob[b] * log_prob[b]
        tallies[ENTROPY, b] += share[b] * entropy[b]


@kernel
def surrogate_loss(
    d_log_prob: Row,
    d_entropy: Row,
    tallies: Tallies,
    log_prob: Row,
    entropy: Row,
    advantages: Row,
    standardize: Pair,
    share: Row,
    settings: Settings,
    old_log_prob: Row,
) -> None:
    """The clipped objective: Schulman et al., "Proximal Policy Optimization Algorithms", 2017."""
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
    d_value: Row, tallies: Tallies, value: Row, old_value: Row, returns: Row, share: Row, settings: Settings
) -> None:
    """The critic's squared error. Its clipping is SB3's variant of one that is not in PPO's paper.

    Engstrom et al., "Implementation Matters in Deep Policy Gradients", 2020, describe the original.
    """
    clip = settings[CLIP_VALUE]
    for b in range(len(share)):
        change = value[b] - old_value[b]
        clipped = abs(change) > clip
        error = (old_value[b] + clamp(change, -clip, clip) if clipped else value[b]) - returns[b]
        d_value[b] = share[b] * settings[VALUE_COEF] * (ZERO if clipped else TWO * error)
        tallies[VALUE_LOSS, b] += share[b] * error * error


@kernel
def tally_step_kl(tallies: Tallies, latest: Vector, rows: Indices, log_prob: Row, share: Row) -> None:
    """The KL divergence from the policy that last scored these rows, whose log-probabilities are in `latest`."""
    for b in range(len(rows)):
        log_ratio = log_prob[b] - latest[rows[b]]
        latest[rows[b]] = log_prob[b]
        tallies[STEP_KL, b] += share[b] * (exp(log_ratio) - ONE - log_ratio)
