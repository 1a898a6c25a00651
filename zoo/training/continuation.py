"""Preparing a run that goes on from a checkpoint: exactly from a resume point, otherwise as nearly as it can."""

import os
from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm

from zoo.agents.buffers import close_open_episodes, fill_buffer
from zoo.agents.build import check_device, check_recipe
from zoo.agents.load import load_model
from zoo.agents.loadable import loadable_algorithm
from zoo.agents.randomness import seed_generators
from zoo.checkpoint.manifest import Manifest
from zoo.checkpoint.read import Checkpoint, read_checkpoint
from zoo.checkpoint.replay import read_replay_buffer
from zoo.envs.build import build_env, close_env
from zoo.envs.setup import missing_statistics, setup_for
from zoo.errors import ZooError
from zoo.notes import note
from zoo.recipes.algorithms import find_algorithm
from zoo.recipes.checks import modernize
from zoo.recipes.parse import ENV_KEYS, RUN_KEYS, names_in, parse_recipe
from zoo.sources.resolve import Source, resolve
from zoo.training import defaults, schedules, state
from zoo.training.folder import LOCK, is_writable, locked
from zoo.training.likeness import recipe_of
from zoo.training.options import Options
from zoo.training.packing import loaded
from zoo.training.points import blamed_on, read_point
from zoo.training.refill import refill
from zoo.training.run import Run, choose_seed


@dataclass(frozen=True)
class _Start:
    source: Source
    checkpoint: Checkpoint
    point: dict[str, Any] | None  # the source's resume state
    in_step: bool  # the point was taken with this very checkpoint, not before it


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
    start = _find_start(lock, source, load_best)
    checkpoint, point = start.checkpoint, start.point
    algorithm = loadable_algorithm(checkpoint)
    overrides = modernize(parse_recipe(hyperparams or {}, "--hyperparams"))
    trust = [*trust, *names_in(overrides)]
    env_kwargs = {**(overrides.pop("env_kwargs", None) or {}), **(env_kwargs or {})}
    setup = setup_for(checkpoint, env=env, env_kwargs=env_kwargs, gym_packages=gym_packages, trust=trust)
    parent = checkpoint.manifest
    assert parent is not None
    if algo and find_algorithm(algo) != algorithm:
        raise ZooError(f"{source} was trained with {algorithm.name}, not {algo}. Leave --algo out.")

    if checkpoint.lacks_statistics and "normalize" not in overrides:
        raise ZooError(f"{missing_statistics(checkpoint)}, or start new ones with --hyperparams normalize:true.")

    before = recipe_of(checkpoint)
    done, planned = checkpoint.num_timesteps or 0, checkpoint.total_timesteps or 0
    stop = _stop(source, done, planned, n_timesteps, overrides.pop("n_timesteps", None))
    horizon = max(planned, stop)
    overrides = {key: value for key, value in overrides.items() if key not in before or before[key] != value}
    check_recipe(
        algorithm, {key: value for key, value in (before | overrides).items() if key in overrides or key in RUN_KEYS}
    )
    if horizon > planned:
        stretched = schedules.extended(before | overrides, done=done, planned=planned or horizon, horizon=horizon)
        overrides |= {k: v for k, v in stretched.items() if k != "exploration_fraction" or k not in overrides}
    recipe = {**before, **overrides, "n_timesteps": horizon}
    recipe["n_envs"] = defaults.env_count(algorithm, recipe)
    schedules.announce(recipe, done=done, stop=stop, horizon=horizon)

    reseeded = seed not in (None, -1, parent.seed)
    same_envs = (setup.id, setup.kwargs) == (parent.env_id, parent.env_kwargs) and not overrides.keys() & set(ENV_KEYS)
    keeps_stream = start.in_step and not reseeded
    seed = parent.seed if keeps_stream and parent.seed is not None else choose_seed(seed)
    if point:
        with blamed_on(start.source.resume_point or checkpoint.path):
            options = options.inheriting(point["run"]["options"])
    options = replace(options, vec_env=options.vec_env or recipe.get("vec_env", "dummy"))
    setup = replace(setup, recipe=recipe)

    # Offset, so that envs which start afresh don't play the run's first episodes again.
    fresh_seed = (seed + done) % 2**31
    seed_generators(fresh_seed)
    statistics = checkpoint.statistics if overrides.get("normalize", True) else None
    venv = build_env(
        setup,
        n_envs=recipe["n_envs"],
        seed=fresh_seed,
        training=True,
        statistics=statistics,
        vec_env=options.vec_env or "dummy",
        threads=options.threads,
    )
    stack.callback(close_env, venv)
    model_overrides = {k: v for k, v in overrides.items() if k not in RUN_KEYS or k.startswith("noise_")}
    if model_overrides.keys() & {"noise_type", "noise_std"}:
        model_overrides |= {"noise_type": recipe.get("noise_type"), "noise_std": recipe.get("noise_std")}
    model = load_model(
        checkpoint, env=venv, device=options.device, trust=trust, overrides=model_overrides, for_training=True
    )
    model.action_space.seed(fresh_seed)

    run = Run(model, parent, setup, options, horizon, stop, start_steps=done)
    folder = start.source.run_dir
    unchanged = keeps_stream and same_envs and not overrides and horizon == planned
    if point and folder and unchanged and is_writable(folder):
        with blamed_on(checkpoint.path):
            run.folder, run.books = folder, loaded(point["books"])
            run.id, run.start_steps = point["run"]["id"], int(point["run"]["start_steps"])
    else:
        lock.close()
        parents = (_parent(start), *parent.parents)
        run.manifest = Manifest(algorithm.name, setup.id, setup.kwargs, setup.packages, recipe, seed, parents)
        model.seed = seed
    _restore(run, start, keeps_stream, same_envs)
    return run


