import json
import pickle
import subprocess
import sys
import zipfile

import numpy as np
import pytest
import yaml
from PIL import Image
from stable_baselines3 import PPO, TD3, HerReplayBuffer
from torch import nn

import zoo
from tests.support.runs import USER_CODE, differing, final_zip, only_run, progress
from zoo.api import train
from zoo.checkpoint.manifest import Manifest, dump_manifest, parse_manifest
from zoo.recipes.algorithms import ALGORITHMS

NEEDS_A_PARENT = {"stable_baselines3.common.callbacks.StopTrainingOnRewardThreshold": {"reward_threshold": 9}}
TINY_PPO = ["n_envs:1", "n_steps:64", "batch_size:64", "n_epochs:1"]


@pytest.fixture
def quick(zoo_cli, tmp_path):
    def quick(algo, env, *more, steps=64):
        return zoo_cli("train", "--algo", algo, "--env", env, "-n", steps, "-f", tmp_path, "--eval-episodes", 1, *more)

    return quick


def test_the_run_folder_is_rl_zoos(ppo_run):
    assert ppo_run.parts[-2:] == ("ppo", "CartPole-v1_1")
    files = {path.relative_to(ppo_run).as_posix() for path in ppo_run.rglob("*")}
    assert files >= {"CartPole-v1.zip", "best_model.zip", "evaluations.npz", "progress.csv", "0.monitor.csv"}
    assert files >= {f"CartPole-v1/{name}" for name in ("config.yml", "args.yml", "vecnormalize.pkl")}
    assert yaml.safe_load((ppo_run / "CartPole-v1/args.yml").read_text())["seed"] == 1
    assert np.load(ppo_run / "evaluations.npz")["results"].shape == (2, 2)


def test_monitor_files_hold_raw_rewards(ppo_run):
    rows = [line.split(",") for line in (ppo_run / "1.monitor.csv").read_text().splitlines()[2:]]
    assert rows
    assert all(float(reward) == int(length) for reward, length, _ in rows)


@pytest.mark.parametrize("engine", ["sb3", "fast"])
def test_diagnostics(quick, tmp_path, engine):
    settings = ["learning_starts:40", "batch_size:8", "policy_kwargs:dict(net_arch=[8])"]
    quick("sac", "GoalLine", "--gym-packages", USER_CODE, "--engine", engine, "--hyperparams", *settings, steps=150)
    last = {key: float(value) for key, value in progress(only_run(tmp_path))[-1].items()}
    assert last["rollout/ep_rew_min"] <= last["rollout/ep_rew_mean"] <= last["rollout/ep_rew_max"]
    assert last["eval/min_reward"] <= last["eval/mean_reward"] <= last["eval/max_reward"]
    assert last["time/fps_env"] > last["time/fps_inference"] > last["time/fps_total"] > 0
    assert last["train/grad_norm"] >= last["train/grad_max"] > 0
    assert {"train/td_error", "train/entropy", "rollout/success_rate", "eval/success_rate"} <= last.keys()


def test_the_recorded_seed_reproduces_the_run(tmp_path):
    settings = {"n_timesteps": 256, "log_folder": tmp_path, "hyperparams": {"n_envs": 2}, "eval_freq": -1}
    first = train("ppo", "CartPole", **settings)
    seed = yaml.safe_load((first / "CartPole-v1/args.yml").read_text())["seed"]
    assert differing(final_zip(first), final_zip(train("ppo", "CartPole", seed=seed, **settings))) == []
    assert differing(final_zip(first), final_zip(train("ppo", "CartPole", seed=seed + 1, **settings))) != []


def test_each_checkpoint_has_its_own_statistics(quick, tmp_path):
    quick("ppo", "CartPole", "--save-freq", 64, "--hyperparams", *TINY_PPO, "normalize:true", steps=128)
    for steps in (64, 128):
        with zipfile.ZipFile(only_run(tmp_path) / f"rl_model_{steps}_steps.zip") as archive:
            assert round(pickle.loads(archive.read("vecnormalize.pkl")).obs_rms.count) == steps + 1


