"""Whether statistics are a checkpoint's own, judged by its spaces, its step count and its last observation."""

from enum import IntEnum
from typing import Any

import numpy as np

from zoo.checkpoint.formats.spaces import Space
from zoo.checkpoint.formats.statistics import Statistics
from zoo.checkpoint.normalization import arrays_by_key, is_off_policy, spaces_by_key, was_normalized
from zoo.checkpoint.read import Checkpoint
from zoo.recipes.values import is_number

_EXACT = 1e-4  # distances are in standard deviations
_NEAR = 0.1


class Fit(IntEnum):
    """How well statistics fit a checkpoint."""

    IMPOSSIBLE = 0
    UNLIKELY = 1  # used only if the user names the file
    POSSIBLE = 2
    SAME_STEP = 3  # they have counted as many steps as the agent
    PROVEN = 4  # they give the agent's last observation


def fit_of(checkpoint: Checkpoint, statistics: Statistics) -> tuple[Fit, str]:
    """The fit, and the reason for it."""
    recorded = checkpoint.manifest and checkpoint.manifest.recipe.get("normalize")
    normalized = True if recorded else False if checkpoint.has_own_manifest else was_normalized(checkpoint)
    if mismatch := _shape_mismatch(checkpoint, statistics):
        return Fit.IMPOSSIBLE, mismatch
    distance = _distance(checkpoint, statistics)
    if distance is not None and distance < _EXACT and statistics.by_key:
        return Fit.PROVEN, "it gives the agent's last observation"
    if normalized is False:
        proven = was_normalized(checkpoint) is False and not checkpoint.before(1, 4)  # older `set_env` left no trace
        return Fit.IMPOSSIBLE if proven else Fit.UNLIKELY, "the agent was trained without normalisation"
    actions = checkpoint.data.get("action_space")
    if statistics.action_space and isinstance(actions, Space) and str(statistics.action_space) != str(actions):
        return Fit.UNLIKELY, f"it is from an env with the actions {statistics.action_space}, not {actions}"
    steps, n_envs = _number(checkpoint, "num_timesteps"), _number(checkpoint, "n_envs") or 1
    same_step = steps > 0 and abs(statistics.steps - steps) <= 2 * n_envs
    if distance is not None and distance > _tolerance(checkpoint, statistics, same_step, normalized):
        return Fit.UNLIKELY, "it doesn't give the agent's last observation"
    counted = f"it has counted {max(statistics.steps, 0):,.0f} steps, and the agent {steps:,.0f}"
    return Fit.SAME_STEP if same_step else Fit.POSSIBLE, counted


def reproduces_last_observation(checkpoint: Checkpoint, statistics: Statistics) -> bool:
    """Whether they roughly give an off-policy agent's last observation, as other statistics of its run would."""
    distance = _distance(checkpoint, statistics)
    return (
        is_off_policy(checkpoint)
        and distance is not None
        and distance < min(_observation_change(checkpoint, statistics)) / 2
    )


def _shape_mismatch(checkpoint: Checkpoint, statistics: Statistics) -> str | None:
    space = checkpoint.data.get("observation_space")
    spaces, raw = spaces_by_key(space), arrays_by_key(checkpoint.data.get("_last_original_obs"))
    for key, moments in statistics.by_key.items() if spaces else ():
        shape = moments.mean.shape
        if key not in spaces or spaces[key].low.size % max(moments.mean.size, 1):
            fits = False
        elif key in raw:
            fits = raw[key].shape[1:] == shape
        else:  # stacking repeats the bounds
            frame = spaces_by_key(statistics.observation_space).get(key, spaces[key])
            fits = spaces[key].shape == shape or np.array_equal(np.unique(frame.high), np.unique(spaces[key].high))
        if not fits:
            return f"it is for {key or 'observations'} of shape {shape}, and the agent takes {space}"
    return None


def _tolerance(checkpoint: Checkpoint, statistics: Statistics, same_step: bool, normalized: bool | None) -> float:
    """How far from the last observation the agent's own statistics could land."""
    steps, planned = _number(checkpoint, "num_timesteps"), _number(checkpoint, "_total_timesteps")
    # Saved as `learn` ended, they are exact. A callback saves before the progress and the last observation are set.
    progress = _number(checkpoint, "_current_progress_remaining")
    ended = 0 < planned <= steps and abs(progress - (1 - steps / planned)) < 1e-12 and checkpoint.algorithm != "ars"
    unused = statistics.training or is_off_policy(checkpoint)  # an evaluation replaces the observation that they hold
    if ended and unused and abs(statistics.steps - steps) < 0.5:
        return 10 * _EXACT
    if not is_off_policy(checkpoint):
        return np.inf
    if same_step:  # they are a step ahead
        return 0.02 + 20 * (_number(checkpoint, "n_envs") or 1) / steps
    if normalized:
        return np.inf
    plain, scaled = _observation_change(checkpoint, statistics)
    return max(_NEAR, min(plain, scaled) / 2 if steps >= planned else 2 * plain)  # statistics drift as a run goes on


def _distance(checkpoint: Checkpoint, statistics: Statistics) -> float | None:
    """How far the last observation is from its raw form, as `statistics` normalise that."""
    differences = []
    for raw, seen, mean, deviation in _last_observation(checkpoint, statistics):
        limit = np.inf if mean is None else statistics.clip_obs
        differences.append(np.clip((raw - (0 if mean is None else mean)) / deviation, -limit, limit) - seen)
    return _root_mean_square(differences) if differences else None


def _observation_change(checkpoint: Checkpoint, statistics: Statistics) -> tuple[float, float]:
    """How far apart an off-policy agent's two observations are, if both are raw: as they are, and in deviations."""
    parts = _last_observation(checkpoint, statistics)
    plain, scaled = [seen - raw for raw, seen, *_ in parts], [(seen - raw) / scale for raw, seen, _, scale in parts]
    return _root_mean_square(plain), _root_mean_square(scaled)


def _last_observation(checkpoint: Checkpoint, statistics: Statistics) -> list[tuple[Any, ...]]:
    """For each key: its raw form, the form that the agent saw, and the mean, if any, and deviation of `statistics`."""
    raw = arrays_by_key(
        checkpoint.data.get("_last_original_obs") if is_off_policy(checkpoint) else statistics.last_observation
    )
    seen, parts = arrays_by_key(checkpoint.data.get("_last_obs")), []
    for key in raw.keys() & seen.keys():
        newest, moments = seen[key][..., -raw[key].shape[-1] :], statistics.by_key.get(key)  # of the stacked frames
        if newest.shape != raw[key].shape or (moments and moments.mean.shape != newest.shape[1:]):
            return []
        deviation = np.sqrt(moments.var + statistics.epsilon) if moments else 1
        parts.append((raw[key].astype(float), newest, moments and moments.mean, deviation))
    return parts


def _root_mean_square(arrays: list[np.ndarray]) -> float:
    return float(np.sqrt(np.mean(np.concatenate(arrays, axis=None) ** 2)))


def _number(checkpoint: Checkpoint, key: str) -> float:
    return value if is_number(value := checkpoint.data.get(key)) else 0
