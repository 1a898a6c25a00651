"""Choosing an engine, and putting it in place for the length of `model.learn`.

The rest of the package is imported only when it is needed, so that a broken llvmlite costs the speed and nothing else.
"""

import functools
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import Any

import torch
from stable_baselines3.common.base_class import BaseAlgorithm

from zoo.agents.global_state import torch_threads
from zoo.agents.probes import Probe, probed
from zoo.agents.stock import is_sb3
from zoo.cores import usable_cores
from zoo.envs.vec.serial import lean_stepping
from zoo.errors import ZooError
from zoo.notes import note
from zoo.patching import patched

ENGINES = ("auto", "fast", "sb3")
_REPLACED = ("collect_rollouts", "train")
# Weights times samples in a minibatch. An update of this size takes two cores about 7 ms.
_MOST_CPU_WORK = 100_000_000


@functools.cache
def _why_not_loaded() -> str | None:
    try:
        from zoo.fast.native.self_test import self_test

        self_test()
    except Exception as error:  # whatever is wrong with this system's llvmlite or numba, SB3 still works
        return f"its compiled code did not load ({error}). Reinstalling numba and llvmlite may help"
    return None


def why_not_fast(model: Any) -> str | None:
    """The first thing that keeps a model off the fast engine, as a clause, or None."""
    try:
        from zoo.fast.support import first_obstacle
    except Exception as error:  # llvmlite raises several kinds, and another SB3 or torch may lack a name
        return _why_not_loaded() or f"it could not be imported ({error})"
    try:
        return first_obstacle(model) or _why_not_loaded()
    except (AttributeError, TypeError) as error:
        return f"the model is not built as SB3 builds it ({error})"


def choose_device(model: Any) -> str:
    """For a model built on the CPU: "cpu" if the engine takes it and a GPU would be no quicker, or else "auto"."""
    if why_not_fast(model):
        return "auto"
    samples = getattr(model, "batch_size", None) or model.n_steps * model.n_envs
    weights = sum(tensor.numel() for name, tensor in model.policy.named_parameters() if "_target." not in name)
    return "cpu" if samples * weights <= _MOST_CPU_WORK else "auto"


def _note_fallback(reason: str, when: str = "") -> None:
    note(f"training on SB3's engine{when}, not the fast one: {reason}")


class _Dispatcher:
    """Stands in for a model's methods. When the model changes, it records new plans or hands it back to SB3."""

    def __init__(self, model: Any, threads: int | None, stack: ExitStack) -> None:
        from zoo.fast.native.plan import WorkerThread

        self._model, self._stock = model, {name: getattr(model, name) for name in _REPLACED}
        self._torch_threads = threads or torch.get_num_threads()
        self._worker = stack.enter_context(closing(WorkerThread())) if usable_cores(threads) > 1 else None
        self._fast: Any = None
        stack.callback(self._release)
        self._started: int | None = None  # the `start_time` of the latest `learn`
        # A user's subclass can change the model in methods of its own, with no callback.
        self._subclassed = not (is_sb3(type(model)) or type(model).__module__.startswith("zoo."))

    def adopt(self) -> str | None:
        """Take the model as it is now. Return the reason if that fails."""
        from zoo.fast.changes import ChangeDetector
        from zoo.fast.support import engine_class

        try:
            self._fast = engine_class(self._model)(self._model, self._worker)
        except (TypeError, LookupError) as error:  # a kernel refused its arguments
            return f"its kernels don't fit the model ({error})"
        self._changes = ChangeDetector(self._model, [optimizer.optimizer for optimizer in self._fast.optimizers])
        return None

    def _release(self) -> None:
        for optimizer in self._fast.optimizers if self._fast else []:
            optimizer.release()
        self._fast = None

    def _check(self, after_rollout: bool) -> None:
        model = self._model
        if not self._changes.changed() and all(optimizer.in_step() for optimizer in self._fast.optimizers):
            return
        if after_rollout and self._changes.modules != list(model.policy.modules()):  # it acted with the old ones
            reason: str | None = "the policy's layers were replaced during a rollout"
        else:
            reason = why_not_fast(model) or self.adopt()
        if reason:
            _note_fallback(reason, f" from step {model.num_timesteps:,}")
            torch.set_num_threads(self._torch_threads)
            self._release()
            self._stock["train"] = Probe(model, self._stock["train"]).train

    def collect_rollouts(self, *args: Any, **kwargs: Any) -> Any:
        if self._fast and self._started != self._model.start_time:  # later rollouts follow an update's check
            self._started = self._model.start_time
            self._check(after_rollout=False)
        return (self._fast.collect_rollouts if self._fast else self._stock["collect_rollouts"])(*args, **kwargs)

    def train(self, *args: Any, **kwargs: Any) -> None:
        if self._fast and (self._subclassed or not getattr(self._fast, "no_user_code", False)):
            self._fast.no_user_code = False
            self._check(after_rollout=True)
        (self._fast.train if self._fast else self._stock["train"])(*args, **kwargs)


