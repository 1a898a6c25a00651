"""A run that is ready to train: what `prepare` builds, and `learn` carries out."""

import secrets
from dataclasses import dataclass, field
from typing import Any

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import VecEnv

from zoo.checkpoint.manifest import Manifest
from zoo.envs.setup import EnvSetup
from zoo.recipes.algorithms import ALGORITHMS, Algorithm
from zoo.training.options import Options


@dataclass(frozen=True)
class Run:
    model: BaseAlgorithm
    manifest: Manifest
    setup: EnvSetup
    options: Options
    callbacks: list[BaseCallback]  # the user's
    horizon: int  # the step at which the schedules end
    stop: int  # the step to train to now
    start_steps: int = 0  # the parent's step count
    id: str = field(default_factory=lambda: secrets.token_hex(8))
    in_place: bool = False  # it goes on in the folder that it stopped in, whose lock is held
    log_offsets: dict[str, Any] = field(default_factory=dict)  # how far that folder's logs had got
    rng_state: dict[str, Any] | None = None  # the generators and the action noise, from a resume point

    @property
    def algorithm(self) -> Algorithm:
        return ALGORITHMS[self.manifest.algorithm]

    @property
    def venv(self) -> VecEnv:
        assert self.model.env is not None
        return self.model.env
