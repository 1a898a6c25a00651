import os
import signal
import sys
from contextlib import ExitStack

import numpy as np
import pytest

from tests.support.runs import USER_CODE
from zoo.cores import usable_cores
from zoo.envs import split
from zoo.envs.build import build_env
from zoo.envs.recorder import ask, recorded
from zoo.envs.setup import EnvSetup
from zoo.errors import FailureError
from zoo.recipes.parse import parse_recipe

pytestmark = pytest.mark.skipif(sys.platform != "linux" or usable_cores() < 2, reason="needs Linux and two cores")


@pytest.fixture
def stepped(monkeypatch):
    """Builds training envs, and steps them until they would have split."""
    monkeypatch.setattr(split, "WORTH_SPLITTING", 0)
    built, recorders = [], ExitStack()

    def build(env, threads=None, **recipe):
        venv = build_env(
            EnvSetup(env, recipe=parse_recipe(recipe, "")), n_envs=3, seed=1, training=True, threads=threads
        )
        built.append(venv)
        recorders.enter_context(recorded(venv))
        venv.reset()
        for _ in range(split.TRIAL_STEPS):
            venv.step(np.zeros((3, *venv.action_space.shape), venv.action_space.dtype))
        return venv

    yield build
    recorders.close()
    for venv in built:
        venv.close()


@pytest.mark.parametrize("env", ["LunarLander-v3", "LunarLanderContinuous-v3", "FetchReach-v4"])
def test_two_processes_give_what_one_gives(stepped, env):
    one, two = stepped(env, threads=1), stepped(env)
    assert two.unwrapped.worker
    ends = 0
    one.action_space.seed(0)
    for _ in range(130):
        actions = np.array([one.action_space.sample() for _ in range(3)])
        results = one.step(actions), two.step(actions)
        for info in (*results[0][3], *results[1][3]):
            info.get("episode", {}).pop("t", None)
        np.testing.assert_equal(*results)
        ends += results[1][2][2]
    assert ends
    np.testing.assert_equal(ask(one, "episode_record"), ask(two, "episode_record"))
    one.seed(5), two.seed(5)
    np.testing.assert_equal(one.reset(), two.reset())


def test_attributes_and_errors_reach_across(stepped):
    venv = stepped("CartPole-v1")
    venv.set_attr("mark", 1)
    venv.set_attr("mark", 2, indices=[-1])
    assert venv.get_attr("mark", [2, 0]) == [2, 1]
    with pytest.raises(AssertionError, match="invalid"):
        venv.step(np.array([0, 0, 7]))
    assert venv.get_attr("mark") == [1, 1, 2]


def test_a_dead_worker_is_an_error_and_not_a_hang(stepped):
    venv = stepped("CartPole-v1")
    os.kill(venv.unwrapped.worker, signal.SIGKILL)
    with pytest.raises(FailureError, match="--num-threads 1"):
        venv.step(np.zeros(3, int))


def test_a_users_code_keeps_the_envs_in_one_process(stepped):
    assert not hasattr(stepped("CartPole-v1", callback=f"{USER_CODE}.Anything").unwrapped, "worker")
