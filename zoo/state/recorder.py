"""Rebuilding one env's open episode: from the generator's state at its reset, and the actions since.

A simulator's own state can't be read, so the replay is what brings it back. For any other env the replay is evidence
that nothing was missed.
"""

import functools
import random
import signal
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv, VecMonitor

from zoo.agents.global_state import capture_generators, restore_generators
from zoo.envs.families import atari
from zoo.envs.families.table import families_of
from zoo.envs.layers import base_of, env_layers, find_wrapper, on_each_env
from zoo.envs.vec.workers import WorkerVecEnv
from zoo.envs.vec.wrapper_statistics import running_states
from zoo.errors import FailureError
from zoo.patching import patched
from zoo.state import format1
from zoo.state.code import package_of
from zoo.state.contents import LostError, digest_of, read_generator, write_generator
from zoo.state.objects import Circumstances, Objects, Report, looks_drawn
from zoo.state.slots import has_native_parts, is_stateful, same
from zoo.state.state_dicts import NotDataError, decode_data, encode_data, load_state_dicts, state_dicts

MAX_ACTIONS = 200_000  # an episode that never ends must not fill the memory
STOP_SIGNALS = tuple(getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name))
_OF_THE_START = ("continues", "seed", "generator", "start_states", "emulator")
_ATTRIBUTE = "zoo_recorder"
_GENERATORS = frozenset({np.random.Generator, np.random.RandomState, random.Random})


class UnmonitoredEpisode(dict[str, float]):
    """An `info["episode"]` for the run's logs alone, from an env that has no Monitor."""


@dataclass(frozen=True)
class Replay:
    matches: bool  # it ended on the recorded observation, reward and generator
    outcome: str = ""  # a digest of those
    is_shared: bool = False  # the env drew from a global generator, as others do between its steps


def has_recorders(venv: VecEnv) -> bool:
    return isinstance(base_of(venv), DummyVecEnv | SubprocVecEnv)


@contextmanager
def recorded(venv: VecEnv, *, follow: bool = False) -> Iterator[None]:
    """Give each Gymnasium env in `venv` a recorder for the block. With `follow`, a worker follows its objects too."""
    workers = find_wrapper(venv, SubprocVecEnv)
    on_each_env(venv, _attach, workers is not None, follow, find_wrapper(venv, VecMonitor) is not None)
    try:
        yield
    finally:
        try:
            if workers and workers.waiting:
                raise EOFError("a step was cut short, so the workers' answers are out of turn")
            if has_recorders(venv) and not (workers and workers.closed):
                ask(venv, "detach")
        except (EOFError, OSError, FailureError):
            for process in workers.processes if workers else ():
                process.kill()  # they still ignore the signal with which Python ends them


def ask(venv: VecEnv, method: str, *args: Any, rank: int | None = None) -> list[Any]:
    """Call a method of each env's recorder, in whichever process that is."""
    base = base_of(venv)
    if isinstance(base, DummyVecEnv):
        envs = base.envs if rank is None else [base.envs[rank]]
        return [getattr(vars(env)[_ATTRIBUTE], method)(*args) for env in envs]
    kind = WorkerVecEnv if isinstance(base, WorkerVecEnv) else SubprocVecEnv
    answers = kind.env_method(base, _ATTRIBUTE, method, *args, indices=rank)  # type: ignore[arg-type]
    for answer in answers:
        if isinstance(answer, Exception):
            raise answer
    return answers


def _attach(*arguments: Any) -> None:
    Recorder(*arguments)  # the env holds it


