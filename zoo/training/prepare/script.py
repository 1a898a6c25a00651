"""Preparing a round around a model that the user's script has built: a new one, or one that its folder has begun."""

import inspect
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from stable_baselines3.common.base_class import BaseAlgorithm

from zoo.agents.checks import check_model, store_normalized_as_floats
from zoo.agents.describe import trust_of
from zoo.agents.raw_replay import raw_replay_patches
from zoo.envs.families.table import shortcuts
from zoo.envs.layers import local_envs
from zoo.envs.spec import EnvSpec
from zoo.errors import ZooError
from zoo.notes import note, say
from zoo.patching import patched
from zoo.recipes.parse import ENV_KEYS
from zoo.run_folder.folder import locked
from zoo.run_folder.layout import resume_points, round_file
from zoo.sources.local import newest_intact
from zoo.state.capture import Live, follow, read_point, roots_of
from zoo.state.recorder import ask, has_recorders, recorded
from zoo.state.restore import Resumption
from zoo.training.description import describe_live, differences, is_trained, mismatch, weights_digest
from zoo.training.opening import delete_run
from zoo.training.options import Options, Request
from zoo.training.points import in_its_folder, keep_round, rounds_with_buffers
from zoo.training.prepare.build import evaluation_spec, user_callbacks
from zoo.training.provenance import note_changes
from zoo.training.run import Round, Run, Script
from zoo.training.session import Interruption, Session, interruption_of


def prepare_script(
    stack: ExitStack,
    model: BaseAlgorithm,
    steps: int,
    request: Request,
    options: Options,
    arguments: dict[str, Any],
    session: Session,
) -> Run:
    """`stack` holds the folder's lock, and takes our patches off the user's envs again."""
    run = _first_round(model, steps, request, options, arguments, session)
    folder = Path(options.folder) if options.folder else None
    if folder and session.replaces:
        delete_run(folder)
    session.replaces, session.has_replaced = False, session.has_replaced or session.replaces
    interruption, earlier = None, None
    if folder and resume_points(folder):
        stack.enter_context(locked(folder))
        path, newest = _newest(folder, session)
        if newest["run"]["id"] != session.run_id:
            session.next_round, session.run_id = 0, None
        interruption = interruption_of(model, session) if session.run_id else None
        session.is_at_newest = session.next_round >= newest["round"]["index"]
        if session.next_round <= newest["round"]["index"]:
            run = _stored_round(run, folder, (path, newest), session, interruption)
        else:
            run, earlier = _next_round(run, folder, (path, newest), session, interruption), newest
    else:
        session.next_round = 0
    run = replace(run, manifest=replace(run.manifest, recipe=run.manifest.recipe | {"n_timesteps": run.horizon}))
    for env in local_envs(run.venv):
        if methods := shortcuts(env):
            stack.enter_context(patched(env.unwrapped, **methods))
    if patches := raw_replay_patches(model, keep_results=True):
        stack.enter_context(patched(model, **patches))
    stack.enter_context(recorded(run.venv, follow=True))
    for rank, record in enumerate(earlier["episodes"]["records"] if earlier and has_recorders(run.venv) else ()):
        ask(run.venv, "set_tally", record["tally"], rank=rank)
    objects = interruption and interruption.run.live.objects
    if objects:
        objects.go_on(roots_of(model, run.live.callbacks))
    return replace(
        run, live=replace(run.live, objects=objects or follow(model, run.live.callbacks, not session.next_round))
    )


def _first_round(
    model: BaseAlgorithm, steps: int, request: Request, options: Options, arguments: dict[str, Any], session: Session
) -> Run:
    assert model.env is not None
    manifest, description = describe_live(model)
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
    store_normalized_as_floats(model)
    parameter = inspect.signature(model.learn).parameters.get("reset_num_timesteps")
    resets = arguments.get("reset_num_timesteps", parameter is None or parameter.default)
    start = 0 if resets else model.num_timesteps
    return Run(
        Live(model, model.env, callbacks, is_scripts=True),
        *(manifest, spec, options, eval_spec, start + steps, start + steps, start, start),
        code=session.code,
        round=Round(0, 0, description, weights_digest(model) if is_trained(model) and not session.next_round else None),
        script=Script(callbacks if isinstance(request.callback, list | tuple) else request.callback, arguments),
    )


def _newest(folder: Path, session: Session) -> tuple[Path, dict[str, Any]]:
    """A point that this process has just written, or has read before, is not checked again."""
    points = resume_points(folder)
    stamp = points[0], points[0].stat().st_mtime_ns
    if session.newest and session.newest[:2] == stamp:
        return points[0], session.newest[2]
    path = points[0] if session.has_trained else newest_intact(points, with_state=True)
    if path is None:
        raise ZooError(f"Every resume point in {folder} is damaged. To start again, pass another folder or force=True.")
    point = read_point(path)
    if not point["round"]:
        raise ZooError(f"{folder} holds a run of `zoo train`. Go on with it with `zoo resume`, or pass another folder.")
    session.newest = (*stamp, point) if path == points[0] else None
    return path, point


