"""The recipe that a checkpoint was trained with, to go on with it or to start another run like it."""

import os
from collections.abc import Sequence
from dataclasses import replace

from zoo.agents.build import recipe_keys
from zoo.checkpoint.read import Checkpoint
from zoo.checkpoint.upgrades.attributes import SCHEDULES
from zoo.envs.setup import EnvSetup, envs_that_fit, setup_for
from zoo.errors import ZooError
from zoo.notes import note
from zoo.recipes.algorithms import ALGORITHMS, Algorithm, find_algorithm
from zoo.recipes.lookup import split_version
from zoo.recipes.parse import RUN_KEYS
from zoo.recipes.trust import Trust
from zoo.recipes.values import Recipe
from zoo.sources.resolve import resolve


def recipe_of(checkpoint: Checkpoint) -> Recipe:
    """What the zip says of the model, and what its manifest or config.yml says of the run around it."""
    assert checkpoint.manifest is not None
    keys = recipe_keys(ALGORITHMS[checkpoint.manifest.algorithm])
    around = {key: value for key, value in checkpoint.manifest.recipe.items() if key in RUN_KEYS}
    recipe = {**checkpoint.hyperparameters, **around}
    return {key: value for key, value in recipe.items() if key in keys and key != "env_kwargs"}


def likeness(
    source: str | os.PathLike[str],
    algo: str | None,
    env: str | None,
    overrides: Recipe,
    gym_packages: Sequence[str],
    trust: Trust,
) -> tuple[Algorithm, EnvSetup, Recipe]:
    """The algorithm, env and recipe for `zoo train --like SOURCE`."""
    checkpoint = resolve(source).read(trust)
    recorded = checkpoint.manifest and checkpoint.manifest.env_id
    if not env and not recorded and len(matches := envs_that_fit(checkpoint, installed=False)) == 1:
        env = matches[0]
        note(f"{source} doesn't record its env; using {env}, the one well-known env with its spaces")
    setup = setup_for(checkpoint, env=env, gym_packages=gym_packages)
    assert checkpoint.manifest is not None
    algorithm = ALGORITHMS[checkpoint.manifest.algorithm]
    if algo and find_algorithm(algo) != algorithm:
        raise ZooError(f"{source} was trained with {algorithm.name}, not {algo}. Leave --algo out.")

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
