"""Resume points: `resume/<steps>.zip`, an ordinary checkpoint with the rest of the run's state added."""

from pathlib import Path
from typing import Any, Literal

from zoo.agents.save import save_model
from zoo.files import atomic
from zoo.run_folder.folder import RunFolder
from zoo.run_folder.layout import resume_points
from zoo.sources.own_runs import remember_trust
from zoo.training.resume import state
from zoo.training.resume.episodes import capture_episodes
from zoo.training.resume.packing import FORMAT, pack
from zoo.training.resume.script import capture_script
from zoo.training.run import Run

Moment = Literal["rollout start", "end", "mid-rollout"]  # only a callback ends a run in the middle of a rollout
KEPT = 2  # the newest, and one to fall back on


def write_point(
    run: Run, folder: RunFolder, log_offsets: dict[str, Any], keep: int = KEPT, moment: Moment = "rollout start"
) -> Path:
    """Write a point, and only then delete those that retention no longer keeps."""
    buffer = getattr(run.model, "replay_buffer", None)
    about = {"id": run.id, "start_steps": run.start_steps, "horizon": run.horizon, "options": run.options.lasting()}
    subclass = not type(run.model).__module__.startswith(("stable_baselines3.", "sb3_contrib.", "zoo."))
    about |= {"ended_early": moment == "mid-rollout", "code": run.code, "subclass": type(run.model).__name__ * subclass}
    tree = {
        "format": FORMAT,
        "run": about,
        "books": log_offsets | state.capture_callbacks(run.callbacks),
        "chance": state.capture_rng_state(run.model, noise_is_drawn=moment == "rollout start"),
        "episodes": capture_episodes(run, mid_rollout=moment == "mid-rollout"),
        "buffer": None if buffer is None or run.options.resume_buffer is False else state.capture_buffer(buffer),
        "script": capture_script(run),
    }
    path = folder.point(run.model.num_timesteps)
    for place in (folder.path, *folder.subfolders):
        for leftover in filter(Path.is_file, place.glob(".partial-*")):  # of a save that was killed; we hold the lock
            leftover.unlink()
    with atomic(path) as partial:
        save_model(run.model, partial, run.manifest)
        pack(tree, partial)
        remember_trust(partial, run.spec.trust)
    # A point from later than this one is left over from before a fallback.
    earlier = [point for point in resume_points(folder.path) if point.name < path.name]
    for point in set(resume_points(folder.path)) - {path, *earlier[: keep - 1]}:
        point.unlink()
    return path
