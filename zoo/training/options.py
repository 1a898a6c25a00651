"""What the user asks of a run: the `Request` says what it learns, and the `Options` how it is carried out."""

import math
import os
import secrets
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from importlib.util import find_spec
from numbers import Integral, Real
from typing import Any

from zoo.errors import ZooError, did_you_mean
from zoo.recipes.checks import VEC_ENVS, modernize
from zoo.recipes.parse import parse_recipe
from zoo.recipes.values import Recipe
from zoo.run_folder.trackers import TRACKERS


@dataclass(frozen=True)
class Request:
    """The names are those of the flags. With a `source` the run goes on from there; without, it starts afresh."""

    algo: Any = None  # a name or a class
    env: Any = None  # all that `named_spec` takes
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
    finetune: bool = False  # take only the weights, the statistics and the recipe from `source`
    statistics: str | os.PathLike[str] | None = None
    callback: Any = None  # as SB3's `learn` takes it
    eval_env: Any = None
    eval_env_kwargs: Mapping[str, Any] | None = None
    recipe: Mapping[str, Any] | None = None  # a whole one, in place of the shipped one
    pause_at: int | None = None  # a step short of the run's end
    is_check: bool = False  # of a script's finished run: any other setting of its env is refused, not only noted

    def __post_init__(self) -> None:
        _check_types(self, ("hyperparams", "env_kwargs", "eval_env_kwargs"), Mapping, "a dict")
        _check_types(self, ("conf_file", "like", "statistics"), str | os.PathLike, "a path")
        _check_types(self, ("preset",), str, "a name")
        _check_types(self, ("gym_packages",), Sequence, "a list of module names")
        if self.finetune and self.n_timesteps in (None, -1):
            raise ZooError("Say how many steps to fine-tune for, such as -n 100000.")
        if self.seed not in (None, -1) and not (isinstance(self.seed, Integral) and 0 <= self.seed < 2**32):
            raise ZooError(f"--seed must be a whole number from 0 to {2**32 - 1}, not {self.seed!r}.")

    def overrides(self) -> Recipe:
        """`hyperparams`, typed. Callbacks that are already made are no part of a recipe."""
        given = dict(self.hyperparams or {})
        if made := self.made_callbacks():
            named = [entry for entry in _listed(given.pop("callback")) if not any(entry is each for each in made)]
            given |= {"callback": named} if named else {}
        return modernize(parse_recipe(given, "--hyperparams"))

    def made_callbacks(self) -> list[Any]:
        return [each for each in _listed((self.hyperparams or {}).get("callback")) if hasattr(type(each), "on_step")]


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def choose_seed(seed: int | None) -> int:
    """The user's seed, or a random one for None and for RL Zoo's -1."""
    return secrets.randbelow(2**30) if seed is None or seed == -1 else int(seed)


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
    resume_buffer: bool | None = None
    stop_at_reward: float | None = None
    stop_at_success: float | None = None
    freeze: Sequence[str] | None = None
    name: str | None = None
    track: str | None = None
    track_project: str | None = None
    track_entity: str | None = None
    track_group: str | None = None
    track_tags: Sequence[str] | None = None
    log_interval: int | None = None
    tb_log_name: str | None = None
    push_to: str | None = None
    private: bool = False
    force: bool = False  # replace the run in the repo of `push_to`
    progress: bool = True

    def __post_init__(self) -> None:
        for name, choices in (("engine", ("auto", "fast", "sb3")), ("vec_env", VEC_ENVS), ("track", TRACKERS)):
            if getattr(self, name) not in (None, *choices):
                raise ZooError(f"{_flag(name)} is {getattr(self, name)!r}. Choose from {', '.join(choices)}.")
        for name in _COUNTS:
            value = getattr(self, name)
            if isinstance(value, Real) and math.isfinite(value) and value == math.floor(value):
                object.__setattr__(self, name, math.floor(value))  # such as 1e4
        _check_types(self, _COUNTS, int, "a whole number")
        _check_types(self, ("stop_at_reward", "stop_at_success"), Real, "a number")
        _check_types(self, ("log_folder", "folder", "tensorboard_log"), str | os.PathLike, "a path")
        _check_types(
            self, ("name", "tb_log_name", "push_to", "track_project", "track_entity", "track_group"), str, "text"
        )
        for name in ("freeze", "track_tags"):
            _check_types(self, (name,), Sequence, "a list of names")
            if (names := getattr(self, name)) is not None:
                object.__setattr__(self, name, [names] if isinstance(names, str) else list(map(str, names)))
        if self.track and not find_spec(self.track):
            raise ZooError(
                f"--track {self.track} needs its client. In zoo's checkout, run: pip install '.[{self.track}]'"
            )
        for name in ("log_folder", "folder", "tensorboard_log"):
            if path := getattr(self, name):
                object.__setattr__(self, name, os.path.expanduser(path))  # noqa: PTH111 (never raises)
        object.__setattr__(self, "device", str(self.device))  # it may be a torch.device
        if self.stop_at_success is not None and not 0 < self.stop_at_success <= 1:
            raise ZooError(f"--stop-at-success is a share of the episodes, such as 0.95, not {self.stop_at_success}.")
        if self.has_goal and self.eval_freq is not None and self.eval_freq <= 0:
            raise ZooError("--stop-at-reward and --stop-at-success go by the evaluations. Leave --eval-freq -1 out.")
        if self.eval_episodes is not None and self.eval_episodes < 1:
            raise ZooError("--eval-episodes must be 1 or more. To turn evaluation off, pass --eval-freq -1.")
        if self.private and not self.push_to:
            raise ZooError("--private is about the repo of --push-to. Pass that too, or leave --private out.")
        if self.force and not self.push_to:
            raise ZooError("--force replaces the run in the repo of --push-to. Pass that too, or leave --force out.")

    @property
    def has_goal(self) -> bool:
        return self.stop_at_reward is not None or self.stop_at_success is not None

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
        for name, most in _MOST.items():  # the point may be a stranger's
            unset |= {name: min(unset[name], most)} if unset.get(name) else {}
        if self.eval_freq is not None and self.eval_freq <= 0:
            unset = {name: value for name, value in unset.items() if not name.startswith("stop_at")}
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
    "resume_buffer",
    "stop_at_reward",
    "stop_at_success",
    "log_interval",
    "freeze",
)
_COUNTS = ("num_threads", "eval_freq", "eval_episodes", "save_freq", "video_freq", "log_interval")
_MOST = {"num_threads": 256, "eval_episodes": 10_000}


def _check_types(holder: object, names: Sequence[str], kind: Any, wanted: str) -> None:
    for name in names:
        if (value := getattr(holder, name)) is not None and not isinstance(value, kind):
            raise ZooError(f"{name} ({_flag(name)}) must be {wanted}, not {value!r:.80}.")


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")
