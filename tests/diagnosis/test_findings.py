"""Findings about training. Real runs show that the logs carry them; written logs show where each rule draws its line.

benchmarks/diagnoses.py measures the rules on many real runs.
"""

import json
import re
import shlex
import shutil
import subprocess
import sys

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
from stable_baselines3 import DQN, PPO
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

import zoo
from tests.support.runs import progress
from zoo.diagnosis.rules import CODES

STEPS = 100_000
RISING, FLAT = np.linspace(20, 500, 400), np.tile([8.0, 9, 10, 11], 100)
BROKEN = ["--env", "benchmarks.broken_envs:Broken", "--eval-freq", -1, "--seed", 0, "--json"]


def found(run, **options):
    return {each["code"]: each for each in zoo.inspect(run, **options)["findings"] if each["code"] in CODES}


def command(finding):
    return shlex.split(re.findall(r"`zoo ([^`]+)`", finding["remedy"])[-1])


@pytest.fixture(scope="module")
def trained(zoo_cli, tmp_path_factory):
    """A tiny run of each kind, on an env for which no shipped agent gives a yardstick."""
    logs = tmp_path_factory.mktemp("my logs")
    settings = {"ppo": ["n_steps:8", "batch_size:8"], "dqn": ["buffer_size:8"]}
    return {
        algo: zoo_cli(
            "train", "--algo", algo, *BROKEN, "--env-kwargs", "task:CartPole-v1", "-n", 8, "-f", logs, "-params", *own
        ).json["run"]
        for algo, own in settings.items()
    }


@pytest.fixture
def run_with(trained, tmp_path):
    """One of those, with the logs of a longer run. A column is a number, or the values of 50 rows."""

    def write(returns=RISING, columns=None, scores=None, algo="ppo", steps=STEPS, planned=STEPS, start=0):
        run = shutil.copytree(trained[algo], tmp_path / "Broken_1")
        status = {"state": "finished" if steps >= planned else "stopped", "num_timesteps": steps}
        (run / "status.json").write_text(json.dumps(status | {"total_timesteps": planned}))
        episodes = "".join(f"{value},200,1\n" for value in returns)
        (run / "0.monitor.csv").write_text(f'#{{"start_steps": {start}}}\nr,l,t\n{episodes}')
        rows = {"time/total_timesteps": np.linspace(start, steps, 50, dtype=int), "scale/obs_max": 1}
        rows |= {"scale/reward_mean": 1, "scale/reward_max": 1}
        pd.DataFrame(rows | (columns or {})).to_csv(run / "progress.csv", index=False)
        if scores is not None:
            np.savez(run / "evaluations.npz", timesteps=np.linspace(0, steps, len(scores) + 1)[1:], results=scores)
            shutil.copy(run / "Broken.zip", run / "best_model.zip")
        return run

    return write


def noisy(*means, spread=5):
    return np.array(means)[:, None] + spread * np.linspace(-1, 1, 10)


HUGE_LOSS = {"train/value_loss": 4.6e11, "train/explained_variance": 0, "scale/reward_mean": 1e4}
TINY_REWARDS = {"scale/reward_mean": 1e-5, "scale/reward_max": 1e-5}
RARE_GOAL = {"scale/reward_mean": 0, "scale/reward_max": 0.001}
SPIKE = {"train/approx_kl": [0.01, 8, *[0] * 48], "train/clip_fraction": [0.1, 0.6, *[0] * 48]}


