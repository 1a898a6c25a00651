"""Resume points go to the Hub from a thread of their own, so that training never waits for the network."""

import threading
from pathlib import Path
from typing import BinaryIO

from huggingface_hub import HfApi, errors

from zoo.checkpoint.manifest import Manifest
from zoo.errors import ZooError
from zoo.notes import say
from zoo.publishing import repo
from zoo.publishing.names import target_repo
from zoo.runs.layout import REPO_POINT
from zoo.sources.client import OutageError, call, require_token

CHECK_SECONDS = 5.0
CLOSE_SECONDS = 30.0
RETRY_SECONDS = 30.0


class Uploader:
    """Keeps a repo's `resume/point.zip` at the newest point offered. Only `check` ever raises."""

    def __init__(self, repo_id: str, private: bool = False) -> None:
        self.repo_id = target_repo(repo_id)
        self.private = private
        self._manifest: Manifest | None = None
        self._ready = False  # the repo exists and may be written to
        self._problem: ZooError | None = None  # why the last attempt failed
        self._waiting: BinaryIO | None = None  # held open, so that it outlives its name
        self._closing = self._abandoned = self._behind = False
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
        """Queue a resume point in place of any that still waits, and return at once."""
        try:
            file = point.open("rb")
        except OSError as error:
            say(f"note: {point} can't be uploaded: {error.strerror}.")
            return
        with self._changed:
            if self._waiting:
                self._waiting.close()
            self._waiting, self._behind = file, True
            self._changed.notify()
        self._start()

    def close(self) -> None:
        """Give the newest point a last, bounded chance to arrive."""
        with self._changed:
            self._closing = True
            self._changed.notify()
        if self._behind:
            self._thread.join(CLOSE_SECONDS)
        self._abandoned = True
        if self._behind:
            say(f"note: The newest resume point has not reached {self.repo_id}. `zoo push --resumable` sends it.")

    def _start(self) -> None:
        if self._thread.ident is None:
            self._thread.start()

    def _work(self) -> None:
        self._attempt(None)
        self._checked.set()
        failed: BinaryIO | None = None
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._waiting or self._closing, RETRY_SECONDS if failed else None)
                file, self._waiting, last = self._waiting or failed, None, self._closing
            if failed and failed is not file:
                failed.close()
            failed = file if file and not self._abandoned and not self._attempt(file) else None
            if file and (last or not failed):
                file.close()
            with self._changed:
                self._behind = bool(failed or self._waiting)
            if last:
                return

    def _attempt(self, file: BinaryIO | None) -> bool:
        try:
            call(lambda: self._send(file), self.repo_id, writing=True, retry=False)
        except ZooError as problem:
            if file and str(problem) != str(self._problem):
                say(f"note: {problem} Training goes on, and the upload will be tried again.")
            self._problem = problem
            return False
        self._problem = None
        return True

    def _send(self, file: BinaryIO | None) -> None:
        occupant = repo.survey(self.repo_id, None if self._ready else self._manifest, private=self.private)
        if not self._ready:
            repo.create(self.repo_id, self.private)
            _check_permission(self.repo_id)
            if occupant.files:
                say(f"note: This run will replace {repo.listing(occupant.files)} in {self.repo_id}.")
            self._ready = True
            occupant = repo.survey(self.repo_id, None, private=False) if file else occupant
        # Naming the parent commit keeps a slow upload from landing on top of the finished agent.
        if file and not self._abandoned:
            file.seek(0)
            message = f"Save resume point {Path(file.name).stem}"
            repo.commit(self.repo_id, occupant.commit, {REPO_POINT: file}, (), message)


def _check_permission(repo_id: str) -> None:
    try:
        HfApi().auth_check(repo_id, write=True)
    except errors.HfHubHTTPError as error:
        if error.response.status_code != 404:  # a mirror may lack this route; the first upload then tells
            raise
