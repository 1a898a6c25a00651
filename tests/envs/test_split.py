import os
import signal
import sys
from contextlib import ExitStack

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.envs.box2d import lunar_lander
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv

from tests.support.runs import USER_CODE
from zoo.cores import usable_cores
from zoo.envs import movable
from zoo.envs.build import build_env
from zoo.envs.recorder import ask, recorded
from zoo.envs.setup import EnvSetup
from zoo.envs.vector import quickened
from zoo.errors import FailureError
from zoo.recipes.parse import parse_recipe

pytestmark = pytest.mark.skipif(sys.platform != "linux" or usable_cores() < 2, reason="needs Linux and two cores")


@pytest.fixture(autouse=True)
def always_worth_it(monkeypatch):
    monkeypatch.setattr(movable, "WORTH_SPLITTING", 0)


@pytest.fixture
def stepped():
    """Builds training envs, and takes the step at which they would split."""
    built, recorders = [], ExitStack()

    def build(env, threads=None, **recipe):
        setup = EnvSetup(env, {"max_episode_steps": 80}, recipe=parse_recipe(recipe, ""))
        venv = build_env(setup, n_envs=3, seed=1, training=True, threads=threads)
        built.append(venv)
        recorders.enter_context(recorded(venv))
        venv.reset()
        venv.step(np.zeros((3, *venv.action_space.shape), venv.action_space.dtype))
        return venv

    yield build
    recorders.close()
    for venv in built:
        venv.close()


def timeless(result):
    for info in result[3]:
        info.get("episode", {}).pop("t", None)
    return result


@pytest.mark.parametrize("env", ["LunarLander-v3", "LunarLanderContinuous-v3", "FetchReach-v4"])
def test_two_processes_give_what_one_gives(stepped, env):
    one, two = stepped(env, threads=1), stepped(env)
    ends = 0
    one.action_space.seed(0)
    for _ in range(90):
        actions = np.array([one.action_space.sample() for _ in range(3)])
        results = timeless(one.step(actions)), timeless(two.step(actions))
        np.testing.assert_equal(*results)
        ends += results[1][2][2]
    assert ends
    np.testing.assert_equal(ask(one, "episode_record"), ask(two, "episode_record"))
    one.seed(5), two.seed(5)
    np.testing.assert_equal(one.reset(), two.reset())
    assert two.unwrapped.worker


def test_attributes_and_errors_reach_across(stepped):
    venv = stepped("CartPole-v1")
    venv.set_attr("mark", 1)
    venv.set_attr("mark", 2, indices=[-1])
    assert venv.get_attr("mark", [2, 0]) == [2, 1]
    assert not venv.has_attr("action_masks")
    assert venv.unwrapped.worker
    with pytest.raises(AssertionError, match="invalid"):
        venv.step(np.array([0, 0, 7]))
    assert venv.get_attr("mark") == [1, 1, 2]


def test_a_dead_worker_is_an_error_and_not_a_hang(stepped):
    venv = stepped("CartPole-v1")
    os.kill(venv.unwrapped.worker, signal.SIGKILL)
    with pytest.raises(FailureError, match="--num-threads 1"):
        venv.step(np.zeros(3, int))


def test_a_users_code_keeps_envs_that_cannot_be_replayed_in_one_process(stepped):
    for env, expected in (("CartPole-v1", True), ("BipedalWalker-v3", False)):
        with quickened(stepped(env, callback=f"{USER_CODE}.Anything")) as second_process:
            assert second_process == expected


class SharedNoise(gym.ObservationWrapper):
    def observation(self, observation):
        observation += np.random.normal(size=observation.shape)
        return observation


class OwnNoise(gym.RewardWrapper):
    def reward(self, reward):
        return reward + self.np_random.normal()


class Height(gym.RewardWrapper):
    def reward(self, reward):
        return reward + self.unwrapped.lander.position.y


class Repeat(gym.Wrapper):
    def step(self, action):
        result = self.env.step(action)
        return result if any(result[2:4]) else self.env.step(action)


