"""Settling on one checkpoint among a folder's or a repo's candidates."""

from collections.abc import Callable

from zoo.errors import ZooError
from zoo.notes import note, printable
from zoo.sources.layout import is_snapshot
from zoo.sources.listing import E

_LISTED = 20


def choose(found: list[E], where: str, spell: Callable[[E], str], *, best: bool) -> E:
    """Return the only candidate, or stop with a list in which `spell` writes each one as a SOURCE."""
    if not found and best:
        raise ZooError(f"{where} has no best_model.zip. Leave out --load-best, or name the zip that you want.")
    if not found:
        raise ZooError(
            f"{where} holds no checkpoint. Give a SOURCE with a zip that Stable-Baselines3's `model.save` wrote."
        )
    if len(found) > 1:
        lines = [f"  {printable(spell(entry))}" for entry in found[:_LISTED]]
        lines += [f"  and {len(found) - _LISTED} more"] if len(found) > _LISTED else []
        raise ZooError("\n".join([f"{where} holds several checkpoints. Name one of them:", *lines]))
    if not best and is_snapshot(found[0]):
        note(f"{where} has no final checkpoint, so {found[0].name} is used.")
    return found[0]
