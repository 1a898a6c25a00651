"""Markdown in which a checkpoint's text stays text."""

import re
from collections.abc import Iterable

from zoo.notes import printable

_LONGEST = 400


def code(value: object) -> str:
    """An inline code span that nothing in `value` can close, and that stays inside a table's cell."""
    text = printable(value)
    text = text if len(text) <= _LONGEST else f"{text[:_LONGEST]}..."
    # `<` is inert in a span, but only for readers that agree on where the span ends.
    text = re.sub(r"[`|<]", lambda match: f"\\x{ord(match[0]):02x}", text)
    return f"`{text.strip() or ' '}`"


def word(value: object) -> str:
    """A plain name as it is, and anything else as code."""
    text = str(value)
    return text if re.fullmatch(r"[A-Za-z0-9]+([-/][A-Za-z0-9]+)*", text) and len(text) <= _LONGEST else code(text)


def table(head: Iterable[str], rows: Iterable[Iterable[str]]) -> str:
    """A table of cells that are Markdown already."""
    head = list(head)
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (head, ["---"] * len(head), *rows))


def fenced(language: str, lines: Iterable[str]) -> str:
    return "\n".join([f"```{language}", *(printable(line) for line in lines), "```"])
