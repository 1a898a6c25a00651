"""Starting a command that a test will send signals to."""

import signal
import subprocess
import sys


def _default_signals():
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_DFL)


def start_zoo(*args):
    """`zoo` in a process group of its own. It ignores no signal, whichever the suite ignores, as under `nohup`."""
    return subprocess.Popen(
        [sys.executable, "-m", "zoo", *map(str, args)],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        preexec_fn=_default_signals,
    )
