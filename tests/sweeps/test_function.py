"""`zoo.sweep` and `zoo.tune`, for a function that builds the model."""

import functools
import importlib.util
import io
import json
import os
import pickle
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path

import gymnasium as gym
import nbclient
import nbformat
import numpy as np
import pytest
import sb3_contrib
import stable_baselines3 as sb3
import torch
from gymnasium.envs.classic_control import CartPoleEnv
from stable_baselines3.common.callbacks import CheckpointCallback, EvalCallback, StopTrainingOnMaxEpisodes
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.monitor import Monitor, load_results
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize
from torch import nn

import zoo
from tests.support.mishaps import Mishap, wait_for
from tests.support.sweeps import BESIDE, SCRIPT, weights, written
from zoo.evaluation.plot import read_groups
from zoo.sweeps.function import function_settings
from zoo.sweeps.shipping import pack

needs_optuna = pytest.mark.skipif(not importlib.util.find_spec("optuna"), reason="needs the extra `tune`")
QUICK = {"engine": "sb3", "eval_episodes": 2}
TINY = {"n_steps": 16, "batch_size": 16, "n_epochs": 1}


def make_model(seed, gamma=0.99, policy_kwargs=None, **others):
    env = VecNormalize(VecFrameStack(make_vec_env("CartPole-v1", 2), 2))
    policy_kwargs = {"net_arch": [4], **(policy_kwargs or {})}
    others.setdefault("ent_coef", float(os.environ.get("ZOO_TEST_ENTROPY", 0)))
    return sb3.PPO("MlpPolicy", env, seed=seed, gamma=gamma, policy_kwargs=policy_kwargs, **TINY, **others)


def sweep(folder, make=make_model, **changes):
    settings = {"seeds": 2, "grid": {"policy_kwargs": [{"activation_fn": nn.ReLU}]}, **QUICK, **changes}
    return zoo.sweep(make, 128, folder=folder, **settings)


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return sweep(tmp_path_factory.mktemp("function"), jobs=2)


@pytest.fixture
def copy(plain, tmp_path):
    return shutil.copytree(plain["folder"], tmp_path / "sweep")


def test_a_run_is_the_one_that_learn_gives(plain, tmp_path):
    alone = zoo.learn(make_model(2, policy_kwargs={"activation_fn": nn.ReLU}), 128, folder=tmp_path, **QUICK)
    first, second = plain["runs"]
    assert weights(second["run"]) == weights(alone) != weights(first["run"])
    assert second["mean_reward"] == zoo.runs(alone)[0]["last_evaluation"]["mean_reward"]


def test_the_summary_says_what_the_function_built(plain):
    (result,) = plain["results"]
    assert result["algorithm"] == "ppo"
    assert result["env"] == "CartPole-v1"
    assert result["hyperparameters"] == {"policy_kwargs": {"activation_fn": "ReLU"}}
    assert json.loads(Path(plain["folder"], "summary.json").read_text()) == {**plain, "format": 1}


def test_other_commands_read_the_folder(plain):
    assert [row["seed"] for row in zoo.runs(plain["folder"])] == [1, 2]
    assert [group.seeds for group in read_groups(plain["folder"])] == [2]
    assert zoo.inspect(plain["runs"][0]["run"])["num_timesteps"] == 128


@pytest.mark.slow
def test_more_seeds_extend_it(plain, copy):
    before = written(copy)
    assert sweep(copy, seeds=3)["results"][0]["scores"][:2] == plain["results"][0]["scores"]
    assert before.items() < written(copy).items()


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"make": functools.partial(make_model, gamma=0.5)}, "make_model has changed"),
        ({"eval_env": "CartPole-v1"}, "eval_env has changed"),
        ({"callback": StopTrainingOnMaxEpisodes(5)}, "callback has changed"),
    ],
)
def test_other_code_is_refused(copy, changes, complaint):
    with pytest.raises(zoo.ZooError, match=complaint):
        sweep(copy, **changes)


@pytest.mark.parametrize("seeds", [2, pytest.param(3, marks=pytest.mark.slow)])
def test_settings_that_the_function_reads_from_outside_must_stay(copy, monkeypatch, seeds):
    monkeypatch.setenv("ZOO_TEST_ENTROPY", "0.5")
    with pytest.raises(zoo.ZooError, match=r"ent_coef: 0\.0 in the folder, 0\.5 now"):
        sweep(copy, seeds=seeds)
    assert not list(copy.glob("*/*_seed3"))


