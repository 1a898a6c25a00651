"""Many steps of an on-policy rollout in one native call: acting, the compiled envs, and VecNormalize.

The kernels are those of single steps, in the same order, so it makes no difference where a callback cuts a rollout.
"""

import time
from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecNormalize

from zoo.envs.finite_check import check_on, require_finite
from zoo.envs.native import NativeVecEnv
from zoo.fast.actor_critic import Acting
from zoo.fast.kernels import rollouts
from zoo.fast.kernels.envs import ENDING
from zoo.fast.native.plan import Lane, Plan, single
from zoo.fast.normalization import Normalizer, empty_moments, is_stock


def runs_compiled(env: Any) -> bool:
    return type(env.venv if is_stock(env, VecNormalize) else env) is NativeVecEnv


class CompiledRollout:
    def __init__(self, model: Any, env: Any, acting: Acting, value: Callable[[np.ndarray], np.float32]) -> None:
        self._model, self._acting, self._value = model, acting, value
        self._envs: NativeVecEnv = env.unwrapped
        self._normalizer = Normalizer(env) if isinstance(env, VecNormalize) else None
        self._returns = np.zeros(env.num_envs)  # VecNormalize's
        self._counter = np.zeros(2, np.int64)
        self._recorded_for: Any = None
        self._final = np.zeros_like(self._envs.observations[:1])  # an episode's last observation
        self._final_moments, self._normalized_final = empty_moments(self._final.size), self._final.astype(np.float32)
        self._normalize_final = Plan(
            single(rollouts.normalize, self._normalized_final, self._final, self._final_moments)
        )

    def _record(self, size: int, gamma: float, training: bool) -> None:
        acting, envs, normalizer, counter = self._acting, self._envs, self._normalizer, self._counter
        before, between, after = Lane(), Lane(), Lane()

        def kept(lane: Lane, array: np.ndarray) -> np.ndarray:
            """A table that gets the array's contents at each step."""
            table = np.zeros((size, *array.shape), array.dtype)
            rows, row = table.reshape(size, -1), array.reshape(-1)
            lane.call(rollouts.write_row, rows.view(np.float32), row.view(np.float32), counter)
            return table

        self._noise = np.zeros((size, len(acting.noise)), np.float32)
        before.call(rollouts.read_row, acting.noise, self._noise, counter)
        space, squashed = envs.action_space, self._model.policy.squash_output
        bounds = (space.low.item(), space.high.item()) if isinstance(space, spaces.Box) else (-np.inf, np.inf)
        between.call(rollouts.bound_actions, envs.actions, acting.actions.reshape(-1), *bounds, squashed)
        self._taken = {
            "observations": kept(before, acting.observations),
            "actions": kept(between, acting.actions),
            "values": kept(between, acting.estimates),
            "log_probs": kept(between, acting.log_probs),
        }

        moments, return_moments = empty_moments(envs.observations.shape[1]), empty_moments(1)
        if normalizer:
            moments, return_moments = normalizer.observations, normalizer.returns
        if training:
            after.call(rollouts.discount, self._returns, envs.rewards, gamma)
            after.call(rollouts.update_moments, moments, envs.observations)
            after.call(rollouts.update_moments, return_moments, self._returns[:, None])
        rewards = np.zeros(envs.num_envs, np.float32)
        after.call(rollouts.normalize, acting.observations, envs.observations, moments)
        after.call(rollouts.normalize, rewards[:, None], envs.rewards[:, None], return_moments)
        after.call(rollouts.clear_ended, self._returns, envs.ends)
        self._rewards, self._ends, self._moments = (kept(after, each) for each in (rewards, envs.ends, moments))
        stages = ([before], acting.actor_stage, acting.critic_stage, [between], envs.stage, [after])
        self._plan = Plan(*stages, counter=counter)

    def run(self, buffer: Any, steps: int, reward_scale: float) -> None:
        """Add some steps to the buffer, and bring the model and VecNormalize up to date."""
        model, acting, envs, normalizer = self._model, self._acting, self._envs, self._normalizer
        settings = (
            buffer.buffer_size,
            *((normalizer.env.gamma, normalizer.env.training) if normalizer else (0, False)),
        )
        if settings != self._recorded_for:
            self._record(*settings)
            self._recorded_for = settings
        if normalizer:
            normalizer.read()
            self._returns[:] = normalizer.env.returns
        acting.attach()
        acting.observations[:] = model._last_obs
        self._noise[:steps] = acting.draw(steps)
        self._counter[:] = 0, steps
        began = time.perf_counter()
        self._plan()
        if check := check_on(envs):
            check.seconds += time.perf_counter() - began
            require_finite(self._taken["actions"][:steps].swapaxes(0, 1), "action")
            require_finite(envs.observations, "observation")
            require_finite(self._rewards[:steps].T, "reward")

        rows, dones = slice(buffer.pos, buffer.pos + steps), self._ends[:steps, :, ENDING].astype(bool)
        for name, table in self._taken.items():
            getattr(buffer, name)[rows] = table[:steps]
        buffer.rewards[rows] = self._rewards[:steps] * reward_scale
        buffer.episode_starts[rows] = np.concatenate([model._last_episode_starts[None], dones[:-1]])
        self._finish_episodes(buffer.rewards[rows], dones, check and check.on_episode)
        buffer.pos, buffer.full = rows.stop, rows.stop == buffer.buffer_size
        model._last_obs, model._last_episode_starts = acting.observations.copy(), dones[-1].copy()
        if normalizer:
            env = normalizer.env
            env.old_obs, env.old_reward = envs.observations.astype(np.float32), envs.rewards.astype(np.float32)
            env.returns = self._returns.copy()
            if env.training:
                normalizer.write()

    def _finish_episodes(self, rewards: np.ndarray, dones: np.ndarray, on_episode: Any) -> None:
        """Log each, at the step at which it ended, and make up for what a time limit has cut off."""
        model, start, n_envs = self._model, self._model.num_timesteps, self._envs.num_envs
        for step, index in np.argwhere(dones).tolist():
            info = self._envs.final_info(self._ends[step, index])
            model.num_timesteps = start + step * n_envs
            if on_episode:
                on_episode(index, info)
            model.ep_info_buffer.append(info["episode"])
            if info["TimeLimit.truncated"]:
                self._final[:] = info["terminal_observation"]
                self._final_moments[:] = self._moments[step]
                self._normalize_final()
                rewards[step, index] += model.gamma * self._value(self._normalized_final)
        model.num_timesteps = start + len(dones) * n_envs
