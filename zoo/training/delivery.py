"""Where a run is sent: to its repo and its tracker. Both stay open from one round of a script to the next.

Publishing takes seconds and a commit, so of many short rounds only some are published as they end. The newest is
published when the script goes idle or exits.
"""

import os
import shlex
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import cloudpickle
from stable_baselines3.common.vec_env import VecEnv

from zoo.cores import safe_children
from zoo.envs.layers import local_envs
from zoo.envs.record.check import record_env
from zoo.errors import FailureError, ZooError
from zoo.evaluation.live import duplicate_env
from zoo.notes import note
from zoo.run_folder.folder import read_status, write_status
from zoo.run_folder.layout import resume_points, round_file
from zoo.state.capture import read_point
from zoo.state.recorder import recorded
from zoo.state.restore import Resumption, explain, restore
from zoo.training.run import Run
from zoo.training.tracking import Tracker, open_tracker

if TYPE_CHECKING:
    from zoo.publishing.progress import Claim
    from zoo.publishing.uploader import Uploader

FEW_ROUNDS = 5  # each of these is delivered before its call returns
SPACING_SECONDS = 300.0  # between later ones
SHARE = 0.02  # of the run's time, at most, goes to publishing those
IDLE_SECONDS = 5.0  # without a next round. It doubles each time, up to the spacing.
_IN_CHILD = "import pickle, sys; sys.path[:] = pickle.load(sys.stdin.buffer); pickle.load(sys.stdin.buffer)()"

_unsettled: set["Delivery"] = set()
_hooks: list[int] = []  # the id of the process that has set them


@dataclass(frozen=True)
class _Push:
    """Of a finished round."""

    folder: Path
    send: Callable[..., dict[str, Any]]  # takes the env to score on
    env: Any
    own_env: VecEnv | None  # the one that trains, if only a copy of that will do
    repo_id: str

    def scoring_env(self) -> Any:
        if self.own_env is None:
            return self.env
        duplicate = duplicate_env(self.own_env, record_env(self.own_env))
        return duplicate.target if duplicate else self.own_env

    def send_from_child(self) -> bool:
        """It fails where the push needs an env or a class that only this process has."""
        with suppress(Exception), safe_children():  # an object's own __reduce__ can raise anything
            env = self.env if self.own_env is None else local_envs(self.own_env)[0]
            request = cloudpickle.dumps(sys.path) + cloudpickle.dumps(partial(self.send, env=env))
            subprocess.run([sys.executable, "-c", _IN_CHILD], input=request, capture_output=True, check=True)
            return True
        return False

    def mark_sent(self) -> None:
        write_status(self.folder, read_status(self.folder) | {"pushed_to": self.repo_id})


