import csv
import functools
import io
import json

import gymnasium as gym
import pytest
import torch
from PIL import Image
from stable_baselines3 import PPO

import zoo
from tests.evaluation.test_compare import Lottery
from tests.support.repos import bare_point, write_files
from zoo.evaluation.compare_seeds import holds_seeds, methods_in


@functools.cache
def _model(env):
    return PPO("MlpPolicy", gym.make(env) if env else Lottery(), policy_kwargs={"net_arch": []}, device="cpu")


def agent(action, env=None, **attributes):
    """The zip of an agent whose mean return on the Lottery is `action`."""
    model, content = _model(env), io.BytesIO()
    torch.nn.init.constant_(model.policy.action_net.bias, action)
    usual = {"seed": None, "gamma": 0.99, "num_timesteps": 100, "start_time": 0, "_total_timesteps": 100}
    vars(model).update(usual | {"_n_updates": 0} | attributes)
    model.save(content)
    return content.getvalue()


def seeds(name, actions, **attributes):
    return {name.format(seed): agent(action, seed=seed, **attributes) for seed, action in enumerate(actions, start=1)}


def rl_zoo_run(number, env="CartPole-v1", **attributes):
    run = f"ppo/{env}_{number}"
    return {
        f"{run}/{env}.zip": agent(number, env, seed=number, **attributes),
        f"{run}/rl_model_50_steps.zip": agent(-number, env, seed=number),
        f"{run}/{env}/args.yml": f"algo: ppo\nenv: {env}\nseed: {number}\n",
        f"{run}/{env}/config.yml": "policy: MlpPolicy\nn_timesteps: 100\n",
    }


def found(folder):
    return {method.name.removeprefix(str(folder)): len(method.runs) for method in methods_in(folder)[0]}


def test_a_folder_of_seeds_is_one_contender(tmp_path):
    write_files(tmp_path, seeds("a/seed{}.zip", [-0.3, 0, 0.1, 0.2, 0.3]) | seeds("b/run{}/model.zip", [0.5, 0.6, 0.7]))
    sources = tmp_path / "a", tmp_path / "b", lambda _: [-1]
    a, b, lazy = zoo.compare(*sources, env=Lottery, episodes=5, out=tmp_path / "table.csv")["agents"]
    assert [each["runs"] for each in (a, b, lazy)] == [5, 3, 1]
    assert [each["rank"] for each in (a, b, lazy)] == [2, 1, 3]
    assert [each["verdict"] for each in (a, b, lazy)] == [None, "better", "worse"]
    second, middle, fourth = (a["run_returns"][str(tmp_path / f"a/seed{seed}.zip")] for seed in (2, 3, 4))
    assert middle == zoo.evaluate(tmp_path / "a/seed3.zip", env=Lottery, episodes=5)["returns"]
    assert a["iqm"] == pytest.approx(sum(second + middle + fourth) / 15)
    assert b["probability_of_improvement"]["mean"] == 1
    assert 0.5 < b["probability_of_improvement"]["ci_low"] < 0.8
    assert a["success_ci_low"] < a["success_rate"] < a["success_ci_high"]
    table = csv.DictReader((tmp_path / "table.csv").read_text().splitlines())
    assert [row["probability_of_improvement"] for row in table] == ["", "1.0", "0.0"]


def test_the_report_names_too_few_seeds_and_each_run_that_is_left_out(zoo_cli, tmp_path):
    files = seeds("a/seed{}.zip", [0, 1, float("nan")], env="CartPole-v1") | {"a/seed4.zip": b"PK"}
    copy = agent(2, "CartPole-v1")
    write_files(tmp_path, files | {"b/one.zip": copy, "b/two.zip": copy})
    how = "--env", "CartPole", "--episodes", 2, "--random", "-o", tmp_path / "out.png"
    outcome = zoo_cli("compare", tmp_path / "a", tmp_path / "b", *how)
    report = outcome.stdout.replace(f"{tmp_path}/", "")
    assert "b against a: too few seeds to tell." in report, outcome.stderr
    assert "random (a single agent) against a: too few seeds" in report
    assert "a/seed3.zip is left out. a/seed3.zip has NaN" in report
    assert "a/seed4.zip is left out." in report
    assert "b/two.zip is left out. It has the same weights as b/one.zip." in report
    assert Image.open(tmp_path / "out.png").width > 1000


