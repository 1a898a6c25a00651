"""A run's folder, laid out as RL Zoo's tools expect it."""

import itertools
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from zoo.checkpoint.manifest import Manifest
from zoo.errors import ZooError
from zoo.files import write_text
from zoo.recipes.serialize import plain, serialize_recipe
from zoo.recipes.yaml_files import dump_yaml

LOCK = ".lock"


def env_name(env_id: str) -> str:
    """An env id as it appears in file names."""
    return re.sub(r"[/\\:]", "-", env_id)


def claim_folder(parent: Path, stem: str) -> Path:
    """Make `<stem>_<n>` with the next free number. Of two runs that start at once, each gets its own."""
    try:
        parent.mkdir(parents=True, exist_ok=True)
        names = (re.fullmatch(rf"{re.escape(stem)}_(\d+)", entry.name) for entry in parent.iterdir())
        for number in itertools.count(1 + max((int(name[1]) for name in names if name), default=0)):
            folder = parent / f"{stem}_{number}"
            try:
                folder.mkdir()
            except FileExistsError:
                continue
            break
    except (PermissionError, NotADirectoryError, FileExistsError) as error:
        raise ZooError(f"Can't make a folder in {parent}: {error.strerror}. Choose another place for it.") from None
    return folder


def is_writable(folder: Path) -> bool:
    return os.access(folder, os.W_OK) and bool(folder.stat().st_mode & 0o222)


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Hold the run's lock. The system releases it when the process dies, however it dies."""
    try:
        lock = FileLock(folder / LOCK).acquire(timeout=0)
    except Timeout:
        raise ZooError(f"Another process is training {folder} now. Stop it, or wait until it ends.") from None
    with lock:
        yield


def write_companions(folder: Path, manifest: Manifest, arguments: Mapping[str, Any] | None = None) -> None:
    """Write config.yml and args.yml, which repeat the zip's manifest for RL Zoo's tools."""
    args = {
        "algo": manifest.algorithm,
        "env": manifest.env_id,
        "env_kwargs": plain(manifest.env_kwargs) or None,
        "gym_packages": list(manifest.gym_packages),
        "seed": manifest.seed,
        **(arguments or {}),
    }
    write_text(folder / "config.yml", dump_yaml(serialize_recipe(manifest.recipe)))
    write_text(folder / "args.yml", dump_yaml(args))
