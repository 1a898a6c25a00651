"""How far the run in a repo has got, and which run may take its place. A repo's progress never goes back."""

import json
import math
import zipfile
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from zoo.errors import ZooError
from zoo.privacy import is_same_text
from zoo.publishing.names import CONFIG
from zoo.run_folder import peek
from zoo.run_folder.layout import REPO_POINT, REPO_PROGRESS
from zoo.sources.snapshot import Snapshot

FORMAT = 1
_MAX_BYTES = 2**24
_LISTED = 5
_FORCE = "pass --force (force=True) to replace it"


class BehindError(ZooError):
    """The repo has the same run at a later step."""


@dataclass(frozen=True)
class Progress:
    run: str | None  # its id
    steps: int  # of all its rounds
    model_steps: int  # the model's own counter, which a round may reset
    round: int = 0
    is_finished: bool = True
    model: dict[str, str] | None = None  # the description of a script's model as its first round began
    is_published: bool = False  # the repo's agent and card are of this very step
    has_next_round: bool = False  # it has begun, and has no point yet

    @property
    def is_over(self) -> bool:
        return self.is_finished and not self.has_next_round

    @property
    def position(self) -> tuple[int, int, bool]:
        return self.steps, self.round, self.is_finished


@dataclass(frozen=True)
class Claim:
    """What a run brings to a repo."""

    run: str | None = None
    model: Mapping[str, str] | None = None
    planned: float = math.inf  # its steps, once it is finished
    parent_run: str | None = None
    parent_steps: tuple[int, ...] = ()
    force: bool = False

    def differences(self, theirs: Progress) -> list[str]:
        """From the model of a script's run. A schedule may be written for the run's length, which may change."""
        saved, now = theirs.model or {}, self.model or {}
        pairs = {key: (saved.get(key, "none"), now.get(key, "none")) for key in {**saved, **now}}
        return [
            f"{key}: {old} in the repo, {new} now"
            for key, (old, new) in pairs.items()
            if not is_same_text(old, new) and not (old.startswith("a function") and new.startswith("a function"))
        ]

    def is_same_run(self, theirs: Progress) -> bool:
        """A script that builds the same model makes the same run, on whichever machine it began."""
        is_same_script = bool(self.model and theirs.model and not self.differences(theirs))
        return is_same_script or (self.run is not None and self.run == theirs.run)

    def check(self, repo_id: str, theirs: Progress | None, ours: Progress | None = None) -> None:
        """Stop unless this run, at `ours`, may take the place of the repo's."""
        if theirs is None or self.force:
            return
        if self.is_same_run(theirs):
            if ours and ours.position < theirs.position:
                raise BehindError(
                    f"{repo_id} has this run at step {theirs.steps:,}, and stays as it is until this copy gets further."
                )
            return
        descends = any(steps >= theirs.model_steps for steps in self.parent_steps)
        if theirs.is_over and not descends and self.planned < theirs.steps:
            raise ZooError(
                f"{repo_id} holds a run of {theirs.steps:,} steps, which this one of {self.planned:,} would take back. "
                f"Choose another repo, or {_FORCE}."
            )
        if not theirs.is_over and not (descends and self.parent_run == theirs.run):
            lines = self.differences(theirs)[:_LISTED] if self.model and theirs.model else []
            way = "run its script again" if theirs.model else f"run `zoo resume {repo_id} --push-to {repo_id}`"
            lead = f"{repo_id} holds the unfinished run of another model, at step {theirs.steps:,}"
            advice = f"To go on with that run, {way}. For this one, choose another repo, or {_FORCE}."
            raise ZooError("\n".join([lead + (":" if lines else "."), *(f"  {line}" for line in lines), advice]))


def check_push(repo_id: str, theirs: Progress | None, ours: Progress) -> None:
    """`zoo push` may replace a finished run that is further, unless it is the agent's own, but no unfinished one."""
    if theirs and (not theirs.is_over or (ours.run and ours.run == theirs.run)):
        steps = theirs.steps if ours.run else theirs.model_steps
        if ours.steps < steps:
            kind = "the same" if ours.run == theirs.run else "an unfinished"
            raise ZooError(
                f"{repo_id} holds {kind} run at step {steps:,}, which this agent at step {ours.steps:,} would take "
                f"back. Choose another repo, or {_FORCE}."
            )


def progress_of(point: Path, first_round: Path | None = None) -> Progress:
    """Of a resume point. One of a later round needs the file of its run's first round."""
    from zoo.state.capture import read_point  # which needs torch
    from zoo.state.packing import blamed_on

    tree = read_point(point)
    with blamed_on(point), zipfile.ZipFile(point) as archive:
        done = int(json.loads(archive.read("data"))["num_timesteps"])
        run, its_round = tree["run"], tree["round"] or {"index": 0, "step_offset": 0, "description": None}
        is_later = its_round["index"] and first_round and first_round.is_file()
        first = read_point(first_round)["round"] if first_round and is_later else its_round
        is_finished = bool(run["has_ended"] or (tree["format"] == 1 and done >= run["horizon"]))
        steps = done + int(its_round["step_offset"])
        return Progress(run["id"], steps, done, int(its_round["index"]), is_finished, first["description"])


def dump_progress(progress: Progress) -> str:
    return json.dumps({"format": FORMAT, **asdict(progress)}, indent=2) + "\n"


def progress_in(snapshot: Snapshot) -> Progress | None:
    """A repo that an earlier release wrote has no record of it, so there the point or the agent is asked."""

    def read(name: str) -> dict[str, Any]:
        is_there = snapshot.sizes.get(name, _MAX_BYTES) < _MAX_BYTES
        return peek.json_object(snapshot.download([name]) / name, _MAX_BYTES) if is_there else {}

    if REPO_POINT not in snapshot.sizes:
        steps = read(CONFIG).get("num_timesteps")
        return Progress(None, steps, steps) if isinstance(steps, int) else None
    record = read(REPO_PROGRESS)
    if isinstance(version := record.pop("format", None), int) and version > FORMAT:
        raise ZooError(f"The run in {snapshot.repo_id} is from a newer zoo. Upgrade zoo, or choose another repo.")
    with suppress(TypeError, AttributeError):
        progress = Progress(**record)
        are_counts = all(isinstance(each, int) for each in (*progress.position, progress.model_steps))
        if are_counts and all(isinstance(text, str) for text in (progress.model or {}).values()):
            return progress
    point = snapshot.download([REPO_POINT]) / REPO_POINT
    return progress_of(point) if peek.is_intact(point) and peek.has_member(point, "state.json") else None
