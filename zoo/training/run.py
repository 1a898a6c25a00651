"""A run that is ready to train: what `prepare` builds, and `learn` carries out."""

import secrets
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import VecEnv

from zoo.checkpoint.manifest import Manifest
from zoo.envs.spec import EnvSpec
from zoo.recipes.algorithms import ALGORITHMS, Algorithm
from zoo.state.attributes import Attributes
from zoo.training.options import Options
from zoo.training.provenance import code_version


@dataclass(frozen=True)
class Script:
    """What a run of `zoo.learn` has beyond the others, since a script builds its model anew each time."""

    description: dict[str, str]  # of the model as it was built
    attributes: dict[str, Attributes]  # of the model, its buffer, the VecEnv's layers and the callbacks
    first_weights: str | None  # their digest, if the run began with a trained model
    resets_counters: bool = False
    is_running: bool = True  # False where `zoo resume` goes on with the run
    restored_steps: int | None = None  # those of the point that the model is about to get
    is_done: bool = False  # that point has all the steps asked for


@dataclass(frozen=True)
class Run:
    model: BaseAlgorithm
    manifest: Manifest
    spec: EnvSpec
    options: Options
    callbacks: list[BaseCallback]  # the user's
    eval_spec: EnvSpec | None  # without one, nothing is evaluated or filmed
    horizon: int  # the step at which the schedules end
    stop: int  # the step to train to now
    start_steps: int = 0  # the parent's step count
    id: str = field(default_factory=lambda: secrets.token_hex(8))
    in_place: bool = False  # it goes on in the folder that it stopped in, whose lock is held
    log_offsets: dict[str, Any] = field(default_factory=dict)  # how far that folder's logs had got
    rng_state: dict[str, Any] | None = None  # the generators and the action noise, from a resume point
    restore: Callable[[], None] | None = None  # puts back the rest of that point, once the callbacks have started
    extends: tuple[str, Path] | None = None  # the id and the folder of a finished run that this one only makes longer
    code: dict[str, Any] = field(default_factory=code_version)
    script: Script | None = None

    @property
    def algorithm(self) -> Algorithm:
        return ALGORITHMS[self.manifest.algorithm]

    @property
    def first_step(self) -> int:
        """Where training starts this time. A script's model gets there only once its callbacks have started."""
        if self.script and self.from_script:
            return self.script.restored_steps or self.start_steps
        return self.model.num_timesteps

    @property
    def evaluates(self) -> bool:
        return self.eval_spec is not None and (self.options.eval_freq is None or self.options.eval_freq > 0)

    @property
    def from_script(self) -> bool:
        return self.script is not None and self.script.is_running

    @property
    def venv(self) -> VecEnv:
        assert self.model.env is not None
        return self.model.env
