"""Notes for the user: each goes to stderr once, and is recorded in what the command writes."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_recorded: ContextVar[list[str] | None] = ContextVar("notes", default=None)


def printable(text: object, keep: str = "") -> str:
    """Escape control characters, bar those in `keep`, so that foreign text can't drive a terminal."""
    return "".join(c if c.isprintable() or c in keep else ascii(c)[1:-1] for c in str(text))


def say(text: str) -> None:
    """Print a line of progress on stderr."""
    print(printable(text, keep="\n"), file=sys.stderr, flush=True)


def note(text: str) -> None:
    """Report a rename, substitution, fallback or dropped value."""
    recorded = _recorded.get()
    if recorded is not None:
        if text in recorded:
            return
        recorded.append(text)
    say(f"note: {printable(text)}")


@contextmanager
def recording() -> Iterator[list[str]]:
    """Collect the notes made inside the block, and print each only once. Nested blocks share one list."""
    outer = _recorded.get()
    recorded = [] if outer is None else outer
    token = _recorded.set(recorded)
    try:
        yield recorded
    finally:
        _recorded.reset(token)
