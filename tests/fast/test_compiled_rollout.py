"""Rollouts on the compiled envs and on EnvPool, many steps at a time."""

import math

import numpy as np
import pytest
import torch
from stable_baselines3 import A2C, PPO
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import VecNormalize

from tests.fast.toys import assert_close, state_of
from zoo.algorithms import ppo
from zoo.envs.vec.envpool import make_envpool
from zoo.envs.vec.finite_check import NotFiniteError, finite_checked
from zoo.fast.engine import use_engine
from zoo.fast.envs import make_native

SDE = {"use_sde": True, "sde_sample_freq": 7, "policy_kwargs": {"squash_output": True, "net_arch": [8]}}
CASES = [  # algorithm, env, number of envs, VecNormalize's arguments, the algorithm's
    (PPO, "Pendulum-v1", 4, {"clip_obs": 1.5}, {}),
    (PPO, "CartPole-v1", 1, None, {}),
    (ppo.PPO, "Acrobot-v1", 3, {"norm_obs": False}, {"reward_scale": 0.1, "shared_trunk": True}),
    (PPO, "MountainCarContinuous-v0", 18, {"training": False}, {}),
    (A2C, "MountainCar-v0", 16, {"norm_reward": False}, {}),
    (PPO, "Pendulum-v1", 2, {}, SDE),
    (PPO, "LunarLander-v3", 9, None, {}),
    (PPO, "Hopper-v4", 2, {}, {}),
]


class Every(BaseCallback):
    """Asks to see one step in `period`."""

    def __init__(self, period):
        super().__init__()
        self.period, self.seen = period, []

    def quiet_until(self):
        return (len(self.seen) + 1) * self.period

    def _on_step(self):
        if self.num_timesteps >= self.quiet_until():
            self.seen.append((self.num_timesteps, self.locals["n_steps"], self.locals["new_obs"]))
        return True


def make_model(algorithm, env_id, n_envs, normalize, arguments):
    if env_id.startswith(("LunarLander", "Hopper")):
        pytest.importorskip("envpool")
        env = make_envpool(env_id, n_envs, 0, {"max_episode_steps": 17}, threads=1)
    else:
        env = make_native(env_id, n_envs, {"max_episode_steps": 17})
    env = env if normalize is None else VecNormalize(env, **normalize)
    sizes = {"n_steps": 30} | ({} if algorithm is A2C else {"batch_size": 15 * n_envs, "n_epochs": 1})
    return algorithm("MlpPolicy", env, seed=1, device="cpu", **sizes, **arguments)


def run(case, engine, callback):
    model, episodes = make_model(*case), []

    def on_episode(rank, info):
        episodes.append([model.num_timesteps, rank, info["episode"]["r"], info["episode"]["l"]])

    with use_engine(model, engine, 1), finite_checked(model, on_episode):
        model.learn(90 * model.n_envs, callback)
    left = {"torch": torch.rand(3).numpy(), "starts": model._last_episode_starts, "episodes": np.array(episodes)}
    left["logged"] = np.array([episode["r"] for episode in model.ep_info_buffer])
    if normalize := model.get_vec_normalize_env():
        left |= {name: getattr(normalize, name) for name in ("returns", "old_obs", "old_reward")}
    return state_of(model) | left


@pytest.mark.parametrize("case", CASES)
def test_it_is_sb3s_rollout_wherever_a_callback_cuts_it(case, monkeypatch):
    monkeypatch.setattr("zoo.fast.compiled_rollout._MOST_SAMPLES", 150)
    n_envs, sometimes, always = case[2], Every(11 * case[2] + 1), Every(1)
    whole = run(case, "fast", None)
    assert len(whole["episodes"]) >= 5 * n_envs
    np.testing.assert_equal(run(case, "fast", sometimes), whole)
    np.testing.assert_equal(run(case, "fast", always), whole)
    assert sometimes.n_calls == len(sometimes.seen) == 90 * n_envs // sometimes.period
    due = [math.ceil(count * sometimes.period / n_envs) - 1 for count in range(1, sometimes.n_calls + 1)]
    np.testing.assert_equal(sometimes.seen, [always.seen[step] for step in due])
    assert_close(whole, run(case, "sb3", None), 2e-3)


@pytest.mark.parametrize("case", [CASES[0], CASES[-1]])
def test_a_nan_is_reported_before_it_reaches_the_statistics(case):
    model = make_model(*case)
    model.policy.action_net.bias.data[:] = math.nan
    with (
        use_engine(model, "fast"),
        finite_checked(model, print),
        pytest.raises(NotFiniteError, match="action of env 0"),
    ):
        model.learn(1)
    assert np.isfinite(model.env.obs_rms.mean).all()
