"""Preparing a run from scratch."""

from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import VecEnv

from zoo.agents.build import build_model, check_device, check_recipe
from zoo.agents.global_state import seed_generators
from zoo.checkpoint.formats.statistics import Statistics
from zoo.checkpoint.manifest import Manifest
from zoo.envs.build import build_env
from zoo.envs.recorder import recorded
from zoo.envs.setup import EnvSetup, named_setup
from zoo.envs.vector import close_env
from zoo.errors import ZooError
from zoo.notes import note
from zoo.recipes.algorithms import Algorithm, find_algorithm
from zoo.recipes.checks import modernize
from zoo.recipes.lookup import file_recipe, shipped_recipe
from zoo.recipes.parse import names_in, parse_recipe
from zoo.recipes.serialize import serialize_recipe
from zoo.recipes.trust import Trust
from zoo.recipes.values import Recipe
from zoo.training.options import Options, Request, choose_seed
from zoo.training.prepare import defaults
from zoo.training.prepare.from_checkpoint import setup_like
from zoo.training.run import Run


def prepare_fresh(stack: ExitStack, request: Request, options: Options) -> Run:
    """Settle the recipe, and build the env and the model. `stack` closes the env."""
    check_device(options.device)
    conf_file, preset = request.conf_file, request.preset
    overrides = parse_recipe(request.hyperparams or {}, "--hyperparams")
    if request.n_timesteps not in (None, -1):
        overrides |= parse_recipe({"n_timesteps": request.n_timesteps}, "-n")
    trusted = Trust.of(request.trust).plus(names_in(overrides))  # what the user wrote is the user's to run

    base: Recipe | None
    if request.like is not None:
        if conf_file or preset:
            raise ZooError("--like brings its own recipe. Leave out --conf-file and --preset, and use --hyperparams.")
        algorithm, setup, base = setup_like(request.like, request, overrides, trusted)
    elif request.algo and request.env:
        algorithm, setup = find_algorithm(request.algo), named_setup(request.env, request.gym_packages)
        if request.recipe is not None:
            base = parse_recipe(request.recipe, "the recipe")
        elif conf_file:
            base = file_recipe(Path(conf_file), setup.id, preset)
        else:
            base = shipped_recipe(algorithm.name, setup.id, preset)
        trusted = trusted.plus(names_in(base or {}))
    else:
        raise ZooError("Say what to train, such as --algo ppo --env LunarLander, or pass --like SOURCE.")

    recipe = {"n_timesteps": defaults.default_steps(algorithm), **modernize(base or {}), **modernize(overrides)}
    check_recipe(algorithm, recipe)
    kwargs = {**setup.kwargs, **(recipe.pop("env_kwargs", None) or {}), **(request.env_kwargs or {})}
    setup = replace(setup, kwargs=kwargs, recipe=recipe, trust=trusted)
    options = replace(options, vec_env=options.vec_env or recipe.get("vec_env", "dummy"))
    return _build(stack, request, options, algorithm, setup, has_recipe=base is not None)


def _build(
    stack: ExitStack, request: Request, options: Options, algorithm: Algorithm, setup: EnvSetup, has_recipe: bool
) -> Run:
    recipe, seed = setup.recipe, choose_seed(request.seed)
    n_envs = defaults.env_count(algorithm, recipe)
    venv = training_env(stack, setup, options, n_envs, seed)
    if not has_recipe:
        recipe = {**defaults.recipe_for_any_env(algorithm, venv), **recipe}
    recipe = defaults.completed(algorithm, {**recipe, "n_envs": n_envs}, venv, setup.id)
    model = build_model(algorithm, recipe, venv, seed=seed, device=options.device, trust=setup.trust)
    if not has_recipe:
        settings = ", ".join(f"{key}: {value}" for key, value in serialize_recipe(recipe).items())
        note(f"{algorithm.name} has no recipe for {setup.id}; using SB3's defaults with {settings}")
    manifest = Manifest(algorithm.name, setup.id, setup.kwargs, setup.packages, recipe, seed)
    horizon = recipe["n_timesteps"]
    return Run(model, manifest, setup, options, recipe_callbacks(setup), horizon, request.pause_at or horizon)


def training_env(
    stack: ExitStack, setup: EnvSetup, options: Options, n_envs: int, seed: int, statistics: Statistics | None = None
) -> VecEnv:
    seed_generators(seed)  # an env's constructor may draw from them
    kind = options.vec_env or "dummy"
    venv = build_env(
        setup, n_envs=n_envs, seed=seed, training=True, statistics=statistics, vec_env=kind, threads=options.threads
    )
    stack.callback(close_env, venv)
    stack.enter_context(recorded(venv))
    return venv


def recipe_callbacks(setup: EnvSetup) -> list[BaseCallback]:
    callbacks = []
    for name, arguments in setup.recipe.get("callback") or ():
        kind = setup.trust.resolve_names(name)
        if not (isinstance(kind, type) and issubclass(kind, BaseCallback)):
            raise ZooError(f"The callback {name} is not a subclass of SB3's BaseCallback. Correct it in the recipe.")
        callbacks.append(setup.trust.construct(name, **arguments))
    return callbacks