def _next_round(
    run: Run, folder: Path, newest: tuple[Path, dict[str, Any]], session: Session, interruption: Interruption | None
) -> Run:
    """A round of which the folder has nothing yet. It goes on from memory."""
    assert run.round and run.script
    (path, point), steps, description = newest, run.horizon - run.start_steps, run.round.description
    before = in_its_folder(run, folder, path, point)
    assert before.round is not None
    if before.round.index + 1 != session.next_round or not point["run"]["has_ended"]:
        raise ZooError(
            f"{folder} no longer ends with this model's last round. Build the model anew to go on with the folder's "
            "run, or pass another folder."
        )
    script = replace(run.script, has_trained=session.has_trained, is_described=before.round.description == description)
    if interruption:
        earlier = interruption.run
        note("this round was stopped before its first resume point, so it goes on from memory and is not exact")
        horizon, script = earlier.start_steps + steps, replace(script, is_interrupted=True)
        changes: dict[str, Any] = {"start_steps": earlier.start_steps, "first_step": run.model.num_timesteps}
        return replace(
            before, horizon=horizon, stop=horizon, round=earlier.round, logs=interruption.logs, script=script, **changes
        )
    keep_round(folder, path, point, run.live.buffer)
    offset = before.step_offset + int(point["run"]["steps"]) - run.start_steps
    its_round = Round(session.next_round, offset, description, None)
    return replace(before, start_steps=run.start_steps, round=its_round, script=script)


def _stored_round(
    run: Run, folder: Path, newest: tuple[Path, dict[str, Any]], session: Session, interruption: Interruption | None
) -> Run:
    """A round that the folder has finished or begun."""
    assert run.round and run.script
    (path, point), steps, now, index = newest, run.horizon - run.start_steps, run.round, session.next_round
    if not session.is_at_newest:
        if not (path := round_file(folder, index)).is_file():
            raise ZooError(f"{path} is missing, so the run can't be restored. Pass another folder, or force=True.")
        point = read_point(path)
    stored, saved = in_its_folder(run, folder, path, point), point["run"]
    assert stored.round is not None
    horizon, planned, done = stored.start_steps + steps, int(saved["horizon"]), int(saved["steps"])
    if horizon != planned and not session.is_at_newest:
        line = f"steps: {planned - stored.start_steps:,} in the folder, {steps:,} now, and only the last round can grow"
        raise mismatch(folder, [line], index)
    expected = interruption.description if interruption else stored.round.description
    description = stored.round.description | _new_schedules(folder, expected, now, horizon != planned, index)
    note_changes(saved["code"], run.code)
    if stored.round.first_weights and now.first_weights not in (None, stored.round.first_weights) and not interruption:
        note(f"the run in {folder} began from other weights than this model has; for these, pass another folder")
    if horizon < min(done, planned):
        note(f"{folder} is at step {done:,}, past the {horizon:,} asked for, so the model is restored to that step")
    is_finished = saved["has_ended"] and horizon <= max(done, planned)
    if interruption and interruption.error:
        say(
            f"The last call ended with {interruption.error}, so this one goes on with that round from its last point. "
            "To end a round early and keep it, have the callback return False."
        )
    resumption = Resumption(
        path,
        point,
        run.spec.name,
        run.manifest.seed or 0,
        obstacle="the run was ended in the middle of a rollout" if saved["ended_early"] and not is_finished else None,
        goes_on=not is_finished,
        is_extended=horizon != planned,
        envs_are_there=bool(interruption and interruption.is_at_point),
        later_buffer=None if session.is_at_newest else _later_buffer(folder, path, point, newest[1], session),
    )
    return replace(
        stored,
        horizon=horizon,
        stop=horizon,
        first_step=done,
        round=replace(stored.round, description=description),
        resumption=resumption,
        script=replace(run.script, is_interrupted=interruption is not None),
    )


def _later_buffer(
    folder: Path, path: Path, point: dict[str, Any], newest: dict[str, Any], session: Session
) -> dict[str, Any] | None:
    """The nearest one that is kept, for a finished round that has none."""
    if not point["buffer"]:
        return None
    if session.rounds_with_buffers is None:
        session.rounds_with_buffers = rounds_with_buffers(folder)
    nearest = next((each for each in session.rounds_with_buffers if each >= path), None)
    later = (read_point(nearest) if nearest else newest)["buffer"]
    return None if nearest == path else later or {"layout": None}


def _new_schedules(folder: Path, saved: dict[str, str], now: Round, other_length: bool, index: int) -> dict[str, str]:
    """Refuse another model than the folder's. Only a schedule may change, with the length that it is written for."""
    new, keys = now.description, differences(saved, now.description)
    functions = [key for key in keys if all(side.get(key, "").startswith("a function") for side in (saved, new))]
    if keys and (keys != functions or not other_length):
        lines = [f"{key}: {saved.get(key, 'none')} in the folder, {new.get(key, 'none')} now" for key in keys]
        raise mismatch(folder, lines, index)
    for key in functions:
        note(f"with the new number of steps, {key} is {new[key]}; it was {saved[key]}")
    return {key: new[key] for key in functions}
