"""Envs that are passed as objects: described, rebuilt and borrowed."""

import functools
from contextlib import closing
from dataclasses import replace

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.wrappers import TimeLimit, TransformObservation, TransformReward
from sb3_contrib.common.wrappers import TimeFeatureWrapper
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecFrameStack, VecMonitor, VecNormalize

from tests.support.user_code import Doors, ScaledReward
from zoo import ZooError, evaluate
from zoo.api import train
from zoo.envs.build.vectorize import build_env, close_env
from zoo.envs.from_user import episode_limit, named_spec
from zoo.envs.layers import find_wrapper
from zoo.envs.record.describe import describe_env
from zoo.envs.vec.normalize import statistics_of
from zoo.recipes.serialize import serialize_recipe

FEATURE = "sb3_contrib.common.wrappers.TimeFeatureWrapper"


class Corridor(gym.Env):
    observation_space = gym.spaces.Box(0, 100, (1,), np.float32)
    action_space = gym.spaces.Discrete(2)
    closed = False

    def __init__(self, length=5, pay=1.0):
        self.length, self._pay = length, pay

    def reset(self, *, seed=None, options=None):
        self.place = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.place += 1
        return np.full(1, self.place, np.float32), self._pay, self.place >= self.length, False, {}

    def close(self):
        self.closed = True


class Doubled(Corridor):
    def __init__(self, length=5):
        super().__init__(2 * length)


def short_cartpole():
    return ScaledReward(TimeFeatureWrapper(gym.make("CartPole-v1", max_episode_steps=7)), 3)


def play(venv, steps=20):
    """The first env's observations, and the episodes that it reported."""
    venv.seed(1)
    seen, episodes = [venv.reset()[0].copy()], []
    for step in range(steps):
        observations, _, _, (info, *_) = venv.step(np.full(venv.num_envs, step % 2))
        seen.append(observations[0].copy())
        episodes += [(info["episode"]["r"], info["episode"]["l"])] if "episode" in info else []
    return np.array(seen), episodes


def stack(venv, first):
    return VecNormalize(VecFrameStack(venv, 3)) if first else VecFrameStack(VecNormalize(venv), 3)


@pytest.mark.parametrize(
    ("env", "recorded", "kwargs"),
    [
        ("tests.support.user_code:Line", "Line-v0", {}),
        ("tests.support.user_code:line-v0", "Line-v0", {}),
        ("gymnasium.envs.classic_control:CartPoleEnv", "gymnasium.envs.classic_control:CartPoleEnv", {}),
        (Doors, "tests.support.user_code:Doors", {}),
        (short_cartpole, f"{__name__}:short_cartpole", {}),
        (lambda: gym.make("Pendulum-v1", g=3.0, render_mode="rgb_array"), "Pendulum-v1", {"g": 3.0}),
        (functools.partial(Corridor, 9), f"{__name__}:Corridor", {"length": 9}),
        (Corridor(pay=2.0), f"{__name__}:Corridor", {"pay": 2.0}),
        (gym.make("CartPole-v1").unwrapped, "CartPole-v1", {"max_episode_steps": -1}),
        (make_vec_env("CartPole-v1", 2), "CartPole-v1", {}),
    ],
)
def test_each_way_to_give_an_env_is_recorded_and_builds(env, recorded, kwargs):
    spec = named_spec(env)
    assert spec.id == recorded
    assert spec.kwargs == kwargs
    assert spec.gaps == ()
    with closing(build_env(spec)) as venv:
        assert len(venv.reset()) == venv.num_envs


@pytest.mark.parametrize("env", [3, None, ["CartPole-v1"], dict, lambda: "CartPole-v1", "json:nothing", "os:sep"])
def test_anything_else_is_refused(env):
    with pytest.raises(ZooError):
        build_env(named_spec(env))


@pytest.mark.parametrize("mode", ["sync", "vector_entry_point"])
def test_a_gymnasium_vector_env_is_taken(mode):
    spec = named_spec(gym.make_vec("CartPole-v1", 3, mode, max_episode_steps=4))
    venv = build_env(spec)
    assert spec.id == "CartPole-v1"
    assert episode_limit(spec) == 4
    assert venv.num_envs == 3
    assert play(venv)[1][0][0] == 4


@pytest.mark.parametrize("first", [False, True])
@pytest.mark.parametrize(
    "eval_env",
    [
        lambda first: gym.make("CartPole-v1", max_episode_steps=7),
        lambda first: short_cartpole,
        lambda first: short_cartpole(),
        lambda first: DummyVecEnv([lambda: TimeFeatureWrapper(gym.make("CartPole-v1", max_episode_steps=7))]),
        lambda first: VecFrameStack(DummyVecEnv([lambda: short_cartpole().env]), 3),
        lambda first: VecNormalize(DummyVecEnv([lambda: short_cartpole().env])),
        lambda first: VecMonitor(stack(DummyVecEnv([lambda: short_cartpole().env] * 2), first)),
    ],
)
def test_an_evaluation_env_shows_what_training_showed_and_the_true_reward(first, eval_env):
    trained = stack(DummyVecEnv([short_cartpole]), first)
    play(trained)
    find_wrapper(trained, VecNormalize).training = False
    described, statistics = describe_env(trained), statistics_of(find_wrapper(trained, VecNormalize))
    for spec in (described, replace(named_spec(eval_env(first)), recipe=described.recipe)):
        with closing(build_env(spec, statistics=statistics)) as venv:
            seen, episodes = play(venv)
        np.testing.assert_array_equal(seen, play(trained)[0])
        assert episodes == [(7, 7)] * 2