@pytest.mark.parametrize(
    ("code", "logs"),
    [
        ("reward-scale", {"columns": HUGE_LOSS}),
        ("reward-scale", {"returns": RISING * 1e-5, "columns": TINY_REWARDS}),
        ("reward-scale", {"algo": "dqn", "columns": {"scale/reward_mean": 1e4, "scale/reward_max": 1e4}}),
        ("observation-scale", {"columns": {"scale/obs_max": 900, "scale/obs_feature/2": 900}}),
        ("observation-scale", {"columns": {"scale/obs_max": 1e-4}}),
        ("steps-too-large", {"columns": {"train/approx_kl": 0.4, "train/clip_fraction": 0.6}}),
        ("steps-too-large", {"returns": FLAT, "columns": SPIKE}),
        ("steps-too-large", {"returns": FLAT, "columns": SPIKE, "start": 20_000}),
        ("steps-too-large", {"returns": [*RISING, *FLAT], "columns": SPIKE, "planned": 10 * STEPS}),
        ("entropy-collapse", {"returns": FLAT, "columns": {"train/entropy_loss": -0.001}}),
        ("entropy-collapse", {"returns": [*[500] * 12, *FLAT], "columns": {"train/entropy": 0.001}, "start": 20_000}),
        ("no-reward-signal", {"returns": [-200] * 400}),
        ("no-reward-signal", {"columns": {"scale/reward_mean": 0, "scale/reward_max": 0}}),
        ("no-episode-ends", {"returns": []}),
        ("values-diverge", {"algo": "dqn", "columns": {"train/q_value": np.geomspace(1, 1e6, 50)}}),
        ("values-diverge", {"algo": "dqn", "columns": {"train/td_error": np.geomspace(1, 1e6, 50)}}),
        ("lost-its-best", {"scores": noisy(500, 500, 90)}),
        ("lost-its-best", {"scores": noisy(100, 500, 480, 90)}),
    ],
)
def test_a_broken_run_gets_its_finding_and_no_other(run_with, code, logs):
    assert list(found(run_with(**logs))) == [code]


@pytest.mark.parametrize(
    "logs",
    [
        pytest.param({"returns": [*RISING, *[500] * 900], "columns": {"train/entropy": 0.001}}, id="solved"),
        pytest.param({"returns": [500] * 400, "columns": {"train/entropy": 0.001}, "start": 20_000}, id="trained on"),
        pytest.param({"returns": [-200] * 400, "planned": 10 * STEPS}, id="sparse, and early on"),
        pytest.param({"returns": [-200] * 20, "steps": 4000, "planned": 4000}, id="too short to tell"),
        pytest.param({"returns": [], "steps": 4000, "planned": 4000}, id="one long episode"),
        pytest.param({"returns": FLAT, "columns": {"train/value_loss": 1e4}}, id="as Pendulum by default"),
        pytest.param({"returns": RISING * 1e4, "columns": {"train/value_loss": 1}}, id="clipped rewards"),
        pytest.param({"returns": [0] * 399 + [0.5], "columns": RARE_GOAL}, id="a rare goal"),
        pytest.param({"returns": RISING / 10, "scores": noisy(990, 980, 300, 100)}, id="untrained, it stood still"),
        pytest.param({"columns": SPIKE}, id="a spike that did no harm"),
        pytest.param({"scores": noisy(100, 500, 200, spread=600)}, id="noisy evaluations"),
        pytest.param({"scores": noisy(100, 150, 500, 180)}, id="one lucky evaluation"),
        pytest.param({"algo": "dqn", "columns": {"train/q_value": 180}}, id="some overestimation"),
    ],
)
def test_a_sound_run_gets_none(run_with, logs):
    assert not found(run_with(**logs))


def test_rl_zoos_trained_agents_get_none(shared):
    summaries = zoo.inspect(shared / "checkpoints" / "rl-zoo")
    assert not {each["code"] for summary in summaries for each in summary["findings"]} & set(CODES)


def test_a_shipped_recipe_that_is_cut_short_is_not_expected_to_have_found_a_sparse_reward(zoo_cli, tmp_path):
    flags = ["--algo", "a2c", "--env", "MountainCar", "-n", 10_000, "--vec-env", "native", "--eval-freq", -1, "--json"]
    assert not found(zoo_cli("train", *flags, "-f", tmp_path, "--seed", 0).json["run"])
    changed = zoo_cli("train", *flags, "-f", tmp_path, "--seed", 0, "-params", "normalize:false")
    assert "no-reward-signal" in found(changed.json["run"])


def test_the_better_checkpoint_is_named_and_is_itself_not_blamed(run_with):
    run = run_with(scores=noisy(100, 500, 480, 90))
    assert found(run)["lost-its-best"]["file"] == str(run / "best_model.zip")
    assert "lost-its-best" in found(run / "Broken.zip")
    assert not found(run, load_best=True)


def test_without_evaluations_the_training_episodes_choose_a_periodic_checkpoint(run_with):
    run = run_with([*RISING, *FLAT])
    for steps in (10_000, 45_000, 80_000):
        shutil.copy(run / "Broken.zip", run / f"rl_model_{steps}_steps.zip")
    assert command(found(run)["lost-its-best"]) == ["eval", str(run / "rl_model_45000_steps.zip")]


