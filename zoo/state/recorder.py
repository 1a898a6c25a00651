"""Rebuilding an episode in progress: from the generator's state at its reset and the actions since.

An env that a replay can't rebuild, such as one that draws from `np.random`, is restored from its attributes instead.
"""

import random
import signal
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import numpy as np
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv, VecMonitor

from zoo.envs.families.table import families_of
from zoo.envs.layers import env_layers, find_wrapper, on_each_env
from zoo.errors import FailureError
from zoo.patching import patched
from zoo.state.attributes import Attributes, RestoreReport
from zoo.state.snapshot import as_data, from_data, is_stateful, load_state_dicts, state_dicts

MAX_ACTIONS = 200_000  # an episode that never ends must not fill the memory
STOP_SIGNALS = tuple(getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name))
_ATTRIBUTE = "zoo_recorder"


def has_recorders(venv: VecEnv) -> bool:
    return isinstance(venv.unwrapped, DummyVecEnv | SubprocVecEnv)


@contextmanager
def recorded(venv: VecEnv, *, attributes: bool = False) -> Iterator[None]:
    """Give each Gymnasium env in `venv` a recorder for the block. With `attributes`, it follows those too."""
    base = venv.unwrapped
    on_each_env(venv, _attach, isinstance(base, SubprocVecEnv), attributes, find_wrapper(venv, VecMonitor) is not None)
    try:
        yield
    finally:
        try:
            if getattr(base, "waiting", False):
                raise EOFError("a step was cut short, so the workers' answers are out of turn")
            if has_recorders(base):
                ask(base, "detach")
        except (EOFError, OSError, FailureError):
            for process in getattr(base, "processes", ()):
                process.kill()  # they still ignore the signal with which Python ends them


def ask(venv: VecEnv, method: str, *args: Any, rank: int | None = None) -> list[Any]:
    """Call a method of each env's recorder, in whichever process that is."""
    answers = venv.unwrapped.env_method(_ATTRIBUTE, method, *args, indices=None if rank is None else [rank])
    for answer in answers:
        if isinstance(answer, Exception):
            raise answer
    return answers


def _attach(*arguments: Any) -> None:
    Recorder(*arguments)  # the env holds it


