"""A line between a process and its fork, for messages that come a fraction of a millisecond apart."""

import os
import pickle
import select
import time
from multiprocessing.connection import Connection
from typing import Any

PATIENCE = 3e-3  # seconds to watch for a message before sleeping
CROWDED = 1e-3  # a yield that takes this long has let other work onto the core
REST = 0.25  # seconds without watching after that


class Line:
    """Waking a sleeping core can take as long as the work, so it watches first, unless the machine is busy."""

    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self._poll = select.poll()
        self._poll.register(connection.fileno(), select.POLLIN)
        self._resting_until = 0.0

    def send(self, message: Any) -> None:
        self.connection.send_bytes(pickle.dumps(message, pickle.HIGHEST_PROTOCOL))

    def receive(self) -> Any:
        now = time.perf_counter()
        deadline = now + PATIENCE
        while self._resting_until < now < deadline and not self._poll.poll(0):
            os.sched_yield()
            before, now = now, time.perf_counter()
            if now - before > CROWDED:
                self._resting_until = now + REST
        return pickle.loads(self.connection.recv_bytes())
