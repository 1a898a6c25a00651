"""Preparing a run around a model that the user's script has built, or going on with the one in its folder."""

import functools
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm

from zoo.agents.agent import Agent
from zoo.agents.buffers import refill
from zoo.agents.checks import check_model
from zoo.agents.describe import describe_model, trust_of
from zoo.checkpoint.manifest import Manifest
from zoo.envs.families.table import shortcuts
from zoo.envs.layers import local_envs
from zoo.envs.spec import EnvSpec
from zoo.errors import ZooError
from zoo.notes import note
from zoo.patching import patched
from zoo.recipes.parse import ENV_KEYS
from zoo.run_folder.folder import locked
from zoo.run_folder.layout import resume_points
from zoo.sources.local import newest_intact
from zoo.state.recorder import recorded
from zoo.training.options import Options, Request
from zoo.training.prepare.build import evaluation_spec, user_callbacks
from zoo.training.provenance import note_changes
from zoo.training.resume import script, state
from zoo.training.resume.episodes import restore_episodes
from zoo.training.resume.packing import blamed_on, loaded, read_point
from zoo.training.run import Run, Script

# Training may change what describes a model, so one that comes back to its own run is held to how it left.
_LEFT: WeakKeyDictionary[BaseAlgorithm, tuple[str, dict[str, str]]] = WeakKeyDictionary()


def prepare_live(
    stack: ExitStack, model: BaseAlgorithm, steps: int, request: Request, options: Options, resets_counters: bool
) -> Run:
    """`stack` holds the folder's lock, and takes our hooks off the user's envs again."""
    if isinstance(model, Agent):
        raise ZooError("That is a loaded agent, which has no env. zoo.resume and zoo.finetune train its SOURCE on.")
    manifest = describe_model(model)
    if model.env is None:
        raise ZooError("This model has no env to train on. Pass env= when you build or load it, or call set_env.")
    check_model(model)
    env_recipe = {key: value for key, value in manifest.recipe.items() if key in ENV_KEYS}
    spec = EnvSpec(str(manifest.env_id), manifest.env_kwargs, manifest.gym_packages, env_recipe)
    spec = replace(spec, trust=trust_of(model, manifest), gaps=manifest.env_gaps)
    callbacks = user_callbacks(request.callback)
    asks_for_scores = options.has_goal or options.eval_episodes or max(options.eval_freq or 0, options.video_freq or 0)
    eval_spec = (
        evaluation_spec(spec, request, model.env, required=True, as_given=True)
        if request.eval_env is not None or (asks_for_scores or 0) > 0
        else None
    )

    start = 0 if resets_counters else model.num_timesteps
    own = Script(
        script.describe(model, manifest), script.follow(model, callbacks), script.weights_digest(model), resets_counters
    )
    run = Run(model, manifest, spec, options, callbacks, eval_spec, start + steps, start + steps, start, script=own)
    if options.folder and resume_points(Path(options.folder)):
        stack.enter_context(locked(Path(options.folder)))
        run = _continued(run, Path(options.folder), steps)
    run = replace(run, manifest=_planned(manifest, run.horizon))
    stack.callback(_remember, run)
    for env in local_envs(model.env):
        if methods := shortcuts(env):
            stack.enter_context(patched(env.unwrapped, **methods))
    stack.enter_context(recorded(model.env, attributes=True))
    return run


def _planned(manifest: Manifest, horizon: int) -> Manifest:
    return replace(manifest, recipe=manifest.recipe | {"n_timesteps": horizon})


def _remember(run: Run) -> None:
    for attributes in run.script.attributes.values() if run.script else ():
        attributes.release()
    with suppress(EOFError, OSError):  # the envs' workers have died
        _LEFT[run.model] = run.id, script.describe(run.model, describe_model(run.model))


def _continued(run: Run, folder: Path, steps: int) -> Run:
    assert run.script is not None
    path = newest_intact(resume_points(folder), with_state=True)
    if path is None:
        raise ZooError(f"Every resume point in {folder} is damaged. Pass another folder to start again.")
    point = read_point(path)
    if not point.get("script"):
        raise ZooError(f"{folder} holds a run of `zoo train`. Go on with it with `zoo resume`, or pass another folder.")
    with blamed_on(path):
        saved, done = point["run"], int(path.stem)
        horizon, planned = int(saved["start_steps"]) + steps, int(saved["horizon"])
        description = _checked(run, folder, saved["id"], point["script"]["description"], horizon != planned)
        note_changes(saved["code"], run.code)
        first, now = point["script"]["first_weights"], run.script.first_weights
        if first and now and first != now and _LEFT.get(run.model, ("",))[0] != saved["id"]:
            note(f"the run in {folder} began from other weights than this model has; for these, pass another folder")
        if horizon < min(done, planned):
            note(f"{folder} is at step {done:,}, past the {horizon:,} asked for, so the model is restored to that step")
        is_done = horizon <= (max(done, planned) if saved["ended_early"] else done)
        run = replace(
            run,
            horizon=horizon,
            stop=horizon,
            start_steps=int(saved["start_steps"]),
            id=saved["id"],
            in_place=True,
            log_offsets=loaded(point["books"]),
            rng_state=loaded(point["chance"]),
            script=replace(
                run.script, description=description, first_weights=first, restored_steps=done, is_done=is_done
            ),
        )
    return replace(run, restore=functools.partial(_restore, run, path, point))


def _checked(run: Run, folder: Path, run_id: str, saved: dict[str, str], other_length: bool) -> dict[str, str]:
    """Refuse another model than the folder's. Return the description that the run keeps from here on."""
    assert run.script is not None
    now = run.script.description
    left_id, left = _LEFT.get(run.model, ("", {}))
    expected = left if left_id == run_id else saved
    keys = script.differences(expected, now)
    # A schedule is often written in terms of the run's length.
    functions = [key for key in keys if all(side.get(key, "").startswith("a function") for side in (expected, now))]
    if keys and (keys != functions or not other_length):
        raise script.mismatch(folder, expected, now, keys)
    for key in functions:
        note(f"with the new number of steps, {key} is {now[key]}; it was {expected[key]}")
    return saved | {key: now[key] for key in functions}


def _restore(run: Run, path: Path, point: dict[str, Any]) -> None:
    assert run.script is not None
    model, buffer = run.model, getattr(run.model, "replay_buffer", None)
    with blamed_on(path):
        script.restore_weights(model, path)
        inexact = script.restore_attributes(run, loaded(point["script"]))
        state.restore_callbacks(run.callbacks, run.log_offsets, numbers=False)
        obstacle = restore_episodes(run, point["episodes"], inexact)
        if buffer is not None:
            obstacle = state.restore_buffer(buffer, point["buffer"]) or obstacle
    if obstacle:
        if not run.script.is_done:
            state.start_afresh(model, obstacle)
        run.venv.seed(((run.manifest.seed or 0) + model.num_timesteps) % 2**31)  # not the run's first episodes again
        model._last_obs = None
        model._setup_learn(0, None, reset_num_timesteps=False)
    if isinstance(model, OffPolicyAlgorithm) and buffer is not None and buffer.size() == 0 and not run.script.is_done:
        refill(model, model.num_timesteps)
