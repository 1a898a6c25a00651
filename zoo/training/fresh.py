"""Preparing a run from scratch."""

import os
from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from zoo.agents.build import build_model, check_device, check_recipe
from zoo.agents.global_state import seed_generators
from zoo.checkpoint.manifest import Manifest
from zoo.envs.build import build_env, close_env
from zoo.envs.setup import EnvSetup, named_setup
from zoo.errors import ZooError
from zoo.notes import note
from zoo.recipes.algorithms import Algorithm, find_algorithm
from zoo.recipes.checks import modernize
from zoo.recipes.lookup import file_recipe, shipped_recipe
from zoo.recipes.parse import names_in, parse_recipe
from zoo.recipes.serialize import serialize_recipe
from zoo.recipes.trust import Trust
from zoo.recipes.values import Recipe
from zoo.training import defaults
from zoo.training.likeness import likeness
from zoo.training.options import Options
from zoo.training.run import Run, choose_seed


def prepare_fresh(
    stack: ExitStack,
    options: Options,
    algo: str | None,
    env: str | None,
    *,
    n_timesteps: int | None = None,
    seed: int | None = None,
    hyperparams: Mapping[str, Any] | None = None,
    conf_file: str | os.PathLike[str] | None = None,
    preset: str | None = None,
    like: str | os.PathLike[str] | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    gym_packages: Sequence[str] = (),
    trust: Collection[str] = (),
) -> Run:
    """Settle the recipe, and build the env and the model. `stack` closes the env."""
    check_device(options.device)
    seed = choose_seed(seed)
    overrides = parse_recipe(hyperparams or {}, "--hyperparams")
    if n_timesteps not in (None, -1):
        overrides |= parse_recipe({"n_timesteps": n_timesteps}, "-n")
    trusted = Trust.of(trust).plus(names_in(overrides))  # what the user wrote is the user's to run

    base: Recipe | None
    if like is not None:
        if conf_file or preset:
            raise ZooError("--like brings its own recipe. Leave out --conf-file and --preset, and use --hyperparams.")
        algorithm, setup, base = likeness(like, algo, env, overrides, gym_packages, trusted)
    elif algo and env:
        algorithm, setup = find_algorithm(algo), named_setup(env, gym_packages)
        base = (
            file_recipe(Path(conf_file), setup.id, preset)
            if conf_file
            else shipped_recipe(algorithm.name, setup.id, preset)
        )
        trusted = trusted.plus(names_in(base or {}))
    else:
        raise ZooError("Say what to train, such as --algo ppo --env LunarLander, or pass --like SOURCE.")

    recipe = {"n_timesteps": defaults.default_steps(algorithm), **modernize(base or {}), **modernize(overrides)}
    check_recipe(algorithm, recipe)
    kwargs = {**setup.kwargs, **(recipe.pop("env_kwargs", None) or {}), **(env_kwargs or {})}
    setup = replace(setup, kwargs=kwargs, recipe=recipe, trust=trusted)
    options = replace(options, vec_env=options.vec_env or recipe.get("vec_env", "dummy"))
    return _build(stack, options, algorithm, setup, seed, has_recipe=base is not None)


def _build(
    stack: ExitStack, options: Options, algorithm: Algorithm, setup: EnvSetup, seed: int, has_recipe: bool
) -> Run:
    recipe = setup.recipe
    seed_generators(seed)  # an env's constructor may draw from them
    n_envs = defaults.env_count(algorithm, recipe)
    venv = build_env(
        setup, n_envs=n_envs, seed=seed, training=True, vec_env=options.vec_env or "dummy", threads=options.threads
    )
    stack.callback(close_env, venv)
    if not has_recipe:
        recipe = {**defaults.recipe_for_any_env(algorithm, venv), **recipe}
    recipe = defaults.completed(algorithm, {**recipe, "n_envs": n_envs}, venv, setup.id)
    model = build_model(algorithm, recipe, venv, seed=seed, device=options.device, trust=setup.trust)
    if not has_recipe:
        settings = ", ".join(f"{key}: {value}" for key, value in serialize_recipe(recipe).items())
        note(f"{algorithm.name} has no recipe for {setup.id}; using SB3's defaults with {settings}")
    manifest = Manifest(algorithm.name, setup.id, setup.kwargs, setup.packages, recipe, seed)
    return Run(model, manifest, setup, options, horizon=recipe["n_timesteps"], stop=recipe["n_timesteps"])