def test_video_freq(quick, tmp_path):
    quick("ppo", "CartPole", "--video-freq", 64, "--hyperparams", *TINY_PPO)
    assert Image.open(only_run(tmp_path) / "videos/64_steps.gif").n_frames > 1


RL_ZOO_FILE = f"""\
Pendulum-v0:
  n_timesteps: !!float 1e5
  policy: 'MlpPolicy'
  normalize: "{{'norm_obs': True, 'norm_reward': False}}"
  env_wrapper:
    - utils.wrappers.TimeFeatureWrapper
    - {USER_CODE}.ScaledReward:
        scale: 1e-2
  callback:
    - stable_baselines3.common.callbacks.StopTrainingOnMaxEpisodes:
        max_episodes: 1
  noise_type: 'ornstein-uhlenbeck'
  noise_std: 0.5
  learning_rate: lin_1e-3
  learning_starts: 190
  buffer_size: 1e3
  train_freq: [4, "step"]
  policy_kwargs: "dict(activation_fn=nn.GELU,
                       net_arch=[8] * 2)"
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_an_rl_zoo_file(quick, tmp_path, encoding):
    (tmp_path / "mine.yml").write_text(RL_ZOO_FILE, encoding=encoding, newline="\r\n")
    result = quick("td3", "pendulum", "--conf-file", tmp_path / "mine.yml", "--json", steps=1000).json
    model = TD3.load(result["checkpoint"])
    assert model.num_timesteps == 200  # the callback stopped it
    assert model.observation_space.shape == (4,)
    assert model.policy_kwargs["activation_fn"] is nn.GELU
    assert model.lr_schedule(0.5) == 5e-4
    assert model.buffer_size == 1000
    assert model.action_noise._sigma == 0.5
    assert result["evaluation"]["mean_reward"] < -500  # not the wrapper's scaled reward


def test_a_wrapper_that_ends_episodes_is_scored(quick):
    wrapper = "env_wrapper:[{'gymnasium.wrappers.TimeLimit': {'max_episode_steps': 5}}]"
    result = quick("ppo", "CartPole", "--json", "--hyperparams", *TINY_PPO, wrapper, "frame_stack:2").json
    assert result["evaluation"]["mean_length"] == 5
    assert PPO.load(result["checkpoint"]).observation_space.shape == (8,)


def test_tuples_in_env_and_wrapper_arguments_survive_the_zip(quick):
    wrapper = "env_wrapper:[{'gymnasium.wrappers.ReshapeObservation': {'shape': (2, 2)}}]"
    flags = ["--json", "--hyperparams", *TINY_PPO, wrapper]
    assert zoo.evaluate(quick("ppo", "CartPole", *flags).json["checkpoint"], episodes=1)["env"] == "CartPole-v1"
    manifest = Manifest("ppo", env_kwargs={"size": (5, 5), "rewards": {1: 2.0}, "names": ["a"]})
    assert parse_manifest(dump_manifest(manifest).encode(), "zip") == manifest


def test_every_evaluation_has_a_row_at_its_own_step(quick, tmp_path):
    quick("ppo", "CartPole", "--eval-freq", 32, "--hyperparams", *TINY_PPO, steps=128)
    rows = progress(only_run(tmp_path))
    assert [int(row["time/total_timesteps"]) for row in rows if row["eval/mean_reward"]] == [32, 64, 96, 128]
    assert len(rows) == 4


def test_a_goal_env_without_a_recipe_gets_her(quick):
    outcome = quick("ddpg", f"{USER_CODE}:goalline", "--json", steps=20)
    model = zoo.load(outcome.json["run"]).model
    assert "has no recipe for GoalLine-v0" in outcome.stderr
    assert model.replay_buffer_class is HerReplayBuffer
    assert type(model.policy).__name__ == "MultiInputPolicy"


def test_action_masks_are_used_in_training_and_scoring(quick):
    result = quick("ppo_mask", "Doors", "--gym-packages", USER_CODE, "--json", "--hyperparams", *TINY_PPO).json
    assert result["evaluation"]["mean_reward"] == 20


@pytest.mark.parametrize(
    ("algo", "env", "more", "message"),
    [
        ("pop", "CartPole", [], "Did you mean ppo"),
        ("ppo", "LunarLandr", [], "Did you mean LunarLander"),
        ("ppo", "FechReach", [], "Did you mean FetchReach"),
        ("ppo", "CartPole-v7", [], "The newest version is CartPole-v1"),
        ("sac", "CartPole", [], "sac needs Box actions"),
        ("ppo", "CartPole", ["--hyperparams", "gama:0.9"], "Did you mean gamma"),
        ("ppo", "CartPole", ["--hyperparams", "gamma:2"], "from 0 to 1"),
        ("ppo", "CartPole", ["--hyperparams", "gamma:0,9"], "with a point"),
        ("ppo", "CartPole", ["--hyperparams", "gamma"], "KEY:VALUE"),
        ("ppo", "CartPole", ["--hyperparams", "n_envs:0"], "1 or more"),
        ("ppo", "CartPole", ["--hyperparams", "ent_coef:high"], "must be a number"),
        ("ppo", "CartPole", ["--hyperparams", "policy:MlpPolicyy"], "Did you mean MlpPolicy"),
        ("ppo", "CartPole", ["--hyperparams", "policy:CnnPolicy"], "can't be built"),
        ("ppo", "CartPole", ["--hyperparams", "policy_kwargs:dict(net_arc=[8])"], "Did you mean net_arch"),
        ("ppo", "CartPole", ["--hyperparams", "policy_kwargs:dict(a=open('x','w'))"], "would run code"),
        ("ppo", "CartPole", ["--hyperparams", "callback:os.getcwd"], "not a subclass"),
        ("ppo", "CartPole", ["--hyperparams", f"callback:{NEEDS_A_PARENT}"], "--stop-at-reward"),
        ("ppo", "CartPole", ["--stop-at-success", "95"], "such as 0.95"),
        ("ppo", "CartPole", ["--env-kwargs", "wind:3"], "Check --env-kwargs"),
        ("ppo", "CartPole", ["--gym-packages", "no_such_module"], "Can't import no_such_module"),
        ("ppo", "CartPole", ["--conf-file", "absent.yml"], "Can't read absent.yml"),
        ("ppo", "CartPole", ["--preset", "nope"], "envpool for HalfCheetah"),
        ("ppo", "CartPole", ["--device", "tpu"], "--device cpu"),
        ("ppo", "CartPole", ["--eval-frequency", "5"], "Did you mean --eval-freq"),
        ("sac", "FetchReach", ["--hyperparams", "replay_buffer_kwargs:dict(n_sampled_goal=-2)"], "0 or more"),
        ("trpo", "CartPole", ["--engine", "fast"], "--engine sb3"),
        ("sac", "Pendulum", ["--hyperparams", "replay_buffer_class:HerReplayBuffer"], "HER needs goal"),
    ],
)
def test_a_mistake_gets_one_message_and_no_folder(quick, tmp_path, algo, env, more, message):
    outcome = quick(algo, env, *more)
    assert outcome.status == 2
    assert outcome.stdout == ""
    assert outcome.stderr.count("error:") == 1
    assert message in outcome.stderr
    assert not list(tmp_path.iterdir())


def test_like(zoo_cli, ppo_run, tmp_path):
    result = zoo_cli(
        "train", "--like", ppo_run, "--env", "Acrobot", "-n", 256, "-f", tmp_path, "--eval-freq", -1, "--json"
    )
    theirs, ours = zoo.inspect(ppo_run), zoo.inspect(result.json["run"])
    assert ours["hyperparameters"] == theirs["hyperparameters"]
    assert ours["env"] == "Acrobot-v1"
    assert ours["num_timesteps"] == 256
    assert ours["parents"] == []


def test_like_the_real_blobs(zoo_cli, shared, tmp_path):
    flags = ["-f", tmp_path, "--eval-freq", -1, "-n", 1, "--json"]
    blob = shared / "metadata/ppo-lunarlander.data"
    model = PPO.load(zoo_cli("train", "--like", blob, *flags, "--hyperparams", "n_steps:2").json["checkpoint"])
    assert model.n_envs == 64
    assert model.lr_schedule(1) == 8e-6
    assert model.clip_range(1) == 0.2
    pytest.importorskip("panda_gym")
    result = zoo_cli("train", "--like", shared / "metadata/sac-her-panda.config.json", *flags).json
    model = zoo.load(result["run"]).model
    assert result["env"] == "PandaPickAndPlace-v3"
    assert model.tau == 0.02
    assert model.replay_buffer_class == HerReplayBuffer


STOCK_LOADER = """
import json, sys, warnings
from pkgutil import resolve_name
sys.modules["zoo"] = None
import gymnasium as gym, gymnasium_robotics, numpy as np
warnings.simplefilter("error", UserWarning)
actions = {}
for name, (stock, path, observation) in json.load(sys.stdin).items():
    her = isinstance(observation, dict)
    model = resolve_name(stock).load(path, env=gym.make("FetchReach-v4") if her else None)
    observation = {k: np.array(v) for k, v in observation.items()} if her else np.array(observation)
    actions[name] = model.predict(observation, deterministic=True)[0].tolist()
