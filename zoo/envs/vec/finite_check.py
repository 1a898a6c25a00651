"""Watching the envs during a run: timing them, reporting finished episodes, and stopping at a NaN."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.vec_env import VecEnv, VecFrameStack, VecMonitor, VecNormalize
from stable_baselines3.common.vec_env.base_vec_env import VecEnvObs, VecEnvStepReturn

from zoo.envs.layers import base_of, find_wrapper, vec_layers
from zoo.patching import late_bound, patched

OnEpisode = Callable[[int, dict[str, Any]], None]

# The byte of each number with its sign and the top of its exponent, whose bits are all set in a NaN or an infinity.
_TOP_BYTES = {np.dtype("<f4"): slice(3, None, 4), np.dtype("<f8"): slice(7, None, 8)}
_FEW = 512  # numbers, up to which looking at their bytes is quicker than any call of NumPy's


class NotFiniteError(Exception):
    """A NaN or an infinity in `what`, such as "reward". `rank` is that of the env, if it was in an env's step."""

    def __init__(self, what: str, rank: int | None = None) -> None:
        super().__init__(f"the {what}" if rank is None else f"the {what} of env {rank}")
        self.what, self.rank = what, rank


def _methods(venv: VecEnv, *names: str) -> list[Callable[..., Any]]:
    return [late_bound(venv, name, vars(venv)) for name in names]


class StepMonitor:
    """Times the steps of a VecEnv, and reports the episodes that they finish."""

    def __init__(self, venv: VecEnv, on_episode: OnEpisode) -> None:
        self._step_async, self._step_wait = _methods(venv, "step_async", "step_wait")
        self.seconds = 0.0  # spent in the simulators
        self.on_episode = on_episode
        self.latest: VecEnvStepReturn | None = None
        self._started = 0.0

    def step_async(self, actions: np.ndarray) -> None:
        self._started = time.perf_counter()
        self._step_async(actions)

    def step_wait(self) -> VecEnvStepReturn:
        result = self.latest = _, _, dones, infos = self._step_wait()
        self.seconds += time.perf_counter() - self._started
        for rank in dones.nonzero()[0].tolist():
            if "episode" in infos[rank]:
                self.on_episode(rank, infos[rank])
        return result


