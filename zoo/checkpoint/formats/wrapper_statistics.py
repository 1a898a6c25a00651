"""The statistics of Gymnasium's NormalizeObservation wrappers, as a member of the zip that SB3 ignores."""

import json
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from zoo.checkpoint.formats.damage import reading
from zoo.checkpoint.formats.statistics import Moments, Statistics
from zoo.files import decode_text

MEMBER = "normalize_observation.json"


@dataclass(frozen=True)
class WrapperStatistics:
    """Those of one wrapper, pooled over the envs. The count is that of one env."""

    moments: Moments
    epsilon: float
    is_updated: bool  # in training
    is_last: bool  # nothing but a frame stack changes the observations between it and the agent

    def as_vecnormalize(self) -> Statistics:
        """Statistics with which VecNormalize would do the same."""
        unused = Moments(np.zeros(()), np.ones(()), 0.0)
        return Statistics(self.moments, unused, norm_reward=False, clip_obs=np.inf, epsilon=self.epsilon)


def dump_wrapper_statistics(wrappers: Sequence[WrapperStatistics]) -> str:
    return json.dumps(
        [
            {
                "mean": each.moments.mean.tolist(),
                "var": each.moments.var.tolist(),
                "count": each.moments.count,
                "dtype": each.moments.mean.dtype.name,
                "epsilon": each.epsilon,
                "is_updated": each.is_updated,
                "is_last": each.is_last,
            }
            for each in wrappers
        ]
    )


def parse_wrapper_statistics(raw: bytes, origin: str) -> tuple[WrapperStatistics, ...]:
    found = []
    with reading(origin):
        for stored in json.loads(decode_text(raw)):
            dtype = np.float32 if stored["dtype"] == "float32" else np.float64
            mean, var = (np.array(stored[key], dtype) for key in ("mean", "var"))
            moments, epsilon = Moments(mean, var, float(stored["count"])), float(stored["epsilon"])
            if mean.shape != var.shape or np.less(var, 0).any() or not (epsilon > 0 and moments.count > 0):
                raise ValueError("its means, variances, count and epsilon don't make statistics")
            found.append(WrapperStatistics(moments, epsilon, bool(stored["is_updated"]), bool(stored["is_last"])))
    return tuple(found)