print(json.dumps(actions))
"""


def test_stock_sb3_loads_every_algorithm_without_zoo(her_run, tmp_path):
    rng = np.random.default_rng(0)
    sizes = {"observation": 10, "achieved_goal": 3, "desired_goal": 3}
    goals = {key: rng.normal(size=(8, size)) for key, size in sizes.items()}
    cases = {"her": ("stable_baselines3.SAC", str(final_zip(her_run)), {k: v.tolist() for k, v in goals.items()})}
    expected = {"her": zoo.load(her_run).model.predict(goals, deterministic=True)[0]}
    for name, algorithm in ALGORITHMS.items():
        env, size = ("Pendulum", 3) if "Box" in algorithm.actions else ("CartPole", 4)
        settings = {"learning_rate": "lin_0.001", "n_envs": 1}
        if algorithm.off_policy:
            settings |= {"learning_starts": 60, "batch_size": 8, "train_freq": 1, "gradient_steps": 1}
            settings |= {"policy_kwargs": {"net_arch": [8]}}
        elif name != "ars":
            settings["n_steps"] = 64
        run = train(name, env, n_timesteps=64, hyperparams=settings, log_folder=tmp_path, eval_freq=-1)
        observation = rng.normal(size=(8, size))
        cases[name] = (algorithm.stock_path, str(final_zip(run)), observation.tolist())
        expected[name] = zoo.load(run).model.predict(observation, deterministic=True)[0]

    stock = subprocess.run(
        [sys.executable, "-c", STOCK_LOADER], input=json.dumps(cases), capture_output=True, text=True
    )
    assert stock.returncode == 0, stock.stderr
    actions = json.loads(stock.stdout)
    for name, wanted in expected.items():
        np.testing.assert_allclose(actions[name], wanted, atol=1e-6, err_msg=name)


def test_python_m_zoo_train_prints_only_json(tmp_path):
    command = [sys.executable, "-m", "zoo.train", "--algo", "SAC", "--env", "fetchreach", "-n", "1e1", "--json"]
    done = subprocess.run([*command, "--eval-episodes", "1"], cwd=tmp_path, capture_output=True, text=True)
    assert json.loads(done.stdout)["run"] == "logs/sac/FetchReach-v4_1"
    assert "steps/s" in done.stderr