def test_of_several_envs_the_shared_one_is_compared(tmp_path):
    write_files(tmp_path / "a", rl_zoo_run(1, "Acrobot-v1") | rl_zoo_run(1) | rl_zoo_run(2))
    write_files(tmp_path / "b", rl_zoo_run(3))
    result = zoo.compare(tmp_path / "a", tmp_path / "b", episodes=2)
    assert result["env"] == "CartPole-v1"
    assert [each["runs"] for each in result["agents"]] == [2, 1]


def test_a_finished_study_is_its_winner(tmp_path):
    files = seeds("confirmations/1_{}/model.zip", [0, 1]) | seeds("confirmations/11_{}/model.zip", [2, 3], gamma=0.5)
    write_files(tmp_path, files | seeds("trials/{}/model.zip", [4]))
    write_files(tmp_path, {"study.json": "{}", "summary.json": json.dumps({"best": {"trial": 1}})})
    (method,), _ = methods_in(tmp_path)
    assert [run.parent.name for run in method.runs] == ["1_1", "1_2"]


def test_the_methods_of_a_sweep_are_its_cells(tmp_path):
    for cell in (1, 2):
        for seed in (1, 2):
            run = tmp_path / f"model/run_map_seed={cell}_seed{seed}"
            args = f"algo: ppo\nenv: CartPole-v1\nenv_code: {{Mine: comment{seed}}}\n"
            files = {"CartPole-v1.zip": agent(cell + seed / 4, seed=seed), "CartPole-v1/args.yml": args}
            write_files(run, files | {"CartPole-v1/config.yml": "policy: MlpPolicy\nn_timesteps: 100\n"})
    (tmp_path / "sweep.json").write_text("{}")
    assert found(tmp_path) == {"/model/run_map_seed=1_seed*": 2, "/model/run_map_seed=2_seed*": 2}


def test_other_settings_are_other_methods(tmp_path):
    write_files(tmp_path, rl_zoo_run(1) | rl_zoo_run(2) | rl_zoo_run(3, gamma=0.9))
    assert found(tmp_path) == {" (gamma 0.99)": 2, " (gamma 0.9)": 1}


@pytest.mark.parametrize("names", [("bonus=0_seed{}.zip", "bonus=1_seed{}.zip"), ("plain/{}.zip", "curious/{}.zip")])
def test_names_part_what_no_checkpoint_records(tmp_path, names):
    write_files(tmp_path, seeds(names[0], [1, 2]) | seeds(names[1], [3, 4]))
    assert found(tmp_path) == {f"/{name.format('*')}": 2 for name in names}


def test_a_value_that_each_run_adapts_is_no_setting(tmp_path):
    write_files(tmp_path, {f"seed{seed}.zip": agent(seed, gamma=seed / 10) for seed in (1, 2, 3)})
    assert found(tmp_path) == {"": 3}


def test_the_checkpoints_of_a_run_count_once(tmp_path):
    for seed in (1, 2):
        names = {f"final/{seed}.zip": 100, f"best/{seed}/best_model.zip": 100, f"{seed}/halfway.zip": 50}
        write_files(tmp_path, {n: agent(seed + len(n), start_time=seed, num_timesteps=at) for n, at in names.items()})
    (method,), _ = methods_in(tmp_path)
    assert method.runs == [tmp_path / "final/1.zip", tmp_path / "final/2.zip"]


def test_a_script_that_never_saved_its_last_model_has_not_finished(tmp_path):
    write_files(tmp_path, seeds("{}/final.zip", [1, 2]) | {"3/rl_model_50_steps.zip": agent(3, num_timesteps=50)})
    (method,), left_out = methods_in(tmp_path)
    assert len(method.runs) == 2
    assert list(left_out) == [str(tmp_path / "3/rl_model_50_steps.zip")]


