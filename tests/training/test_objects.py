"""`train` and `resume` with Python objects in place of names."""

import gymnasium as gym
import pytest
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env

import zoo
from tests.support.runs import USER_CODE, differing, final_zip, progress
from tests.support.user_code import Restful
from zoo.api import train

RECIPE = {"n_envs": 1, "n_steps": 32, "batch_size": 32, "n_epochs": 1, "policy_kwargs": {"net_arch": [8]}}


class Counter(BaseCallback):
    def __init__(self):
        super().__init__()
        self.seen = []

    def _on_step(self):
        self.seen.append(self.num_timesteps)
        return True

    def state_dict(self):
        return {"seen": self.seen}

    def load_state_dict(self, state):
        self.seen = state["seen"]


class Doubling(PPO):
    def train(self):
        super().train()
        super().train()


@pytest.fixture
def quick(tmp_path):
    def quick(algo="ppo", env=Restful, hyperparams=(), **more):
        settings = {"n_timesteps": 64, "seed": 1, "eval_episodes": 1, "log_folder": tmp_path, **more}
        return train(algo, env, hyperparams=RECIPE | dict(hyperparams), **settings)

    return quick


def test_every_form_of_an_env_trains_alike(quick):
    runs = [
        quick(env=env) for env in (Restful, lambda: Restful(), f"{USER_CODE}:Restful", Restful(), make_vec_env(Restful))
    ]
    assert [differing(final_zip(run), final_zip(runs[0])) for run in runs[1:]] == [[]] * 4
    assert [(run / "best_model.zip").exists() for run in runs[:3]] == [True] * 3


def test_an_env_that_is_already_made_is_scored_on_a_second_one(quick, capsys):
    assert not (quick(env=Restful()) / "best_model.zip").exists()
    assert "Pass eval_env=" in capsys.readouterr().err
    assert (quick(env=Restful(), eval_env=Restful) / "best_model.zip").exists()
    assert (quick(env=gym.make("CartPole-v1")) / "best_model.zip").exists()


def test_a_schedule_function_and_a_callback_with_its_state(quick, tmp_path):
    first, again = Counter(), Counter()
    run = quick(hyperparams={"learning_rate": lambda left: 1e-3 * (1 + left**2), "callback": first}, log_interval=1)
    assert [float(row["train/learning_rate"] or 0) for row in progress(run)] == pytest.approx([0, 1.25e-3, 1e-3])
    zoo.resume(run, 32, callback=again, log_folder=tmp_path)
    assert first.seen == list(range(1, 65))
    assert again.seen == list(range(1, 97))


def test_a_subclass_trains_and_is_asked_for_on_resume(quick, tmp_path):
    assert differing(final_zip(quick(PPO)), final_zip(quick("ppo"))) == []
    run = quick(Doubling)
    with pytest.raises(zoo.ZooError, match="was trained by Doubling"):
        zoo.resume(run, 32, log_folder=tmp_path)
    assert zoo.load(zoo.resume(run, 32, algo=Doubling, log_folder=tmp_path)).model._n_updates == 6


def test_an_unregistered_class_on_the_command_line_needs_no_trust_later(zoo_cli, tmp_path):
    flags = ["-n", 32, "-f", tmp_path, "--eval-freq", -1, "--json"]
    env = ["--env", f"{USER_CODE}:Restful", "--env-kwargs", "size:3"]
    run = zoo_cli("train", "--algo", "a2c", *env, *flags).json["run"]
    longer = zoo_cli("resume", run, *flags)
    assert "not exact" not in longer.stderr
    assert zoo_cli("eval", longer.json["run"], "--json").json["mean_length"] == 5


@pytest.mark.parametrize(
    "arguments",
    [
        {"algo": 3},
        {"algo": dict},
        {"env": 3},
        {"env": dict},
        {"seed": "1"},
        {"n_timesteps": "many"},
        {"conf_file": 3},
        {"preset": 3},
        {"env_kwargs": ["size"]},
        {"gym_packages": 3},
        {"trust": 3},
        {"callback": 3},
        {"eval_env": 3},
        {"log_folder": 3},
        {"save_freq": "often"},
        {"push_to": 3},
        {"device": 3.5},
    ],
    ids=str,
)
def test_a_wrong_type_is_a_zoo_error(quick, tmp_path, arguments):
    with pytest.raises(zoo.ZooError):
        quick(**arguments)
    assert not list(tmp_path.iterdir())
