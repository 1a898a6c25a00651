"""Nothing private goes to the Hub."""

import base64
import io
import os
import pickle
import re
import zipfile
from pathlib import Path

import cloudpickle
import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.torch_layers import FlattenExtractor

import zoo
from tests.support.scripts import Crash, ppo, weights
from zoo.privacy import Redactor
from zoo.publishing import push
from zoo.publishing.gate import cleared
from zoo.run_folder.folder import locked

REPO, KEY = "me/agent", "sesame-4711-open"


@pytest.fixture(autouse=True)
def alices_machine(monkeypatch, tmp_path):
    monkeypatch.setenv("CHAT_KEY", KEY)
    monkeypatch.setenv("OBS_KEY", "observation")
    monkeypatch.setenv("LOGNAME", "alice")
    monkeypatch.setattr("socket.gethostname", lambda: "wonder-7.example.org")
    monkeypatch.chdir(tmp_path)


def opened(content):
    if not zipfile.is_zipfile(io.BytesIO(content)):
        return b"".join([content, *map(base64.b64decode, re.findall(rb':serialized:": "([^"]+)"', content))])
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        return b"".join(name.encode() + opened(archive.read(name)) for name in archive.namelist())


def published(hub):
    return b"".join(opened(content) for files in hub.repos[REPO].commits.values() for content in files.values())


@pytest.mark.parametrize(
    ("text", "public"),
    [
        ("from /home/bob/runs/a.pkl: it fits", "from a.pkl: it fits"),
        (r"<module 'nets' from 'C:\Users\bob\nets.py'>", "<module 'nets' from 'nets.py'>"),
        ("~/data/a.csv and /home/alice", "a.csv and user"),
        ("alice@wonder-7", "user@host"),
        ("events.out.tfevents.17.any-host.5.0", "events.out.tfevents.17"),
        (f"Bearer {KEY}", "Bearer <secret>"),
        ("postgres://me:hunter2@db/runs", "postgres://me:<secret>@db/runs"),
    ],
)
def test_private_text_is_left_out(text, public):
    assert Redactor().public(text) == public


@pytest.mark.parametrize(
    "text",
    [
        "https://huggingface.co/alice/a/home/b",
        "alice/agent",
        "alice.envs:Maze",
        "observation",
        "a / b",
        "x/tmp/y",
        "me/ppo-alice",
        "alice_envs.Maze",
    ],
)
def test_other_text_stays(text):
    assert Redactor().public(text) == text


def test_a_folder_with_a_space_goes_whole(tmp_path):
    (tmp_path / "my work").mkdir()
    assert Redactor().public(f"{tmp_path}/my work/a.zip is used") == "a.zip is used"


def test_a_scripts_globals_are_cleared_and_stock_sb3_loads_the_agent(hub, tmp_path):
    config = {"scale": 2.0, "key": KEY, "raw": KEY.encode(), "user": "alice", "data": Path("/home/alice/data/a.csv")}

    class Scaled(FlattenExtractor):
        def forward(self, observations):
            return super().forward(observations) * config["scale"] * len(config["data"].suffix)

    model = ppo("CartPole-v1", policy_kwargs={"features_extractor_class": Scaled, "net_arch": [4]})
    zoo.push(model, REPO, episodes=1, video=False)
    for private in (KEY, "alice", str(Path(__file__).parent)):
        assert private.encode() not in published(hub)
    loaded = PPO.load(io.BytesIO(hub.repos[REPO].files["ppo-CartPole-v1.zip"]))
    observation = model.policy.obs_to_tensor(np.ones(4, np.float32))[0]
    assert loaded.policy.predict_values(observation) == model.policy.predict_values(observation)


class Remote(gym.ObservationWrapper):
    def __init__(self, env, api_key):
        super().__init__(env)
        self.api_key, self.observation_space = api_key, gym.spaces.Dict({"alice arm": env.observation_space})

    def observation(self, observation):
        return {"alice arm": observation}


def test_a_key_in_the_settings_goes_and_a_name_that_the_agent_needs_stays(hub, capsys):
    for folder in ("first", "second"):
        model = PPO("MultiInputPolicy", Remote(gym.make("CartPole-v1"), "typed-1234"), n_steps=32, batch_size=32)
        zoo.learn(model, 32, folder=folder, push_to=REPO, engine="sb3")
    assert "Took the run" in capsys.readouterr().err
    assert b"typed-1234" not in published(hub)
    assert list(PPO.load(io.BytesIO(hub.repos[REPO].files["ppo-CartPole-v1.zip"])).observation_space) == ["alice arm"]


