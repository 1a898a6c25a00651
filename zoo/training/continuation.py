"""Preparing a run that goes on from a checkpoint: exactly from a resume point, otherwise as nearly as it can."""

import os
from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm

from zoo.agents.buffers import close_open_episodes, fill_buffer
from zoo.agents.build import check_device
from zoo.agents.global_state import seed_generators
from zoo.agents.load import load_model
from zoo.agents.loadable import loadable_algorithm
from zoo.checkpoint.formats.buffers import read_replay_buffer
from zoo.checkpoint.manifest import Manifest
from zoo.checkpoint.read import Checkpoint
from zoo.envs.build import build_env, close_env
from zoo.envs.setup import EnvSetup, setup_for
from zoo.errors import ZooError
from zoo.notes import note
from zoo.recipes.algorithms import find_algorithm
from zoo.recipes.checks import modernize
from zoo.recipes.parse import ENV_KEYS, names_in, parse_recipe
from zoo.recipes.trust import Trust
from zoo.runs.folder import is_writable
from zoo.training import state
from zoo.training.options import Options
from zoo.training.packing import loaded
from zoo.training.plan import Plan, make_plan
from zoo.training.refill import refill
from zoo.training.run import Run, choose_seed
from zoo.training.start import Start, find_start, parent_record


def prepare_continuation(
    stack: ExitStack,
    options: Options,
    source: str | os.PathLike[str],
    *,
    algo: str | None = None,
    n_timesteps: int | None = None,
    seed: int | None = None,
    hyperparams: Mapping[str, Any] | None = None,
    env: str | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    gym_packages: Sequence[str] = (),
    trust: Collection[str] = (),
    load_best: bool = False,
) -> Run:
    """Load the agent and rebuild all that can be rebuilt. `stack` closes the env and holds the folder's lock."""
    check_device(options.device)
    lock = stack.enter_context(ExitStack())
    start = find_start(lock, source, load_best)
    algorithm = loadable_algorithm(start.checkpoint)
    if algo and find_algorithm(algo) != algorithm:
        raise ZooError(f"{source} was trained with {algorithm.name}, not {algo}. Leave --algo out.")
    overrides = modernize(parse_recipe(hyperparams or {}, "--hyperparams"))
    env_kwargs = {**(overrides.pop("env_kwargs", None) or {}), **(env_kwargs or {})}
    start.checkpoint.trust = Trust.of(trust).plus(names_in(overrides))
    setup = setup_for(start.checkpoint, env=env, env_kwargs=env_kwargs, gym_packages=gym_packages)
    plan = make_plan(str(source), start.checkpoint, algorithm, overrides, n_timesteps)
    setup = replace(setup, recipe=plan.recipe)
    options = replace(options, vec_env=options.vec_env or plan.changes.get("vec_env"))
    if start.point:
        with start.reading_point():
            options = options.inheriting(start.point["run"]["options"])
    options = replace(options, vec_env=options.vec_env or plan.recipe.get("vec_env", "dummy"))

    parent = start.checkpoint.manifest
    assert parent is not None
    same_envs = (setup.id, setup.kwargs) == (parent.env_id, parent.env_kwargs) and plan.changes.keys().isdisjoint(
        ENV_KEYS
    )
    same_chance = start.in_step and seed in (None, -1, parent.seed)
    seed = choose_seed(parent.seed if same_chance else seed)
    model = _load(stack, start.checkpoint, plan, setup, options, seed)
    run = Run(model, parent, setup, options, plan.horizon, plan.stop, start_steps=plan.done)

    folder = start.source.run_dir
    unchanged = same_chance and same_envs and not plan.changes and not plan.extends
    if start.point and folder and unchanged and is_writable(folder):
        with start.reading_point():
            run.folder, run.books = folder, loaded(start.point["books"])
            run.id, run.start_steps = start.point["run"]["id"], int(start.point["run"]["start_steps"])
    else:
        lock.close()
        if start.point and same_chance and "callback" not in plan.changes:
            with start.reading_point():
                run.books = {"callbacks": start.point["books"].get("callbacks", ())}
        parents = (parent_record(start), *parent.parents)
        run.manifest = Manifest(algorithm.name, setup.id, setup.kwargs, setup.packages, plan.recipe, seed, parents)
    _restore(run, start, same_chance, same_envs)
    return run


def _load(
    stack: ExitStack, checkpoint: Checkpoint, plan: Plan, setup: EnvSetup, options: Options, seed: int
) -> BaseAlgorithm:
    offset_seed = (seed + plan.done) % 2**31  # envs that start afresh must not play the run's first episodes again
    seed_generators(offset_seed)
    venv = build_env(
        setup,
        n_envs=plan.recipe["n_envs"],
        seed=offset_seed,
        training=True,
        statistics=plan.statistics,
        vec_env=options.vec_env or "dummy",
        threads=options.threads,
    )
    stack.callback(close_env, venv)
    model = load_model(checkpoint, env=venv, device=options.device, overrides=plan.changes, for_training=True)
    model.seed = seed
    model.action_space.seed(offset_seed)
    return model


def _restore(run: Run, start: Start, same_chance: bool, same_envs: bool) -> None:
    """Bring back the buffer, the open episodes and the generators, or say why the resume is not exact."""
    model, point = run.model, start.point
    buffer = model.replay_buffer if isinstance(model, OffPolicyAlgorithm) else None
    if point:
        obstacle: str | None
        with start.reading_point():
            in_place = buffer is None or (same_envs and state.restore_buffer(buffer, point["buffer"]))
            if not same_chance:
                obstacle = "it has another seed" if start.in_step else "its resume point is older than its checkpoint"
            elif not same_envs or start.checkpoint.data.get("n_envs") != model.n_envs:
                obstacle = "the envs have changed"
            else:
                obstacle = state.restore_episodes(run, point["episodes"]) if in_place else "the buffer has changed"
            if same_chance:
                run.chance = loaded(point["chance"]) | ({"noise": []} if obstacle else {})
                state.restore_chance(model, run.chance)  # once here, to blame the file if it is malformed
        if obstacle:
            note(f"this resume is not exact, because {obstacle}; the episodes in progress start afresh")
            if buffer is not None:
                close_open_episodes(buffer)
    elif buffer is not None and (path := start.source.companions.replay_buffer):
        fill_buffer(buffer, read_replay_buffer(path))
        note(f"loaded {buffer.size() * buffer.n_envs:,} transitions from {path.name}")
    if isinstance(model, OffPolicyAlgorithm) and buffer is not None and buffer.size() == 0:
        refill(model)
