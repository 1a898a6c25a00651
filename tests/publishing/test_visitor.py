"""Pushing live models, and what the card then tells a visitor who has nothing but the repo."""

import json
import shlex
import sys
from pathlib import Path
from types import SimpleNamespace

import gymnasium as gym
import pytest
from stable_baselines3 import A2C, DQN
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.torch_layers import FlattenExtractor
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecNormalize

import zoo
from tests.support.cards import blocks, card_of, run_without_zoo
from tests.support.user_code import Line
from zoo.publishing import usage

REPO = "me/agent"


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch, hub):
    monkeypatch.chdir(tmp_path)


def trained(env, **policy_kwargs):
    return A2C("MlpPolicy", env, policy_kwargs={"net_arch": [4], **policy_kwargs}, seed=0, device="cpu").learn(10)


@pytest.fixture
def visit(hub, zoo_cli, monkeypatch, tmp_path):
    """Run every instruction on the card, as someone who never trained the agent. Returns the card."""

    def visit():
        monkeypatch.setattr("zoo.sources.own_runs._records", lambda: tmp_path / "no records")
        card = card_of(hub, REPO)
        for line in blocks(card, "bash")[0].splitlines():
            brief = {"eval": "--episodes 1", "resume": "-n 10 --engine sb3 --eval-freq -1"}.get(line.split()[1], "")
            outcome = zoo_cli(*shlex.split(f"{line} {brief}")[1:])
            assert outcome.status == 0, (line, outcome.stderr)
        for script in blocks(card, "python"):
            exec(script, {}) if "import zoo" in script else run_without_zoo(script, monkeypatch)
        return card

    return visit


def in_notebook(monkeypatch, base):
    """A subclass that only `__main__` has."""
    cls = type(f"My{base.__name__}", (base,), {"__module__": "__main__"})
    monkeypatch.setattr(sys.modules["__main__"], cls.__name__, cls, raising=False)
    return cls


def test_the_courses_package_to_hub(hub, visit):
    model = trained(make_vec_env("CartPole-v1", 2))
    env = DummyVecEnv([lambda: Monitor(gym.make("CartPole-v1", render_mode="rgb_array"))])
    result = zoo.push(model, REPO, env=env, episodes=2, commit_message="Upload my agent")
    files = hub.repos[REPO].files
    assert {"a2c-CartPole-v1.zip", "replay.mp4", "results.json", "config.json"} <= files.keys()
    assert json.loads(files["results.json"])["mean_reward"] == result["mean_reward"]
    assert hub.repos[REPO].message == "Upload my agent"
    assert "`pip install .` in a clone" in visit()


def test_statistics_that_only_the_env_has_are_published(hub, visit):
    venv = VecNormalize(VecFrameStack(make_vec_env("CartPole-v1"), 2))
    trained(venv).save("plain")
    with pytest.raises(zoo.ZooError, match="trained with VecNormalize"):
        zoo.push(A2C.load("plain"), REPO, env=venv.venv)
    result = zoo.push(A2C.load("plain"), REPO, env=venv, episodes=1, video=False)
    assert zoo.evaluate(REPO, episodes=1)["returns"] == result["returns"]
    assert "VecNormalize.load" in visit()
    assert zoo.push(zoo.load(REPO), "me/copy", episodes=1, video=False)["returns"] == result["returns"]


def test_an_env_class_from_a_module(visit):
    model = trained(gym.wrappers.TimeLimit(Line(size=3), 5))
    zoo.push(model, REPO, episodes=1)
    assert "could not be recorded: size" in visit()
    zoo.push(model, REPO, env=Line, env_kwargs={"size": 3}, episodes=1)
    card = visit()
    assert "--trust tests.support.user_code.Line" in card
    assert "Line(size=3)" in card
    assert "--video" not in card


@pytest.mark.parametrize("own", ["env", "id", "extractor", "wrapper"])
def test_classes_from_a_notebook_get_no_command_that_would_fail(visit, monkeypatch, own):
    env, policy_kwargs = gym.make("CartPole-v1"), {}
    if own == "env":
        env = gym.wrappers.TimeLimit(in_notebook(monkeypatch, Line)(), 5)
    elif own == "id":
        spec = gym.envs.registration.EnvSpec("MyLine-v0", Line, max_episode_steps=5)
        monkeypatch.setitem(gym.registry, spec.id, spec)
        env = gym.make(spec.id)
    elif own == "wrapper":
        env = in_notebook(monkeypatch, gym.Wrapper)(env)
    else:
        policy_kwargs = {"features_extractor_class": in_notebook(monkeypatch, FlattenExtractor)}
    zoo.push(trained(env, **policy_kwargs), REPO, episodes=1, video=False)
    for name in [name for name in vars(sys.modules["__main__"]) if name.startswith("My")]:
        monkeypatch.delattr(sys.modules["__main__"], name)
    card = visit()
    assert "author's script or notebook" in card
    assert "zoo eval" not in card
    assert len(blocks(card, "python")) == (own == "extractor")


@pytest.mark.slow
def test_an_atari_agent(visit):
    pytest.importorskip("ale_py")
    pytest.importorskip("cv2")
    short = {"max_num_frames_per_episode": 400}
    venv = VecFrameStack(make_atari_env("SpaceInvadersNoFrameskip-v4", env_kwargs=short), 4)
    zoo.push(DQN("CnnPolicy", venv, buffer_size=10), REPO, episodes=1, deterministic=False)
    card = visit()
    for needed in ("pip install ale-py opencv-python-headless", "import ale_py", "AtariWrapper(", "(env, 4)", "<video"):
        assert needed in card


@pytest.mark.parametrize(
    ("url", "vcs", "advice"),
    [
        ("https://me:secret@example.org/me/zoo.git", True, "`pip install git+https://example.org/me/zoo.git@abc123`"),
        ("https://example.org/zoo.whl", False, "in a clone"),
        ("ssh://git@example.org/me/zoo.git", True, "in a clone"),
        ("https://10.0.0.1/zoo.git", True, "in a clone"),
        ("https://git.internal/zoo.git", True, "in a clone"),
        ("file:///home/me/zoo", True, "in a clone"),
    ],
)
def test_the_card_names_only_a_public_origin_of_zoo(monkeypatch, url, vcs, advice):
    record = json.dumps({"url": url, **({"vcs_info": {"vcs": "git", "commit_id": "abc123"}} if vcs else {})})
    monkeypatch.setattr(usage.metadata, "distribution", lambda name: SimpleNamespace(read_text=lambda file: record))
    assert advice in usage.install_zoo()


def test_the_example_notebook_trains_scores_and_pushes(hub, tmp_path):
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    notebook = nbformat.read(Path(__file__).parents[2] / "examples/lunar_lander.ipynb", as_version=4)
    (settings,) = (cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", ()))
    settings.source += "\nSTEPS, EPISODES, N_ENVS, ENGINE = 1024, 1, 1, 'sb3'"
    client = nbclient.NotebookClient(notebook, timeout=600, resources={"metadata": {"path": tmp_path}})
    client.execute()
    assert {"ppo-LunarLander-v3.zip", "replay.mp4"} <= hub.repos["me/ppo-LunarLander-v3"].files.keys()
    assert zoo.inspect("me/ppo-LunarLander-v3")["num_timesteps"] == 1024
