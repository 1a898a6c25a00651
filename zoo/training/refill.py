"""Giving an off-policy agent that has lost its buffer something to learn from."""

from typing import Any

from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm

from zoo.notes import note

LEAST, MOST = 5_000, 50_000  # transitions; between them, a tenth of the agent's steps so far
_NOISE_STEPS = 16  # gSDE draws new noise this often


def refill(model: OffPolicyAlgorithm) -> None:
    """Play the loaded policy into the empty buffer. No counter, weight or statistic changes."""
    venv, buffer = model.env, model.replay_buffer
    assert venv is not None and buffer is not None
    wanted = min(max(model.num_timesteps // 10, LEAST), MOST, model.num_timesteps, model.buffer_size)
    if wanted == 0:
        return
    note(f"there is no saved buffer, so the loaded policy plays {wanted:,} steps to refill one before any update")
    normalize = model.get_vec_normalize_env()
    if normalize:
        normalize.training = False
    model._setup_learn(0, None, reset_num_timesteps=False)
    model.policy.set_training_mode(False)
    noise: Any = model.action_noise
    steps, can_sample = 0, not isinstance(buffer, HerReplayBuffer)
    while steps * venv.num_envs < wanted or not can_sample:
        if model.use_sde and steps % _NOISE_STEPS == 0:
            model.actor.reset_noise(venv.num_envs)  # type: ignore[operator]
        actions, stored_actions = model._sample_action(0, noise, venv.num_envs)
        observations: Any
        observations, rewards, dones, infos = venv.step(actions)
        model._store_transition(buffer, stored_actions, observations, rewards, dones, infos)
        if noise is not None and dones.any():
            noise.reset(**({"indices": dones.nonzero()[0]} if venv.num_envs > 1 else {}))
        steps, can_sample = steps + 1, can_sample or bool(dones.any())
    if normalize:
        normalize.training = True
