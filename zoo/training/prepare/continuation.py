"""Preparing a run that goes on from a checkpoint: exactly from a resume point, otherwise as nearly as it can."""

import os
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm

from zoo.agents.buffers import close_open_episodes, fill_buffer, refill
from zoo.agents.build import check_device
from zoo.agents.load import load_model
from zoo.agents.loadable import loadable_algorithm
from zoo.checkpoint.formats.buffers import read_replay_buffer
from zoo.checkpoint.manifest import Manifest
from zoo.checkpoint.read import Checkpoint
from zoo.envs.setup import EnvSetup, setup_for
from zoo.errors import ZooError
from zoo.notes import note
from zoo.recipes.checks import modernize
from zoo.recipes.parse import ENV_KEYS, names_in, parse_recipe
from zoo.recipes.trust import Trust
from zoo.runs.folder import is_writable
from zoo.training.options import Options, Request, choose_seed
from zoo.training.prepare.fresh import recipe_callbacks, training_env
from zoo.training.prepare.from_checkpoint import Start, algorithm_of, find_start, parent_record
from zoo.training.prepare.plan import Continuation, plan_continuation
from zoo.training.resume import state
from zoo.training.resume.packing import loaded
from zoo.training.run import Run


def prepare_continuation(stack: ExitStack, source: str | os.PathLike[str], request: Request, options: Options) -> Run:
    """Load the agent and rebuild all that can be rebuilt. `stack` closes the env and holds the folder's lock."""
    check_device(options.device)
    lock = stack.enter_context(ExitStack())
    overrides = modernize(parse_recipe(request.hyperparams or {}, "--hyperparams"))
    env_kwargs = {**(overrides.pop("env_kwargs", None) or {}), **(request.env_kwargs or {})}
    start = find_start(lock, source, request.load_best, Trust.of(request.trust).plus(names_in(overrides)))
    loadable_algorithm(start.checkpoint)
    algorithm = algorithm_of(start.checkpoint, str(source), request.algo)
    setup = setup_for(start.checkpoint, env=request.env, env_kwargs=env_kwargs, gym_packages=request.gym_packages)
    plan = plan_continuation(str(source), start.checkpoint, algorithm, overrides, request.n_timesteps)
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
    same_rng = start.in_step and request.seed in (None, -1, parent.seed)
    seed = choose_seed(parent.seed if same_rng else request.seed)
    model = _load(stack, start.checkpoint, plan, setup, options, seed)
    stop = request.pause_at or plan.stop
    run = Run(model, parent, setup, options, recipe_callbacks(setup), plan.horizon, stop, start_steps=plan.done)
    if start.point and same_rng:
        with start.reading_point():
            run = replace(run, rng_state=loaded(start.point["chance"]))
            if "callback" not in plan.changes:
                state.restore_callbacks(run.callbacks, start.point["books"].get("callbacks", []))
    run = _restore(run, start, same_envs)

    folder = start.source.run_dir
    unchanged = same_rng and same_envs and not plan.changes and not plan.extends
    if start.point and folder and unchanged and is_writable(folder):
        with start.reading_point():
            saved, offsets = start.point["run"], loaded(start.point["books"])
            run = replace(run, id=saved["id"], start_steps=int(saved["start_steps"]), log_offsets=offsets)
        return replace(run, options=replace(options, folder=folder), in_place=True)
    if options.folder and folder and Path(options.folder).resolve() == folder.resolve():
        raise ZooError(f"{source} can't go on in its own folder. Give another, or delete it to train it again.")
    lock.close()
    parents = (parent_record(start), *parent.parents)
    return replace(
        run, manifest=Manifest(algorithm.name, setup.id, setup.kwargs, setup.packages, plan.recipe, seed, parents)
    )


def _load(
    stack: ExitStack, checkpoint: Checkpoint, plan: Continuation, setup: EnvSetup, options: Options, seed: int
) -> BaseAlgorithm:
    offset_seed = (seed + plan.done) % 2**31  # envs that start afresh must not play the run's first episodes again
    venv = training_env(stack, setup, options, plan.recipe["n_envs"], offset_seed, plan.statistics)
    model = load_model(checkpoint, env=venv, device=options.device, overrides=plan.changes, for_training=True)
    model.seed = seed
    model.action_space.seed(offset_seed)
    return model


def _restore(run: Run, start: Start, same_envs: bool) -> Run:
    """Bring back the buffer, the open episodes and the generators, or say why the resume is not exact."""
    model, point = run.model, start.point
    buffer = model.replay_buffer if isinstance(model, OffPolicyAlgorithm) else None
    if point:
        obstacle: str | None
        with start.reading_point():
            in_place = buffer is None or (same_envs and state.restore_buffer(buffer, point["buffer"]))
            if run.rng_state is None:
                obstacle = "it has another seed" if start.in_step else "its resume point is older than its checkpoint"
            elif not same_envs or start.checkpoint.data.get("n_envs") != model.n_envs:
                obstacle = "the envs have changed"
            else:
                obstacle = state.restore_episodes(run, point["episodes"]) if in_place else "the buffer has changed"
            if run.rng_state is not None:
                state.restore_rng_state(model, run.rng_state)  # once here, to blame the file if it is malformed
                run = replace(run, rng_state=run.rng_state | ({"noise": []} if obstacle else {}))
        if obstacle:
            note(f"this resume is not exact, because {obstacle}; the episodes in progress start afresh")
            if buffer is not None:
                close_open_episodes(buffer)
    elif buffer is not None and (path := start.source.companions.replay_buffer):
        fill_buffer(buffer, read_replay_buffer(path))
        note(f"loaded {buffer.size() * buffer.n_envs:,} transitions from {path.name}")
    if isinstance(model, OffPolicyAlgorithm) and buffer is not None and buffer.size() == 0:
        refill(model)
    return run
