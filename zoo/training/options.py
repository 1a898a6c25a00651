"""What the user asks of a run: the `Request` says what it learns, and the `Options` how it is carried out."""

import os
import secrets
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

from zoo.errors import ZooError, did_you_mean
from zoo.recipes.checks import VEC_ENVS


@dataclass(frozen=True)
class Request:
    """The names are those of the flags. With a `source` the run goes on from there; without, it starts afresh."""

    algo: str | None = None
    env: str | None = None
    source: str | os.PathLike[str] | None = None
    n_timesteps: int | None = None
    seed: int | None = None
    hyperparams: Mapping[str, Any] | None = None
    conf_file: str | os.PathLike[str] | None = None
    preset: str | None = None
    like: str | os.PathLike[str] | None = None
    env_kwargs: Mapping[str, Any] | None = None
    gym_packages: Sequence[str] = ()
    trust: Collection[str] = ()
    load_best: bool = False
    recipe: Mapping[str, Any] | None = None  # a whole one, in place of the shipped one
    pause_at: int | None = None  # a step short of the run's end

    def __post_init__(self) -> None:
        if self.seed not in (None, -1) and not (isinstance(self.seed, int) and 0 <= self.seed < 2**32):
            raise ZooError(f"--seed must be a whole number from 0 to {2**32 - 1}, not {self.seed!r}.")


def choose_seed(seed: int | None) -> int:
    """The user's seed, or a random one for None and for RL Zoo's -1."""
    return secrets.randbelow(2**30) if seed is None or seed == -1 else seed


@dataclass(frozen=True)
class Options:
    """`None` leaves the choice to the run: a resumed one keeps what it had, a new one takes the default."""

    log_folder: str | os.PathLike[str] = "logs"
    folder: str | os.PathLike[str] | None = None  # the run's own, in place of a numbered one in `log_folder`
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
    push_to: str | None = None
    private: bool = False
    progress: bool = True

    def __post_init__(self) -> None:
        for name, choices in (("engine", ("auto", "fast", "sb3")), ("vec_env", VEC_ENVS)):
            if getattr(self, name) not in (None, *choices):
                raise ZooError(f"{_flag(name)} is {getattr(self, name)!r}. Choose from {', '.join(choices)}.")
        for name in ("num_threads", "eval_freq", "eval_episodes", "save_freq", "video_freq"):
            if not isinstance(getattr(self, name), int | None):
                raise ZooError(f"{_flag(name)} must be a whole number, not {getattr(self, name)!r}.")
        if self.eval_episodes is not None and self.eval_episodes < 1:
            raise ZooError("--eval-episodes must be 1 or more. To turn evaluation off, pass --eval-freq -1.")
        if self.private and not self.push_to:
            raise ZooError("--private is about the repo of --push-to. Pass that too, or leave --private out.")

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