class Recorder:
    """It stands in for `reset` and `step` of an env's outermost wrapper, so that a replay brings the others along."""

    def __init__(self, env: Any, in_worker: bool, attributes: bool, monitored: bool) -> None:
        self.env, self._reset, self._step, self._in_worker = env, env.reset, env.step, in_worker
        self._stateful = list(filter(is_stateful, env_layers(env)))
        self._monitored = monitored or any(isinstance(each, Monitor) for each in env_layers(env))
        self._attributes = Attributes(env) if attributes else None
        self._start: dict[str, Any] = {"seed": None, "generator": None}
        self._actions: list[Any] = []
        self._last: tuple[Any, Any] = (None, 0.0)
        self._return, self._length = 0.0, 0
        self._undo = ExitStack()
        self._undo.enter_context(patched(env, reset=self.reset, step=self.step, **{_ATTRIBUTE: self}))
        for number in STOP_SIGNALS if in_worker else ():  # they reach the whole group, and a run needs its envs to save
            self._undo.callback(signal.signal, number, signal.signal(number, signal.SIG_IGN))

    def __call__(self, method: str, *args: Any) -> Any:
        try:
            return getattr(self, method)(*args)
        except Exception as error:  # raised here, it would end a worker
            return error

    def detach(self) -> None:
        self._undo.close()
        if self._attributes:
            self._attributes.release()

    def reset(self, *, seed: int | None = None, **options: Any) -> tuple[Any, dict[str, Any]]:
        self._start = {"seed": seed, "generator": None if seed is not None else self._generator_state()}
        if self._stateful:
            self._start["start_states"] = state_dicts(self._stateful)
        self._actions, self._return, self._length = [], 0.0, 0
        observation, info = self._reset(**({} if seed is None else {"seed": seed}), **options)
        self._last = (observation, 0.0)
        return observation, info

    def step(self, action: Any) -> Any:
        if len(self._actions) <= MAX_ACTIONS:
            self._actions.append(action.copy() if isinstance(action, np.ndarray) else action)
        result = self._step(action)
        self._last = result[:2]
        if not self._monitored:  # the logs need the episodes that a Monitor would report
            self._return += float(result[1])
            self._length += 1
            if (result[2] or result[3]) and "episode" not in result[4]:
                episode = {"r": round(self._return, 6), "l": self._length, "t": 0.0}
                return *result[:4], result[4] | {"episode": episode}
        return result

    def episode_record(self) -> dict[str, Any]:
        """The open episode as data. `obstacle` is the reason that it can't be replayed, if there is one."""
        record = {**self._start, "actions": np.array(self._actions), "outcome": self._outcome()}
        if obstacles := [family.replay_obstacle for family in families_of(self.env) if family.replay_obstacle]:
            record["obstacle"] = obstacles[0]
        elif len(self._actions) > MAX_ACTIONS:
            record |= {"obstacle": f"an episode is longer than {MAX_ACTIONS:,} steps", "actions": record["actions"][:1]}
        record |= {"states": state_dicts(self._stateful), "tally": [self._return, self._length]}
        if self._in_worker:
            record["globals"] = _global_generators()
        return record | ({"attributes": self._attributes.capture()} if self._attributes else {})

    def restore_episode(self, record: dict[str, Any], name: str) -> tuple[str | None, RestoreReport | None]:
        """Bring the open episode back. Return the reason if that fails, and what its attributes fall short in."""
        self._restore_state(record, states=False)
        obstacle = record.get("obstacle")
        if not obstacle and not self._replay(record):
            obstacle = f"replaying the open episode of {name} gave another observation"
        report = self._restore_state(record)
        if obstacle and report:
            if wrong := [*report.lost, *report.unknown, *report.edited]:
                obstacle += f", and its attribute {wrong[0]} can't be saved as data, or is not built the same each time"
            elif self._probe(record) != self._probe(record):
                obstacle = f"{name} draws on randomness or state that is not among its attributes"
            else:
                obstacle = None
                self._adopt(record)
        if report and self._stateful:
            report.lost.clear()  # `state_dict()` may well have kept them in another form
        return obstacle, report

    def allow_reset(self) -> None:
        """A Monitor may refuse one in the middle of an episode."""
        for monitor in env_layers(self.env):
            if isinstance(monitor, Monitor):
                monitor.needs_reset = True

    def restore_states(self, record: dict[str, Any]) -> None:
        """What outlasts an episode, such as a curriculum's level."""
        load_state_dicts(self._stateful, record.get("states", ()))

    def _restore_state(self, record: dict[str, Any], states: bool = True) -> RestoreReport | None:
        """Return None if attributes are not followed."""
        report = self._attributes.restore(record["attributes"]) if self._attributes and "attributes" in record else None
        if states:
            self.restore_states(record)
        if self._in_worker and "globals" in record:
            _set_global_generators(record["globals"])
        return report

    def _replay(self, record: dict[str, Any]) -> bool:
        """Play `record` again, and tell whether it ends on the same observation, reward and generator state."""
        if record["generator"] is not None:
            if record["generator"]["bit_generator"] != (self._generator_state() or {}).get("bit_generator"):
                return False
            self.env.unwrapped.np_random.bit_generator.state = record["generator"]
        load_state_dicts(self._stateful, record.get("start_states", ()))
        self.allow_reset()
        try:
            self.reset(seed=record["seed"])
            if any(any(self.step(action)[2:4]) for action in record["actions"]):
                return False
        except Exception:  # an env that has gone another way may refuse the recorded actions
            return False
        return _same(self._outcome(), record["outcome"])

    def _probe(self, record: dict[str, Any]) -> list[str]:
        """Step and reset the restored env, then restore it again. All its state is in hand if this is repeatable."""
        generators, outcomes = _global_generators(), []
        with suppress(Exception):  # the action may not be allowed now
            outcomes += [self._step(action)[:4] for action in record["actions"][-1:]]
        outcomes.append(self.env.unwrapped.reset()[0])
        with np.printoptions(threshold=2**31, floatmode="unique"):
            texts = list(map(repr, outcomes))
        self._restore_state(record)
        _set_global_generators(generators)
        return texts

    def _adopt(self, record: dict[str, Any]) -> None:
        """Go on recording an episode that was restored without a replay."""
        self._start = {key: record[key] for key in ("seed", "generator", "start_states") if key in record}
        self._actions = list(record["actions"])
        self._last = record["outcome"]["observation"], record["outcome"]["reward"]
        self._return, self._length = record["tally"]

    def _outcome(self) -> dict[str, Any]:
        observation, reward = self._last
        return {"observation": observation, "reward": float(reward), "generator": self._generator_state()}

    def _generator_state(self) -> dict[str, Any] | None:
        generator = self.env.unwrapped.np_random
        return dict(generator.bit_generator.state) if isinstance(generator, np.random.Generator) else None


def _global_generators() -> Any:
    return as_data([random.getstate(), np.random.get_state(legacy=False)])


def _set_global_generators(data: Any) -> None:
    python, numpy = from_data(data)
    random.setstate(python)
    np.random.set_state(numpy)


def _same(a: Any, b: Any) -> bool:
    if isinstance(a, dict) and isinstance(b, dict):
        return a.keys() == b.keys() and all(_same(a[key], b[key]) for key in a)
    return bool(np.array_equal(a, b))
