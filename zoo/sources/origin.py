"""The record that `pull` leaves in a folder, so that the copy still knows its repo and commit."""

import json
import re
from dataclasses import dataclass
from pathlib import Path

from zoo.sources import peek
from zoo.sources.address import is_repo_id

ORIGIN_FILE = ".zoo-origin.json"
COMMIT = re.compile(r"[0-9a-f]{40}")


@dataclass(frozen=True)
class Origin:
    repo_id: str
    commit: str


def origin_text(origin: Origin, checkpoints: list[Path]) -> str:
    record = {"repo": origin.repo_id, "commit": origin.commit, "zips": [peek.fingerprint(p) for p in checkpoints]}
    return json.dumps(record, indent=2) + "\n"


def read_origin(folder: Path, checkpoint: Path) -> Origin | None:
    """Where a checkpoint in a pulled folder came from, unless it has been changed since."""
    try:
        with (folder / ORIGIN_FILE).open("rb") as file:
            record = json.loads(file.read(1 << 16))
        if is_repo_id(record["repo"]) and COMMIT.fullmatch(record["commit"]):
            return Origin(record["repo"], record["commit"]) if peek.fingerprint(checkpoint) in record["zips"] else None
    except (OSError, ValueError, LookupError, TypeError, RecursionError):
        pass
    return None