class Recorder:
    """It stands in for `reset` and `step` of an env's outermost wrapper, so that a replay brings the others along."""

    def __init__(self, env: Any, in_worker: bool, follow: bool, monitored: bool) -> None:
        self.env, self._reset, self._step, self._in_worker = env, env.reset, env.step, in_worker
        layers = env_layers(env)
        self._stateful = [*filter(is_stateful, layers), *running_states(layers)]
        self._users = [
            layer
            for layer in layers
            if follow and package_of(type(layer)) != "gymnasium" and type(layer) is not Monitor
        ]
        self._monitored = monitored or any(isinstance(each, Monitor) for each in layers)
        self._objects = (
            Objects({"env": env}, compared=[each for each in layers if type(each) is not Monitor], is_first_round=False)
            if follow and in_worker
            else None
        )
        self._start: dict[str, Any] = {"continues": True}  # the episode was open before there was a recorder
        self._options: Any = None
        self._start_values: list[dict[str, Any]] = []
        self._start_generators: list[dict[str, np.ndarray]] = []
        self._actions: list[Any] = []
        self._is_game = atari.is_game(env)
        self._resets: list[int] = []  # the actions before each reset that only went on to a game's next life
        self._last: tuple[Any, Any] = (None, 0.0)
        self._return, self._length = 0.0, 0
        self._undo = ExitStack()
        self._simulator: Recorder | None = None  # needs no wrapper to behave as it did, such as one that normalises
        is_wrapped = env is not env.unwrapped and env.unwrapped.action_space.shape is not None
        if follow and is_wrapped and has_native_parts(env.unwrapped):
            self._simulator = Recorder(env.unwrapped, in_worker=False, follow=True, monitored=True)
            self._undo.callback(self._simulator.detach)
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

    def reset(self, *, seed: int | None = None, **options: Any) -> tuple[Any, dict[str, Any]]:
        start: dict[str, Any] = {"seed": seed, "generator": None if seed is not None else self._generator_state()}
        if self._stateful:
            start["start_states"] = state_dicts(self._stateful)
        if self._is_game and seed is None:
            start["emulator"] = atari.emulator_state(self.env)
        values = [vars(layer).copy() for layer in self._users]
        generators = [{name: read_generator(each)["state"] for name, each in _own_generators(own)} for own in values]
        reset = functools.partial(self._reset, **({} if seed is None else {"seed": seed}), **options)
        is_wrapped_game = self._is_game and self.env is not self.env.unwrapped
        (observation, info), is_start = atari.reset_game(self.env, reset) if is_wrapped_game else (reset(), True)
        self._last, self._return, self._length = (observation, 0.0), 0.0, 0
        if is_start:  # only now, since a reset may take steps of its own
            self._start, self._options, self._start_values, self._start_generators = start, options, values, generators
            self._actions, self._resets = [], []
        else:
            self._resets.append(len(self._actions))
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
                episode = UnmonitoredEpisode(r=round(self._return, 6), l=self._length, t=0.0)
                return *result[:4], result[4] | {"episode": episode}
        return result

    def episode_record(self) -> tuple[dict[str, Any], dict[str, str]]:
        """The open episode as data, and what can't be saved of a worker's objects.

        The record's `obstacle` is the reason that it can't be replayed, if there is one.
        """
        record = {**self._start, "actions": np.array(self._actions), "outcome": self._outcome()}
        record["resets"] = list(self._resets)
        if obstacles := [family.replay_obstacle for family in families_of(self.env) if family.replay_obstacle]:
            record["obstacle"] = obstacles[0]
        elif len(self._actions) > MAX_ACTIONS:
            record |= {"obstacle": f"an episode is longer than {MAX_ACTIONS:,} steps", "actions": record["actions"][:1]}
        try:
            record["options"] = encode_data(self._options, is_public=False) if self._options else None
        except NotDataError:
            record["obstacle"] = "the options of an env's reset are not data"
        record["start_values"] = [  # such as a count of episodes, which the reset reads and then raises
            {name: value for name, value in values.items() if _is_for_replay(value, vars(layer).get(name))}
            for layer, values in zip(self._users, self._start_values, strict=False)
        ]
        record["start_generators"] = self._start_generators
        record |= {"states": state_dicts(self._stateful), "tally": [self._return, self._length]}
        if self._simulator:
            record["simulator"] = self._simulator.episode_record()[0]
        if self._in_worker:
            record["globals"] = capture_generators()
        if self._objects:
            record["objects"] = self._objects.capture()
        return record, self._objects.unsavable if self._objects else {}

    def restore_states(self, record: dict[str, Any]) -> None:
        """What outlasts an episode, such as a curriculum's level."""
        load_state_dicts(self._stateful, record.get("states", ()))

    def restore_objects(self, record: dict[str, Any], circumstances: Circumstances) -> Report:
        """Those that the main process doesn't follow."""
        report = Report()
        if self._objects and record.get("objects"):
            report = self._objects.restore(record["objects"], circumstances)
        elif "attributes" in record:
            if self._objects:
                self._objects.take_back({id(self.env): record["attributes"]["constant"]})
            report.lost |= format1.restore_attributes(self.env, record["attributes"])
            self.restore_states(record)
        return report

    def restore_generators(self, record: dict[str, Any]) -> None:
        if not (self._in_worker and (saved := record.get("globals"))):
            return
        if "torch" in saved:
            restore_generators(saved)
        else:  # of format 1
            random.setstate(saved["python"])
            np.random.set_state(saved["numpy"])

    def replay(self, record: dict[str, Any]) -> Replay:
        """Play `record` again. One that `continues` goes on from where the env is now."""
        generators = digest_of(capture_generators())
        try:
            if not record.get("continues"):
                self._replay_reset(record)
            has_ended = self._replay_steps(record["actions"], record.get("resets", []))
        except Exception:  # an env that has gone another way may refuse the recorded actions
            has_ended = True
        outcome = self._outcome()
        matches = not has_ended and _same(outcome, record["outcome"])
        return Replay(matches, digest_of(outcome), digest_of(capture_generators()) != generators)

    def replay_simulator(self, record: dict[str, Any]) -> Replay:
        """Play again only what reached the env under the wrappers."""
        if self._simulator and "simulator" in record:
            return self._simulator.replay(record["simulator"])
        return self.replay(record)

    def _replay_steps(self, actions: np.ndarray, resets: list[int]) -> bool:
        """Tell whether the episode has ended, which the recorded one had not."""
        *lives, last = np.split(actions, resets)
        for life in lives:
            if any(any(self.step(action)[2:4]) for action in life[:-1]):
                return True
            for action in life[-1:]:
                self.step(action)
            self.reset()
        return any(any(self.step(action)[2:4]) for action in last)

    def _replay_reset(self, record: dict[str, Any]) -> None:
        if record.get("emulator") is not None:
            atari.set_emulator_state(self.env, record["emulator"])
        if record["generator"] is not None:
            self.env.unwrapped.np_random.bit_generator.state = record["generator"]
        load_state_dicts(self._stateful, record.get("start_states", ()))
        for layer, values in zip(self._users, record.get("start_values", ()), strict=False):
            vars(layer).update(values)
        for layer, states in zip(self._users, record.get("start_generators", ()), strict=False):
            for name, generator in _own_generators(vars(layer)):
                if name in states:
                    write_generator(generator, name, states[name])
        self.allow_reset()
        self.reset(seed=record["seed"], **(decode_data(record["options"]) if record.get("options") else {}))

    def replay_with_former_settings(self, record: dict[str, Any]) -> list[str]:
        """In a worker: the settings that differ from the saved run's, if the replay needs the former ones."""
        if self._objects is None:
            return []
        with self._objects.former_settings() as lines:
            return lines if lines and self.replay(record).matches else []

    def has_generators(self) -> bool:
        return bool(self._objects and self._objects.has_generators_in_env)

    def allow_reset(self) -> None:
        """In the middle of an episode a Monitor may refuse one, and an Atari wrapper may take a step instead."""
        atari.end_game(self.env)
        for monitor in env_layers(self.env):
            if isinstance(monitor, Monitor) and not monitor.allow_early_resets:
                monitor.needs_reset = True

    def adopt(self, record: dict[str, Any]) -> None:
        """Go on recording an episode that is restored."""
        self._start = {key: record[key] for key in _OF_THE_START if key in record}
        starts = zip(self._users, record.get("start_values", ()), strict=False)
        self._start_values = [vars(layer) | values for layer, values in starts]
        self._start_generators = record.get("start_generators", [])
        self._actions, self._resets = list(record["actions"]), list(record.get("resets", ()))
        self._last = record["outcome"]["observation"], record["outcome"]["reward"]
        with suppress(LostError):
            self._options = decode_data(record["options"]) if record.get("options") else None
        if self._simulator and "simulator" in record:
            self._simulator.adopt(record["simulator"])
        self.set_tally(record.get("tally", [self._return, self._length]))

    def set_tally(self, tally: list[Any]) -> None:
        self._return, self._length = tally

    def _outcome(self) -> dict[str, Any]:
        observation, reward = self._last
        return {"observation": observation, "reward": float(reward), "generator": self._generator_state()}

    def _generator_state(self) -> dict[str, Any] | None:
        generator = self.env.unwrapped.np_random
        return dict(generator.bit_generator.state) if isinstance(generator, np.random.Generator) else None


def _is_for_replay(at_reset: Any, now: Any) -> bool:
    """A setting stays as the script builds it, so that the replay shows an edit."""
    return type(at_reset) in (bool, int, float) and (not same(at_reset, now) or looks_drawn(at_reset))


def _own_generators(attributes: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """Those that an env or a wrapper holds beside Gymnasium's, itself or in a space."""
    for name, value in attributes.items():
        kind = type(value)
        if kind in _GENERATORS and name != "_np_random":
            yield name, value
        elif kind.__module__.startswith("gymnasium.spaces.") and value._np_random is not None:
            yield name, value._np_random


def _same(a: Any, b: Any) -> bool:
    if isinstance(a, dict) and isinstance(b, dict):
        return a.keys() == b.keys() and all(_same(a[key], b[key]) for key in a)
    return bool(np.array_equal(a, b))