def test_a_described_class_builds_again():
    described = describe_env(DummyVecEnv([lambda: TimeLimit(Corridor(9, pay=2.0), 3)]))
    assert described.name == "Corridor"
    assert episode_limit(described) == 3
    assert play(build_env(described), 3)[1] == [(6, 3)]


def test_worker_processes_are_described_and_left_running():
    venv = SubprocVecEnv([short_cartpole, short_cartpole], "fork")
    with closing(venv):
        described = describe_env(venv)
        assert described.id == "CartPole-v1"
        assert described.kwargs == {"max_episode_steps": 7}
        assert described.gaps == ()
        assert serialize_recipe(described.recipe)["env_wrapper"] == [
            {FEATURE: {"max_steps": 7}},
            {"tests.support.user_code.ScaledReward": {"scale": 3}},
        ]
        filmed = build_env(named_spec(venv), render_mode="rgb_array")
        filmed.reset()
        assert filmed.get_images()[0].shape == (400, 600, 3)
        close_env(filmed)
        assert venv.get_attr("render_mode") == [None, None]
        assert venv.reset().shape == (2, 5)


@pytest.mark.parametrize(
    ("makers", "gap"),
    [
        ([lambda: Doubled(3)], "Doubled could not be recorded: length"),
        ([lambda: Corridor(pay=np.ones(1))], "Corridor could not be recorded: pay"),
        ([lambda: TransformReward(Corridor(), lambda reward: -reward)], "TransformReward could not be recorded: func"),
        ([Corridor, lambda: Corridor(6)], "differ"),
    ],
)
def test_what_cannot_be_known_is_a_gap(makers, gap):
    (found,) = describe_env(DummyVecEnv(makers)).gaps
    assert gap in found


def test_a_wrapper_that_is_not_data_is_never_left_out():
    def make():
        return TransformObservation(Corridor(), lambda observation: observation / 2, None)

    recipe = describe_env(DummyVecEnv([make])).recipe
    with pytest.raises(ZooError, match="TransformObservation, whose func could not be recorded"):
        build_env(replace(named_spec(Corridor), recipe=recipe))
    with pytest.raises(ZooError, match="lack the wrapper"):
        build_env(replace(named_spec(DummyVecEnv([Corridor])), recipe=recipe))
    assert play(build_env(replace(named_spec(make), recipe=recipe)), 2)[0].ravel().tolist() == [0, 0.5, 1]


def test_make_atari_env_is_recorded_as_one_wrapper():
    gym.register_envs(pytest.importorskip("ale_py"))
    with closing(make_atari_env("PongNoFrameskip-v4", wrapper_kwargs={"clip_reward": False})) as venv:
        described = describe_env(VecFrameStack(venv, 4))
    wrapper = {"stable_baselines3.common.atari_wrappers.AtariWrapper": {"clip_reward": False}}
    assert described.kwargs == {}
    assert described.gaps == ()
    assert serialize_recipe(described.recipe) == {"env_wrapper": [wrapper], "frame_stack": 4}


@pytest.mark.parametrize("hand_over", [lambda env: env, lambda env: lambda: env])
def test_an_instance_comes_back_as_it_was(hand_over):
    bare = Corridor()
    env = ScaledReward(bare, 10)
    venv = build_env(named_spec(hand_over(env)), n_envs=5, render_mode="rgb_array")
    assert venv.num_envs == 1
    assert bare.render_mode == "rgb_array"
    assert play(venv, 5)[1] == [(5, 5)]
    close_env(venv)
    assert env.env == bare
    assert bare.closed is False
    assert bare.render_mode is None


def test_training_copies_an_instance_only_where_that_is_safe(tmp_path):
    venv = build_env(named_spec(TimeLimit(Corridor(9), 4)), n_envs=3, training=True)
    assert venv.get_attr("length") == [9] * 3
    assert play(venv, 4)[1] == [(4, 4)]
    assert build_env(named_spec(gym.make("LunarLander-v3")), n_envs=2, training=True).num_envs == 2
    with closing(Monitor(Corridor(), str(tmp_path))) as env, pytest.raises(ZooError, match="n_envs to 1"):
        build_env(named_spec(env), n_envs=2, training=True)


def test_an_env_that_is_made_takes_no_arguments():
    with pytest.raises(ZooError, match="already made"):
        build_env(replace(named_spec(Corridor()), kwargs={"length": 3}))
    assert play(build_env(replace(named_spec(Corridor), kwargs={"max_episode_steps": 2})), 2)[1] == [(2, 2)]


@pytest.mark.parametrize(
    ("env", "kwargs"),
    [
        (ScaledReward(Corridor(9), 2), None),
        (lambda n: ScaledReward(Corridor(n), 2), {"n": 9}),
        (Corridor, {"length": 9}),
    ],
)
def test_a_run_on_an_object_is_scored_later_from_its_record_alone(tmp_path, env, kwargs):
    run = train("a2c", env, n_timesteps=5, env_kwargs=kwargs, log_folder=tmp_path, eval_freq=-1, engine="sb3")
    assert evaluate(run, episodes=1)["mean_reward"] == 9
