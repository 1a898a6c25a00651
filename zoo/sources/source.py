"""A SOURCE once it is resolved: a checkpoint on disk, its companions, and where it came from."""

from dataclasses import dataclass, field
from pathlib import Path

from zoo.checkpoint.read import Checkpoint, Companions, read_checkpoint


@dataclass(frozen=True)
class Source:
    name: str  # as typed
    path: Path
    companions: Companions = field(default_factory=Companions)
    run_dir: Path | None = None  # set when the SOURCE is a local run folder
    repo_id: str | None = None
    commit: str | None = None
    resume_point: Path | None = None

    def read(self) -> Checkpoint:
        return read_checkpoint(self.path, self.companions)