def _find_start(lock: ExitStack, source: str | os.PathLike[str], load_best: bool) -> _Start:
    # Before anything is read: a live run deletes its old points.
    if isinstance(source, str | os.PathLike) and os.path.isdir(source):  # noqa: PTH112 (it takes any text)
        folder = Path(source)
        if ((folder / LOCK).exists() or (folder / "resume").is_dir()) and is_writable(folder):
            lock.enter_context(locked(folder))
    found = resolve(source, load_best=load_best, for_training=True)
    checkpoint = found.read()
    if found.resume_point is None:
        return _Start(found, checkpoint, None, in_step=False)
    saved = read_checkpoint(found.resume_point, found.companions)
    steps = checkpoint.num_timesteps or 0
    outdated = steps > (saved.num_timesteps or 0) and steps >= (checkpoint.total_timesteps or 0)
    return _Start(found, checkpoint if outdated else saved, read_point(found.resume_point), in_step=not outdated)


def _stop(source: object, done: int, planned: int, more: int | None, total: int | None) -> int:
    if more not in (None, -1):
        if not isinstance(more, int | float) or more < 1:
            raise ZooError(f"-n must be 1 or more, not {more!r}.")
        return done + int(more)
    if not isinstance(total, int | None):
        raise ZooError(f"n_timesteps must be a whole number, not {total!r}.")
    if done >= (total or planned):
        raise ZooError(
            f"{source} has finished its run ({done:,} of {total or planned:,} steps). "
            "To train on, pass -n, such as -n 100000."
        )
    return total or planned


def _parent(start: _Start) -> dict[str, Any]:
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


def _restore(run: Run, start: _Start, keeps_stream: bool, same_envs: bool) -> None:
    model, point = run.model, start.point
    buffer = model.replay_buffer if isinstance(model, OffPolicyAlgorithm) else None
    if point:
        with blamed_on(start.source.resume_point or start.checkpoint.path):
            in_place = buffer is None or state.restore_buffer(buffer, point["buffer"])
            if not keeps_stream:
                obstacle = "it has another seed" if start.in_step else "its resume point is older than its checkpoint"
            elif not same_envs or len(point["episodes"].get("records", range(model.n_envs))) != model.n_envs:
                obstacle = "the envs have changed"
            else:
                obstacle = state.restore_episodes(run, point["episodes"]) if in_place else "the buffer has changed"
            if keeps_stream:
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
