"""A job is one run, described by plain data that any machine can carry out."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from zoo.sweeps.records import read_record, write_record

SCORES = "scores.json"
LOG = "worker.log"


@dataclass(frozen=True)
class Job:
    name: str  # its run folder, relative to the sweep's
    algorithm: str
    env: str
    seed: int
    recipe: dict[str, Any]  # complete, in RL Zoo's spelling
    stop: int  # the step to train to and score at; the schedules still span the recipe's n_timesteps
    env_kwargs: dict[str, Any]
    gym_packages: tuple[str, ...]
    trust: tuple[str, ...]
    options: dict[str, Any]  # as `zoo.training.options.Options` takes them


@dataclass(frozen=True)
class Report:
    """How an attempt at a job ended."""

    error: str | None = None
    lost: bool = False  # the worker died, so another attempt may go better
    notes: tuple[str, ...] = ()


def stored_score(folder: Path, stop: int) -> dict[str, Any] | None:
    """The score of a job that is finished."""
    return _scores(folder).get(str(stop))


def store_score(folder: Path, stop: int, score: dict[str, Any]) -> None:
    write_record(folder / SCORES, {"scores": {**_scores(folder), str(stop): score}})


def _scores(folder: Path) -> dict[str, Any]:
    record = read_record(folder / SCORES, {"scores": dict}, "Delete it, and it is made again from the run.")
    return record["scores"] if record else {}
