"""How a run is carried out, as opposed to what it learns. These are the flags that `train` and `resume` share."""

import os
from dataclasses import dataclass, fields, replace
from typing import Any

from zoo.errors import ZooError, did_you_mean


@dataclass(frozen=True)
class Options:
    """`None` leaves the choice to the run: a resumed one keeps what it had, a new one takes the default."""

    log_folder: str | os.PathLike[str] = "logs"
    device: str = "auto"
    engine: str | None = None
    num_threads: int | None = None
    vec_env: str | None = None
    eval_freq: int | None = None
    eval_episodes: int | None = None
    save_freq: int | None = None
    video_freq: int | None = None
    save_replay_buffer: bool | None = None
    tensorboard_log: str | os.PathLike[str] | None = None
    progress: bool = True

    def __post_init__(self) -> None:
        for name, choices in (("engine", ("auto", "fast", "sb3")), ("vec_env", ("dummy", "subproc", "envpool"))):
            if getattr(self, name) not in (None, *choices):
                raise ZooError(f"{_flag(name)} is {getattr(self, name)!r}. Choose from {', '.join(choices)}.")
        for name in ("num_threads", "eval_freq", "eval_episodes", "save_freq", "video_freq"):
            if not isinstance(getattr(self, name), int | None):
                raise ZooError(f"{_flag(name)} must be a whole number, not {getattr(self, name)!r}.")
        if self.eval_episodes is not None and self.eval_episodes < 1:
            raise ZooError("--eval-episodes must be 1 or more. To turn evaluation off, pass --eval-freq -1.")

    @property
    def threads(self) -> int | None:
        """`num_threads`, without RL Zoo's -1 for "choose for me"."""
        return self.num_threads if self.num_threads and self.num_threads > 0 else None

    @classmethod
    def from_keywords(cls, keywords: dict[str, Any]) -> "Options":
        names = [field.name for field in fields(cls)]
        for name in keywords.keys() - names:
            raise ZooError(f"There is no option {name!r}.{did_you_mean(name, names)}")
        return cls(**keywords)

    def lasting(self) -> dict[str, Any]:
        """What a resume point keeps. No path is among it, since the point may travel."""
        return {name: getattr(self, name) for name in _LASTING}

    def inheriting(self, lasting: dict[str, Any]) -> "Options":
        unset: dict[str, Any] = {name: lasting.get(name) for name in _LASTING if getattr(self, name) is None}
        return replace(self, **unset)


_LASTING = (
    "engine",
    "num_threads",
    "vec_env",
    "eval_freq",
    "eval_episodes",
    "save_freq",
    "video_freq",
    "save_replay_buffer",
)


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")