def test_an_rl_zoo_folder_is_judged_by_its_monitor_and_told_what_to_put_in_its_yaml(run_with):
    run = run_with(RISING * 1e6)
    (run / "progress.csv").unlink()
    (run / "Broken" / "args.yml").write_text("algo: ppo\nenv: Broken\n")
    assert "ppo.yml, set `normalize: dict(norm_obs=False, norm_reward=True)`" in found(run)["reward-scale"]["remedy"]


def test_big_logs_are_sampled_from_end_to_end_without_torch(run_with):
    run = run_with(np.repeat([-200, -200, -100], 200_000))
    script = "import sys, zoo; print(zoo.inspect(sys.argv[1])['findings'], 'torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script, run], text=True).strip() == "[] False"


@pytest.mark.parametrize("name", ["progress.csv", "0.monitor.csv", "evaluations.npz", "status.json"])
@pytest.mark.parametrize("content", [b"", b"\xff\0,\n1,2\n"])
def test_a_damaged_log_is_no_evidence(run_with, name, content):
    (run := run_with(scores=noisy(100, 500))).joinpath(name).write_bytes(content)
    assert not found(run)


def test_a_run_that_was_killed_before_its_second_resume_point_is_judged_by_its_logs(run_with):
    run = run_with(columns=HUGE_LOSS)
    (run / "status.json").write_text(json.dumps({"state": "running", "num_timesteps": 0, "total_timesteps": 10**7}))
    assert list(found(run)) == ["reward-scale"]


@pytest.mark.parametrize("ending", [b"\r", b"\r\n"])
def test_logs_may_have_a_spreadsheets_line_endings(run_with, ending):
    for log in (run := run_with(FLAT, SPIKE)).glob("*.csv"):
        log.write_bytes(ending.join(log.read_bytes().splitlines()))
    assert list(found(run)) == ["steps-too-large"]


