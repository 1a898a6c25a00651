"""The episodes in progress, and the state of the wrappers around them."""

import re
from typing import Any

import torch
from sb3_contrib.common.recurrent.type_aliases import RNNStates
from stable_baselines3.common import vec_env as vec
from stable_baselines3.common.vec_env import VecFrameStack, VecMonitor

from zoo.envs.build.borrowed import Borrowed
from zoo.envs.layers import find_wrapper, vec_layers
from zoo.envs.vec.envpool import EnvPoolVecEnv
from zoo.notes import note
from zoo.state.attributes import RestoreReport
from zoo.state.recorder import ask, has_recorders
from zoo.state.snapshot import is_stateful, load_state_dicts, state_dicts
from zoo.training.resume.packing import loaded
from zoo.training.run import Run

_LAST = ("_last_obs", "_last_original_obs", "_last_episode_starts")
_NORMALIZE = ("returns", "old_obs", "old_reward")
_TALLIES = ("episode_returns", "episode_lengths")
# Their state is saved here, or they have none that training depends on.
_KNOWN = (
    vec.VecNormalize,
    VecFrameStack,
    VecMonitor,
    vec.VecTransposeImage,
    vec.VecCheckNan,
    vec.VecExtractDictObs,
    vec.VecVideoRecorder,
)


def capture_episodes(run: Run, *, mid_rollout: bool) -> dict[str, Any]:
    """`obstacle` is the reason that they can't be rebuilt, if there is one."""
    normalize, monitor = run.model.get_vec_normalize_env(), find_wrapper(run.venv, VecMonitor)
    lstm = getattr(run.model, "_last_lstm_states", None)
    return {
        **({"obstacle": "the run was ended in the middle of a rollout"} if mid_rollout else {}),
        "records": ask(run.venv, "episode_record") if has_recorders(run.venv) else [],
        "states": state_dicts(vec_layers(run.venv)),
        "last": {name: getattr(run.model, name) for name in _LAST},
        "normalize": normalize and {name: getattr(normalize, name, None) for name in _NORMALIZE},
        "monitor": monitor and {name: getattr(monitor, name) for name in _TALLIES},
        "frames": [stack.stacked_obs for stack in _frame_stacks(run)],
        "lstm": lstm and [[part.cpu().numpy() for part in pair] for pair in lstm],
    }


def restore_episodes(run: Run, episodes: dict[str, Any], inexact: dict[int, str] | None = None) -> str | None:
    """Rebuild the episodes in progress. If that fails, return the reason.

    Where the attributes of the VecEnv's layers have been restored, `inexact` names what each of them lacks.
    """
    episodes = loaded(episodes)
    obstacles = [episodes.get("obstacle"), *_obstacles(run, inexact)]
    for rank, record in enumerate(episodes.get("records", ()) if has_recorders(run.venv) else ()):
        ((obstacle, report),) = ask(run.venv, "restore_episode", record, run.spec.name, rank=rank)
        obstacles.append(obstacle)
        if report:  # an obstacle names what is lost
            note_unrestored(run.spec.name, RestoreReport(report.edited) if obstacle else report)
    if bool(episodes.get("records")) != has_recorders(run.venv):
        obstacles.append("the envs have changed")
    load_state_dicts(vec_layers(run.venv), episodes.get("states", ()))
    if obstacle := next(filter(None, obstacles), None):
        if has_recorders(run.venv):
            ask(run.venv, "allow_reset")
        return str(obstacle)

    run.venv.unwrapped._reset_seeds()  # they were for a first reset, and ARS resets for every candidate
    run.venv.unwrapped._reset_options()
    for name in _LAST:
        setattr(run.model, name, episodes["last"][name])
    if normalize := run.model.get_vec_normalize_env():
        vars(normalize).update({name: episodes["normalize"][name] for name in _NORMALIZE})
    if (monitor := find_wrapper(run.venv, VecMonitor)) and episodes.get("monitor"):
        for name in _TALLIES:
            getattr(monitor, name)[:] = episodes["monitor"][name]
    for stack, frames in zip(_frame_stacks(run), episodes["frames"], strict=True):
        stack.stacked_obs[...] = frames
    if episodes["lstm"]:
        pairs = (tuple(torch.tensor(part, device=run.model.device) for part in pair) for pair in episodes["lstm"])
        run.model._last_lstm_states = RNNStates(*pairs)  # type: ignore[attr-defined]
    return None


def note_unrestored(owner: str, report: RestoreReport) -> None:
    def listed(names: list[str]) -> str:
        return ", ".join(list(dict.fromkeys(re.sub(r"^(env\.)+", "", name) for name in names))[:3])

    if report.edited:
        note(f"{owner} is built with another {listed(report.edited)} than when the run was saved")
    if report.lost:
        note(
            f"this resume is not exact, because {owner}'s {listed(report.lost)} can't be saved as data; "
            "state_dict() and load_state_dict() can keep it"
        )


def restore_lasting_state(run: Run, episodes: dict[str, Any]) -> None:
    """For a run whose episodes start afresh: the `state_dict()` of its envs and wrappers, such as a curriculum's."""
    episodes = loaded(episodes)
    if (records := episodes.get("records")) and has_recorders(run.venv):
        for rank in range(run.venv.num_envs):
            ask(run.venv, "restore_states", records[rank % len(records)], rank=rank)
    load_state_dicts(vec_layers(run.venv)[:-1], episodes.get("states", ()))


def _obstacles(run: Run, inexact: dict[int, str] | None) -> list[str]:
    obstacles = []
    for depth, each in enumerate(vec_layers(run.venv)):
        kind = type(each)
        if kind in _KNOWN or is_stateful(each) or kind is Borrowed:
            continue
        if each is run.venv.unwrapped and has_recorders(each):
            continue
        if kind is EnvPoolVecEnv:
            obstacles.append("the state of EnvPool's simulators can't be saved or rebuilt")
        elif inexact is None or depth in inexact:
            what = f"its attribute {inexact[depth]} can't be saved as data" if inexact else "its state can't be saved"
            obstacles.append(f"{kind.__name__} has no state_dict() and load_state_dict(), and {what}")
    return obstacles


def _frame_stacks(run: Run) -> list[Any]:
    stacks = [each.stacked_obs for each in vec_layers(run.venv) if isinstance(each, VecFrameStack)]
    return [part for stack in stacks for part in getattr(stack, "sub_stacked_observations", {None: stack}).values()]
