"""The typed values of a recipe that YAML has no type for."""

import math
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from enum import Enum
from functools import cached_property, reduce
from itertools import pairwise
from typing import Any, TypeGuard

import numpy as np

Recipe = dict[str, Any]
"""RL Zoo's keys with typed values: numbers, strings, lists, dicts, `Name` and `Schedule`."""

SCHEDULE_KEYS = ("learning_rate", "clip_range", "clip_range_vf", "delta_std", "vf_learning_rate")
INITIALIZATION_KEYS = ("ortho_init", "log_std_init")  # the entries of policy_kwargs that only set the initial weights
SEGMENTS = 1000  # the straight lines in which a curve is followed


@dataclass(frozen=True)
class Name:
    """The dotted name of a class or function. It stays text until a `Trust` is asked for it."""

    path: str
    target: Any = field(default=None, compare=False, repr=False)  # the object itself, where Python code passed it

    def __str__(self) -> str:
        return self.path


def name_of(target: object) -> Name:
    """The name of an object from Python. What no module holds gets a name in `__main__`, as it does in a zip."""
    module = getattr(target, "__module__", None)
    name = getattr(target, "__qualname__", f"{type(target).__name__}_object")
    if reduce(lambda owner, part: getattr(owner, part, None), name.split("."), sys.modules.get(str(module))) is target:
        return Name(f"{module}.{name}", target)
    return Name(f"__main__.{stand_in_name(name)}", target)


def stand_in_name(path: str) -> str:
    """What a module must call its stand-in for a script's class or function."""
    return path.rpartition(".")[2].replace("<lambda>", "lambda_")


@dataclass(frozen=True)
class Linear:
    """SB3's `LinearSchedule` as data: `start` to `end` over the first `end_fraction` of a run, then `end`.

    RL Zoo's `lin_0.001` is `Linear(0.001)`. A constant schedule is a plain float.
    """

    start: float
    end: float = 0.0
    end_fraction: float = 1.0

    def __call__(self, progress_remaining: float) -> float:
        done = 1 - progress_remaining
        if done >= self.end_fraction:
            return self.end
        return self.start + done * (self.end - self.start) / self.end_fraction

    def __str__(self) -> str:
        span = "" if self.end_fraction == 1 else f" over the first {self.end_fraction * 100:g}%"
        return f"linear from {self.start:g} to {self.end:g}{span}"

    def ending_at(self, fraction: float) -> "Linear":
        return replace(self, end_fraction=fraction)


@dataclass(frozen=True)
class Curve:
    """Any other schedule: values at shares of the run, and the shape that joins them.

    It warms up from 0 to its first point, and stays level after its last. A `table` was sampled from a function.
    """

    shape: str  # piecewise, cos, exp, step or table
    points: tuple[tuple[float, float], ...]  # the share of the run that is done, and the value there

    @property
    def start(self) -> float:
        return self.points[0][1]

    @property
    def end(self) -> float:
        return self.points[-1][1]

    @property
    def end_fraction(self) -> float:
        return self.points[-1][0]

    @property
    def warmup(self) -> float:
        return self.points[0][0]

    @cached_property
    def knots(self) -> dict[str, np.ndarray]:
        """The arguments with which `numpy.interp` turns the remaining progress into the value."""
        knots = [(1.0, 0.0)] if self.warmup else []
        knots.append((1 - self.warmup, self.start))
        between = [n / SEGMENTS for n in range(1, SEGMENTS)] if self.shape in ("cos", "exp") else []
        for (begin, old), (finish, new) in pairwise(self.points):
            for share in between:
                cosine = new + (old - new) * (1 + math.cos(math.pi * share)) / 2
                value = cosine if self.shape == "cos" else old * (new / old) ** share
                knots.append((1 - begin - share * (finish - begin), value))
            if self.shape == "step":
                knots.append((1 - finish + math.ulp(1.0), old))
            knots.append((1 - finish, new))
        progress, values = zip(*reversed(knots), strict=True)
        return {"xp": np.array(progress), "fp": np.array(values)}

    def __call__(self, progress_remaining: float) -> float:
        return float(np.interp(progress_remaining, self.knots["xp"], self.knots["fp"]))

    def __str__(self) -> str:
        ends = f"from {self.start:g} to {self.end:g}"
        if self.shape == "table":
            return f"a table of {len(self.points):,} values sampled from a function, {ends}"
        if len(self.points) == 1:
            return f"a warm-up to {self.start:g} over the first {self.warmup * 100:g}%"
        kind = {"piecewise": "piecewise linear", "cos": "cosine", "exp": "exponential", "step": "stepwise"}[self.shape]
        span = "" if self.end_fraction == 1 else f" at {self.end_fraction * 100:g}%"
        return f"{kind} {ends}{span}" + (f", after a warm-up of {self.warmup * 100:g}%" if self.warmup else "")

    def ending_at(self, fraction: float) -> "Curve":
        points: list[tuple[float, float]] = []
        for share, value in self.points:
            moved = share * fraction / self.end_fraction
            if points:  # the two sides of a jump must stay apart
                moved = max(moved, points[-1][0] + math.ulp(max(moved, 1.0)))
            points.append((1 - (1 - moved), value))  # such a share comes back unchanged from a zip's progress
        return replace(self, points=tuple(points))


Schedule = Linear | Curve
"""A function of the remaining progress. It reaches `end` at `end_fraction` of a run, which `ending_at` moves."""


class Unset(Enum):
    """The value of an override that removes an entry from a mapping."""

    UNSET = "unset"

    def __str__(self) -> str:
        return self.value


class Replacement(dict[str, Any]):
    """A mapping that replaces the one below it, where others are merged into it."""


def merge_recipes(base: Recipe, overrides: Recipe) -> Recipe:
    """`overrides` laid over `base`. A mapping, such as `policy_kwargs`, keeps its other entries at any depth.

    An empty mapping clears the one below. Laying the result over `base` again changes nothing.
    """
    merged = dict(base)
    for key, value in overrides.items():
        if value is Unset.UNSET:
            merged.pop(key, None)
        elif isinstance(value, dict):
            below = base.get(key)
            keeps = value and isinstance(below, dict) and not isinstance(value, Replacement)
            merged[key] = merge_recipes(base[key] if keeps else {}, value)
        else:
            merged[key] = value
    replaces = isinstance(base, Replacement) or isinstance(overrides, Replacement) or base.keys() - merged.keys()
    return Replacement(merged) if replaces else merged


def uses_her(settings: Mapping[str, Any]) -> bool:
    """Whether a recipe, or a checkpoint's attributes, ask for hindsight experience replay."""
    return str(settings.get("replay_buffer_class")).endswith("HerReplayBuffer")


def leaves(value: object) -> Iterator[Any]:
    """Everything inside nested dicts, lists and tuples."""
    if isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from leaves(item)
    else:
        yield value


def is_plain(value: object) -> bool:
    """Whether JSON could hold `value`."""
    if isinstance(value, dict):
        return all(isinstance(key, str | int | float | None) and is_plain(item) for key, item in value.items())
    return all(map(is_plain, value)) if isinstance(value, list | tuple) else isinstance(value, str | int | float | None)


def is_number(value: object) -> TypeGuard[float]:
    return isinstance(value, int | float) and not isinstance(value, bool)


def is_finite_number(value: object) -> TypeGuard[float]:
    return is_number(value) and math.isfinite(value)
