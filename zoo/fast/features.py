"""Observations as rows of numbers, in the order that SB3's flattening feature extractors give."""

from typing import Any

import numpy as np
from gymnasium import spaces


class Features:
    def __init__(self, space: spaces.Space) -> None:
        parts: dict[Any, spaces.Space] = dict(space.spaces) if isinstance(space, spaces.Dict) else {None: space}
        self.columns: dict[str | None, slice] = {}  # the key is None for an observation that is no dict
        self.size = 0
        for key, part in parts.items():
            self.columns[key] = slice(self.size, self.size + spaces.flatdim(part))
            self.size += spaces.flatdim(part)
        self._one_hot = {key for key, part in parts.items() if isinstance(part, spaces.Discrete)}

    def write(self, out: np.ndarray, observations: Any) -> None:
        """Fill each row of `out` from one of the observations."""
        for key, columns in self.columns.items():
            values = np.asarray(observations if key is None else observations[key]).reshape(len(out), -1)
            if key in self._one_hot:
                values = values == np.arange(columns.stop - columns.start)
            out[:, columns] = values


def apply(function: Any, observations: Any) -> Any:
    """Apply a function to an array, or to each array of a dict."""
    if isinstance(observations, dict):
        return {key: function(value) for key, value in observations.items()}
    return function(observations)
