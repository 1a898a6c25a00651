"""A subclass of a MiniGrid env is treated as the env that it extends."""

import pytest

import zoo
from zoo.api import train

envs = pytest.importorskip("minigrid.envs")
babyai = pytest.importorskip("minigrid.envs.babyai")


class Room(envs.EmptyEnv):
    pass


class Level(babyai.GoToRedBall):
    pass


def run(env, folder):
    hyperparams = {"n_envs": 1, "n_steps": 8, "batch_size": 8}
    return train("ppo", env, n_timesteps=8, hyperparams=hyperparams, engine="sb3", eval_freq=-1, log_folder=folder)


def test_a_subclass_gets_its_mission_flattened(tmp_path):
    assert len(zoo.load(run(Room, tmp_path)).model.observation_space.shape) == 1


def test_a_subclass_of_a_babyai_level_is_refused_since_its_missions_may_not_fit(tmp_path):
    with pytest.raises(zoo.ZooError, match="FilterObservation"):
        run(Level, tmp_path)
