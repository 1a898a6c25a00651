"""Reading text as people save it, and writing files so that a crash loses nothing."""

import hashlib
import math
import os
import secrets
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from charset_normalizer import from_bytes

from zoo.errors import ZooError


def decode_text(raw: bytes) -> str:
    """UTF-8, UTF-16 or Windows-1252, with any line ending. A wider choice would misread short files."""
    # The first encoding that fits must win, however odd its text: so sample one byte, and reject nothing as a mess.
    encodings = ["utf_8", "utf_16", "cp1252", "latin_1"]
    match = from_bytes(
        raw, steps=1, chunk_size=1, threshold=math.inf, cp_isolation=encodings, preemptive_behaviour=False
    )
    return str(match.best()).replace("\r\n", "\n").replace("\r", "\n")


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def refuse_overwrite(path: Path, force: bool) -> None:
    """Stop unless `path` is free or the user asked to replace it."""
    if path.is_dir():
        raise ZooError(f"{path} is a folder. Give the name of a file to write.")
    if path.exists() and not force:
        raise ZooError(f"{path} already exists. Choose another name, or pass --force (force=True) to replace it.")


def leads_outside(path: Path, folder: Path) -> bool:
    """Whether links take `path` out of `folder`. The Hub's cache and git-annex are made of links, and are exempt."""
    root, target = (Path(os.path.realpath(each)) for each in (folder, path))
    stores = [above.parent / "blobs" for above in root.parents if above.name == "snapshots"]
    stores += [store.parent.parent / "blobs" for store in stores]  # one for all repos
    stores += [above / ".git" / "annex" / "objects" for above in (root, *root.parents)]
    return not any(target.is_relative_to(place) for place in (root, *stores))


def refuse_links(folder: Path, paths: Iterable[Path] | None = None) -> None:
    """Stop if writing to `paths`, or else to anything in `folder`, would follow a link out of that folder."""
    root = os.path.realpath(folder)
    for path in filter(Path.is_symlink, folder.rglob("*")) if paths is None else paths:
        if not Path(target := os.path.realpath(path)).is_relative_to(root):
            raise ZooError(
                f"{path} leads out of {folder} by a link, to {target}, and nothing is written there. "
                "Remove the link, or put a copy in its place."
            )


def sync(path: Path) -> None:
    """Flush a file, or a folder's entries, to the disk."""
    if os.name == "nt" and path.is_dir():  # Windows can't open a folder
        return
    descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def atomic(path: Path, within: Path | None = None) -> Iterator[Path]:
    """Yield a temporary path beside `path`, then sync what was written there and rename it into place.

    The block may make a file or a folder. If it fails, `path` stays as it was and nothing is left behind.
    A link at `path` is replaced, not followed. In a folder from elsewhere, pass that folder as `within`, so that
    no link to another folder is followed either.
    """
    if within is not None:
        refuse_links(within, [path.parent])
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".partial-{secrets.token_hex(4)}{path.suffix}")
    try:
        yield partial
        for written in (*partial.rglob("*"), partial):
            sync(written)
        partial.replace(path)
        sync(path.parent)
    finally:
        if partial.is_dir():
            shutil.rmtree(partial, ignore_errors=True)
        else:
            partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    """Write UTF-8 text atomically."""
    with atomic(path) as partial:
        partial.write_text(text, encoding="utf-8", newline="\n")
