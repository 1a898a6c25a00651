"""`zoo.inspect`: what a SOURCE is, without running anything or importing torch."""

import os
from typing import Any

from zoo.checkpoint.summary import summarize
from zoo.notes import recording
from zoo.sources.resolve import resolve


def inspect(source: str | os.PathLike[str], *, load_best: bool = False) -> dict[str, Any]:
    """The document that `zoo inspect --json` prints."""
    with recording():
        resolved = resolve(source, load_best=load_best)
        origin = {"source": resolved.name, "repo": resolved.repo_id, "commit": resolved.commit}
        return origin | summarize(resolved.read())
