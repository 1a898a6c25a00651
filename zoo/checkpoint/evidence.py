"""What a checkpoint shows of its normalisation, and of which statistics are its own.

SB3 stores `_last_obs`, as the agent saw it, and `_last_original_obs`. Off-policy, the second is the first before
normalisation or, without VecNormalize, the observation before it. On-policy it is from the first reset, and is set
only under VecNormalize; there the raw form of `_last_obs` is the one that the statistics hold.
"""

from enum import IntEnum
from typing import Any

import numpy as np

from zoo.checkpoint.formats.inert import is_number
from zoo.checkpoint.formats.spaces import Space
from zoo.checkpoint.formats.statistics import Statistics
from zoo.checkpoint.upgrades.contents import Contents
from zoo.recipes.algorithms import ALGORITHMS

Parts = dict[str | None, np.ndarray]  # an observation of each env, under None when it is not a Dict
_EXACT = 1e-4  # distances are in standard deviations
_NEAR = 0.1


class Fit(IntEnum):
    """How well statistics fit a checkpoint."""

    IMPOSSIBLE = 0
    UNLIKELY = 1  # used only if the user names the file
    POSSIBLE = 2
    SAME_STEP = 3  # they have counted as many steps as the agent
    PROVEN = 4  # they give the agent's last observation


def was_normalized(contents: Contents) -> bool | None:
    """Whether VecNormalize was in use; None when the checkpoint doesn't show it."""
    seen, raw = _parts(contents.data.get("_last_obs")), _parts(contents.data.get("_last_original_obs"))
    if not seen or "_last_original_obs" not in contents.data:
        return None
    if not _is_off_policy(contents):
        return contents.data["_last_original_obs"] is not None
    for key, space in _spaces(contents.data.get("observation_space")).items():
        if key in seen and key in raw and seen[key].dtype.kind == "f":
            retyped = seen[key].dtype != raw[key].dtype or seen[key].shape != raw[key].shape
            if retyped or (_within(raw[key], space, 0) and not _within(seen[key], space, 0.1)):
                return True
    return None


def weigh(contents: Contents, statistics: Statistics, normalized: bool | None) -> tuple[Fit, str]:
    """The fit, and the reason for it. `normalized` is what is known of the agent from any source."""
    if misfit := _misfit(contents, statistics):
        return Fit.IMPOSSIBLE, misfit
    distance = _distance(contents, statistics)
    if distance is not None and distance < _EXACT and statistics.by_key:
        return Fit.PROVEN, "it gives the agent's last observation"
    if normalized is False:
        proven = was_normalized(contents) is False and not contents.before(1, 4)  # older `set_env` left no trace
        return Fit.IMPOSSIBLE if proven else Fit.UNLIKELY, "the agent was trained without normalisation"
    actions = contents.data.get("action_space")
    if statistics.action_space and isinstance(actions, Space) and str(statistics.action_space) != str(actions):
        return Fit.UNLIKELY, f"it is from an env with the actions {statistics.action_space}, not {actions}"
    steps, n_envs = _number(contents, "num_timesteps"), _number(contents, "n_envs") or 1
    same_step = steps > 0 and abs(statistics.steps - steps) <= 2 * n_envs
    if distance is not None and distance > _tolerance(contents, statistics, same_step, normalized):
        return Fit.UNLIKELY, "it doesn't give the agent's last observation"
    counted = f"it has counted {max(statistics.steps, 0):,.0f} steps, and the agent {steps:,.0f}"
    return Fit.SAME_STEP if same_step else Fit.POSSIBLE, counted


def explains(contents: Contents, statistics: Statistics) -> bool:
    """Whether they roughly give an off-policy agent's last observation, as other statistics of its run would."""
    distance = _distance(contents, statistics)
    return _is_off_policy(contents) and distance is not None and distance < min(_step(contents, statistics)) / 2