@pytest.mark.slow
def test_a_setting_that_the_env_reads_must_stay_though_no_open_episode_shows_it(tmp_path, monkeypatch):
    class Bonus(CartPoleEnv):
        def __init__(self):
            super().__init__()
            self.bonus = float(os.environ["ZOO_TEST_BONUS"])

        def step(self, action):
            observation, reward, terminated, *rest = super().step(action)
            return observation, reward + self.bonus * terminated, terminated, *rest

    def run(bonus, seeds):
        monkeypatch.setenv("ZOO_TEST_BONUS", bonus)
        return sweep(tmp_path, lambda seed: sb3.PPO("MlpPolicy", Bonus(), seed=seed, **TINY), seeds=seeds, grid=None)

    assert run("1", seeds=1) == run("1", seeds=1)
    with pytest.raises(zoo.ZooError, match="Bonus's bonus has another value now"):
        run("100", seeds=2)


@pytest.mark.slow
def test_a_cached_property_reaches_the_workers_and_must_stay(tmp_path):
    def run(value):
        class Cached(CartPoleEnv):
            @functools.cached_property
            def prize(self):
                return value

            def step(self, action):
                return super().step(action)[0], self.prize, True, False, {}

        return sweep(tmp_path, lambda seed: sb3.PPO("MlpPolicy", Cached(), seed=seed, **TINY), seeds=1, grid=None)

    assert run(7.0)["runs"][0]["mean_reward"] == 7
    with pytest.raises(zoo.ZooError, match="Cached"):
        run(8.0)


@pytest.mark.slow
def test_the_agent_that_the_function_loads_must_stay(tmp_path):
    def run():
        return sweep(tmp_path / "sweep", lambda: sb3.PPO.load(tmp_path / "base", stacked()), seeds=1, grid=None)

    make_model(1).learn(32).save(tmp_path / "base")
    assert run() == run()
    make_model(2).learn(32).save(tmp_path / "base")
    with pytest.raises(zoo.ZooError, match="another trained agent"):
        run()


@pytest.mark.slow
def test_each_run_has_its_own_draws_from_a_generator_without_a_seed(tmp_path):
    def drawn():
        free, fixed = np.random.default_rng(), np.random.default_rng(0)
        summary = sweep(tmp_path, lambda seed: make_model(seed, free.random(), vf_coef=fixed.random()), grid=None)
        return [zoo.load(run["run"]).model for run in summary["runs"]]

    first, second = drawn()
    assert first.gamma != second.gamma == drawn()[1].gamma
    assert first.vf_coef == second.vf_coef == np.random.default_rng(0).random()


@pytest.mark.slow
def test_what_the_script_changed_in_its_libraries_reaches_the_workers_and_must_stay(tmp_path, monkeypatch):
    stock = CartPoleEnv.step

    @functools.wraps(stock)
    def step(self, action):
        pay = sb3.sac.policies.LOG_STD_MAX + torch.backends.cudnn.benchmark
        return stock(self, action)[0], pay, True, False, {}

    monkeypatch.setattr(CartPoleEnv, "step", step)
    monkeypatch.setattr(sb3.sac.policies, "LOG_STD_MAX", 10)
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    assert sweep(tmp_path, seeds=1)["results"][0]["scores"] == [11]
    monkeypatch.setattr(sb3.sac.policies, "LOG_STD_MAX", 20)
    with pytest.raises(zoo.ZooError, match="LOG_STD_MAX was 10 and is now 20"):
        sweep(tmp_path, seeds=1)


def test_a_patch_that_cannot_be_sent_is_refused(tmp_path, monkeypatch):
    lock = threading.Lock()
    monkeypatch.setattr(sb3.PPO, "train", lambda _: lock)
    with pytest.raises(zoo.ZooError, match=r"Can't send PPO\.train"):
        sweep(tmp_path)


def stacked():
    return VecNormalize(VecFrameStack(make_vec_env("CartPole-v1"), 2))


