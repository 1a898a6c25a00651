"""Choosing an engine, and putting it in place for the length of `model.learn`."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import Any

from zoo.agents.global_state import torch_threads
from zoo.agents.probes import probed, replaced_methods
from zoo.cores import usable_cores
from zoo.errors import FailureError, ZooError
from zoo.fast.native.library import library
from zoo.fast.native.plan import WorkerThread
from zoo.fast.support import engine_class, why_not_fast
from zoo.notes import note

__all__ = ["ENGINES", "use_engine", "why_not_fast"]

ENGINES = ("auto", "fast", "sb3")


def _runs_fast(model: Any, engine: str) -> bool:
    if engine not in ENGINES:
        raise ZooError(f"Unknown engine {engine!r}. Choose from {', '.join(ENGINES)}.")
    if engine == "sb3":
        return False
    if reason := why_not_fast(model):
        if engine == "fast":
            raise ZooError(f"The fast engine can't train this: {reason}. Pass --engine auto or --engine sb3.")
        note(f"training on SB3's engine, not the fast one: {reason}")
        return False
    try:
        library()
    except FailureError as error:
        if engine == "fast":
            raise
        note(f"training on SB3's engine. {error}")
        return False
    return True


@contextmanager
def use_engine(model: Any, engine: str = "auto", threads: int | None = None) -> Iterator[str]:
    """Inside the block `model.learn` runs on the engine asked for, whose name, "fast" or "sb3", is yielded.

    The model stays the SB3 object that it was, and can be saved, loaded into or asked to predict at any time.
    """
    threads = threads if threads and threads > 0 else None
    with ExitStack() as stack:
        if not _runs_fast(model, engine):
            stack.enter_context(torch_threads(threads))
            stack.enter_context(probed(model))
            yield "sb3"
            return
        stack.enter_context(torch_threads(1))  # little is left to torch, and its idle threads would spin on our cores
        worker = stack.enter_context(closing(WorkerThread())) if usable_cores(threads) > 1 else None
        fast = engine_class(model)(model, worker)
        stack.enter_context(replaced_methods(model, collect_rollouts=fast.collect_rollouts, train=fast.train))
        yield "fast"
