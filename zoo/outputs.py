"""The one way in which a command writes its result: whole, and over no file that it may not replace.

A result is made in a hidden *staging* folder beside its place, which is locked for as long as the command lives. A
journal there says which files are being moved into place, so that the next command can undo a move that was cut short.
"""

import errno
import hashlib
import json
import os
import secrets
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from zoo.errors import FailureError, ZooError
from zoo.files import PARTIAL, delete, delete_tree, refuse_links, rename, sync, user_path, write_text
from zoo.notes import printable

_NEW, _OLD, _JOURNAL, _LOCK = "new", "old", "journal.json", "lock"
_LOCKING_SECONDS = 2  # the most that a live command takes from making its staging folder to locking it and making _NEW


@dataclass(frozen=True)
class Output:
    """The place of a result. Get one from `claim`."""

    path: Path
    companions: Sequence[str]  # relative to its folder
    may_replace: Callable[[Path], bool]

    @contextmanager
    def writing(self) -> Iterator[Path]:
        """Yield where to write the file, with its companions beside it, and then put them all in place.

        An earlier companion that the block doesn't write again is removed. If anything fails, nothing changes.
        """
        missing = [folder for folder in self.path.parents if not os.path.lexists(folder)]
        staging = self.path.with_name(f"{_staging_prefix(self.path)}{secrets.token_hex(4)}")
        try:
            with _blamed_on(self.path):
                staging.mkdir(parents=True)
                lock = FileLock(staging / _LOCK).acquire()
            with lock:
                try:
                    with _blamed_on(self.path, only_if_full=True):
                        (staging / _NEW).mkdir()
                        yield staging / _NEW / self.path.name
                    with _blamed_on(self.path):
                        self._commit(staging)
                finally:
                    with suppress(OSError):  # the journal then stays, for the next command
                        _settle(staging)
        finally:
            with suppress(OSError):
                if not (staging / _JOURNAL).exists():
                    delete_tree(staging)
                for folder in missing:  # only if they are empty
                    folder.rmdir()

    @property
    def _names(self) -> list[str]:
        """The file itself comes last, so that it is never seen without its companions."""
        return [*self.companions, self.path.name]

    def _refuse_taken(self, names: Sequence[str], *, is_late: bool = True) -> None:
        folder = self.path.parent
        held = sorted(name for name in names if os.path.lexists(folder / name))
        for path in filter(Path.is_dir, (folder / name for name in held)):
            raise ZooError(f"{path} is a folder, where a file must go. Choose another name.")
        if not (taken := [name for name in held if not self.may_replace(folder / name)]):
            return
        if is_late:
            cause = f"{folder / taken[0]} appeared while this command ran, and is kept"
        elif taken == [self.path.name]:
            cause = f"{self.path} already exists"
        else:
            cause = f"{folder if folder.name else folder.resolve()} already holds {', '.join(taken)}"
        raise ZooError(f"{printable(cause)}. Choose another name, or pass --force (force=True) to replace.")

    def _commit(self, staging: Path) -> None:
        folder = self.path.parent
        written = [name for name in self._names if (staging / _NEW / name).exists()]
        for name in written:
            with suppress(OSError):  # the file system's own clock may give a rival's file the same time
                os.utime(staging / _NEW / name, ns=(time.time_ns(),) * 2)
            sync(staging / _NEW / name)
        if self.companions:
            write_text(staging / _JOURNAL, json.dumps({name: _stamp(staging / _NEW / name) for name in self._names}))
            self._refuse_taken(self._names)
            for name in reversed(self._names):
                if os.path.lexists(folder / name):
                    self._refuse_taken([name])
                    (staging / _OLD / name).parent.mkdir(parents=True, exist_ok=True)
                    rename(folder / name, staging / _OLD / name)
        for name in written:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            try:
                os.link(staging / _NEW / name, folder / name)  # unlike a rename, it fails if the name is taken
            except OSError:  # or if the file system has no links
                self._refuse_taken([name])
                rename(staging / _NEW / name, folder / name)
        for parent in {(folder / name).parent for name in written}:
            sync(parent)


