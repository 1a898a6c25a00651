"""What a checkpoint shows of its normalisation.

SB3 stores `_last_obs`, as the agent saw it, and `_last_original_obs`. Off-policy, the second is the first before
normalisation or, without VecNormalize, the observation before it. On-policy it is from the first reset, and is set
only under VecNormalize; there the raw form of `_last_obs` is the one that the statistics hold.
"""

import numpy as np

from zoo.checkpoint.formats.spaces import Space
from zoo.checkpoint.formats.statistics import Statistics
from zoo.checkpoint.upgrades.contents import Contents
from zoo.recipes.algorithms import ALGORITHMS

Parts = dict[str | None, np.ndarray]  # an observation of each env, under None when it is not a Dict


def was_normalized(contents: Contents) -> bool | None:
    """Whether VecNormalize was in use; None when the checkpoint doesn't show it."""
    seen, raw = arrays_by_key(contents.data.get("_last_obs")), arrays_by_key(contents.data.get("_last_original_obs"))
    if not seen or "_last_original_obs" not in contents.data:
        return None
    if not is_off_policy(contents):
        return contents.data["_last_original_obs"] is not None
    for key, space in spaces_by_key(contents.data.get("observation_space")).items():
        if key in seen and key in raw and seen[key].dtype.kind == "f":
            retyped = seen[key].dtype != raw[key].dtype or seen[key].shape != raw[key].shape
            if retyped or (_within(raw[key], space, 0) and not _within(seen[key], space, 0.1)):
                return True
    return None


def frames_per_observation(contents: Contents, statistics: Statistics) -> int | None:
    """How many frames were stacked after normalising: 1 if none were, and None if the shapes don't say."""
    spaces = spaces_by_key(contents.data.get("observation_space"))
    counts = set()
    for key, moments in statistics.by_key.items():
        frame, whole = moments.mean.shape, spaces[key].shape if key in spaces else ()
        fits = frame and whole and frame[-1] and frame[:-1] == whole[:-1] and whole[-1] % frame[-1] == 0
        counts.add(whole[-1] // frame[-1] if fits else None)
    return counts.pop() if len(counts) == 1 else None


def arrays_by_key(observation: object) -> Parts:
    parts = observation if isinstance(observation, dict) else {None: observation}
    arrays = {key: part for key, part in parts.items() if isinstance(part, np.ndarray)}
    return {key: array for key, array in arrays.items() if array.dtype.kind in "biuf" and array.ndim and array.size}


def spaces_by_key(space: object) -> dict[str | None, Space]:
    if not isinstance(space, Space):
        return {}
    return dict(space.spaces.items()) if space.kind == "Dict" else {None: space}


def _within(values: np.ndarray, space: Space, margin: float) -> bool:
    """Envs overstep their bounds a little, so `margin` widens them by a share of their range."""
    low, high = space.low.astype(float), space.high.astype(float)
    slack = margin * np.nan_to_num(high - low, posinf=10)
    return values.shape[1:] != space.shape or not ((values < low - slack) | (values > high + slack)).any()


def is_off_policy(contents: Contents) -> bool:
    return contents.algorithm is not None and ALGORITHMS[contents.algorithm].off_policy