def frames_per_observation(contents: Contents, statistics: Statistics) -> int | None:
    """How many frames were stacked after normalising: 1 if none were, and None if the shapes don't say."""
    spaces = _spaces(contents.data.get("observation_space"))
    counts = set()
    for key, moments in statistics.by_key.items():
        frame, whole = moments.mean.shape, spaces[key].shape if key in spaces else ()
        fits = frame and whole and frame[-1] and frame[:-1] == whole[:-1] and whole[-1] % frame[-1] == 0
        counts.add(whole[-1] // frame[-1] if fits else None)
    return counts.pop() if len(counts) == 1 else None


def _misfit(contents: Contents, statistics: Statistics) -> str | None:
    space = contents.data.get("observation_space")
    spaces, raw = _spaces(space), _parts(contents.data.get("_last_original_obs"))
    for key, moments in statistics.by_key.items() if spaces else ():
        shape = moments.mean.shape
        if key not in spaces or spaces[key].low.size % max(moments.mean.size, 1):
            fits = False
        elif key in raw:
            fits = raw[key].shape[1:] == shape
        else:  # stacking repeats the bounds
            frame = _spaces(statistics.observation_space).get(key, spaces[key])
            fits = spaces[key].shape == shape or np.array_equal(np.unique(frame.high), np.unique(spaces[key].high))
        if not fits:
            return f"it is for {key or 'observations'} of shape {shape}, and the agent takes {space}"
    return None


def _tolerance(contents: Contents, statistics: Statistics, same_step: bool, normalized: bool | None) -> float:
    """How far from the last observation the agent's own statistics could land."""
    steps, planned = _number(contents, "num_timesteps"), _number(contents, "_total_timesteps")
    # Saved as `learn` ended, they are exact. A callback saves before the progress and the last observation are set.
    progress = _number(contents, "_current_progress_remaining")
    ended = 0 < planned <= steps and abs(progress - (1 - steps / planned)) < 1e-12 and contents.algorithm != "ars"
    unused = statistics.training or _is_off_policy(contents)  # an evaluation replaces the observation that they hold
    if ended and unused and abs(statistics.steps - steps) < 0.5:
        return 10 * _EXACT
    if not _is_off_policy(contents):
        return np.inf
    if same_step:  # they are a step ahead
        return 0.02 + 20 * (_number(contents, "n_envs") or 1) / steps
    if normalized:
        return np.inf
    plain, scaled = _step(contents, statistics)
    return max(_NEAR, min(plain, scaled) / 2 if steps >= planned else 2 * plain)  # statistics drift as a run goes on


def _distance(contents: Contents, statistics: Statistics) -> float | None:
    """How far the last observation is from its raw form, as `statistics` normalise that."""
    differences = []
    for raw, seen, mean, deviation in _last_observation(contents, statistics):
        limit = np.inf if mean is None else statistics.clip_obs
        differences.append(np.clip((raw - (0 if mean is None else mean)) / deviation, -limit, limit) - seen)
    return _root_mean_square(differences) if differences else None


def _step(contents: Contents, statistics: Statistics) -> tuple[float, float]:
    """How far apart an off-policy agent's two observations are, if both are raw: as they are, and in deviations."""
    parts = _last_observation(contents, statistics)
    plain, scaled = [seen - raw for raw, seen, *_ in parts], [(seen - raw) / scale for raw, seen, _, scale in parts]
    return _root_mean_square(plain), _root_mean_square(scaled)


def _last_observation(contents: Contents, statistics: Statistics) -> list[tuple[Any, ...]]:
    """For each key: its raw form, the form that the agent saw, and the mean, if any, and deviation of `statistics`."""
    raw = _parts(contents.data.get("_last_original_obs") if _is_off_policy(contents) else statistics.last_observation)
    seen, parts = _parts(contents.data.get("_last_obs")), []
    for key in raw.keys() & seen.keys():
        newest, moments = seen[key][..., -raw[key].shape[-1] :], statistics.by_key.get(key)  # of the stacked frames
        if newest.shape != raw[key].shape or (moments and moments.mean.shape != newest.shape[1:]):
            return []
        deviation = np.sqrt(moments.var + statistics.epsilon) if moments else 1
        parts.append((raw[key].astype(float), newest, moments and moments.mean, deviation))
    return parts


def _root_mean_square(arrays: list[np.ndarray]) -> float:
    return float(np.sqrt(np.mean(np.concatenate(arrays, axis=None) ** 2)))


def _parts(observation: Any) -> Parts:
    parts = observation if isinstance(observation, dict) else {None: observation}
    arrays = {key: part for key, part in parts.items() if isinstance(part, np.ndarray)}
    return {key: array for key, array in arrays.items() if array.dtype.kind in "biuf" and array.ndim and array.size}


def _spaces(space: Any) -> dict[str | None, Space]:
    if not isinstance(space, Space):
        return {}
    return dict(space.spaces.items()) if space.kind == "Dict" else {None: space}


def _within(values: np.ndarray, space: Space, margin: float) -> bool:
    """Envs overstep their bounds a little, so `margin` widens them by a share of their range."""
    low, high = space.low.astype(float), space.high.astype(float)
    slack = margin * np.nan_to_num(high - low, posinf=10)
    return values.shape[1:] != space.shape or not ((values < low - slack) | (values > high + slack)).any()


def _is_off_policy(contents: Contents) -> bool:
    return contents.algorithm is not None and ALGORITHMS[contents.algorithm].off_policy


def _number(contents: Contents, key: str) -> float:
    value: Any = contents.data.get(key)
    return value if is_number(value) else 0
