"""What the on-policy algorithms share: the loop that fills the rollout buffer."""

import math
import operator
from collections.abc import Callable
from itertools import repeat
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.callbacks import BaseCallback, ConvertCallback
from stable_baselines3.common.vec_env import VecEnv

from zoo.algorithms.ppo import PPO
from zoo.fast.actor_critic import Acting, ActorCritic
from zoo.fast.compiled_rollout import CompiledRollout, runs_compiled
from zoo.fast.features import apply
from zoo.fast.kernels.rollouts import estimate_advantages
from zoo.fast.native.plan import Plan, WorkerThread, single
from zoo.fast.normalization import stepper


def quiet_until(callback: Any) -> Callable[[], float]:
    """A function that gives the `num_timesteps` before which a callback needs to see no step."""
    if type(callback) is ConvertCallback and callback.callback is None:  # SB3's stand-in for no callback
        return lambda: math.inf
    return getattr(callback, "quiet_until", lambda: 0)


class OnPolicy:
    def __init__(self, model: Any, policy: ActorCritic, worker: WorkerThread | None) -> None:
        self.model, self._policy, self._worker = model, policy, worker
        self._acting, self._acting_once = Acting(policy, model.n_envs, worker), Acting(policy, 1, None)
        self._maskable = hasattr(model.rollout_buffer, "action_masks")
        self._noise_source: Any = None
        self._env: VecEnv | None = None
        self._advantages: _Advantages | None = None

    def _option(self, name: str, stock: Any) -> Any:
        return getattr(self.model, name) if isinstance(self.model, PPO) else stock

    def collect_rollouts(
        self,
        env: VecEnv,
        callback: BaseCallback,
        rollout_buffer: RolloutBuffer,
        n_rollout_steps: int,
        use_masking: bool = True,
    ) -> bool:
        model, buffer = self.model, rollout_buffer
        if model.policy.training:
            model.policy.set_training_mode(False)
        buffer.reset()
        masked = self._maskable and use_masking
        if masked and not env.has_attr("action_masks"):
            raise ValueError("Environment does not support action masking. Consider using ActionMasker wrapper")
        if model.use_sde:
            self._reset_noise()
        callback.on_rollout_start()
        if env is not self._env:
            self._env, self._step_env = env, stepper(env)
            compiled = runs_compiled(env) and not self._maskable
            self._compiled = CompiledRollout(model, env, self._policy, self._worker) if compiled else None

        visible = {"self": model, "env": env, "callback": callback, "rollout_buffer": buffer}
        visible["n_rollout_steps"] = n_rollout_steps
        if self._maskable:
            visible["use_masking"] = use_masking
        quiet, reward_scale, step = quiet_until(callback), self._option("reward_scale", 1), 0
        while step < n_rollout_steps:
            noise_period = model.sde_sample_freq if model.use_sde else 0
            if noise_period > 0 and step % noise_period == 0:
                self._reset_noise()
            if self._compiled:
                end = step - step % noise_period + noise_period if noise_period > 0 else n_rollout_steps
                unseen = (quiet() - model.num_timesteps) / env.num_envs
                steps = math.ceil(min(unseen, min(end, n_rollout_steps) - step + 1)) - 1
                if steps > 0:
                    self._compiled.run(buffer, steps, reward_scale)
                    step = buffer.pos
                    continue
            visible["n_steps"] = step
            if not self._step(env, callback, buffer, visible, quiet, masked, reward_scale):
                return False
            step += 1

        values = self._acting.values(model._last_obs)
        if self._advantages is None or not self._advantages.fit(buffer):
            self._advantages = _Advantages(buffer)
        self._advantages.estimate(buffer, values, model._last_episode_starts)
        if not self._maskable:
            visible.update(n_steps=step, new_obs=model._last_obs, dones=model._last_episode_starts)
            callback.update_locals(visible | {"values": torch.from_numpy(values[:, None])})
        callback.on_rollout_end()
        return True

    def _step(
        self,
        env: VecEnv,
        callback: BaseCallback,
        buffer: Any,
        visible: dict[str, Any],
        quiet: Callable[[], float],
        masked: bool,
        reward_scale: float,
    ) -> bool:
        """A step in Python. Return False if the callback ends the run."""
        model = self.model
        masks = np.array(env.env_method("action_masks")) if masked else None
        actions, values, log_probs = self._acting.act(model._last_obs, masks)
        actions, clipped_actions = self._for_env(actions)
        new_obs, rewards, dones, infos = self._step_env(clipped_actions)
        if reward_scale != 1:
            rewards = rewards * reward_scale
        model.num_timesteps += env.num_envs

        if model.num_timesteps >= quiet():
            visible.update(  # what SB3's loop shows to callbacks
                obs_tensor=apply(torch.from_numpy, model._last_obs),
                actions=actions,
                values=torch.from_numpy(values[:, None]),
                log_probs=torch.from_numpy(log_probs),
                new_obs=new_obs,
                rewards=rewards,
                dones=dones,
                infos=infos,
            )
            if self._maskable:
                visible["action_masks"] = masks
            else:
                visible["clipped_actions"] = clipped_actions
            callback.update_locals(visible)
            if not callback.on_step():
                return False

        ended = dones.nonzero()[0].tolist()
        if ended or any(map(operator.contains, infos, repeat("episode"))):
            model._update_info_buffer(infos, dones)
        for index in ended:
            last = infos[index].get("terminal_observation")
            if last is not None and infos[index].get("TimeLimit.truncated", False):
                rewards[index] += model.gamma * self._acting_once.values(last)[0]
        if masks is not None:
            buffer.action_masks[buffer.pos] = masks.reshape(buffer.n_envs, -1)
        _add(buffer, model._last_obs, actions, rewards, model._last_episode_starts, values, log_probs)
        model._last_obs, model._last_episode_starts = new_obs, dones
        return True

    def _reset_noise(self) -> None:
        """gSDE's `reset_noise`. Most of its time goes on making the distribution, which seldom changes."""
        policy, n_envs = self.model.policy, self.model.n_envs
        noise, log_std = policy.action_dist, policy.log_std.detach().numpy().tobytes()
        if self._noise_source == (getattr(noise, "weights_dist", None), log_std):
            noise.exploration_mat = noise.weights_dist.rsample()
            noise.exploration_matrices = noise.weights_dist.rsample((n_envs,))
        else:
            with torch.no_grad():
                policy.reset_noise(n_envs)
            self._noise_source = (noise.weights_dist, log_std)

    def _for_env(self, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The sampled actions as SB3's policy returns them, and as the envs get them."""
        policy, space = self.model.policy, self.model.action_space
        actions = actions.reshape(-1, *space.shape)
        if isinstance(space, spaces.Box):
            if policy.squash_output:
                return actions, policy.unscale_action(actions)
            return actions, np.minimum(np.maximum(actions, space.low), space.high)
        if self._maskable or not isinstance(space, spaces.MultiBinary):
            actions = actions.astype(np.int64)
        return actions, actions


def _add(buffer: Any, observations: Any, actions: np.ndarray, *columns: np.ndarray) -> None:
    """`RolloutBuffer.add`, without its copies."""
    row = buffer.pos
    if isinstance(observations, dict):
        for key, table in buffer.observations.items():
            table[row] = observations[key].reshape(table.shape[1:])
    else:
        buffer.observations[row] = observations.reshape(buffer.observations.shape[1:])
    buffer.actions[row] = actions.reshape(buffer.n_envs, -1)
    buffer.rewards[row], buffer.episode_starts[row], buffer.values[row], buffer.log_probs[row] = columns
    buffer.pos += 1
    buffer.full = buffer.pos == buffer.buffer_size


class _Advantages:
    """`RolloutBuffer.compute_returns_and_advantage`. It works on copies, since a buffer's arrays are new each time."""

    def __init__(self, buffer: RolloutBuffer) -> None:
        self._settings = (buffer.rewards.shape, buffer.gamma, buffer.gae_lambda)
        self._tables = np.zeros((4, *buffer.rewards.shape), np.float32)
        self._last = np.zeros((2, buffer.n_envs), np.float32)
        arguments: list[Any] = [*self._tables, *self._last, buffer.gamma, buffer.gae_lambda]
        self._plan = Plan(single(estimate_advantages, *arguments))

    def fit(self, buffer: RolloutBuffer) -> bool:
        return self._settings == (buffer.rewards.shape, buffer.gamma, buffer.gae_lambda)

    def estimate(self, buffer: RolloutBuffer, last_values: np.ndarray, dones: np.ndarray) -> None:
        tables = self._tables
        tables[1], tables[2], tables[3] = buffer.rewards, buffer.values, buffer.episode_starts
        self._last[0], self._last[1] = last_values, dones
        self._plan()
        buffer.advantages[:] = tables[0]
        buffer.returns = buffer.advantages + buffer.values
