"""The typed values of a recipe that YAML has no type for."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

Recipe = dict[str, Any]
"""RL Zoo's keys with typed values: numbers, strings, lists, dicts, `Name` and `Linear`."""


@dataclass(frozen=True)
class Name:
    """The dotted name of a class or function. It stays text until a `Trust` is asked for it."""

    path: str
    target: Any = field(default=None, compare=False, repr=False)  # the object itself, where Python code passed it

    def __str__(self) -> str:
        return self.path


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


def merge_recipes(base: Recipe, overrides: Recipe) -> Recipe:
    """`overrides` laid over `base`. Where both have a mapping, such as `policy_kwargs`, its other entries stay."""
    both = [key for key, value in overrides.items() if isinstance(value, dict) and isinstance(base.get(key), dict)]
    return {**base, **overrides, **{key: {**base[key], **overrides[key]} for key in both}}


def uses_her(settings: Mapping[str, Any]) -> bool:
    """Whether a recipe, or a checkpoint's attributes, ask for hindsight experience replay."""
    return str(settings.get("replay_buffer_class")).endswith("HerReplayBuffer")
