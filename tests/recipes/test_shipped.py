"""No shipped recipe is a trap: each starts, the robot tasks all have one, and a long run says so."""

import importlib.util
import re
from pathlib import Path

import gymnasium as gym
import pytest

import zoo
from zoo.api import train
from zoo.envs.ids import register
from zoo.recipes.algorithms import ALGORITHMS
from zoo.recipes.known_envs import ids_of_game, provider_of, split_version
from zoo.recipes.lookup import shipped_recipe
from zoo.run_folder.history import read_run
from zoo.sources.shipped import recipe_records, records_for

MEMBERS = {"adroit": "AdroitHandDoor", "atari": "Boxing", "mazes": "AntMaze_UMaze", "robots": "HandReach"}


def require(env):
    if (provider := provider_of(env)) and not importlib.util.find_spec(provider.module):
        pytest.skip(f"{provider.module} is not installed")


def start(folder, algo, env, preset=None):
    """A few updates of the recipe's own networks, wrappers and options. Only lengths are cut."""
    require(env)
    is_atari = bool(ids_of_game(env))
    recipe = shipped_recipe(algo, env, preset, is_atari)
    if recipe.get("vec_env") == "envpool":
        pytest.importorskip("envpool")
    n_envs = recipe.get("n_envs", 1)
    if algo == "ars":
        steps, short = 1, {"n_delta": 2, "n_top": 1}
    elif ALGORITHMS[algo].off_policy:
        # HER samples only finished episodes, so those are cut too.
        steps, short = 26 * n_envs, {"learning_starts": 20 * n_envs, "buffer_size": 1000, "train_freq": 2}
        short |= {"gradient_steps": 1}
    else:
        steps, short = 32 * n_envs, {"n_steps": 16}
    limit = None if is_atari else {"max_episode_steps": 20}
    options = {"hyperparams": short, "env_kwargs": limit, "eval_freq": -1, "log_folder": folder}
    return zoo.load(train(algo, env, preset=preset, n_timesteps=steps, seed=0, **options)).model


@pytest.mark.slow
@pytest.mark.parametrize("recipe", recipe_records(), ids=lambda r: f"{r['algorithm']}/{r['env']}@{r['preset']}")
def test_each_recipe_starts(tmp_path, recipe):
    model = start(tmp_path, recipe["algorithm"], MEMBERS.get(recipe["env"], recipe["env"]), recipe["preset"])
    assert model._n_updates > 0
    assert all(tensor.isfinite().all() for tensor in model.policy.parameters())


@pytest.mark.slow
@pytest.mark.parametrize(
    "env",
    [
        *("FetchPushDense", "HandManipulateEgg_BooleanTouchSensors", "PointMaze_Large_Diverse_GR", "FrankaKitchen"),
        *("PandaPickAndPlaceJointsDense", "PandaStack", "parking-parked", "AdroitHandPenSparse"),
    ],
)
def test_a_relatives_recipe_starts(tmp_path, env):
    assert start(tmp_path, "sac", env)._n_updates > 0


@pytest.mark.parametrize("algo", ["sac", "tqc"])
@pytest.mark.parametrize("member", ["FetchReach", "PandaReach", "parking"])
def test_every_robot_task_gets_a_recipe_for_a_cpu(algo, member):
    require(member)
    register(member)
    module = provider_of(member).module
    names = {split_version(env)[0] for env in gym.registry if (p := provider_of(env)) and p.module == module}
    names = {name for name in names if module != "highway_env" or name.startswith("parking")}
    assert len(names) >= 3
    for name in {re.sub(r"Maze_.+", "Maze_Large_Diverse_GRDense", name) for name in names}:  # YAML is slow to read
        recipe = shipped_recipe(algo, f"{name}-v1")
        assert max(recipe["policy_kwargs"]["net_arch"]) <= 128, name
        assert recipe["n_timesteps"] / recipe.get("n_envs", 1) <= 400_000, name


def test_a_variant_takes_its_tasks_recipe_and_a_namesake_takes_none(capsys):
    assert shipped_recipe("sac", "FetchPushDense-v4") == shipped_recipe("sac", "FetchPush-v4")
    assert capsys.readouterr().err == "note: sac has no recipe for FetchPushDense-v4; using the one for FetchPush\n"
    assert shipped_recipe("sac", "FetchPushDense-v4", "large")["batch_size"] == 2048
    assert {shipped_recipe(algo, "parking-v0")["training_episode_steps"] for algo in ("tqc", "td3", "ddpg")} == {50}
    assert [shipped_recipe("sac", env) for env in ("FetchCoffee-v0", "PandaBamboo-v0", "parking-lot-v0")] == [None] * 3