@pytest.mark.slow
def test_envs_that_are_already_made_are_sent_whole_and_made_again_the_same(plain, tmp_path):
    def run():
        return sweep(tmp_path, seeds=1, eval_env=stacked(), callback=EvalCallback(stacked(), eval_freq=32))

    first = run()
    assert first["runs"][0]["mean_reward"] == plain["runs"][0]["mean_reward"]
    assert run() == first


class Simulator(CartPoleEnv, gym.utils.EzPickle):
    def __init__(self):
        super().__init__()
        gym.utils.EzPickle.__init__(self)


def test_a_simulator_is_sent_with_what_the_script_set_on_it():
    env = Simulator()
    env.gravity = 1.0
    pickled = io.BytesIO(pickle.loads(pack({"env": VecNormalize(make_vec_env(lambda: env))}))[-1])
    unpickler = pickle.Unpickler(pickled)
    *_, (objects, *_) = (unpickler.load() for _ in range(3))
    assert objects["env"].get_attr("gravity") == [1.0]


def test_a_schedule_is_shown_with_its_numbers():
    def linear(start):
        return lambda left: left * start

    shown = function_settings(make_model, 1, None, None, {}, None).shown({"learning_rate": linear(0.003)})
    assert shown["learning_rate"].startswith("linear(0.003)#")


@pytest.mark.slow
def test_the_function_may_return_a_callback_of_the_runs_own(tmp_path):
    def make(seed):
        return make_model(seed), CheckpointCallback(64, tmp_path / f"mine{seed}")

    sweep(tmp_path / "sweep", make, grid=None)
    assert sorted(path.parent.name for path in tmp_path.glob("mine*/*.zip")) == ["mine1", "mine2"]


@pytest.mark.slow
def test_envs_in_the_grid_are_pooled(tmp_path):
    grid = {"env": ["CartPole-v1", "MountainCar-v0"]}
    summary = sweep(tmp_path, lambda seed, env: sb3.PPO("MlpPolicy", env, seed=seed, **TINY), seeds=1, grid=grid)
    assert [row["hyperparameters"] for row in summary["aggregate"]] == [{}]


@pytest.mark.slow
def test_a_function_that_fixes_the_seed_still_gets_each_runs_own(plain, tmp_path):
    (run,) = sweep(tmp_path, lambda seed, **values: make_model(0, **values), seeds=[2])["runs"]
    assert weights(run["run"]) == weights(plain["runs"][1]["run"])


@pytest.mark.slow
def test_a_function_whose_runs_all_failed_may_be_mended(tmp_path):
    with pytest.raises(zoo.ZooError, match="must return an SB3 model"):
        sweep(tmp_path, lambda: None, seeds=1, grid=None)
    assert sweep(tmp_path, seeds=1, grid=None)["results"][0]["seeds"] == [1]


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"make": lambda seed, gamma: None, "grid": {"gama": [1]}}, "Did you mean gamma"),
        ({"make": lambda seed, gamma: None, "grid": None}, "missing a required argument: 'gamma'"),
        ({"make": "ppo"}, "must be a function"),
        ({"make": functools.partial(make_model, lock=threading.Lock())}, "Can't send make_model"),
        ({"grid": {"gamma": 0.9}}, "a list of values for gamma"),
        ({"grid": {"seed": [1, 2]}}, "Pass seeds="),
        ({"grid": {"gamma": [1, "1"]}}, "Two cells"),
        ({"seeds": []}, "takes how many"),
        ({"n_jobs": 2}, "Did you mean jobs"),
    ],
)
def test_mistakes_stop_it_before_any_run(tmp_path, changes, complaint):
    with pytest.raises(zoo.ZooError, match=complaint):
        sweep(tmp_path, **changes)
    assert not list(tmp_path.glob("[!.]*"))


def suggest(trial):
    values = {"policy_kwargs.activation_fn": trial.suggest_categorical("activation", [nn.ReLU, nn.Tanh])}
    if trial.suggest_categorical("discounts", [True, False]):
        values["gamma"] = trial.suggest_float("gamma", 0.5, 0.9)
    if trial.number == 1:
        raise ValueError("no such values")
    return values | {"learning_rate": float("nan") if trial.number == 2 else 0.01}


