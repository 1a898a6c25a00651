"""Running statistics, normalisation and advantage estimation."""

import numpy as np

from zoo.fast.kernels.base import ONE, Matrix, Matrix64, Vector, clamp, f32, kernel

COUNT, MEAN, VARIANCE, EPSILON, LIMIT, CENTRED, SCALED = range(7)
"""The rows of a `moments` matrix, which has a column for each feature."""


@kernel
def update_moments(moments: Matrix64, batch: Matrix64) -> None:
    """SB3's `RunningMeanStd.update`."""
    n = batch.shape[0]
    for i in range(batch.shape[1]):
        mean = squares = 0.0
        for b in range(n):
            mean += batch[b, i]
        mean /= n
        for b in range(n):
            squares += (batch[b, i] - mean) * (batch[b, i] - mean)
        count, delta = moments[COUNT, i], mean - moments[MEAN, i]
        total = count + n
        moments[MEAN, i] += delta * n / total
        moments[VARIANCE, i] = (moments[VARIANCE, i] * count + squares + delta * delta * count * n / total) / total
        moments[COUNT, i] = total


@kernel
def normalize(out: Matrix, batch: Matrix64, moments: Matrix64) -> None:
    for i in range(batch.shape[1]):
        mean = moments[MEAN, i] if moments[CENTRED, i] else 0.0
        scale = 1 / np.sqrt(moments[VARIANCE, i] + moments[EPSILON, i]) if moments[SCALED, i] else 1.0
        limit = moments[LIMIT, i] if moments[SCALED, i] else np.inf
        for b in range(batch.shape[0]):
            out[b, i] = clamp((batch[b, i] - mean) * scale, -limit, limit)


@kernel
def estimate_advantages(
    advantages: Matrix,
    rewards: Matrix,
    values: Matrix,
    starts: Matrix,
    last_values: Vector,
    last_dones: Vector,
    gamma: float,
    gae_lambda: float,
) -> None:
    """Generalised advantage estimation. Rows are steps and columns are envs."""
    for env in range(rewards.shape[1]):
        advantage, next_value, goes_on = f32(0), last_values[env], ONE - last_dones[env]
        for step in range(rewards.shape[0] - 1, -1, -1):
            delta = rewards[step, env] + f32(gamma) * next_value * goes_on - values[step, env]
            advantage = delta + f32(gamma * gae_lambda) * goes_on * advantage
            advantages[step, env] = advantage
            next_value, goes_on = values[step, env], ONE - starts[step, env]
