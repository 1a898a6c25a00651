"""Resume points go to the Hub from a thread of their own, so that training never waits for the network."""

import os
import shutil
import tempfile
import threading
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from zoo.checkpoint.manifest import Manifest
from zoo.errors import ZooError
from zoo.notes import say
from zoo.publishing import repo
from zoo.publishing.names import target_repo
from zoo.publishing.progress import BehindError, Claim
from zoo.publishing.run_files import RunFiles
from zoo.sources.client import OutageError, call, limited_requests, pause_for, require_token

CHECK_SECONDS = 5.0
CLOSE_SECONDS = 30.0
RETRY_SECONDS = 30.0
SPACING_SECONDS = 300.0  # at most 12 commits an hour, of the 128 or more that the Hub allows
SECONDS_PER_BYTE = 3600 / 1e9  # of all that was sent so far, since the repo's history keeps every point
RESERVE = 20  # of the Hub's allowance of requests, kept for the finished agent
OPEN_FILES_CAN_BE_DELETED = os.name != "nt"


@dataclass(frozen=True)
class _Point:
    name: str
    size: int
    folder: Path  # of its run
    file: Any  # held open, so that it outlives its name


def _open_point(path: Path) -> _Point:
    size, folder = path.stat().st_size, path.absolute().parents[1]
    if OPEN_FILES_CAN_BE_DELETED:
        return _Point(path.stem, size, folder, path.open("rb"))
    copy = tempfile.NamedTemporaryFile(prefix="zoo-point-")  # noqa: SIM115 (closed, and so deleted, once it is sent)
    with path.open("rb") as original:
        shutil.copyfileobj(original, copy)
    return _Point(path.stem, size, folder, copy)


class Uploader:
    """Keeps a repo's run at a recent point, within the Hub's limits. Only `check` ever raises."""

    def __init__(self, repo_id: str, private: bool = False, claim: Claim | None = None) -> None:
        self.repo_id = target_repo(repo_id)
        self.private, self.claim = private, claim or Claim()
        self._manifest: Manifest | None = None
        self._ready = False  # the repo exists and may be written to
        self._problem: ZooError | None = None  # why the last attempt failed
        self._waiting: _Point | None = None
        self._due = 0.0  # when the next upload may start
        self._sent = 0  # bytes
        self._closing = self._abandoned = self._sending = self._is_held = False
        self._changed = threading.Condition()
        self._checked = threading.Event()
        self._thread = threading.Thread(target=self._work, name="zoo-uploader", daemon=True)

    def check(self, manifest: Manifest | None = None) -> None:
        """Create the repo, or say now why it can't be written to, or can't take the agent of `manifest`."""
        require_token(self.repo_id)
        self._manifest = manifest
        self._start()
        self._checked.wait(CHECK_SECONDS)
        if self._problem and not isinstance(self._problem, OutageError):
            self.close()
            raise self._problem
        if not self._ready:
            say(f"note: {self._problem or 'The Hub is slow to answer.'} Training goes on; uploads will follow.")

    def offer(self, point: Path) -> None:
        """Queue a resume point in place of any that still waits. The caller may delete the file straight away."""
        try:
            self._queue(_open_point(point))
        except OSError as error:
            say(f"note: {point} can't be uploaded: {error.strerror}.")
        self._start()

    def hold(self) -> None:
        """Start no upload until `release`, since the agent is being pushed together with the newest point."""
        with self._changed:
            self._is_held = True
            self._changed.wait_for(lambda: not self._sending, CLOSE_SECONDS)

    def release(self, *, is_sent: bool = False) -> None:
        with self._changed:
            self._is_held = False
            if is_sent:
                self._queue(None)
            self._changed.notify_all()

    def close(self) -> None:
        """Give the newest point a last, bounded chance to arrive."""
        with self._changed:
            if self._closing:
                return
            self._closing = True
            self._changed.notify_all()
        if self._waiting or self._sending:
            self._thread.join(CLOSE_SECONDS)
        self._abandoned = True
        if (self._waiting or self._sending) and not isinstance(self._problem, BehindError):
            say(f"note: The newest resume point has not reached {self.repo_id}. `zoo push --resumable` sends it.")
        self._queue(None)

    def _queue(self, point: _Point | None) -> None:
        with self._changed:
            if self._waiting:
                self._waiting.file.close()
            self._waiting = point
            self._changed.notify_all()

    @property
    def _is_wanted(self) -> bool:
        return self._waiting is not None and not self._is_held

    def _start(self) -> None:
        if self._thread.ident is None:
            self._thread.start()

    def _work(self) -> None:
        self._attempt(None)
        self._checked.set()
        last = False
        while not last:
            with self._changed:
                while not self._closing and not (self._is_wanted and time.monotonic() >= self._due):
                    self._changed.wait(min(self._due - time.monotonic(), SPACING_SECONDS) if self._is_wanted else None)
                point, self._waiting, last = self._waiting, None, self._closing
                self._sending = point is not None
            if point is None:
                return
            arrived = self._attempt(point)
            with self._changed:
                if arrived or self._waiting or self._abandoned:
                    point.file.close()
                else:
                    self._waiting = point
                self._sending = False
                self._changed.notify_all()

    def _attempt(self, point: _Point | None) -> bool:
        """Send a point, or without one only get the repo ready, and decide when the next may go."""
        with limited_requests() as answers:
            try:
                call(lambda: self._send(point), self.repo_id, writing=True)
                self._problem = None
            except ZooError as problem:
                if point and type(problem) is not type(self._problem):
                    say(f"note: {problem} Training goes on, and the upload will be tried again.")
                self._problem = problem
        if point:
            passing = isinstance(self._problem, OutageError)
            self._sent += 0 if passing or isinstance(self._problem, BehindError) else point.size
            pause = RETRY_SECONDS if passing else max(SPACING_SECONDS, self._sent * SECONDS_PER_BYTE)
            self._due = time.monotonic() + max([pause, *(pause_for(headers, RESERVE) for headers in answers)])
        return self._problem is None

    def _send(self, point: _Point | None) -> None:
        current = repo.check_target(self.repo_id, None if self._ready else self._manifest, private=self.private)
        if not self._ready:
            self.claim.check(self.repo_id, theirs := current.progress)
            repo.create(self.repo_id, self.private)
            repo.may_write(self.repo_id)
            if current.files and not (theirs and self.claim.is_same_run(theirs)):
                say(f"note: This run will replace {repo.listing(current.files)} in {self.repo_id}.")
            self._ready = True
            current = repo.check_target(self.repo_id, None, private=self.private)
        if point and not self._abandoned:
            with tempfile.TemporaryDirectory(prefix="zoo-point-") as scratch:
                run = RunFiles(point.file, point.folder, Path(scratch))
                theirs, ours = current.progress, run.progress
                if theirs and (theirs.run, theirs.steps) == (ours.run, ours.steps) and theirs.position >= ours.position:
                    if theirs.has_next_round >= ours.has_next_round:
                        return
                    run.progress = replace(ours, is_published=theirs.is_published)
                self.claim.check(self.repo_id, theirs, run.progress)
                files, removed = run.changes(current.run_files)
                # Naming the parent commit keeps a slow upload from landing on top of a later one.
                message = f"Save resume point {point.name}"
                repo.commit(self.repo_id, current.commit, files, removed, message, quiet=True)