class _FiniteCheck:
    """Checks what passes between a model and its env, above every wrapper that might clean it.

    It lies below an outer VecFrameStack, which only copies, and an outer VecNormalize, whose statistics would spread
    one bad value over every env and every later step.
    """

    def __init__(self, model: BaseAlgorithm, venv: VecEnv, monitor: StepMonitor) -> None:
        layers = vec_layers(venv)
        self.layer = next(layer for layer in layers if type(layer) not in (VecNormalize, VecFrameStack))
        self._above = layers[: layers.index(self.layer)]
        self._normalize = find_wrapper(venv, VecNormalize)
        self._model, self._monitor = model, monitor
        self._reset, self._step, self._step_async, self._step_wait = _methods(
            self.layer, "reset", "step", "step_async", "step_wait"
        )
        self.postponed = ExitStack()

    def patches(self) -> dict[str, Callable[..., Any]]:
        """A wrapper steps the layer below it in two calls, and a model in one."""
        steps = {"step_async": self.step_async, "step_wait": self.step_wait} if self._above else {"step": self.step}
        return {"reset": self.reset, **steps}  # type: ignore[dict-item]

    def reset(self) -> VecEnvObs:
        observations = self._reset()
        self._require(observations, "observation")
        return observations

    def step_async(self, actions: np.ndarray) -> None:
        require_finite(actions, "action")
        self._step_async(actions)

    def step_wait(self) -> VecEnvStepReturn:
        self._check(result := self._step_wait())
        return result

    def step(self, actions: np.ndarray) -> VecEnvStepReturn:
        require_finite(actions, "action")
        result = self._step(actions)
        try:
            self._check(result)
        except NotFiniteError:
            if self._normalize or not isinstance(self._model, OnPolicyAlgorithm | OffPolicyAlgorithm):
                raise
            self._check_after_callbacks(result)
        return result

    def _check_after_callbacks(self, result: VecEnvStepReturn) -> None:
        """They may still mend the step in place. SB3's loops then call `_update_info_buffer`, and store the step."""
        model = self._model

        def check_again(*args: Any, **kwargs: Any) -> None:
            self.postponed.close()
            try:
                self._check(result)
            except NotFiniteError:
                model.num_timesteps -= model.n_envs  # as for any other step that is refused
                raise
            model._update_info_buffer(*args, **kwargs)

        self.postponed.close()
        self.postponed.enter_context(patched(model, _update_info_buffer=check_again))

    def _check(self, result: VecEnvStepReturn) -> None:
        observations, rewards, dones, infos = result
        if not (_is_surely_finite(observations) and _is_surely_finite(rewards)):
            self._require(observations, "observation", place=0)
            self._require(rewards, "reward", place=1)
        for rank in dones.nonzero()[0].tolist():
            last = infos[rank].get("terminal_observation")
            # An on-policy model looks at it only to make up for a time limit.
            if last is not None and (
                infos[rank].get("TimeLimit.truncated") or isinstance(self._model, OffPolicyAlgorithm)
            ):
                self._require(last, "final observation", rank)

    def _require(self, values: Any, what: str, rank: int | None = None, place: int | None = None) -> None:
        """`place` is that of the values in a step's result."""
        try:
            require_finite(values, what, rank)
        except NotFiniteError:
            normalize, latest = self._normalize, self._monitor.latest
            if normalize is None:
                raise
            if normalize not in self._above:
                if latest and place is not None:  # name the env from which the statistics have spread it
                    require_finite(latest[place], what)
                raise
            if normalize.training and rank is None:
                raise
            if normalize is self._above[-1]:  # it clips an infinity, and its statistics don't see this one
                values = normalize.normalize_reward(values) if what == "reward" else normalize.normalize_obs(values)
                require_finite(values, what, rank)
            elif not (normalize.norm_reward if what == "reward" else normalize.norm_obs):
                raise


@contextmanager
def finite_checked(model: BaseAlgorithm, on_episode: OnEpisode) -> Iterator[StepMonitor]:
    """Inside the block, a NaN or an infinity on its way into or out of the model raises `NotFiniteError`.

    Steps are timed right above the simulators, or above the VecMonitor that reports their episodes.
    """
    assert model.env is not None
    monitored = find_wrapper(model.env, VecMonitor) or base_of(model.env)
    monitor = StepMonitor(monitored, on_episode)
    with patched(monitored, step_async=monitor.step_async, step_wait=monitor.step_wait, step_monitor=monitor):
        check = _FiniteCheck(model, model.env, monitor)
        with patched(check.layer, **check.patches()), check.postponed:
            yield monitor


def monitor_on(venv: VecEnv) -> StepMonitor | None:
    """The one that `finite_checked` has put on this VecEnv, for code that steps its simulators by other means."""
    return vars(venv).get("step_monitor")


def _is_surely_finite(values: Any) -> bool:
    """A screen that is quick enough for every step. It may also doubt a huge number."""
    if isinstance(values, dict):
        return all(map(_is_surely_finite, values.values()))
    if type(values) is not np.ndarray:
        return False
    top_bytes = _TOP_BYTES.get(values.dtype)
    if top_bytes and values.size <= _FEW:
        exponents = values.tobytes()[top_bytes]
        return 0x7F not in exponents and 0xFF not in exponents
    return values.dtype.kind != "f" or math.isfinite(np.vdot(values, values))


def require_finite(values: Any, what: str, rank: int | None = None) -> None:
    """`values` are those of the env with this `rank`, or have a row for each env."""
    if _is_surely_finite(values):
        return
    if isinstance(values, dict):
        for key, part in values.items():
            require_finite(part, f"{what} {key!r}", rank)
    elif (values := np.atleast_1d(values)).dtype.kind == "f" and len(bad := np.argwhere(~np.isfinite(values))):
        raise NotFiniteError(what, int(bad[0][0]) if rank is None else rank)