def test_only_training_episodes_are_cut_and_a_resume_stays_exact(zoo_cli, tmp_path):
    command = ["train", "--algo", "a2c", "--env", "Pendulum", "--seed", 0, "--eval-episodes", 1, "-n", 80, "--json"]
    command += ["-f", tmp_path, "--hyperparams", "n_envs:1", "training_episode_steps:7"]
    command += ["learning_rate:0.001"]
    run = zoo_cli(*command).json["run"]
    resumed = zoo_cli("resume", run, "-n", 16, "--json").json["run"]
    whole = zoo_cli(*command, "-n", 96).json["run"]
    ours, theirs = (zoo.load(folder).model.policy.parameters_to_vector() for folder in (resumed, whole))
    assert ours.tobytes() == theirs.tobytes()
    for folder in (run, resumed):
        lengths = read_run(Path(folder), "length")
        assert set(lengths.training.values) == {7}
        assert set(lengths.evaluations.values) == {200}
    assert zoo.evaluate(run, episodes=1)["mean_length"] == 200
    refused = zoo_cli(*command, "--vec-env", "native")
    assert refused.status == 2
    assert "take no training_episode_steps" in refused.stderr


def test_a_time_feature_counts_alike_in_cut_and_whole_episodes(tmp_path):
    seen = []
    recipe = {"training_episode_steps": 7, "env_wrapper": "sb3_contrib.common.wrappers.TimeFeatureWrapper"}
    options = {"hyperparams": recipe | {"n_envs": 1, "normalize": False}, "eval_freq": -1, "log_folder": tmp_path}
    train("a2c", "Pendulum", n_timesteps=8, callback=lambda at, _: seen.append(at["new_obs"][0, -1]) or True, **options)
    assert seen[:8] == pytest.approx([1 - step % 7 / 200 for step in range(1, 9)])


def test_a_run_that_ends_in_its_warm_up_says_so(zoo_cli, tmp_path):
    command = ["train", "--algo", "sac", "--env", "Pendulum", "--eval-freq", -1, "-f", tmp_path, "-n"]
    assert ["made no update" in zoo_cli(*command, steps).stderr for steps in (100, 101)] == [True, False]


def test_the_remedy_for_a_robots_recipe_on_an_env_without_goals_works(zoo_cli, tmp_path):
    command = ["train", "--like", "zoo:sac/FetchPush", "--env", "Pendulum", "-n", 8, "--eval-freq", -1, "-f", tmp_path]
    refused = zoo_cli(*command)
    assert refused.status == 2
    assert zoo_cli(*command, *refused.stderr.rpartition("as in")[2].split()).status == 0


def test_a_maze_reports_its_success():
    result = zoo.evaluate("zoo:sac/PointMaze_UMaze", episodes=5)
    assert result["success_rate"] == 1


@pytest.mark.parametrize("algo", ["ppo", "dqn", "ars"])
def test_a_run_of_many_hours_says_so_once_and_names_a_quicker_recipe(zoo_cli, tmp_path, monkeypatch, algo):
    monkeypatch.setattr("zoo.training.forecast.MEASURED_SECONDS", 0)
    command = ["train", "--algo", algo, "--env", "CartPole", "--eval-freq", 3000, "--stop-at-reward", 0, "-f", tmp_path]
    long = zoo_cli(*command, "--eval-episodes", 1, "-n", 10**12)
    (warning,) = (line for line in long.stderr.splitlines() if "will take" in line)
    best = records_for("CartPole")[0]
    assert re.search(r"about [\d,]+ hours \([\d,]+ days\)", warning)
    assert warning.endswith(
        f"{best['minutes']} minutes on 2 cores: zoo train --algo {best['algorithm']} --env CartPole-v1"
    )
    short = zoo_cli(*command, "--eval-episodes", 1, "-n", 4000)
    assert long.status == 0
    assert short.status == 0
    assert "will take" not in short.stderr


def test_a_slow_machine_is_not_sent_to_the_recipe_that_it_runs(zoo_cli, tmp_path, monkeypatch):
    for name in ("MEASURED_SECONDS", "LONG_HOURS", "QUICKER"):
        monkeypatch.setattr(f"zoo.training.forecast.{name}", 0)
    command = ["train", "--algo", "sac", "--env", "FetchReach", "--eval-freq", 1010, "--stop-at-reward", -50]
    stderr = zoo_cli(*command, "--eval-episodes", 1, "-f", tmp_path).stderr
    assert "will take" in stderr
    assert "quicker" not in stderr


def test_the_quicker_command_stays_one_line_in_a_narrow_terminal(zoo_cli, tmp_path, monkeypatch):
    monkeypatch.setattr("zoo.training.forecast.MEASURED_SECONDS", 0)
    for name, value in {"FORCE_COLOR": "1", "TERM": "xterm", "COLUMNS": "30"}.items():
        monkeypatch.setenv(name, value)
    command = ["train", "--algo", "ppo", "--env", "CartPole", "--eval-freq", 3000, "--stop-at-reward", 0]
    stderr = zoo_cli(*command, "--eval-episodes", 1, "-n", 10**12, "-f", tmp_path).stderr
    assert "\x1b[?25l" in stderr  # the live bar hides the cursor
    assert records_for("CartPole")[0]["command"].partition(" --seed")[0] in stderr