def tune(folder, **changes):
    settings = {"space": suggest, "top": 1, "seeds": 1, "round_size": 4, **QUICK, **changes}
    return zoo.tune(make_model, 128, folder=folder, **settings)


@needs_optuna
@pytest.mark.slow
def test_a_study_draws_from_a_function_and_refuses_another(tmp_path):
    summary = tune(tmp_path, trials=2)
    assert [trial["error"] for trial in summary["trials"]] == [None, "ValueError: no such values"]
    values, model = summary["best"]["hyperparameters"], zoo.load(tmp_path / "confirmations/0_0").model
    assert model.policy.activation_fn.__name__ == values["policy_kwargs.activation_fn"]
    assert model.gamma == values.get("gamma", 0.99)
    assert make_model(0, **summary.best_keywords).policy.activation_fn is model.policy.activation_fn
    assert tune(tmp_path, trials=2) == summary
    with pytest.raises(zoo.ZooError, match="space has changed"):
        tune(tmp_path, space=lambda trial: {"gamma": trial.suggest_float("gamma", 0.5, 0.9)})


@needs_optuna
@pytest.mark.slow
def test_each_trial_keeps_its_values_though_the_space_reuses_a_dict(tmp_path):
    defaults = {"policy_kwargs": {}}

    def space(trial):
        defaults["policy_kwargs"]["net_arch"] = [trial.number + 1]
        return defaults.copy()

    trials = tune(tmp_path, space=space, trials=2)["trials"]
    assert [trial["hyperparameters"]["policy_kwargs"]["net_arch"] for trial in trials] == [[1], [2]]
    assert zoo.load(tmp_path / "trials/0").model.policy.net_arch == [1]


@needs_optuna
@pytest.mark.slow
def test_a_first_trial_that_the_function_cannot_take_stops_no_other(tmp_path):
    summary = tune(tmp_path, space=lambda trial: {"gamma" if trial.number else "seed": 0.9}, trials=2, round_size=1)
    assert [trial["state"] for trial in summary["trials"]] == ["failed", "complete"]


@needs_optuna
def test_a_study_whose_space_prunes_every_trial_says_so(tmp_path):
    def space(trial):
        raise importlib.import_module("optuna").TrialPruned

    with pytest.raises(zoo.ZooError, match="Every trial was pruned"):
        tune(tmp_path, space=space)


@needs_optuna
@pytest.mark.slow
def test_a_study_extended_on_one_worker_equals_one_run_whole_on_two(tmp_path):
    tune(tmp_path / "extended", trials=6, jobs=1)
    extended, whole = tune(tmp_path / "extended", trials=14, jobs=1), tune(tmp_path / "whole", trials=14, jobs=2)
    assert extended["trials"] == whole["trials"]
    assert extended["confirmed"] == whole["confirmed"]
    assert {trial["state"] for trial in whole["trials"]} == {"complete", "pruned", "failed"}
    assert whole["trials"][2]["state"] == "failed"
    assert {"gamma" in trial["hyperparameters"] for trial in whole["trials"][3:]} == {True, False}


@needs_optuna
@pytest.mark.slow
def test_a_space_file_gives_keywords_and_pauses_change_nothing(tmp_path):
    space = "learning_rate: {low: 1e-4, high: 1e-2, schedule: linear}\npolicy_kwargs: {activation_fn: [nn.ELU]}"
    (tmp_path / "space.yml").write_text(space)
    summary = tune(tmp_path / "study", space=tmp_path / "space.yml", trials=1)
    trial = zoo.load(tmp_path / "study/trials/0").model
    model = make_model(0, policy_kwargs={"activation_fn": nn.ELU}, learning_rate=trial.lr_schedule)
    assert trial.lr_schedule(0) == 0
    assert weights(tmp_path / "study/trials/0") == weights(zoo.learn(model, 128, folder=tmp_path / "whole", **QUICK))
    assert "nn.ELU" in Path(summary["recipe"]).read_text()


@pytest.mark.slow
def test_a_failure_stops_no_other_run_and_a_dead_workers_goes_on(plain, tmp_path):
    (tmp_path / "raise-1").touch()
    (tmp_path / "kill-2").touch()
    first, second = sweep(tmp_path / "sweep", callback=Mishap(tmp_path, 100), save_freq=32, jobs=1)["runs"]
    assert first["error"] == "RuntimeError: the simulator broke"
    assert "from step" in Path(second["run"], "worker.log").read_text()
    assert weights(second["run"]) == weights(plain["runs"][1]["run"])