def test_a_command_keeps_the_kind_of_envs_and_takes_no_folder_for_a_flag(run_with, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    settings = run_with(FLAT, SPIKE).rename("-run") / "Broken" / "args.yml"
    settings.write_text(settings.read_text().replace("vec_env: dummy", "vec_env: workers"))
    assert command(found("-run")["steps-too-large"])[:5] == ["train", "--like", "./-run", "--vec-env", "workers"]


def test_a_run_from_a_trained_agent_is_told_which_changes_that_agent_can_take(run_with):
    findings = found(run_with(columns=HUGE_LOSS | {"scale/obs_max": 900}, start=20_000))
    assert "`finetune` or `resume`" in findings["reward-scale"]["remedy"]
    assert "takes a new agent" in findings["observation-scale"]["remedy"]


def test_a_tiny_feature_of_a_dict_is_named_and_the_scripts_own_vecnormalize_is_changed(tmp_path):
    def make():
        space = gym.spaces.Dict({key: gym.spaces.Box(-9, 9, (2,)) for key in ("cart", "Pole")})
        return gym.wrappers.TransformObservation(
            gym.make("CartPole-v1"), lambda seen: {"cart": seen[:2], "Pole": 1e-5 * seen[2:]}, space
        )

    envs = VecNormalize(make_vec_env(make, 8), norm_obs=False)
    zoo.learn(PPO("MultiInputPolicy", envs, n_steps=64, batch_size=512, n_epochs=1, seed=0), 5120, folder=tmp_path)
    finding = found(tmp_path)["observation-scale"]
    assert re.findall(r"feature (\S+)", finding["message"]) == ["Pole[0]", "Pole[1]"]
    assert "can hardly enlarge" in finding["remedy"]
    assert "give your VecNormalize `norm_obs=True, norm_reward=True`" in finding["remedy"]


def test_a_run_prints_a_finding_once_as_it_trains_and_its_command_mends_it(zoo_cli, tmp_path):
    broken = ["--env-kwargs", "task:CartPole-v1", "scale:1e4", "features:[2]", "-f", tmp_path / "my logs"]
    outcome = zoo_cli("train", "--algo", "ppo", *BROKEN, *broken, "-n", 4096, "-params", "n_steps:256", "n_epochs:1")
    (step,) = re.findall(r"warning: observation-scale at step ([\d,]+)", outcome.stderr)
    assert int(step.replace(",", "")) < 4096
    finding = found(outcome.json["run"])["observation-scale"]
    assert re.findall(r"feature (\d)", finding["message"]) == ["2"]
    assert f"      zoo {shlex.join(command(finding))}\n" in zoo_cli("inspect", outcome.json["run"]).stdout
    assert not found(zoo_cli(*command(finding), "-f", tmp_path, "--eval-freq", -1, "--json").json["run"])


def test_a_script_is_told_once_in_all_its_rounds_what_to_change_in_its_code(tmp_path, capsys):
    envs = make_vec_env(
        lambda: gym.make("Pendulum-v1"),
        4,
        wrapper_class=gym.wrappers.TransformReward,
        wrapper_kwargs={"func": lambda r: 1e4 * r},
    )
    model = PPO("MlpPolicy", envs, n_steps=128, n_epochs=1, seed=0)
    for _ in range(2):
        zoo.learn(model, 2560, folder=tmp_path)
    assert capsys.readouterr().err.count("warning: reward-scale") == 1
    assert "VecNormalize(venv, norm_obs=False, norm_reward=True)" in found(tmp_path)["reward-scale"]["remedy"]


def test_the_remedy_normalises_a_grid_of_numbers_in_a_script_with_an_eval_callback(tmp_path):
    def grid():
        env = gym.wrappers.TransformObservation(gym.make("CartPole-v1"), lambda each: 1e4 * each, None)
        return gym.wrappers.ReshapeObservation(env, (2, 2, 1))

    def learn(name, venv, eval_venv):
        callback = EvalCallback(eval_venv, eval_freq=512, n_eval_episodes=1)
        model = PPO("MlpPolicy", venv, n_steps=128, n_epochs=1, seed=0)
        return found(zoo.learn(model, 2560, callback, folder=tmp_path / name))

    remedy = learn("raw", make_vec_env(grid, 4), make_vec_env(grid))["observation-scale"]["remedy"]
    names = {"VecNormalize": VecNormalize, "venv": make_vec_env(grid, 4), "eval_venv": make_vec_env(grid)}
    assert not learn("mended", *(eval(code, names) for code in re.findall(r"`(VecNormalize[^`]+)`", remedy)))


def test_both_engines_log_the_same_q_values_and_scales(tmp_path):
    def last(engine):
        model = DQN("MlpPolicy", "CartPole-v1", learning_starts=380, buffer_size=500, seed=0)
        row = progress(zoo.learn(model, 400, folder=tmp_path / engine, engine=engine))[-1]
        return [float(row[key]) for key in ("train/q_value", "scale/obs_max", "scale/reward_mean")]

    assert last("fast") == pytest.approx(last("sb3"), rel=0.1)


def test_the_sheet_marks_the_findings(zoo_cli, run_with, tmp_path):
    run = run_with(FLAT, SPIKE)
    assert zoo_cli("plot", run, "--diagnostics", "-o", tmp_path / "sheet.svg").status == 0
    assert (tmp_path / "sheet.svg").read_text().count("<!-- steps-too-large") == 3  # on two panels, and below them


def test_a_run_without_a_checkpoint_is_left_out_of_the_sheet(zoo_cli, run_with, tmp_path):
    (bare := tmp_path / "bare").mkdir()
    shutil.copy(run_with() / "0.monitor.csv", bare)
    outcome = zoo_cli("plot", tmp_path, "--diagnostics", "-o", tmp_path / "sheet.svg")
    assert (outcome.status, outcome.stderr.count("is left out")) == (0, 1)
    assert "Without --diagnostics" in zoo_cli("plot", bare, "--diagnostics", "-o", tmp_path / "bare.svg").stderr


@pytest.mark.parametrize("flags", [["--x", "time"], ["--metric", "length"], ["-o", "a.csv"], ["zoo:ppo/Acrobot"]])
def test_the_sheet_says_what_it_cannot_draw(zoo_cli, trained, flags):
    assert "--diagnostics" in zoo_cli("plot", "--diagnostics", trained["ppo"], *flags).stderr


def test_the_classes_of_ones_own_script_are_not_called_untrusted(tmp_path, monkeypatch):
    wrapper = type("Mine", (gym.Wrapper,), {"__module__": "__main__"})
    with monkeypatch.context() as script:
        script.setattr(sys.modules["__main__"], "Mine", wrapper, raising=False)
        zoo.learn(PPO("MlpPolicy", wrapper(gym.make("CartPole-v1")), n_steps=8, batch_size=8), 8, folder=tmp_path / "a")
    assert "Mine" not in str([zoo.inspect(tmp_path / "a")[key] for key in ("findings", "untrusted_names")])
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "elsewhere"))
    assert zoo.inspect(tmp_path / "a")["untrusted_names"] == ["__main__.Mine"]
