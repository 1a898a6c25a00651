"""Ctrl-C and SIGTERM as requests to save and stop."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn


@contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """Yield a list that gains the signal's number when one arrives. A second Ctrl-C stops at once."""
    received: list[int] = []

    def defer(number: int, _frame: object) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        if not received:  # no print: the signal may have interrupted one
            os.write(2, b"\nSaving at the end of this rollout. Ctrl-C again stops at once.\n")
        received.append(number)

    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.signal(number, defer) for number in numbers}
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler or signal.SIG_DFL)


def leave_by(number: int) -> NoReturn:
    """End as the signal would have: the command's exit status is 130 for Ctrl-C and 143 for SIGTERM."""
    raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)