@pytest.mark.slow
def test_a_run_that_a_callback_ends_is_scored_there(tmp_path):
    (run,) = sweep(tmp_path, callback=StopTrainingOnMaxEpisodes(1), seeds=1)["runs"]
    assert 0 < run["num_timesteps"] < 128


@pytest.mark.slow
def test_scoring_leaves_the_functions_own_monitor_alone(tmp_path):
    def make(seed):
        env = Monitor(gym.wrappers.TimeLimit(CartPoleEnv(), 4), str(tmp_path / "mine"))
        return sb3.PPO("MlpPolicy", env, seed=seed, **TINY)

    for _ in range(2):  # the second call builds the run again, to check it
        sweep(tmp_path / "sweep", make, seeds=1, grid=None, eval_episodes=50)
        assert len(load_results(tmp_path)) == 128 // 4


@pytest.mark.slow
def test_any_algorithm_will_do(tmp_path):
    def make(seed, algo):
        env = gym.make("CartPole-v1" if "DQN" in algo.__name__ else "Pendulum-v1", max_episode_steps=10)
        policy = "MlpLstmPolicy" if algo is sb3_contrib.RecurrentPPO else "MlpPolicy"
        return algo(policy, env, seed=seed, **({"n_steps": 32} if policy != "MlpPolicy" or algo is trpo else {}))

    trpo = sb3_contrib.TRPO
    algos = [sb3.A2C, sb3.DDPG, sb3.DQN, sb3.SAC, sb3.TD3, trpo]
    algos += [sb3_contrib.ARS, sb3_contrib.CrossQ, sb3_contrib.QRDQN, sb3_contrib.RecurrentPPO, sb3_contrib.TQC]
    summary = zoo.sweep(make, 104, seeds=1, grid={"algo": algos}, folder=tmp_path, eval_episodes=1)
    assert [result["error"] for result in summary["results"]] == [None] * len(algos)
    assert len({result["algorithm"] for result in summary["results"]}) == len(algos)


@pytest.mark.slow
@pytest.mark.parametrize("how", ["script", "command", "notebook"])
def test_a_scripts_own_code_reaches_the_workers_and_the_script_runs_once(tmp_path, how):
    (tmp_path / "beside.py").write_text(BESIDE)
    if how == "notebook":
        notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, SCRIPT.split("\n\n"))))
        printed = str(nbclient.execute(notebook, cwd=tmp_path, timeout=300).cells[1].outputs)
    else:
        more = 'assert scores("apart", lambda seed: make_model(seed, 1, "id", SubprocVecEnv), 1)[0] == [[202]]'
        (tmp_path / "script.py").write_text(SCRIPT + more)
        program = ["script.py"] if how == "script" else ["-c", SCRIPT]
        printed = subprocess.check_output([sys.executable, *program], cwd=tmp_path, text=True)
    logs = "".join(path.read_text() for path in tmp_path.rglob("worker.log"))
    assert (printed + logs).count("the script runs") == 1
    if how != "command":  # which has no source
        assert all("Paid.step" in path.read_text() for path in tmp_path.glob("sweep/*/*/*/args.yml"))


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_stopped_script_goes_on_exactly(plain, tmp_path, number):
    program = f"""
import signal; signal.signal(signal.SIGINT, signal.default_int_handler)
from tests.sweeps.test_function import Mishap, sweep
sweep({str(tmp_path / "sweep")!r}, callback=Mishap({str(tmp_path)!r}, 40), jobs=1)
"""
    (tmp_path / "stall-1").touch()
    with subprocess.Popen([sys.executable, "-c", program], stderr=subprocess.DEVNULL) as process:
        wait_for(tmp_path / "stall-1.seen", process)
        process.send_signal(number)
    runs = sweep(tmp_path / "sweep", callback=Mishap(str(tmp_path), 40))["runs"]
    assert "from step" in Path(runs[0]["run"], "worker.log").read_text()
    assert [weights(run["run"]) for run in runs] == [weights(run["run"]) for run in plain["runs"]]
