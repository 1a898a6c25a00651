"""The errors that `zoo` raises on purpose."""

import difflib
from collections.abc import Iterable


class ZooError(Exception):
    """A mistake in the input. The message names the cause and the remedy."""

    exit_status = 2


class FailureError(ZooError):
    """An explained failure that is not the input's fault, such as an outage or a full disk."""

    exit_status = 1


class RenderError(ZooError):
    """The env can't be drawn here."""


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """Return " Did you mean ...?" with the nearest choices, or "" when none is near."""
    by_lowercase = {choice.lower(): choice for choice in choices}
    near = difflib.get_close_matches(word.lower()[:100], by_lowercase, n=3, cutoff=0.65)
    return f" Did you mean {' or '.join(by_lowercase[name] for name in near)}?" if near else ""
