import pickle

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3 import PPO

import zoo
from zoo.envs.families.table import shortcuts
from zoo.patching import patch_for_life

pytest.importorskip("gymnasium_robotics")


def play(env, seed, dtype):
    """Two short episodes of noisy steering into the block, with actions past the bounds."""
    rng, seen = np.random.default_rng(seed), []
    for episode in range(2):
        observation, info = env.reset(seed=None if episode else seed)
        seen.append((observation, info))
        for _ in range(15):
            towards = observation["achieved_goal"] - observation["observation"][:3]
            result = env.step((np.append(10 * towards, 0) + rng.normal(0, 0.6, 4)).astype(dtype))
            observation = result[0]
            seen.append(result)
    return seen


@pytest.mark.parametrize(("reward", "dtype"), [("", np.float32), ("Dense", np.float64)])
@pytest.mark.parametrize("task", ["Reach", "Push", "Slide", "PickAndPlace"])
def test_every_bit_is_the_stock_envs(task, reward, dtype):
    env = gym.make(f"Fetch{task}{reward}-v4")
    expected = play(env, 1, dtype)
    assert shortcuts(env)
    patch_for_life(env.unwrapped, **shortcuts(env))
    for ours, stock in zip(play(env, 1, dtype), expected, strict=True):
        assert pickle.dumps(ours) == pickle.dumps(stock)
    assert np.linalg.norm(expected[15][0]["achieved_goal"] - expected[0][0]["achieved_goal"]) > 0.005


def test_code_that_we_have_not_checked_is_left_alone(monkeypatch):
    env = gym.make("FetchReach-v4").unwrapped
    stock = type(env)
    assert not shortcuts(gym.make("CartPole-v1"))
    with monkeypatch.context() as patch:
        patch.setattr(env, "__class__", type("Mine", (stock,), {}))
        assert not shortcuts(env)
    for owner, name in ((stock, "generate_mujoco_observations"), (env._utils, "get_site_xvelp"), (env, "_get_obs")):
        with monkeypatch.context() as patch:
            patch.setattr(owner, name, lambda *_: None)
            assert not shortcuts(env)


def test_a_live_env_gets_its_own_methods_back(tmp_path):
    env, seen = gym.make("FetchReach-v4"), []

    def look(_locals, _globals):
        seen.append("_get_obs" in vars(env.unwrapped))
        return True

    zoo.learn(PPO("MultiInputPolicy", env, n_steps=2, batch_size=2), 2, look, folder=tmp_path, engine="sb3")
    assert seen == [True, True]
    assert not vars(env.unwrapped).keys() & {"_get_obs", "__getstate__"}
