"""Ctrl-C, SIGTERM and a closed terminal as requests to save and stop. A dead output stream stops nothing."""

import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NoReturn

from zoo.patching import patched
from zoo.state.recorder import STOP_SIGNALS


@contextmanager
def deferred_signals(*, passed_on: bool = False) -> Iterator[list[int]]:
    """Yield a list that gains the signal's number when one arrives. A second Ctrl-C stops at once.

    With `passed_on`, a handler of the program's own gets the signal after the block, to requeue its job for instance.
    """
    received: list[int] = []

    def defer(number: int, _frame: object) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)
        if len(received) == 1:
            with suppress(OSError):  # no print: the signal may have interrupted one
                os.write(2, b"\nSaving at the end of this rollout. Ctrl-C again stops at once.\n")

    numbers = STOP_SIGNALS if threading.current_thread() is threading.main_thread() else ()
    under_nohup = [number for number in STOP_SIGNALS[2:] if signal.getsignal(number) == signal.SIG_IGN]
    previous = {number: signal.signal(number, defer) for number in numbers if number not in under_nohup}
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler or signal.SIG_DFL)
        own = previous.get(received[0]) if received and passed_on else None
        if callable(own) and own is not signal.default_int_handler:
            own(received[0], None)


def leave_by(number: int) -> NoReturn:
    """End as the signal would have: the command's exit status is 130 for Ctrl-C and 143 for SIGTERM."""
    raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)


@contextmanager
def lasting_output() -> Iterator[None]:
    """Once stdout or stderr can't be written to, as when `tee` has died, whatever is printed there is dropped."""

    def guarded(stream: Any, method: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any) -> Any:
            try:
                return method(*args)
            except OSError:
                with suppress(OSError), Path(os.devnull).open("wb") as nowhere:
                    os.dup2(nowhere.fileno(), stream.fileno())
                return 0

        return call

    with ExitStack() as stack:
        for stream in (sys.stdout, sys.stderr):
            if hasattr(stream, "__dict__"):
                methods = {name: guarded(stream, getattr(stream, name)) for name in ("write", "flush")}
                stack.enter_context(patched(stream, **methods))
        yield
