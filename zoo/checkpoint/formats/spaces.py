"""gym's and Gymnasium's spaces, of every version, as plain data."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from zoo.checkpoint.formats.damage import MAX_ELEMENTS, MB, LimitError
from zoo.checkpoint.formats.inert import Instance, Unknown
from zoo.recipes.values import leaves


@dataclass(frozen=True, eq=False)
class Space:
    """Every kind but Dict and Tuple is a range of values: `low` and `high` are inclusive, in the space's shape."""

    kind: str  # Box, Discrete, MultiDiscrete, MultiBinary, Dict or Tuple
    low: np.ndarray = field(default_factory=lambda: np.zeros(0))
    high: np.ndarray = field(default_factory=lambda: np.zeros(0))
    spaces: dict[str, "Space"] = field(default_factory=dict)  # in the order in which a policy joins them

    @property
    def shape(self) -> tuple[int, ...]:
        return self.low.shape

    @property
    def counts(self) -> np.ndarray:
        """How many choices each entry of a discrete space has."""
        return self.high.astype(np.int64) - self.low.astype(np.int64) + 1

    @property
    def width(self) -> int:
        """How many inputs a network needs for it."""
        if self.kind in ("Dict", "Tuple"):
            return sum(space.width for space in self.spaces.values())
        return int(self.counts.sum(dtype=float)) if "Discrete" in self.kind else self.low.size

    def __str__(self) -> str:
        """The space without its bounds, as `zoo.recipes.known_envs` spells it."""
        if self.kind in ("Dict", "Tuple"):
            return f"{self.kind}({', '.join(f'{key}: {self.spaces[key]}' for key in sorted(self.spaces))})"
        if "Discrete" in self.kind:
            return f"{self.kind}({self.counts.tolist() if self.low.size < 100 else self.shape})"
        return f"{self.kind}{self.shape}"


def read_space(stored: Any) -> Space | Unknown:
    """A user's subclass of a space is read as the kind whose attributes it has."""
    if isinstance(stored, Unknown):
        return stored
    state = stored.state if isinstance(stored, Instance) else None
    if not isinstance(state, dict):
        return Unknown("it is not a space")
    if isinstance(parts := state.get("spaces"), dict | list | tuple):
        pairs = parts.items() if isinstance(parts, dict) else enumerate(parts)
        spaces: dict[str, Any] = {str(key): read_space(part) for key, part in pairs}
        unknown = next((space for space in spaces.values() if isinstance(space, Unknown)), None)
        return unknown or _checked(Space("Dict" if isinstance(parts, dict) else "Tuple", spaces=spaces))
    shape = state.get("_shape", state.get("shape"))
    if "low" in state and "high" in state:
        low, high = _numbers(state["low"]), _numbers(state["high"])
        shape = low.shape if shape is None else tuple(int(size) for size in _numbers(shape).reshape(-1)[:33])
        if not low.shape == high.shape == shape:  # a wrapper changed the shape alone, and the policy went by that
            if math.prod(shape) > 10 * MB:
                raise LimitError(f"a Box in it declares the shape {shape}, but stores bounds of {low.shape}")
            low, high = np.full(shape, low.min()), np.full(shape, high.max())
        dtype = state["dtype"] if isinstance(state.get("dtype"), np.dtype) else low.dtype
        with np.errstate(all="ignore"):
            return _checked(Space("Box", _numbers(low.astype(dtype, copy=False)), high.astype(dtype, copy=False)))
    if "nvec" in state or ("n" in state and "Binary" not in stored.path.rpartition(".")[2]):
        counts = _numbers(state.get("nvec", state.get("n"))).astype(np.int64)
        if (counts < 1).any():
            raise ValueError("a discrete space in it has no choices")
        start = np.zeros_like(counts) + _numbers(state.get("start", 0)).astype(np.int64)
        kind = "MultiDiscrete" if "nvec" in state else "Discrete"
        if start.shape != counts.shape or (kind == "Discrete" and counts.ndim):
            raise ValueError("a discrete space in it is malformed")
        return _checked(Space(kind, np.asarray(start), np.asarray(start + counts - 1)))
    if "n" in state:
        sizes = tuple(int(size) for size in _numbers(state["n"]).reshape(-1)[:33])
        _check_width(math.prod(sizes))
        return Space("MultiBinary", np.broadcast_to(np.int8(0), sizes), np.broadcast_to(np.int8(1), sizes))
    return Unknown(f"SB3 has no policy for a {stored.path}")


def _numbers(value: Any) -> np.ndarray:
    if isinstance(value, np.ndarray) or all(isinstance(leaf, int | float) for leaf in leaves(value)):
        array = np.asarray(value)
        if array.dtype.kind in "biuf":
            return array
    raise ValueError("a space in it holds something other than numbers")


def _checked(space: Space) -> Space:
    _check_width(space.width)
    return space


def _check_width(width: int) -> None:
    if width > MAX_ELEMENTS:
        raise LimitError(f"a space in it declares {width:,} values, over the limit of {MAX_ELEMENTS:,}")


def describe_space(space: Space) -> dict[str, Any]:
    """The space as JSON. Bounds are one number when all agree, and null when infinite or too many to list."""
    if space.kind in ("Dict", "Tuple"):
        return {"type": space.kind, "spaces": {key: describe_space(part) for key, part in space.spaces.items()}}
    described: dict[str, Any] = {"type": space.kind, "shape": list(space.shape)}
    if space.kind == "Box":
        described |= {"dtype": space.low.dtype.name, "low": _bounds(space.low), "high": _bounds(space.high)}
    elif space.kind != "MultiBinary":
        described["n" if space.kind == "Discrete" else "nvec"] = space.counts.tolist()
        if space.low.any():
            described["start"] = space.low.tolist()
    return described


def _bounds(values: np.ndarray) -> Any:
    flat = values.reshape(-1)
    uniform = flat.size > 0 and bool((flat == flat[0]).all())
    if not uniform and flat.size > 1000:
        return None
    listed = [float(str(v)) if flat.dtype.kind == "f" else v.item() for v in (flat[:1] if uniform else flat)]
    listed = [value if math.isfinite(value) else None for value in listed]
    return listed[0] if uniform else listed