class HalvedInPlace(gym.Wrapper):
    def step(self, action):
        action *= 0.5
        return self.env.step(action)


class HoldsModel(gym.Wrapper):
    def __init__(self, env):
        super().__init__(env)
        self.model = env.unwrapped.model

    def reset(self, **options):
        self.model.body_mass[1] *= 2
        return self.env.reset(**options)


class HoldsPositions(gym.RewardWrapper):
    def __init__(self, env):
        super().__init__(env)
        self.positions = env.unwrapped.data.qpos[1:]

    def reward(self, reward):
        return self.positions[0]


def read_monitor(venv, _):
    return [env.get_wrapper_attr("episode_returns").copy() for env in venv.envs], venv.get_attr("spec")[-1].id


def set_gravity(venv, _):
    venv.envs[-1].unwrapped.gravity = -3.0


def read_state(venv, _):
    return venv.get_attr("prev_shaping")


def keep_generator(venv, _):
    venv.kept = venv.envs[-1].np_random
    return venv.kept.random()


def change_constant(_, monkeypatch):
    monkeypatch.setattr(lunar_lander, "MAIN_ENGINE_POWER", 30.0)


LANDER, CHEETAH = "LunarLanderContinuous-v3", "HalfCheetah-v5"


@pytest.mark.parametrize(
    ("env_id", "wrapper", "meddle", "stays_split"),
    [
        (LANDER, SharedNoise, read_monitor, True),
        (CHEETAH, lambda env: gym.wrappers.RescaleAction(env, np.float32(0), np.float32(1)), read_monitor, True),
        (LANDER, lambda env: gym.wrappers.TimeLimit(env, 9), read_monitor, True),
        *((LANDER, wrapper, read_monitor, False) for wrapper in (OwnNoise, Height, Repeat, HalvedInPlace)),
        *((CHEETAH, wrapper, read_monitor, False) for wrapper in (HoldsModel, HoldsPositions)),
        *((LANDER, gym.Wrapper, meddle, False) for meddle in (set_gravity, read_state, keep_generator)),
        (LANDER, gym.Wrapper, change_constant, False),
    ],
)
def test_a_users_envs_give_the_same_whatever_their_code_does(env_id, wrapper, meddle, stays_split, tmp_path, capsys):
    def play(split):
        venv = DummyVecEnv([lambda: wrapper(Monitor(gym.make(env_id, max_episode_steps=12)))] * 3)
        kinds, names = [type(env.unwrapped) for env in venv.envs], set(vars(venv))
        np.random.seed(0)
        venv.seed(0)
        seen = [venv.reset()]
        actions = iter(np.random.default_rng(0).random((60, 3, *venv.action_space.shape), np.float32))
        with pytest.MonkeyPatch.context() as monkeypatch:
            with ExitStack() as stack:
                assert not split or stack.enter_context(quickened(venv))
                seen += [timeless(venv.step(next(actions))) for _ in range(17)]
                seen.append(meddle(venv, monkeypatch))
                seen += [timeless(venv.step(next(actions))) for _ in range(14)]
                assert (type(venv.envs[-1].unwrapped) is not kinds[-1]) == (split and stays_split)
            assert [type(env.unwrapped) for env in venv.envs] == kinds
            assert set(vars(venv)) - names <= {"actions", "kept"}
            return seen + [timeless(venv.step(next(actions))) for _ in range(12)]

    np.testing.assert_equal(play(split=True), play(split=False))
    said = capsys.readouterr().err
    assert "another state" not in said
    assert stays_split == ("one process" not in said)


def test_a_users_own_simulator_or_action_wrapper_stays_in_one_process():
    class Own(lunar_lander.LunarLander):
        pass

    def with_own_actions():
        return gym.wrappers.TransformAction(gym.make(LANDER), np.negative, None)

    for make in (lambda: gym.wrappers.TimeLimit(Own(), 9), with_own_actions):
        with quickened(DummyVecEnv([make] * 2)) as second_process:
            assert not second_process
