"""Running statistics, normalisation, filling a rollout's tables, and advantage estimation."""

from typing import Annotated

import numpy as np

from zoo.fast.kernels.base import ONE, Counter, Flat, Matrix, Matrix64, Vector64, clamp, f32, kernel

COUNT, MEAN, VARIANCE, EPSILON, LIMIT, CENTRED, SCALED = range(7)
"""The rows of a `moments` matrix, which has a column for each feature."""

Moments = Annotated[Matrix64, "7 features"]
Raw = Annotated[Matrix64, "samples features"]
Table = Annotated[Matrix, "steps size"]  # a row for each step of a rollout


@kernel
def update_moments(moments: Moments, batch: Raw) -> None:
    """SB3's `RunningMeanStd.update`.

    Chan et al., "Updating Formulae and a Pairwise Algorithm for Computing Sample Variances", 1979.
    """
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
def normalize(out: Annotated[Matrix, "samples features"], batch: Raw, moments: Moments) -> None:
    for i in range(batch.shape[1]):
        mean = moments[MEAN, i] if moments[CENTRED, i] else 0.0
        deviation = np.sqrt(moments[VARIANCE, i] + moments[EPSILON, i]) if moments[SCALED, i] else 1.0
        limit = moments[LIMIT, i] if moments[SCALED, i] else np.inf
        for b in range(batch.shape[0]):
            out[b, i] = clamp((batch[b, i] - mean) / deviation, -limit, limit)


@kernel
def discount(returns: Annotated[Vector64, "envs"], rewards: Annotated[Vector64, "envs"], gamma: float) -> None:
    for env in range(len(returns)):
        returns[env] = returns[env] * gamma + rewards[env]


@kernel
def clear_ended(returns: Annotated[Vector64, "envs"], ends: Annotated[Matrix64, "envs _"]) -> None:
    """An env's episode has ended if the first entry of its row is not 0."""
    for env in range(len(returns)):
        if ends[env, 0]:
            returns[env] = 0


@kernel
def bound_actions(out: Flat, actions: Flat, low: Flat, high: Flat, squashed: int) -> None:
    """Clip actions to the bounds, or stretch them there from [-1, 1]."""
    for i in range(len(out)):
        stretched = low[i] + f32(0.5) * (actions[i] + ONE) * (high[i] - low[i])
        out[i] = stretched if squashed else clamp(actions[i], low[i], high[i])


@kernel
def read_row(row: Flat, table: Table, counter: Counter) -> None:
    for i in range(len(row)):
        row[i] = table[counter[0], i]


@kernel
def write_row(table: Table, row: Flat, counter: Counter) -> None:
    for i in range(len(row)):
        table[counter[0], i] = row[i]


@kernel
def estimate_advantages(
    advantages: Table,
    rewards: Table,
    values: Table,
    starts: Table,
    last_values: Flat,
    last_dones: Flat,
    gamma: float,
    gae_lambda: float,
) -> None:
    """Rows are steps and columns are envs.

    Schulman et al., "High-Dimensional Continuous Control Using Generalized Advantage Estimation", 2016.
    """
    for env in range(rewards.shape[1]):
        advantage, next_value, goes_on = f32(0), last_values[env], ONE - last_dones[env]
        for step in range(rewards.shape[0] - 1, -1, -1):
            delta = rewards[step, env] + f32(gamma) * next_value * goes_on - values[step, env]
            advantage = delta + f32(gamma * gae_lambda) * goes_on * advantage
            advantages[step, env] = advantage
            next_value, goes_on = values[step, env], ONE - starts[step, env]