def test_a_seed_that_failed_before_it_trained_is_listed(tmp_path):
    write_files(tmp_path, seeds("seed{}/model.zip", [1, 2]) | {"seed3/worker.log": "boom", "plots/a.png": ""})
    assert methods_in(tmp_path)[1] == {str(tmp_path / "seed3"): "It holds no agent."}


def test_a_run_folder_is_one_agent_and_a_sweep_of_one_seed_is_a_method(tmp_path):
    write_files(tmp_path / "logs", rl_zoo_run(1))
    assert not holds_seeds(tmp_path / "logs/ppo/CartPole-v1_1")
    (tmp_path / "logs/ppo/CartPole-v1_1").rename(tmp_path / "logs/ppo/CartPole-v1_seed1")
    assert holds_seeds(tmp_path / "logs")


def test_runs_that_failed_or_stopped_are_left_out(tmp_path):
    files = (
        rl_zoo_run(1)
        | rl_zoo_run(2, num_timesteps=60)
        | {
            "ppo/failed/status.json": json.dumps({"state": "failed", "message": "NaN"}),
            "ppo/killed/status.json": json.dumps({"state": "running", "num_timesteps": 64, "total_timesteps": 100}),
            "ppo/killed/resume/000000000064.zip": bare_point(64),
        }
    )
    (method,), left_out = methods_in(write_files(tmp_path, files))
    assert method.runs == [tmp_path / "ppo/CartPole-v1_1"]
    assert list(left_out.values()) == [
        "It has not finished training: stopped at step 60.",
        "Its training failed: NaN",
        "It has not finished training: stopped at step 64.",
    ]


@pytest.mark.parametrize("name", ["run{}_epoch{}.zip", "{}/{}/model.zip", "epoch{1}_seed{0}.zip"])
@pytest.mark.parametrize("reset", [True, False])
def test_the_saves_of_a_loop_of_learn_calls_count_once(tmp_path, name, reset):
    for run in (1, 2):
        model = PPO("MlpPolicy", Lottery(), n_steps=8, batch_size=8, n_epochs=2, policy_kwargs={"net_arch": []})
        for epoch in (9, 10, 11):
            (path := tmp_path / name.format(run, epoch)).parent.mkdir(parents=True, exist_ok=True)
            model.learn(8, reset_num_timesteps=reset).save(path)
    (method,), _ = methods_in(tmp_path)
    assert method.runs == [tmp_path / name.format(run, 11) for run in (1, 2)]


def test_runs_whose_updates_stopped_early_are_no_loop(tmp_path):
    write_files(tmp_path, {f"{run}.zip": agent(run, start_time=run, _n_updates=90 + run) for run in (1, 2, 3)})
    assert found(tmp_path) == {"": 3}


@pytest.mark.parametrize("final", ["seed{}/final.zip", "seed{}/final/model.zip"])
def test_each_seed_plays_its_own_best_model(tmp_path, final):
    bests = seeds("seed{}/best/best_model.zip", [0.5, 0.6])
    write_files(tmp_path / "a", seeds(final, [0, 0.1, 0.2]) | bests)
    write_files(tmp_path / "shared", seeds("seed{}.zip", [0, 0.1]) | {"best_model.zip": agent(1)})
    how = {"env": Lottery, "episodes": 3, "load_best": True, "random": True}
    played = zoo.compare(tmp_path / "a", tmp_path / "a/seed1", **how)["agents"][0]["run_returns"]
    assert list(played.values()) == [
        zoo.evaluate(tmp_path / "a" / n, env=Lottery, episodes=3)["returns"] for n in bests
    ]
    with pytest.raises(zoo.ZooError, match=r"no best_model\.zip in a folder of its own"):
        zoo.compare(tmp_path / "a", tmp_path / "shared", **how)
