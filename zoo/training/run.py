"""A run that is ready to train: what `fresh` and `continuation` prepare, and `loop` carries out."""

import secrets
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecEnv

from zoo.checkpoint.manifest import Manifest
from zoo.envs.build import layer
from zoo.envs.finite_check import VecFiniteCheck
from zoo.envs.setup import EnvSetup
from zoo.errors import ZooError
from zoo.recipes.algorithms import ALGORITHMS, Algorithm
from zoo.training.options import Options


@dataclass
class Run:
    model: BaseAlgorithm
    manifest: Manifest
    setup: EnvSetup
    options: Options
    horizon: int  # the step at which the schedules end
    stop: int  # the step at which this sitting ends
    start_steps: int = 0  # the parent's step count
    id: str = field(default_factory=lambda: secrets.token_hex(8))
    folder: Path | None = None  # set when the run goes on in its own folder
    books: dict[str, Any] = field(default_factory=dict)  # the marks of that folder's logs and evaluations
    chance: dict[str, Any] | None = None  # the generators and the action noise, from a resume point
    resume_flags: tuple[str, ...] = ()  # what `zoo resume` must be told again

    @property
    def algorithm(self) -> Algorithm:
        return ALGORITHMS[self.manifest.algorithm]

    @property
    def venv(self) -> VecEnv:
        assert self.model.env is not None
        return self.model.env

    @property
    def watch(self) -> VecFiniteCheck:
        watch = layer(self.venv, VecFiniteCheck)
        assert watch is not None
        return watch


def choose_seed(seed: int | None) -> int:
    """The user's seed, or a random one for None and for RL Zoo's -1."""
    if seed is None or seed == -1:
        return secrets.randbelow(2**30)
    if not isinstance(seed, int) or not 0 <= seed < 2**32:
        raise ZooError(f"--seed must be a whole number from 0 to {2**32 - 1}, not {seed!r}.")
    return seed
