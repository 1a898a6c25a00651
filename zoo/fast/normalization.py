"""VecNormalize's arithmetic in compiled form. The statistics stay in the VecNormalize object."""

from collections.abc import Callable
from typing import Any

import numpy as np
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.vec_env import VecEnv, VecNormalize

from zoo.fast.features import Features, apply
from zoo.fast.kernels.rollouts import COUNT, EPSILON, LIMIT, MEAN, VARIANCE, normalize, update_moments
from zoo.fast.native.plan import Lane, Plan

_UNCHANGED = np.array([1, 0, 1, 0, np.inf])[:, None]  # moments that normalise nothing


def _read(moments: np.ndarray, running: RunningMeanStd, epsilon: float, limit: float) -> None:
    moments[COUNT], moments[EPSILON], moments[LIMIT] = running.count, epsilon, limit
    moments[MEAN], moments[VARIANCE] = running.mean.ravel(), running.var.ravel()


def _write(running: RunningMeanStd, moments: np.ndarray) -> None:
    shape = running.mean.shape
    running.count = float(moments[COUNT, 0])
    running.mean, running.var = moments[MEAN].reshape(shape).copy()[()], moments[VARIANCE].reshape(shape).copy()[()]


class Normalizer:
    """Turns `raw_observations` and `raw_rewards` into `observations` and `rewards` by the env's statistics."""

    def __init__(self, env: VecNormalize | None, features: Features, n_observations: int, n_rewards: int) -> None:
        self.env, self.features = env, features
        self.observations = np.zeros((n_observations, features.size), np.float32)
        self.rewards = np.zeros((n_rewards, 1), np.float32)
        self.raw_observations = self.observations.astype(np.float64) if env else self.observations
        self.raw_rewards = self.rewards.astype(np.float64) if env else self.rewards
        self.observation_moments, self.return_moments = np.zeros((5, features.size)), np.zeros((5, 1))
        self._reward_moments = np.zeros((5, 1))
        lane = Lane()
        if env:
            lane.call(normalize, self.observations, self.raw_observations, self.observation_moments)
            lane.call(normalize, self.rewards, self.raw_rewards, self._reward_moments)
        self._normalize = Plan([lane])

    def running(self) -> dict[str | None, RunningMeanStd]:
        """The statistics of each part of an observation that is normalised."""
        env: Any = self.env
        if not env.norm_obs:
            return {}
        return env.obs_rms if isinstance(env.obs_rms, dict) else {None: env.obs_rms}

    def read_statistics(self) -> None:
        assert self.env is not None
        self.observation_moments[:] = _UNCHANGED
        for key, running in self.running().items():
            _read(self.observation_moments[:, self.features.columns[key]], running, self.env.epsilon, self.env.clip_obs)
        _read(self.return_moments, self.env.ret_rms, self.env.epsilon, self.env.clip_reward)

    def normalize(self) -> None:
        """By the statistics last read."""
        assert self.env is not None
        self._reward_moments[:] = self.return_moments if self.env.norm_reward else _UNCHANGED
        self._reward_moments[MEAN] = 0  # rewards are scaled, not centred
        self._normalize()


class _NormalizedStep(Normalizer):
    """`VecNormalize.step`."""

    env: VecNormalize

    def __init__(self, env: VecNormalize) -> None:
        super().__init__(env, Features(env.observation_space), env.num_envs, env.num_envs)
        self._returns = np.zeros((env.num_envs, 1))
        lane = Lane()
        lane.call(update_moments, self.observation_moments, self.raw_observations)
        lane.call(update_moments, self.return_moments, self._returns)
        self._update = Plan([lane])

    def __call__(self, actions: np.ndarray) -> Any:
        env = self.env
        env.venv.step_async(actions)
        raw: Any
        raw, rewards, dones, infos = env.venv.step_wait()
        env.old_obs, env.old_reward = raw, rewards
        self.features.write(self.raw_observations, raw)
        self.raw_rewards[:, 0] = rewards
        self.read_statistics()
        running = self.running()
        if env.training:
            self._returns[:, 0] = env.returns = env.returns * env.gamma + rewards
            self._update()
            for key, statistics in running.items():
                _write(statistics, self.observation_moments[:, self.features.columns[key]])
            _write(env.ret_rms, self.return_moments)
        self.normalize()
        observations = self._as_observations(raw, running)
        for index in dones.nonzero()[0]:
            if "terminal_observation" in infos[index]:
                infos[index]["terminal_observation"] = env.normalize_obs(infos[index]["terminal_observation"])
            env.returns[index] = 0
        return observations, self.rewards[:, 0].copy(), dones, infos

    def _as_observations(self, raw: Any, running: dict[str | None, RunningMeanStd]) -> Any:
        if None in running:
            return self.observations.reshape(raw.shape).copy()
        observations = apply(np.copy, raw)
        for key in running:
            observations[key] = self.observations[:, self.features.columns[key]].reshape(raw[key].shape).copy()
        return observations


def stepper(env: VecEnv) -> Callable[[np.ndarray], Any]:
    """The quickest function that does what `env.step` does."""
    return _NormalizedStep(env) if type(env) is VecNormalize else env.step
