"""Between schedules as data and the callables of a live model."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.utils import ConstantSchedule, FloatSchedule, LinearSchedule

from zoo.checkpoint.formats.schedules import read_curve
from zoo.recipes.schedules import format_schedule
from zoo.recipes.tabulate import tabulate
from zoo.recipes.values import SCHEDULE_KEYS, Linear, Schedule

_IN_USE = {"learning_rate": "lr_schedule", "delta_std": "delta_std_schedule"}  # the attributes that SB3 calls


def sb3_schedule(schedule: Schedule) -> Callable[[float], float]:
    """A callable that pickles without bytecode, and that loads with SB3 and NumPy alone."""
    if isinstance(schedule, Linear):
        return LinearSchedule(schedule.start, schedule.end, schedule.end_fraction)
    table: Any = functools.partial(np.interp, **schedule.knots)
    if schedule.shape != "table":
        table.schedule = format_schedule(schedule)
    return table


def schedules_of(model: BaseAlgorithm) -> dict[str, float | Schedule]:
    """What a model trains with, by recipe key."""
    live = {key: getattr(model, _IN_USE.get(key, key), None) for key in SCHEDULE_KEYS}
    return {key: _schedule_from(value, key) for key, value in live.items() if value is not None}


def storable_schedules(model: BaseAlgorithm) -> dict[str, Any]:
    """The model's attributes that hold schedules, each in a form without bytecode."""
    schedules = schedules_of(model)
    schedules |= {attribute: schedules[key] for key, attribute in _IN_USE.items() if key in schedules}
    for name, value in vars(model).items():
        if name not in schedules and (isinstance(value, FloatSchedule) or name == "exploration_schedule"):
            schedules[name] = _schedule_from(value, name)
    stored = {}
    for name in schedules.keys() & vars(model).keys():
        value = schedules[name]
        plain = sb3_schedule(value) if isinstance(value, Schedule) else value
        stored[name] = FloatSchedule(plain) if callable(getattr(model, name)) and name != "learning_rate" else plain
    return stored


def _schedule_from(live: Any, key: str) -> float | Schedule:
    while type(live) is FloatSchedule:
        live = live.value_schedule
    if isinstance(live, Schedule):
        return live
    if type(live) is ConstantSchedule or not callable(live):
        return float(live.val if isinstance(live, ConstantSchedule) else live)
    if type(live) is LinearSchedule and live.end_fraction > 0:
        return Linear(float(live.start), float(live.end), float(live.end_fraction))
    if type(live) is functools.partial and live.func is np.interp and live.keywords.keys() == {"xp", "fp"}:
        with contextlib.suppress(ValueError):
            return read_curve(live.args, live.keywords, vars(live))
    with torch.random.fork_rng(devices=[]):
        return tabulate(live, key)
