from contextlib import ExitStack

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3.common.env_util import make_vec_env

from zoo.envs.spec import EnvSpec
from zoo.errors import FailureError, ZooError
from zoo.fast.envs import make_native
from zoo.recipes.parse import parse_recipe
from zoo.training.options import Options
from zoo.training.prepare.build import training_env

# Each env with its options, and the bounds of the states that it is tried from.
CASES = [
    ("CartPole-v1", {}, [2.5, 3, 0.22, 3]),
    ("CartPole-v0", {"sutton_barto_reward": True}, [2.5, 3, 0.22, 3]),
    ("Pendulum-v1", {}, [90, 8]),
    ("Pendulum-v1", {"g": 3.7}, [4, 8]),
    ("Acrobot-v1", {}, [np.pi, np.pi, 4 * np.pi, 9 * np.pi]),
    ("MountainCar-v0", {"goal_velocity": 0.02}, [0.9, 0.07]),
    ("MountainCarContinuous-v0", {}, [0.9, 0.07]),
]


def random_actions(generator, space, *shape):
    if isinstance(space, gym.spaces.Discrete):
        return generator.integers(space.n, size=shape)
    return (generator.uniform(-1.5, 1.5, (*shape, 1)) * space.high).astype(np.float32)


@pytest.mark.parametrize(("env_id", "kwargs", "bounds"), CASES)
def test_each_step_is_gymnasiums_from_the_same_state_and_action(env_id, kwargs, bounds):
    n, generator = 600, np.random.default_rng(0)
    venv, reference = make_native(env_id, n, kwargs), gym.make(env_id, **kwargs).unwrapped
    states = generator.uniform(-1, 1, (n, len(bounds))) * bounds
    states[:, 0] -= 0.3 * env_id.startswith("MountainCar")
    saved = venv.state_dict()
    saved["states"][:, : len(bounds)] = states
    venv.load_state_dict(saved)
    actions = random_actions(generator, venv.action_space, n)
    observations, rewards, dones, infos = venv.step(actions)
    following = venv.get_attr("state")
    reference.reset()
    for i in range(n):
        reference.state, reference.steps_beyond_terminated = states[i].copy(), None
        expected, reward, terminated, _, _ = reference.step(actions[i])
        np.testing.assert_allclose(infos[i].get("terminal_observation", observations[i]), expected, 1e-6, 2e-7)
        assert rewards[i] == pytest.approx(reward, rel=1e-6)
        assert dones[i] == terminated
        if not terminated:
            np.testing.assert_allclose(following[i], reference.state, 2e-7, 2e-7)
    assert not dones.all()
    assert dones.any() == ("Pendulum" not in env_id)


@pytest.mark.parametrize("env_id", sorted({case[0] for case in CASES}))
def test_a_seed_gives_gymnasiums_episodes(env_id):
    kwargs = {"max_episode_steps": 13}
    pair = make_native(env_id, 3, kwargs), make_vec_env(lambda: gym.make(env_id, **kwargs), 3)
    for venv in pair:
        venv.seed(2**40 + 5)
    np.testing.assert_allclose(*(venv.reset() for venv in pair), atol=2e-7)
    for actions in random_actions(np.random.default_rng(1), pair[0].action_space, 60, 3):
        ours, theirs = (venv.step(actions) for venv in pair)
        for mine, expected in zip(ours[:3], theirs[:3], strict=True):
            assert mine.dtype == expected.dtype
            np.testing.assert_allclose(mine, expected, atol=1e-5)
        for mine, expected in zip(ours[3], theirs[3], strict=True):
            assert mine.keys() == expected.keys()
            assert mine["TimeLimit.truncated"] == expected["TimeLimit.truncated"]
            if "episode" in mine:
                assert mine["episode"] | {"t": 0} == pytest.approx(expected["episode"] | {"t": 0}, abs=1e-4)


def test_the_saved_state_carries_on_exactly_and_a_wrong_one_is_refused():
    first, second = (make_native("CartPole-v1", 2, {}) for _ in range(2))
    first.reset()
    first.step(np.ones(2))
    saved = first.state_dict()
    second.load_state_dict(saved)
    np.testing.assert_equal(*([venv.step(np.ones(2))[:3] for _ in range(40)] for venv in (first, second)))
    states = saved["states"]
    for wrong in (states[:1], states.tolist(), states * np.nan, states + 500, states.astype(np.float32)):
        with pytest.raises(ZooError, match="states"):
            second.load_state_dict(saved | {"states": wrong})


@pytest.mark.parametrize(
    ("env_id", "kwargs", "recipe", "message"),
    [
        ("LunarLander-v3", {}, {}, "CartPole, Pendulum, Acrobot.* not LunarLander-v3. Leave out --vec-env native"),
        ("Acrobot-v1", {"g": 1}, {}, "no option g"),
        ("CartPole-v1", {"render_mode": "human"}, {}, "no option render_mode"),
        ("Pendulum-v1", {"g": "much"}, {}, "finite number"),
        ("Pendulum-v1", {"max_episode_steps": 0}, {}, "max_episode_steps"),
        ("Pendulum-v1", {}, {"env_wrapper": "gymnasium.wrappers.ClipAction"}, "take no env_wrapper"),
    ],
)
def test_what_the_compiled_envs_cannot_do_is_explained(env_id, kwargs, recipe, message):
    spec = EnvSpec(env_id, kwargs, recipe=parse_recipe(recipe, ""))
    with ExitStack() as stack, pytest.raises(ZooError, match=message):
        training_env(stack, spec, Options(vec_env="native"), n_envs=1, seed=0)


def test_a_gymnasium_with_other_physics_is_noticed(monkeypatch):
    monkeypatch.setattr("gymnasium.envs.classic_control.AcrobotEnv.LINK_MASS_2", 2.0)
    with pytest.raises(FailureError, match=r"Leave out --vec-env native.*differ from those of Gymnasium"):
        make_native("Acrobot-v1", 1, {})
