import shutil
import subprocess
import sys

import gymnasium as gym
import imageio_ffmpeg
import numpy as np
import pytest
from PIL import Image
from stable_baselines3 import PPO

import zoo
from tests.support.runs import USER_CODE, final_zip
from zoo.api import train
from zoo.envs.build.vectorize import build_env
from zoo.envs.spec import EnvSpec
from zoo.recipes.parse import parse_recipe


def test_the_score_is_that_of_playing_by_hand(ppo_run):
    agent, env = zoo.load(ppo_run), gym.make("CartPole-v1")
    observation, total, done = env.reset(seed=7)[0], 0, False
    while not done:
        observation, reward, terminated, truncated, _ = env.step(agent.predict(observation, deterministic=True)[0])
        total, done = total + reward, terminated or truncated
    result = zoo.evaluate(ppo_run, episodes=1, seed=7)
    assert result["env"] == "CartPole-v1"
    assert result["mean_reward"] == total
    assert result["success_rate"] is None


def test_the_zip_alone_scores_as_its_run_does(zoo_cli, her_run, tmp_path):
    alone = shutil.copy(final_zip(her_run), tmp_path / "agent.zip")
    result = zoo_cli("enjoy", alone, "--episodes", 3, "--json").json
    assert result == zoo.evaluate(her_run, episodes=3) | {"source": str(alone)}
    assert result["episodes"] == 3
    assert 0 <= result["success_rate"] <= 1


def test_videos(zoo_cli, ppo_run, tmp_path):
    gif, mp4 = tmp_path / "new folder/é.GIF", tmp_path / "out.mp4"
    plain = zoo.evaluate(ppo_run, episodes=1)
    assert zoo.evaluate(ppo_run, episodes=1, video=gif) == zoo.evaluate(ppo_run, episodes=1, video=mp4) == plain
    assert Image.open(gif).n_frames > 1
    assert imageio_ffmpeg.count_frames_and_secs(mp4)[0] == plain["mean_length"] - 1
    assert "--force" in zoo_cli("eval", ppo_run, "--video", mp4).stderr
    assert ".mp4 or .gif" in zoo_cli("eval", ppo_run, "--video", tmp_path / "out.avi").stderr


@pytest.mark.slow
@pytest.mark.parametrize(("chosen", "in_sight"), [([], True), (["camera_id:-1"], False)])
def test_the_camera_follows_a_walker(tmp_path, chosen, in_sight):
    video, small = tmp_path / "out.gif", ["max_episode_steps:200", "width:48", "height:48"]
    words = ["eval", "zoo:Walker2d", "--episodes", "1", "--video", video, "--env-kwargs", *small, *chosen]
    # In a process of its own, since PyOpenGL can choose its platform only once.
    outcome = subprocess.run([sys.executable, "-m", "zoo", *words], capture_output=True, text=True, check=False)
    if "OpenGL library" in outcome.stderr:
        pytest.skip("no OpenGL library")
    with Image.open(video) as frames:
        frames.seek(frames.n_frames - 1)
        red, green, _ = np.asarray(frames.convert("RGB"), int).T
    assert (red > green + 15).any() == in_sight  # the walker is brown and purple, on green and grey


def test_a_missing_gl_library_is_named(zoo_cli, her_run, tmp_path, monkeypatch):
    monkeypatch.setenv("MUJOCO_GL", "glfw")
    monkeypatch.delenv("DISPLAY", raising=False)
    monkeypatch.delenv("WAYLAND_DISPLAY", raising=False)
    monkeypatch.setattr("sys.platform", "linux")
    outcome = zoo_cli("eval", her_run, "--video", tmp_path / "reach.mp4")
    assert outcome.status == 2
    assert "libosmesa6" in outcome.stderr
    assert list(tmp_path.iterdir()) == []
    assert "--video" in zoo_cli("eval", her_run, "--render").stderr


def test_without_an_env_on_record_the_matching_ones_are_listed(zoo_cli, tmp_path):
    PPO("MlpPolicy", "CartPole-v1").save(tmp_path / "model")
    assert "--env CartPole-v1" in zoo_cli("eval", tmp_path / "model").stderr
    wrong = zoo_cli("eval", tmp_path / "model", "--env", "Acrobot")
    assert wrong.status == 2
    assert "Box(4,), but Acrobot-v1's are Box(6,)" in wrong.stderr


def test_an_ant_from_before_v4_gets_its_contact_forces(zoo_cli, tmp_path):
    PPO("MlpPolicy", gym.make("Ant-v4", use_contact_forces=True)).save(tmp_path / "Ant-v3")
    outcome = zoo_cli("eval", tmp_path / "Ant-v3.zip", "--episodes", 1, "--env-kwargs", "max_episode_steps:3", "--json")
    assert outcome.json["env"] == "Ant-v4"
    assert "use_contact_forces" in outcome.stderr


def test_the_cap_on_endless_episodes_does_not_show_in_observations():
    wrappers = parse_recipe({"env_wrapper": "sb3_contrib.common.wrappers.TimeFeatureWrapper"}, "")
    gym.register("EndlessLine-v0", entry_point=f"{USER_CODE}:Line")
    seen = []
    for training in (True, False):
        venv = build_env(EnvSpec("EndlessLine-v0", recipe=wrappers), seed=0, training=training)
        venv.reset()
        seen.append(venv.step(np.zeros((1, 2), np.float32))[0].tolist())
    assert seen[0] == seen[1]


def test_a_recorded_wrapper_needs_trust(zoo_cli, tmp_path, monkeypatch):
    wrapper = f"{USER_CODE}.ScaledReward"
    settings = {"env_wrapper": {wrapper: {"scale": 2}}, "n_envs": 1}
    run = train("a2c", "CartPole", n_timesteps=5, hyperparams=settings, log_folder=tmp_path, eval_freq=-1)
    assert zoo_cli("eval", run).status == 0
    monkeypatch.setattr("zoo.sources.own_runs._records", lambda: tmp_path / "another machine")
    refused = zoo_cli("eval", run)
    assert refused.status == 2
    assert f"--trust {wrapper}" in refused.stderr
    result = zoo_cli("eval", run, "--trust", wrapper, "--json").json
    assert result["mean_reward"] == result["mean_length"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("folder", "env", "least"),
    [
        ("ppo/LunarLander-v2_1", "LunarLander-v3", 220),
        ("ppo/HalfCheetah-v3_1", "HalfCheetah-v4", 5500),
        ("trpo/Swimmer-v3_1", "Swimmer-v4", 350),
        ("dqn/MountainCar-v0_1", "MountainCar-v0", -110),
        ("her/FetchReach-v1_1", "FetchReach-v4", -2.5),
        ("tqc/FetchReach-v1_1", "FetchReach-v4", -2.5),
    ],
)
def test_rl_zoos_agents_keep_their_scores(shared, folder, env, least):
    result = zoo.evaluate(shared / "checkpoints/rl-zoo" / folder)
    assert result["env"] == env
    assert result["mean_reward"] >= least