def claim(
    path: str | os.PathLike[str],
    force: bool,
    *,
    companions: Sequence[str] = (),
    is_ours: Callable[[Path], bool] = lambda _: False,
) -> Output:
    """Stop now, before the work, unless the result can go to `path`. A file that `is_ours` needs no `force`."""
    if not (text := os.fspath(path)) or "\0" in text:
        raise ZooError(f"{text!r} is not the name of a file to write.")
    output = Output(user_path(path), companions, lambda file: force or is_ours(file))
    with _blamed_on(output.path):
        if not output.path.name:
            raise ZooError(f"{output.path} is a folder, where a file must go. Choose another name.")
        nearest = next(folder for folder in output.path.parents if os.path.lexists(folder))
        if not nearest.is_dir() or not os.access(nearest, os.W_OK):
            fault = "is read-only" if nearest.is_dir() else "is a file, where a folder must be"
            raise ZooError(f"Can't write {output.path}: {nearest} {fault}. Choose another place.")
        clear_leftovers(output.path)
        output._refuse_taken(output._names, is_late=False)
    return output


def zip_path(path: str | os.PathLike[str]) -> Path:
    """The zip that a name means. As in SB3, its suffix may be left out."""
    path = user_path(path)
    is_complete = path.suffix.lower() == ".zip" or os.path.isdir(path)  # noqa: PTH112 (never raises)
    return path if is_complete else path.with_name(f"{path.name}.zip")


def clear_leftovers(path: Path) -> None:
    """Undo what a command that was killed while it wrote `path` has left."""
    for staging in path.parent.glob(f"{_staging_prefix(path)}*"):
        with suppress(OSError):  # a lock that is held raises one too
            if staging.is_dir() and not staging.is_symlink():
                refuse_links(staging, [staging / _LOCK])
                deadline = time.monotonic() + _LOCKING_SECONDS
                while staging.exists() and not (staging / _NEW).exists() and time.monotonic() < deadline:
                    time.sleep(0.01)
                with FileLock(staging / _LOCK, timeout=0):
                    _settle(staging)
                delete_tree(staging)


def _settle(staging: Path) -> None:
    """If only a part of a result is in place, put back what was there before."""
    folder, stamps = staging.parent, _journal(staging)
    if stamps and _stamp(folder / (last := list(stamps)[-1])) != stamps[last]:
        refuse_links(folder, [(place / name).parent for place in (folder, staging / _OLD) for name in stamps])
        for name, stamp in stamps.items():
            if stamp and _stamp(folder / name) == stamp:
                delete(folder / name)
            if os.path.lexists(staging / _OLD / name) and not os.path.lexists(folder / name):
                rename(staging / _OLD / name, folder / name)
    delete(staging / _JOURNAL)


def _journal(staging: Path) -> dict[str, list[int] | None]:
    with suppress(ValueError, RecursionError):
        if (staging / _JOURNAL).is_file() and isinstance(found := json.loads((staging / _JOURNAL).read_bytes()), dict):
            return found
    return {}


def _stamp(path: Path) -> list[int] | None:
    """What tells a file from another of its name, and survives a rename."""
    if not os.path.lexists(path):
        return None
    status = path.lstat()
    return [status.st_size, status.st_mtime_ns]


def _staging_prefix(path: Path) -> str:
    return f"{PARTIAL}{hashlib.sha256(os.fsencode(path.name)).hexdigest()[:8]}-"


@contextmanager
def _blamed_on(path: Path, *, only_if_full: bool = False) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise FailureError(f"Can't write {path}: {error.strerror}. Free some space.") from error
        if only_if_full:  # the work may have failed on some other file
            raise
        raise ZooError(f"Can't write {path}: {error.strerror}. Choose another place.") from error