@contextmanager
def use_engine(model: Any, engine: str = "auto", threads: int | None = None, *, probe: bool = True) -> Iterator[str]:
    """Inside the block `model.learn` runs on the engine asked for, whose name, "fast" or "sb3", is yielded.

    The model stays the SB3 object that it was, and can be saved, loaded into or asked to predict at any time.
    With `probe`, SB3's engine logs the same diagnostics as the fast one.
    """
    if engine not in ENGINES:
        raise ZooError(f"Unknown engine {engine!r}. Choose from {', '.join(ENGINES)}.")
    threads = threads if threads and threads > 0 else None
    with ExitStack() as stack:
        if isinstance(getattr(vars(model).get("train"), "__self__", None), _Dispatcher):  # the inner block decides
            stock = {name: getattr(type(model), name).__get__(model) for name in _REPLACED}
            stack.enter_context(patched(model, **stock))
        reason = None if engine == "sb3" else why_not_fast(model)
        if engine != "sb3" and not reason:
            dispatcher = _Dispatcher(model, threads, stack)
            if not (reason := dispatcher.adopt()):
                stack.enter_context(torch_threads(1))  # little is left to torch, and its idle threads would spin
                stack.enter_context(patched(model, **{name: getattr(dispatcher, name) for name in _REPLACED}))
                yield "fast"
                return
        if reason and engine == "fast":
            raise ZooError(f"The fast engine can't train this: {reason}. Pass --engine auto or --engine sb3.")
        if reason:
            _note_fallback(reason)
        stack.enter_context(torch_threads(threads))
        if probe:
            stack.enter_context(probed(model))
        yield "sb3"


@contextmanager
def accelerate(model: BaseAlgorithm, *, engine: str = "auto", num_threads: int | None = None) -> Iterator[str]:
    """Run `model.learn` on the fast engine inside a `with` block, or say in one line why not.

    The block's value is "fast" or "sb3". Nothing is written, and afterwards the model is an ordinary SB3 model.

    :param model: Any SB3 or sb3-contrib model.
    :param engine: "auto" falls back to SB3's code where it must, "fast" raises instead, and "sb3" always runs SB3's.
    :param num_threads: The most cores to use. The fast engine takes two, and its results don't depend on the number.
    """
    if not isinstance(model, BaseAlgorithm):
        raise ZooError(f"accelerate takes an SB3 model, such as PPO(...), not {type(model).__name__}.")
    if not isinstance(num_threads, int | None):
        raise ZooError(f"num_threads is a whole number or None, not {num_threads!r}.")
    with use_engine(model, engine, num_threads, probe=False) as chosen, ExitStack() as stack:
        if model.env is not None and engine != "sb3":
            stack.enter_context(lean_stepping(model.env))
        yield chosen
