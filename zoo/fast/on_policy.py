"""What the on-policy algorithms share: the loop that fills the rollout buffer."""

from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import VecEnv

from zoo.agents.ppo import PPO
from zoo.fast.actor_critic import Acting, ActorCritic
from zoo.fast.features import apply
from zoo.fast.kernels.rollouts import estimate_advantages
from zoo.fast.native.plan import Plan, WorkerThread, single
from zoo.fast.normalization import stepper


class OnPolicy:
    def __init__(self, model: Any, policy: ActorCritic, worker: WorkerThread | None) -> None:
        self.model, self._policy, self._worker = model, policy, worker
        self._acting = Acting(policy, model.n_envs, worker)
        self._acting_once = Acting(policy, 1, None)

    def _option(self, name: str, stock: Any) -> Any:
        return getattr(self.model, name) if isinstance(self.model, PPO) else stock

    def collect_rollouts(
        self, env: VecEnv, callback: BaseCallback, rollout_buffer: RolloutBuffer, n_rollout_steps: int
    ) -> bool:
        model, buffer, space = self.model, rollout_buffer, self.model.action_space
        model.policy.set_training_mode(False)
        buffer.reset()
        callback.on_rollout_start()
        step_env, reward_scale = stepper(env), self._option("reward_scale", 1)
        visible = {"self": model, "env": env, "callback": callback, "rollout_buffer": buffer}
        visible["n_rollout_steps"] = n_rollout_steps
        for n_steps in range(n_rollout_steps):
            actions, values, log_probs = self._acting.act(model._last_obs)
            if isinstance(space, spaces.Box):
                actions = actions.reshape(-1, *space.shape)
                clipped_actions = np.minimum(np.maximum(actions, space.low), space.high)
            else:
                clipped_actions = actions = actions[:, 0].astype(np.int64)
            new_obs, rewards, dones, infos = step_env(clipped_actions)
            if reward_scale != 1:
                rewards = rewards * reward_scale
            model.num_timesteps += env.num_envs

            visible.update(  # what SB3's loop shows to callbacks
                n_steps=n_steps,
                obs_tensor=apply(torch.from_numpy, model._last_obs),
                actions=actions,
                clipped_actions=clipped_actions,
                values=torch.from_numpy(values[:, None]),
                log_probs=torch.from_numpy(log_probs),
                new_obs=new_obs,
                rewards=rewards,
                dones=dones,
                infos=infos,
            )
            callback.update_locals(visible)
            if not callback.on_step():
                return False

            model._update_info_buffer(infos, dones)
            for index in dones.nonzero()[0]:
                last = infos[index].get("terminal_observation")
                if last is not None and infos[index].get("TimeLimit.truncated", False):
                    rewards[index] += model.gamma * self._acting_once.values(last)[0]
            _add(buffer, model._last_obs, actions, rewards, model._last_episode_starts, values, log_probs)
            model._last_obs, model._last_episode_starts = new_obs, dones

        values = self._acting.values(new_obs)
        tables = (buffer.advantages, buffer.rewards, buffer.values, buffer.episode_starts)
        Plan(single(estimate_advantages, *tables, values, dones.astype(np.float32), buffer.gamma, buffer.gae_lambda))()
        buffer.returns = buffer.advantages + buffer.values
        callback.update_locals(visible | {"n_steps": n_rollout_steps, "values": torch.from_numpy(values[:, None])})
        callback.on_rollout_end()
        return True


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
