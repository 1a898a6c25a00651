"""Whether statistics are a checkpoint's own, judged by its spaces, its step count and its last observation.

Only an exact match speaks for a file. A rough one, as an earlier checkpoint of a run has with the run's final
statistics, merely leaves the decision to the file's name.
"""

from dataclasses import replace
from enum import IntEnum
from typing import Any

import numpy as np

from zoo.checkpoint.formats.spaces import Space
from zoo.checkpoint.formats.statistics import Moments, Statistics
from zoo.checkpoint.normalization import arrays_by_key, is_off_policy, spaces_by_key, was_normalized
from zoo.checkpoint.read import Checkpoint
from zoo.recipes.values import is_number

_ROUNDING = 1e-4  # of float32 observations, in standard deviations


class Fit(IntEnum):
    """How well statistics fit a checkpoint."""

    IMPOSSIBLE = 0
    UNLIKELY = 1  # used only if the user names the file
    DOUBTFUL = 2  # the agent may never have been normalised, so the user is asked
    POSSIBLE = 3  # the file's name and place decide
    SAME_RUN = 4  # they have counted the steps of the agent's whole run, or are proven for its final checkpoint
    SAME_STEP = 5  # they have counted as many steps as the agent
    PROVEN = 6  # they give the agent's last observation


def fit_of(checkpoint: Checkpoint, statistics: Statistics, final: Checkpoint | None = None) -> tuple[Fit, str]:
    """The fit, and the reason for it. `final` is the checkpoint with which the same run ended, if it is at hand."""
    recorded = checkpoint.manifest and checkpoint.manifest.recipe.get("normalize")
    normalized = True if recorded else False if checkpoint.has_own_manifest else was_normalized(checkpoint)
    if mismatch := _shape_mismatch(checkpoint, statistics):
        return Fit.IMPOSSIBLE, mismatch
    is_exact = _gives_last_observation(checkpoint, statistics)
    if is_exact and statistics.by_key:
        return Fit.PROVEN, "it gives the agent's last observation"
    if normalized is False:
        proven = was_normalized(checkpoint) is False and not checkpoint.before(1, 4)  # older `set_env` left no trace
        return Fit.IMPOSSIBLE if proven else Fit.UNLIKELY, "the agent was trained without normalisation"
    actions = checkpoint.data.get("action_space")
    if statistics.action_space and isinstance(actions, Space) and str(statistics.action_space) != str(actions):
        return Fit.UNLIKELY, f"it is from an env with the actions {statistics.action_space}, not {actions}"
    if is_exact is False and _must_be_exact(checkpoint, statistics):
        return Fit.UNLIKELY, "it doesn't give the agent's last observation"

    steps, slack = checkpoint.number("num_timesteps"), 2 * (checkpoint.number("n_envs") or 1)  # a reset or two
    counted = f"it has counted {max(statistics.steps, 0):,.0f} steps, and the agent {steps:,.0f}"
    fit = Fit.POSSIBLE
    if steps > 0 and abs(statistics.steps - steps) <= slack:
        fit = Fit.SAME_STEP
    elif final is not None and (of_final := fit_of(final, statistics)[0]) is Fit.PROVEN:
        return Fit.SAME_RUN, f"it gives the last observation of {final.path.name}, which is from the same run"
    elif final is not None and of_final <= Fit.UNLIKELY:
        return Fit.UNLIKELY, f"it doesn't fit {final.path.name}, which is from the same run"
    elif steps > 0 and abs(statistics.steps - _planned_end(checkpoint)) <= slack:
        fit, counted = Fit.SAME_RUN, f"it has counted the {statistics.steps:,.0f} steps of the agent's whole run"
    elif final is not None and of_final >= Fit.POSSIBLE:
        return fit, counted
    if normalized or is_exact is None or not (is_off_policy(checkpoint) and statistics.by_key):
        return fit, counted

    # Nothing shows that this agent was normalised. If it wasn't, its two observations are consecutive raw ones, and
    # normalising the first is unlikely to bring it nearer to the second.
    errors = _errors(checkpoint, statistics)
    gaps = np.abs(np.concatenate([seen - raw for raw, seen, *_ in _last_observation(checkpoint, statistics)], None))
    is_nearer = np.linalg.norm(errors) < np.linalg.norm(gaps)
    if is_nearer and (fit > Fit.POSSIBLE or (errors <= gaps + _ROUNDING).all()):
        return fit, counted
    if not is_nearer and _has_ended(checkpoint):  # its own statistics could not have drifted so far since
        return Fit.UNLIKELY, "it doesn't give the agent's last observation"
    return Fit.DOUBTFUL, "nothing shows that the agent was normalised"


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


