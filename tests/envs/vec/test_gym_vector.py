import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from stable_baselines3 import PPO
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv

from zoo.envs.vec.gym_vector import GymVecEnv
from zoo.errors import ZooError


def short_episodes():
    env = gym.make("CartPole-v1", max_episode_steps=14)
    space = spaces.Dict(a=env.observation_space, b=env.observation_space)
    return gym.wrappers.TransformObservation(env, lambda seen: {"a": seen, "b": -seen}, space)


def play(venv, steps=60):
    venv.seed(3)
    actions = np.random.default_rng(0).choice(2, (steps, venv.num_envs), p=[0.75, 0.25])
    results = [venv.reset(), *map(venv.step, actions)]
    for *_, infos in results[1:]:
        for info in infos:
            info.get("episode", {}).pop("t", None)
    return results


@pytest.mark.parametrize("mode", AutoresetMode)
def test_every_autoreset_mode_gives_what_dummy_vec_env_gives(mode):
    ours = play(GymVecEnv(SyncVectorEnv([short_episodes] * 3, copy=False, autoreset_mode=mode)))
    theirs = play(DummyVecEnv([lambda: Monitor(short_episodes())] * 3))
    endings = {info["TimeLimit.truncated"] for step in theirs[1:] for info in step[3] if "episode" in info}
    assert endings == {True, False}
    np.testing.assert_equal(ours, theirs)


def test_an_env_that_resets_only_in_the_next_step_gets_one_more_without_reward(capsys):
    venv = GymVecEnv(gym.make_vec("CartPole-v1", 3, "vector_entry_point", max_episode_steps=14))
    assert "one more step" in capsys.readouterr().err
    last, *steps = play(venv)
    lengths, endings = np.zeros(3), set()
    for observations, rewards, dones, infos in steps:
        assert np.array_equal(rewards, ~dones)
        assert ["episode" in info for info in infos] == dones.tolist()
        for index in dones.nonzero()[0]:
            assert infos[index]["episode"] == {"r": lengths[index], "l": lengths[index]}
            assert np.array_equal(infos[index]["terminal_observation"], last[index])
            assert infos[index]["TimeLimit.truncated"] == (abs(last[index, 2]) <= np.radians(12))
            assert np.abs(observations[index]).max() <= 0.05
            endings.add(infos[index]["TimeLimit.truncated"])
        lengths, last = (lengths + 1) * ~dones, observations
    assert endings == {True, False}

    model = PPO("MlpPolicy", venv, n_steps=32, batch_size=96, n_epochs=1).learn(96)
    assert len(model.ep_info_buffer) >= 6


@pytest.mark.parametrize("kind", [SyncVectorEnv, AsyncVectorEnv])
@pytest.mark.filterwarnings("ignore:.*fork")
def test_attributes_and_methods_reach_the_single_envs(kind):
    venv = GymVecEnv(kind([short_episodes] * 2))
    venv.set_attr("gravity", 1.0, [-1])
    assert venv.get_attr("gravity") == [9.8, 1.0]
    assert not venv.has_attr("action_masks")
    assert venv.env_method("get_wrapper_attr", "gravity") == [9.8, 1.0]
    venv.close()


def test_what_sb3_cannot_take_is_explained():
    with pytest.raises(ZooError, match="VectorEnv, not TimeLimit"):
        GymVecEnv(gym.make("CartPole-v1"))
    with pytest.raises(ZooError, match="Flatten"):
        GymVecEnv(gym.make_vec("Blackjack-v1", 2))
    silent = gym.make_vec("CartPole-v1", 2, "vector_entry_point")
    silent.autoreset_mode = AutoresetMode.SAME_STEP
    with pytest.raises(ZooError, match="final_obs"):
        play(GymVecEnv(silent))
