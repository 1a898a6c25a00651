"""A user's live schedule function as data: a number, a `Linear`, or a table of its values."""

import contextlib
import copy
import io
import math
import pickle
import random
import types
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any

import cloudpickle
import numpy as np

from zoo.errors import ZooError
from zoo.recipes.values import SEGMENTS, Curve, Linear, Schedule

_MAX_SAMPLES = 3_000  # so that a config.yml with two tables stays within the size of a recipe
_TOLERANCE = 1e-4  # of the value, between two points of a table
_ROUNDING = 1e-12  # of the largest value
_NOT_COPIED = ("BaseAlgorithm", "BaseBuffer", "VecEnv", "Env", "Module")

Function = Callable[[float], Any]
Point = tuple[float, float]


def tabulate(function: Function, key: str) -> float | Schedule:
    """Sample a copy of `function`, so that one which counts its calls or draws random numbers is not disturbed."""
    with _without_side_effects():
        points = _sampled(_copy_of(function), key)
    rounding = _ROUNDING * max(abs(value) for _, value in points)
    start, end = points[0][1], points[-1][1]
    if all(value == start for _, value in points):
        return start
    sloping = [point for point in points[1:] if abs(point[1] - end) > rounding]
    if sloping and (rise := sloping[-1][1] - start) and (fraction := sloping[-1][0] * (end - start) / rise) > 0:
        line = Linear(start, end, float(f"{fraction:.13g}"))
        if all(abs(line(1 - share) - value) <= rounding for share, value in points):
            return line
    # Ten digits are the same on machines whose `cos` or `exp` differ in the last one.
    return Curve("table", tuple((share, float(f"{value:.10g}")) for share, value in _corners(points, rounding)))


def _sampled(function: Function, key: str) -> list[Point]:
    """Evenly spaced values, and more wherever a straight line would miss a bend or a jump."""
    values: dict[float, float] = {}
    failure: object = "it gives no finite number"

    def sample(share: float) -> float | None:
        nonlocal failure
        try:
            value = float(function(1 - share))
        except Exception as error:  # such as 1 / p, at the very end
            failure, value = error, math.nan
        if not math.isfinite(value):
            return None
        values[1 - (1 - share)] = value
        return 1 - (1 - share)

    for n in range(SEGMENTS + 1):
        sample(n / SEGMENTS)
    if not values:
        raise ZooError(f"Can't store the {key} schedule, which fails when it is called: {failure}")
    floor = _TOLERANCE**2 * max(map(abs, values.values()))
    rough = list(pairwise(values))
    for left, right in rough:  # it grows as it is walked
        halfway = 1 - (1 - (left + right) / 2)
        if len(values) < _MAX_SAMPLES and left < halfway < right and (middle := sample(halfway)):
            if abs(values[middle] - (values[left] + values[right]) / 2) > _TOLERANCE * abs(values[middle]) + floor:
                rough += [(left, middle), (middle, right)]
            else:
                del values[middle]
    values.setdefault(0.0, values[min(values)])
    return sorted(values.items())


def _corners(points: list[Point], rounding: float) -> list[Point]:
    """Without the points that lie on a straight line, or on the level stretch at the end."""
    kept = [points[0]]
    for (share, value), (next_share, next_value) in pairwise(points[1:]):
        last_share, last_value = kept[-1]
        expected = last_value + (next_value - last_value) * (share - last_share) / (next_share - last_share)
        if abs(value - expected) > rounding:
            kept.append((share, value))
    return kept if kept[1:] and kept[-1][1] == points[-1][1] else [*kept, points[-1]]


def _copy_of(function: Function) -> Function:
    """With its own closure and globals. The models and envs that it refers to are shared: they are large."""
    shared: list[Any] = []

    class Pickler(cloudpickle.Pickler):
        def persistent_id(self, value: Any) -> int | None:
            if isinstance(value, io.IOBase) or any(cls.__name__ in _NOT_COPIED for cls in type(value).__mro__):
                shared.append(value)
                return len(shared) - 1
            return None

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, index: int) -> Any:
            return shared[index]

    if isinstance(original := function, types.FunctionType):  # a copy is pickled by value, even from a module
        function = types.FunctionType(
            original.__code__, original.__globals__, None, original.__defaults__, original.__closure__
        )
        function.__kwdefaults__, function.__dict__ = original.__kwdefaults__, original.__dict__
    try:
        Pickler(stream := io.BytesIO()).dump(function)
        return Unpickler(io.BytesIO(stream.getvalue())).load()
    except Exception:  # it holds something that can't be pickled, such as a lock
        return copy.copy(function)


@contextlib.contextmanager
def _without_side_effects() -> Iterator[None]:
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with contextlib.redirect_stdout(io.StringIO()), np.errstate(all="ignore"):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
