from contextlib import closing

import numpy as np
import pytest

from zoo.envs.build.vectorize import build_env
from zoo.envs.spec import EnvSpec


@pytest.mark.parametrize("training", [True, False])
def test_only_training_starts_at_the_block(training):
    pytest.importorskip("panda_gym")
    spec = EnvSpec("PandaPickAndPlace-v3", recipe={"head_start": 1})
    with closing(build_env(spec, seed=0, training=training)) as venv:
        starts = np.concatenate([venv.reset()["observation"] for _ in range(8)])
    gripper, block = starts[:, :3], starts[:, 7:10]
    assert (np.abs(gripper - block)[:, :2].max() < 0.01) == training
    assert (block[:, 2].max() > 0.03) == training


def test_the_seed_decides_the_later_goals_of_a_subclass():
    class Reach(pytest.importorskip("panda_gym.envs").PandaReachEnv):
        pass

    def second_goal():
        with closing(build_env(EnvSpec("Reach", target=Reach), seed=0)) as venv:
            venv.reset()
            return venv.reset()["desired_goal"].tolist()

    assert second_goal() == second_goal()


def test_another_env_is_refused(zoo_cli, tmp_path):
    outcome = zoo_cli("train", "--algo", "sac", "--env", "Pendulum", "-f", tmp_path, "--hyperparams", "head_start:0.5")
    assert outcome.status == 2
    assert "head_start:0" in outcome.stderr


def test_the_file_that_pandaflip_lacks_is_named(zoo_cli, tmp_path):
    pytest.importorskip("panda_gym")
    outcome = zoo_cli("train", "--algo", "sac", "--env", "PandaFlip", "-f", tmp_path)
    assert outcome.status == 2
    assert "colored_cube.png" in outcome.stderr
