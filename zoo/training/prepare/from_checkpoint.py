"""What a run takes from a SOURCE: its checkpoint and resume point, or its recipe alone."""

import os
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from zoo.agents.build import recipe_keys
from zoo.agents.loadable import loadable_algorithm
from zoo.checkpoint.read import Checkpoint, read_checkpoint
from zoo.checkpoint.upgrades.attributes import SCHEDULES
from zoo.envs.setup import EnvSetup, envs_that_fit, setup_for
from zoo.errors import ZooError
from zoo.notes import note
from zoo.recipes.algorithms import ALGORITHMS, Algorithm, find_algorithm
from zoo.recipes.lookup import split_version
from zoo.recipes.parse import RUN_KEYS
from zoo.recipes.trust import Trust
from zoo.recipes.values import Recipe
from zoo.runs.folder import LOCK, is_writable, locked
from zoo.sources.resolve import Source, resolve
from zoo.training.options import Request
from zoo.training.resume.points import blamed_on, read_point


@dataclass(frozen=True)
class Start:
    source: Source
    checkpoint: Checkpoint
    point: dict[str, Any] | None  # the source's resume state
    in_step: bool  # the point was taken with this very checkpoint, not before it

    def reading_point(self) -> AbstractContextManager[None]:
        return blamed_on(self.source.resume_point or self.checkpoint.path)


def find_start(lock: ExitStack, source: str | os.PathLike[str], load_best: bool, trust: Trust) -> Start:
    """Resolve `source`. If it is a run folder of ours, `lock` holds its lock from here on."""
    found = resolve(source, load_best=load_best, for_training=True)
    folder = found.run_dir
    if folder and ((folder / LOCK).exists() or found.resume_point) and is_writable(folder):
        lock.enter_context(locked(folder))
    checkpoint = found.read(trust)
    if found.resume_point is None:
        return Start(found, checkpoint, None, in_step=False)
    saved = read_checkpoint(found.resume_point, found.companions, checkpoint.trust)
    steps = checkpoint.num_timesteps or 0
    outdated = steps > (saved.num_timesteps or 0) and steps >= (checkpoint.total_timesteps or 0)
    return Start(found, checkpoint if outdated else saved, read_point(found.resume_point), in_step=not outdated)


def parent_record(start: Start) -> dict[str, Any]:
    source, main = start.source, start.source.read()
    named = main if main.num_timesteps == start.checkpoint.num_timesteps else start.checkpoint
    path = Path(source.name)
    return {
        # The record travels with the agent, so it keeps no more of an absolute path than names the run.
        "source": Path(*path.parts[1:][-2:]).as_posix() if path.is_absolute() else source.name,
        "repo": source.repo_id,
        "commit": source.commit,
        "sha256": named.sha256(),
        "num_timesteps": named.num_timesteps,
    }


def algorithm_of(checkpoint: Checkpoint, name: str, asked: str | None) -> Algorithm:
    algorithm = ALGORITHMS[checkpoint.manifest.algorithm] if checkpoint.manifest else loadable_algorithm(checkpoint)
    if asked and find_algorithm(asked) != algorithm:
        raise ZooError(f"{name} was trained with {algorithm.name}, not {asked}. Leave --algo out.")
    return algorithm


def recipe_of(checkpoint: Checkpoint) -> Recipe:
    """What the zip says of the model, and what its manifest or config.yml says of the run around it."""
    assert checkpoint.manifest is not None
    keys = recipe_keys(ALGORITHMS[checkpoint.manifest.algorithm])
    around = {key: value for key, value in checkpoint.manifest.recipe.items() if key in RUN_KEYS}
    recipe = {**checkpoint.hyperparameters, **around}
    return {key: value for key, value in recipe.items() if key in keys and key != "env_kwargs"}


def setup_like(
    source: str | os.PathLike[str], request: Request, overrides: Recipe, trust: Trust
) -> tuple[Algorithm, EnvSetup, Recipe]:
    """The algorithm, env and recipe for `zoo train --like SOURCE`."""
    checkpoint, env = resolve(source).read(trust), request.env
    recorded = checkpoint.manifest and checkpoint.manifest.env_id
    if not env and not recorded and len(matches := envs_that_fit(checkpoint, installed=False)) == 1:
        env = matches[0]
        note(f"{source} doesn't record its env; using {env}, the one well-known env with its spaces")
    setup = setup_for(checkpoint, env=env, gym_packages=request.gym_packages)
    algorithm = algorithm_of(checkpoint, str(source), request.algo)

    recipe = recipe_of(checkpoint)
    for key in SCHEDULES:
        if key in checkpoint.data and key not in recipe | overrides:
            raise ZooError(f"Can't recover the {key} schedule of {source}. Pass --hyperparams {key}:VALUE.")
    if checkpoint.total_timesteps:
        recipe["n_timesteps"] = checkpoint.total_timesteps
    if checkpoint.statistics is not None:
        recipe.setdefault("normalize", True)
    if isinstance(recipe.get("policy"), str) and algorithm.name != "ars":
        del recipe["policy"]  # a stock policy follows from the env, which may be another one
    if recorded and split_version(recorded)[0] != split_version(setup.id)[0] and setup.kwargs:
        note(f"dropped the env arguments {setup.kwargs}, which were for {recorded}")
        setup = replace(setup, kwargs={})
    return algorithm, setup, recipe
