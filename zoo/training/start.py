"""Where a resumed run starts: a source's checkpoint, and its resume point if it has one."""

import os
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from zoo.checkpoint.read import Checkpoint, read_checkpoint
from zoo.runs.folder import LOCK, is_writable, locked
from zoo.sources.resolve import Source, resolve
from zoo.training.points import blamed_on, read_point


@dataclass(frozen=True)
class Start:
    source: Source
    checkpoint: Checkpoint
    point: dict[str, Any] | None  # the source's resume state
    in_step: bool  # the point was taken with this very checkpoint, not before it

    def reading_point(self) -> AbstractContextManager[None]:
        return blamed_on(self.source.resume_point or self.checkpoint.path)


def find_start(lock: ExitStack, source: str | os.PathLike[str], load_best: bool) -> Start:
    """Resolve `source`. If it is a run folder of ours, `lock` holds its lock from here on."""
    found = resolve(source, load_best=load_best, for_training=True)
    folder = found.run_dir
    if folder and ((folder / LOCK).exists() or found.resume_point) and is_writable(folder):
        lock.enter_context(locked(folder))
    checkpoint = found.read()
    if found.resume_point is None:
        return Start(found, checkpoint, None, in_step=False)
    saved = read_checkpoint(found.resume_point, found.companions)
    steps = checkpoint.num_timesteps or 0
    outdated = steps > (saved.num_timesteps or 0) and steps >= (checkpoint.total_timesteps or 0)
    return Start(found, checkpoint if outdated else saved, read_point(found.resume_point), in_step=not outdated)


def parent_record(start: Start) -> dict[str, Any]:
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