def test_a_global_is_known_as_a_key_without_its_variable(tmp_path):
    value = {"API_KEY": "sk-1234-abcd", "names": ("TOKEN_SIZE", "BatchNorm1d"), "obs_key": "robot0-pos"}
    (tmp_path / "a.pkl").write_bytes(pickle.dumps(value))
    public = pickle.loads(cleared({"a.pkl": tmp_path / "a.pkl"}, tmp_path)["a.pkl"].read_bytes())
    assert public == value | {"API_KEY": "<secret>"}


def test_a_pickled_environment_keeps_only_what_is_read(tmp_path, monkeypatch):
    monkeypatch.setenv("LAYERS", "12")
    monkeypatch.setenv("PIN", "4711")
    environ, file = os.environ, b"/home/bob/a.csv"
    (tmp_path / "a.pkl").write_bytes(cloudpickle.dumps(lambda: (environ["LAYERS"], environ, file)))
    layers, environ, file = pickle.loads(cleared({"a.pkl": tmp_path / "a.pkl"}, tmp_path)["a.pkl"].read_bytes())()
    assert (layers, environ["PIN"], set(file)) == ("12", "****", {ord("*")})


def test_a_parents_folder_is_left_out(hub):
    Path("bobs-folder").mkdir()
    ppo("CartPole-v1").save("bobs-folder/agent")
    run = zoo.resume("bobs-folder/agent.zip", 32, env="CartPole-v1", eval_freq=-1, engine="sb3")
    zoo.push(run, REPO, episodes=1, video=False, resumable=True)
    assert b"bobs-folder" not in published(hub)


def test_a_secret_that_must_stay_stops_the_uploader(hub, capsys):
    class Keeps(BaseCallback):
        def _on_step(self):
            return True

        def state_dict(self):
            return {"key": os.environ["CHAT_KEY"]}

        def load_state_dict(self, state):
            pass

    with pytest.raises(RuntimeError):
        zoo.learn(ppo(), 64, [Keeps(), Crash(10)], folder="run", push_to=REPO, engine="sb3")
    assert "resume/state.json in resume/point.zip holds the value of $CHAT_KEY" in capsys.readouterr().err
    assert KEY.encode() not in published(hub)


def test_a_secret_in_an_array_is_found(tmp_path):
    np.savez_compressed("logs.npz", words=np.array([KEY]))
    with pytest.raises(zoo.ZooError, match=r"words.npy in logs.npz holds the value of \$CHAT_KEY"):
        cleared({"logs.npz": tmp_path / "logs.npz"}, tmp_path)


@pytest.mark.parametrize("protocol", range(2, 6))
def test_a_pickle_keeps_all_else(tmp_path, protocol):
    value = {"alice": [KEY, KEY, "home"], "path": Path("/home/alice/a.csv"), "home": np.arange(3).tolist()}
    (tmp_path / "a.pkl").write_bytes(pickle.dumps(value, protocol))
    public = pickle.loads(cleared({"a.pkl": tmp_path / "a.pkl"}, tmp_path)["a.pkl"].read_bytes())
    assert public == {"alice": ["<secret>", "<secret>", "home"], "path": Path("a.csv"), "home": [0, 1, 2]}


def test_a_script_with_a_path_in_its_model_goes_on_from_its_repo(hub, tmp_path, capsys):
    class Reads(FlattenExtractor):
        def __init__(self, space, file):
            super().__init__(space)

    def build():
        extractor = {"features_extractor_class": Reads, "features_extractor_kwargs": {"file": str(tmp_path / "a.csv")}}
        return ppo(policy_kwargs=extractor)

    for folder in ("first", "second"):
        with pytest.raises(RuntimeError, match="preempted"):
            zoo.learn(build(), 256, Crash(100), folder=folder, push_to=REPO, engine="sb3", save_freq=64)
    assert "from step 64" in capsys.readouterr().err
    assert str(tmp_path).encode() not in published(hub)


def test_a_live_run_is_pushed_from_the_point_that_was_chosen(hub, monkeypatch):
    model = ppo("CartPole-v1")
    with pytest.raises(RuntimeError):
        zoo.learn(model, 256, Crash(40), folder="run", engine="sb3", save_freq=32)
    read = push.stored_player

    def after_retention(*args):
        for point in Path("run/resume").glob("*.zip"):
            point.unlink()
        return read(*args)

    monkeypatch.setattr(push, "stored_player", after_retention)
    with locked(Path("run")):
        zoo.push("run", REPO, resumable=True, episodes=1, video=False)
    assert weights(zoo.load(REPO).model) == weights(model)
