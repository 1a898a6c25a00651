import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.envs.classic_control.cartpole import CartPoleVectorEnv
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import vector
from stable_baselines3 import PPO
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv

import zoo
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


def stateful(env):
    env = vector.NormalizeObservation(vector.RecordEpisodeStatistics(env))
    env.update_running_mean = False
    return vector.NormalizeReward(env)


@pytest.mark.parametrize("wrap", [lambda env: env, stateful])
@pytest.mark.parametrize("kind", ["vector_entry_point", "sync"])
def test_every_transition_of_a_next_step_env_is_one_that_happened(kind, wrap):
    venv = GymVecEnv(wrap(gym.make_vec("CartPole-v1", 3, kind, max_episode_steps=14)))
    reference = gym.make("CartPole-v1").unwrapped
    venv.seed(3)
    observations, lengths, endings = venv.reset(), np.zeros(3), set()
    for actions in np.random.default_rng(0).choice(2, (60, 3), p=[0.75, 0.25]):
        following, rewards, dones, infos = venv.step(actions)
        lengths += 1
        assert rewards.all()
        for index, info in enumerate(infos):
            reference.reset()
            reference.state = observations[index].astype(float)
            expected, _, terminated, *_ = reference.step(actions[index])
            np.testing.assert_allclose(info.get("terminal_observation", following[index]), expected, atol=1e-5)
            assert dones[index] == (terminated or lengths[index] == 14)
            if dones[index]:
                assert info["episode"]["r"] == info["episode"]["l"] == lengths[index]
                assert info["TimeLimit.truncated"] == (not terminated)
                assert np.abs(following[index]).max() <= 0.05
                endings.add(terminated)
        observations, lengths = following, lengths * ~dones
    assert endings == {True, False}


def test_a_vector_normaliser_counts_each_observation_once():
    env = vector.NormalizeObservation(gym.make_vec("CartPole-v1", 3, max_episode_steps=14))
    resets = sum(step[2].sum() for step in play(GymVecEnv(env))[1:])
    assert round(env.obs_rms.count) == 3 + 3 * 60 + resets


class Shaped(gym.vector.VectorWrapper):
    def step(self, actions):
        return self.env.step(actions)


class OwnPoles(CartPoleVectorEnv):
    def step(self, actions):
        return super().step(actions)


def test_an_env_that_may_need_its_reset_step_is_refused_with_a_mode_that_works():
    with pytest.raises(ZooError, match=r"OwnPoles may depend.*reset_mask"):
        GymVecEnv(OwnPoles(2))
    with pytest.raises(ZooError, match=r"Shaped may depend.*SameStep"):
        GymVecEnv(Shaped(gym.make_vec("CartPole-v1", 2, "sync")))
    for mode in ("SameStep", "Disabled"):
        venv = GymVecEnv(Shaped(gym.make_vec("CartPole-v1", 2, "sync", vector_kwargs={"autoreset_mode": mode})))
        assert all(step[1].all() for step in play(venv)[1:])
    assert all(step[1].all() for step in play(GymVecEnv(OwnPoles(1)))[1:])


def clipped(monitor=gym.wrappers.RecordEpisodeStatistics):
    return gym.wrappers.ClipReward(monitor(gym.make("CartPole-v1")), 0, 0.1)


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("reporter", ["vector", "each", "Monitor"])
def test_the_returns_that_an_env_reports_are_the_ones_logged(reporter, mode):
    makers = {"vector": short_episodes, "each": clipped, "Monitor": lambda: clipped(Monitor)}
    env = SyncVectorEnv([makers[reporter]] * 3, autoreset_mode=mode)
    env = vector.ClipReward(vector.RecordEpisodeStatistics(env), 0, 0.1) if reporter == "vector" else env
    steps = play(GymVecEnv(env))[1:]
    for index in range(3):
        ends = [(count, step[3][index]["episode"]) for count, step in enumerate(steps, 1) if step[2][index]]
        lengths = np.diff([0, *(count for count, _ in ends)])
        assert [episode for _, episode in ends] == [{"r": length, "l": length} for length in lengths]
        assert len(ends) > 1


class Lives(gym.Wrapper):
    """Ends an episode at every third step, but goes on with the game."""

    last = None

    def step(self, action):
        observation, reward, terminated, truncated, info = self.env.step(action)
        self.last = None if terminated or truncated else observation
        return observation, reward, terminated or self.env.episode_lengths % 3 == 0, truncated, info

    def reset(self, **arguments):
        return self.env.reset(**arguments) if self.last is None else (self.last, {})


def test_a_lost_life_is_not_logged_as_an_episode():
    env = SyncVectorEnv([lambda: Lives(gym.wrappers.RecordEpisodeStatistics(gym.make("CartPole-v1")))])
    logged = [info["episode"]["r"] for *_, (info,) in play(GymVecEnv(env))[1:] if "episode" in info]
    assert logged == list(env.envs[0].env.return_queue) != []


@pytest.mark.parametrize("env", [clipped, clipped(), DummyVecEnv([clipped])], ids=["factory", "env", "VecEnv"])
def test_a_score_is_in_the_returns_that_the_env_reports(env):
    result = zoo.evaluate(PPO("MlpPolicy", "CartPole-v1", seed=0), env=env, episodes=2)
    assert result["mean_reward"] == result["mean_length"]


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
