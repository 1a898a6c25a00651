"""What a process remembers of a live model between its calls of `zoo.learn`."""

from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from stable_baselines3.common.base_class import BaseAlgorithm

from zoo.patching import patched
from zoo.training.delivery import Delivery
from zoo.training.provenance import code_version
from zoo.training.run import Run

_INTERRUPTION = "_zoo_interruption"


@dataclass
class Session:
    """One model in one run's folder. It must not refer to the model, which it would keep alive."""

    replaces: bool = False  # the folder's run is yet to be deleted, for force=True
    has_replaced: bool = False
    folder: Path | None = None
    run_id: str | None = None
    next_round: int = 0
    is_at_newest: bool = True  # the latest call was for the folder's newest round
    has_trained: bool = False
    newest: tuple[Path, int, dict[str, Any]] | None = None  # the folder's point, when it was written, and its state
    rounds_with_buffers: list[Path] | None = None
    # By these a model is known that the script has loaded from a save of the one before, or given its weights.
    start_times: set[int] = field(default_factory=set)  # SB3's attribute, in each of the run's calls
    first_weights: str | None = None
    last_weights: str | None = None
    code: dict[str, Any] = field(default_factory=code_version)
    delivery: Delivery = field(default_factory=Delivery)
    notes: list[str] = field(default_factory=list)  # each is said once for all rounds


@dataclass(frozen=True)
class Interruption:
    """A round that Ctrl-C or an error has stopped short. The next call goes on with it."""

    session: Session
    run: Run
    description: dict[str, str]  # of the model as it was left, which training may have changed
    logs: dict[str, Any]
    is_at_point: bool  # nothing has happened since its newest resume point
    error: str  # the name of the exception, unless it was a signal
    undo: ExitStack = field(default_factory=ExitStack)


def interruption_of(model: BaseAlgorithm, session: Session) -> Interruption | None:
    interruption: Interruption | None = vars(model).get(_INTERRUPTION)
    return interruption if interruption and interruption.session is session else None


def set_interruption(model: BaseAlgorithm, interruption: Interruption | None) -> None:
    """The model holds it, since it refers to all of the model, and both must be freed together."""
    if earlier := vars(model).get(_INTERRUPTION):
        earlier.undo.close()
    if interruption:
        interruption.undo.enter_context(patched(model, **{_INTERRUPTION: interruption}))
