"""Between a checkpoint's inert spaces and Gymnasium's."""

import warnings
from typing import Any

import numpy as np
from gymnasium import spaces

from zoo.checkpoint.limits import reading
from zoo.checkpoint.spaces import Space


def build_space(space: Space) -> spaces.Space:
    with reading(f"The stored space {space}"), warnings.catch_warnings(action="ignore"):
        try:
            return _build(space)
        except AssertionError as error:
            raise ValueError(error) from None


def _build(space: Space) -> spaces.Space:
    match space.kind:
        case "Box":
            return _box(space.low.copy(), space.high.copy())
        case "Discrete":
            return spaces.Discrete(int(space.counts), start=int(space.low))
        case "MultiDiscrete":
            return spaces.MultiDiscrete(space.counts, start=space.low)
        case "MultiBinary":
            return spaces.MultiBinary(space.shape[0] if len(space.shape) == 1 else space.shape)
        case "Tuple":
            return spaces.Tuple([_build(part) for part in space.spaces.values()])
    return spaces.Dict([(key, _build(part)) for key, part in space.spaces.items()])  # a list keeps its order


def _box(low: np.ndarray, high: np.ndarray) -> spaces.Box:
    """gym took bounds that Gymnasium refuses, such as NaN or a `low` above `high`, and actions depend on them."""
    valid = low <= high
    box = spaces.Box(np.where(valid, low, 0), np.where(valid, high, 0), dtype=low.dtype.type)
    box.low, box.high = low, high
    return box


def inert_space(space: Any) -> Space | None:
    """None for a kind of space that SB3 has no policy for."""
    match space:
        case spaces.Box():
            return Space("Box", space.low, space.high)
        case spaces.Discrete():
            return Space("Discrete", np.asarray(space.start), np.asarray(space.start + space.n - 1))
        case spaces.MultiDiscrete():
            return Space("MultiDiscrete", space.start, space.start + space.nvec - 1)
        case spaces.MultiBinary():
            return Space("MultiBinary", np.zeros(space.shape, np.int8), np.ones(space.shape, np.int8))
        case spaces.Dict():
            parts: dict[str, Any] = {key: inert_space(part) for key, part in space.spaces.items()}
            return Space("Dict", spaces=parts) if all(parts.values()) else None
    return None