class Delivery:
    """It must not refer to the model, since a `Session` holds it."""

    def __init__(self, force: bool = False) -> None:
        self.notes: list[str] = []  # each is said once for all rounds, and is no part of the agent
        self._force = force
        self._uploader: Uploader | None = None
        self._tracker: Tracker | None = None
        self._destinations: tuple[Any, ...] = ()
        self._push: _Push | None = None
        self._rounds, self._due, self._idle = 0, 0.0, IDLE_SECONDS
        self._timer: threading.Timer | None = None
        self._lock = threading.RLock()

    def begin_round(self, run: Run) -> None:
        """Stop, before any training, if the repo can't take this run."""
        options = run.options
        destinations = run.id, options.push_to, options.private, options.track, options.track_project
        with self._lock:
            if destinations != self._destinations:
                self.settle()
            self._stop_waiting()
            self._destinations, self._push = destinations, None
        if options.push_to and not self._uploader:
            from zoo.publishing.uploader import Uploader

            uploader = Uploader(options.push_to, options.private, self._claim(run))
            uploader.check(run.manifest)
            self._uploader = uploader
        if self._uploader and run.begins_later_round:  # the repo learns that its run is not over
            self._uploader.offer(resume_points(Path(options.folder or ""))[0])

    def tracker(self, run: Run, folder: Path) -> Tracker | None:
        self._tracker = self._tracker or open_tracker(run, folder)
        return self._tracker

    def offer(self, point: Path) -> None:
        if self._uploader:
            self._uploader.offer(point)

    def end_round(self, run: Run, folder: Path) -> dict[str, Any] | None:
        """Return what `push` does, if the round is published now."""
        self._rounds += 1
        self._push = self._push_of(run, folder) if run.options.push_to else None
        if self._rounds > FEW_ROUNDS and time.monotonic() < self._due:
            self._wait()
            return None
        began = time.monotonic()
        try:
            return self._publish(run)
        except ZooError as error:
            if not (run.script and run.round and run.round.index):
                self.abandon()
                raise _not_pushed(error, run, folder) from error
            note(f"this round is saved in {folder}, but not pushed. {error} It will be tried again")
            return None
        finally:
            self._close_tracker()
            self._due = time.monotonic() + max(SPACING_SECONDS, (time.monotonic() - began) / SHARE)
            if self._rounds <= FEW_ROUNDS and not self._push:
                self._close_uploader()
            self._wait()

    def settle(self, *, is_exiting: bool = False) -> None:
        """Deliver what waits, and close everything. Only for the script's own thread."""
        with self._lock:
            push = self._push
            try:
                self._publish(None, is_exiting)
            except ZooError as error:
                note(f"The run is saved in {push and push.folder}, but not pushed. {error} To push it, run this again.")
            finally:
                self._stop_waiting()
                self._close_tracker()
                self._close_uploader()
                if is_exiting or not self._push:
                    self.abandon()

    def abandon(self) -> None:
        """The run has stopped short. Its newest point gets a last chance to arrive."""
        with self._lock:
            self._stop_waiting()
            _unsettled.discard(self)
            self._push = None
            self._close_tracker()
            self._close_uploader()

    def _publish(self, run: Run | None, is_exiting: bool = False) -> dict[str, Any] | None:
        if (push := self._push) is None:
            return None
        from zoo.publishing.progress import BehindError

        pushed, env = None, push.scoring_env()
        if env is push.own_env is not None and not (run or is_exiting):
            return None  # the script may yet train on it
        if self._uploader:
            self._uploader.hold()
        try:
            with _put_back(run, push.folder) if run and env is run.venv else nullcontext():
                pushed = push.send(env=env)
            push.mark_sent()
        except BehindError as error:
            note(f"The agent in {push.folder} is not pushed. {error}")
        except BaseException:
            if self._uploader:
                self._uploader.release()
            raise
        if self._uploader:
            self._uploader.release(is_sent=True)
        self._push = None
        return pushed

    def _wait(self) -> None:
        if not (self._push or self._tracker or self._uploader):
            return
        _settle_later(self)
        self._timer = threading.Timer(self._idle, self._on_idle)
        self._timer.daemon = True
        self._timer.start()

    def _stop_waiting(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = None

    def _on_idle(self) -> None:
        """Scoring seeds the global generators, which the script may be using, so another process does it."""
        with self._lock:
            if self._timer is not threading.current_thread():
                return
            self._idle = min(2 * self._idle, SPACING_SECONDS)
            self._close_tracker()
            push = self._push
            if push and push.send_from_child():
                push.mark_sent()
                self._push = None
                if self._uploader:
                    self._uploader.release(is_sent=True)
            self._close_uploader()
            if not self._push:
                _unsettled.discard(self)

    def _close_tracker(self) -> None:
        tracker, self._tracker = self._tracker, None
        if tracker:
            tracker.close()

    def _close_uploader(self) -> None:
        uploader, self._uploader = self._uploader, None
        if uploader:
            uploader.close()

    def _claim(self, run: Run) -> "Claim":
        from zoo.publishing.progress import Claim

        description = run.round.description if run.round else None
        if run.round and run.round.index and (first := round_file(Path(run.options.folder or ""), 0)).is_file():
            description = read_point(first)["round"]["description"]
        counts = (parent.get("num_timesteps") for parent in run.manifest.parents)
        return Claim(
            run.id,
            description,
            run.horizon + run.step_offset,
            run.resumption.point["run"]["id"] if run.resumption else None,
            tuple(count for count in counts if isinstance(count, int)),
            self._force or run.options.force,
        )

    def _push_of(self, run: Run, folder: Path) -> _Push:
        from zoo.publishing.push import push_run

        options = run.options
        claim = self._uploader.claim if self._uploader else self._claim(run)
        claim = replace(claim, planned=run.horizon + run.step_offset)
        folder, repo_id = folder.absolute(), options.push_to or ""
        send = partial(push_run, folder, repo_id, claim, private=options.private, trust=run.spec.trust.names)
        if run.eval_spec and run.eval_spec.target is not None:
            return _Push(folder, send, run.eval_spec.target, None, repo_id)
        needs_copy = run.script and (run.spec.gaps or ":" in run.spec.id)
        return _Push(folder, send, run.spec.target, run.venv if needs_copy else None, repo_id)


def _not_pushed(error: ZooError, run: Run, folder: Path) -> ZooError:
    options = run.options
    flags = ["--resumable", *["--private"] * options.private]
    command = shlex.join(["zoo", "push", str(folder), options.push_to or "", *flags])
    remedy = "run this again." if run.script and options.folder else f"run: {command}"
    message = f"The run is finished and saved in {folder}, but not pushed. {error} To push it, {remedy}"
    return (FailureError if isinstance(error, FailureError) else ZooError)(message)


@contextmanager
def _put_back(run: Run, folder: Path) -> Iterator[None]:
    """The env that trains is played inside the block, for want of a copy. The round's last point undoes that."""
    point = resume_points(folder)[0]
    with recorded(run.venv, follow=True):
        try:
            yield
        finally:
            explain(restore(run.live, Resumption(point, read_point(point), run.spec.name, goes_on=False)))


def _settle_later(delivery: Delivery) -> None:
    """As the process exits, and in a notebook as the cell ends."""
    if not _hooks:
        import concurrent.futures.thread  # noqa: F401 (the Hub's client needs it, and its hook must run after ours)

        # `atexit` is too late to start the threads that upload.
        threading._register_atexit(_settle_all, True)  # type: ignore[attr-defined]
        if (ipython := sys.modules.get("IPython")) and (shell := ipython.get_ipython()):
            shell.events.register("post_run_cell", lambda _: _settle_all(False))
        _hooks.append(os.getpid())
    _unsettled.add(delivery)


def _settle_all(is_exiting: bool) -> None:
    for delivery in list(_unsettled) if _hooks == [os.getpid()] else ():  # a forked worker runs the hook too
        delivery.settle(is_exiting=is_exiting)
