"""How a recipe spells a schedule, such as `lin_0.001` or `warmup_0.05_cos_1e-3_1e-5`."""

import math
import re
from itertools import pairwise

from zoo.recipes.values import Curve, Linear, Schedule

MAX_POINTS = 20_000
_FORMS = {
    "lin": "lin_START, lin_START_END or lin_START_END_FRACTION",
    "cos": "cos_START, cos_START_END or cos_START_END_FRACTION",
    "exp": "exp_START_END or exp_START_END_FRACTION, with values above 0",
    "step": "step_START_VALUE@FRACTION_..., with rising fractions, such as step_1e-3_1e-4@0.5",
    "piecewise": "piecewise_START_VALUE@FRACTION_..., with rising fractions, such as piecewise_1e-3_1e-4@0.5_0@1",
    "table": "table_START_VALUE@FRACTION_..., with rising fractions",
    "warmup": "warmup_FRACTION_VALUE or warmup_FRACTION_SCHEDULE, such as warmup_0.05_cos_1e-3, with a fraction "
    "between 0 and 1 and before the schedule's own",
}


def is_schedule(text: str) -> bool:
    """Whether `text` is meant as one, though it may be misspelt."""
    return re.match(rf"({'|'.join(_FORMS)})_", text, re.IGNORECASE) is not None


def parse_schedule(text: str) -> Schedule:
    """Raises ValueError with the form that was meant."""
    form, *parts = text.lower().split("_", MAX_POINTS)
    try:
        return _warmed_up(*parts) if form == "warmup" else _schedule(form, parts, 0.0)
    except (ValueError, TypeError):
        raise ValueError(f"a schedule is written {_FORMS.get(form, _FORMS['lin'])}") from None


def _warmed_up(fraction: str, form: str, *parts: str) -> Schedule:
    if not 0 < float(fraction) < 1 or form == "table":
        raise ValueError
    if not parts:
        return checked_curve("piecewise", [(float(fraction), float(form))])
    return _schedule(form, list(parts), float(fraction))


def _schedule(form: str, parts: list[str], warmup: float) -> Schedule:
    if form in ("lin", "cos", "exp"):
        line = Linear(*map(float, parts))
        points = [(warmup, line.start), (line.end_fraction, line.end)]
        curve = checked_curve("piecewise" if form == "lin" else form, points)
        return line if form == "lin" and not warmup else curve
    start, *later = parts
    if form not in ("step", "piecewise", "table") or not later or len(parts) >= MAX_POINTS:
        raise ValueError
    pairs = (part.split("@") for part in later)
    return checked_curve(form, [(warmup, float(start)), *((float(share), float(value)) for value, share in pairs)])


def checked_curve(shape: str, points: list[tuple[float, float]]) -> Curve:
    """Raises ValueError unless the points are finite and in order."""
    finite = all(math.isfinite(number) for point in points for number in point)
    rising = all(earlier[0] < later[0] for earlier, later in pairwise(points))
    if not (finite and rising) or (shape == "exp" and min(value for _, value in points) <= 0):
        raise ValueError("not a schedule")
    return Curve(shape, tuple(points))


def format_schedule(schedule: Schedule) -> str:
    """The inverse of `parse_schedule`."""
    if isinstance(schedule, Linear):
        return _with_ends("lin", schedule)
    warmup = f"warmup_{schedule.warmup!r}_" if schedule.warmup else ""
    if len(schedule.points) == 1:
        return f"{warmup}{schedule.start!r}"
    if schedule.shape in ("cos", "exp"):
        return warmup + _with_ends(schedule.shape, schedule)
    if warmup and schedule.shape == "piecewise" and len(schedule.points) == 2:
        return warmup + _with_ends("lin", schedule)
    later = "_".join(f"{value!r}@{share!r}" for share, value in schedule.points[1:])
    return f"{warmup}{schedule.shape}_{schedule.start!r}_{later}"


def _with_ends(form: str, schedule: Schedule) -> str:
    count = 3 if schedule.end_fraction != 1 else 2 if schedule.end else 1
    return "_".join([form, *map(repr, (schedule.start, schedule.end, schedule.end_fraction)[:count])])