def _must_be_exact(checkpoint: Checkpoint, statistics: Statistics) -> bool:
    """Whether these would have to give the last observation, if they were the agent's own."""
    if is_off_policy(checkpoint) and not statistics.by_key:
        return True
    # An evaluation turns `training` off, and replaces the observation that they hold.
    conditions = _has_ended(checkpoint), statistics.training
    is_same_step = abs(statistics.steps - checkpoint.number("num_timesteps")) < 0.5
    return is_same_step and (any(conditions) if is_off_policy(checkpoint) else all(conditions))


def _has_ended(checkpoint: Checkpoint) -> bool:
    """Whether it was saved after `learn`. A callback saves before the progress and the last observation are set."""
    steps, planned = checkpoint.number("num_timesteps"), checkpoint.number("_total_timesteps")
    progress = checkpoint.number("_current_progress_remaining")
    return 0 < planned <= steps and abs(progress - (1 - steps / planned)) < 1e-12 and checkpoint.algorithm != "ars"


def _gives_last_observation(checkpoint: Checkpoint, statistics: Statistics) -> bool | None:
    """Whether they turn its raw form into what the agent saw. None if there is no such pair."""
    if not _last_observation(checkpoint, statistics):
        return None
    moments = [statistics, _one_step_earlier(statistics)] if is_off_policy(checkpoint) else [statistics]
    return any(np.sqrt(np.mean(_errors(checkpoint, each) ** 2)) < _ROUNDING for each in moments)


def _one_step_earlier(statistics: Statistics) -> Statistics:
    """Without the observations that they counted last. A callback saves them that far ahead of the model."""
    batches, earlier = arrays_by_key(statistics.last_observation), statistics.by_key
    for key, now in statistics.by_key.items():
        if key in batches and batches[key].shape[1:] == now.mean.shape and now.count > len(batch := batches[key]):
            count, batch_mean = now.count - len(batch), batch.mean(0)
            mean = (now.mean * now.count - batch_mean.astype(float) * len(batch)) / count
            spread = batch.var(0) * len(batch) + (batch_mean - mean) ** 2 * count * len(batch) / now.count
            earlier[key] = Moments(mean, (now.var * now.count - spread) / count, count)
    by_name = {key: moments for key, moments in earlier.items() if key is not None}
    return replace(statistics, obs_rms=earlier.get(None) or by_name or None)


def _errors(checkpoint: Checkpoint, statistics: Statistics) -> np.ndarray:
    """How far each value of the last observation is from its raw form, as `statistics` normalise that."""
    errors = []
    for raw, seen, mean, deviation in _last_observation(checkpoint, statistics):
        limit = np.inf if mean is None else statistics.clip_obs
        errors.append(np.clip((raw - (0 if mean is None else mean)) / deviation, -limit, limit) - seen)
    return np.abs(np.concatenate(errors, axis=None))


def _planned_end(checkpoint: Checkpoint) -> float:
    """The step at which its run was to end. The last rollout is always completed."""
    frequency = checkpoint.hyperparameters.get("train_freq", checkpoint.hyperparameters.get("n_steps"))
    frequency = frequency[0] if isinstance(frequency, tuple) and frequency[1:] == ("step",) else frequency
    rollout = (frequency if is_number(frequency) and frequency > 0 else 1) * (checkpoint.number("n_envs") or 1)
    start, planned = checkpoint.number("_num_timesteps_at_start"), checkpoint.number("_total_timesteps")
    return start + np.ceil((planned - start) / rollout) * rollout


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
