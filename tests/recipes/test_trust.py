"""A user's own runs need no `--trust`, and nothing else gains by that."""

import json
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

import zoo
from tests.support.checkpoints import changed, members_of, pickled, write_zip
from zoo.recipes.trust import Trust
from zoo.sources.resolve import resolve

CODE = """
import gymnasium as gym
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.torch_layers import FlattenExtractor

class Net(FlattenExtractor): ...
class Wrap(gym.Wrapper): ...
class Watch(BaseCallback):
    def _on_step(self):
        return True
def rate(progress):
    return 1e-3 * (1 + progress * progress)
gym.register("OwnPole-v0", "gymnasium.envs.classic_control:CartPoleEnv", max_episode_steps=20)
"""
PLANTED = "open('planted', 'w')\n" + CODE
QUICK = ["--engine", "sb3", "--eval-episodes", 1, "--json"]
RECIPE = [
    *("n_envs:1", "n_steps:16", "batch_size:16", "n_epochs:1", "learning_rate:own_code.rate"),
    *("policy_kwargs.features_extractor_class:own_code.Net", "env_wrapper:own_code.Wrap", "callback:own_code.Watch"),
]


@pytest.fixture
def enter(monkeypatch, tmp_path):
    """Go to a folder as a new process would: with nothing of the user's imported."""
    import gymnasium as gym

    clean = list(sys.path)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))

    def forget():
        sys.modules.pop("own_code", None)
        gym.registry.pop("OwnPole-v0", None)

    def enter(name, code=None):
        (folder := tmp_path / name).mkdir(exist_ok=True)
        if code:
            (folder / "own_code.py").write_text(code)
        forget()
        monkeypatch.setattr(sys, "path", list(clean))
        monkeypatch.chdir(folder)
        return folder

    yield enter
    forget()


@pytest.fixture
def run(enter, zoo_cli, tmp_path):
    enter("project", CODE)
    env = ["--env", "OwnPole", "--gym-packages", "own_code"]
    outcome = zoo_cli("train", "--algo", "ppo", *env, "-n", 16, "-f", tmp_path, *QUICK, "--hyperparams", *RECIPE)
    return Path(outcome.json["run"])


def test_a_moved_run_and_its_descendants_need_no_trust_and_ignore_a_planted_module(run, enter, zoo_cli, tmp_path):
    moved = run.rename(tmp_path / "renamed")
    download = enter("download", PLANTED)
    child = zoo_cli("resume", moved, "-n", 16, "-f", tmp_path, *QUICK).json["run"]
    enter("download")
    assert zoo_cli("eval", child, "--episodes", 1, "--json").json["env"] == "OwnPole-v0"
    assert "untrusted-name" not in [finding["code"] for finding in zoo.inspect(child)["findings"]]
    assert str(resolve(child).read().manifest.recipe["learning_rate"]) == "own_code.rate"
    assert not (download / "planted").exists()


def test_a_same_named_module_is_never_taken_for_the_users(run, enter, tmp_path):
    download = enter("download", PLANTED)
    sys.path.insert(0, str(download))  # as in a notebook that was started there
    with pytest.raises(zoo.ZooError, match=r"--trust own_code\.Net"):
        zoo.load(run)
    (tmp_path / "project").rename(tmp_path / "moved")
    enter("download")
    with pytest.raises(zoo.ZooError, match=r"--trust own_code\.Net"):
        zoo.load(run)
    assert not (download / "planted").exists()
    enter("moved")
    assert type(zoo.load(run).model.policy.features_extractor).__name__ == "Net"


def test_an_edited_zip_or_another_machine_gets_one_error_with_every_name(run, enter, monkeypatch, tmp_path):
    edited = shutil.copy(run / "OwnPole-v0.zip", tmp_path / "edited.zip")
    with zipfile.ZipFile(edited, "a") as archive:
        archive.writestr("extra", "")
    enter("project")
    assert set(zoo.inspect(edited)["untrusted_names"]) == {
        "own_code",
        "own_code.Net",
        "own_code.Wrap",
        "own_code.Watch",
    }

    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "elsewhere"))
    script = "import sys; from zoo.cli.main import main; print(main(sys.argv[1:]), 'torch' in sys.modules)"
    done = subprocess.run([sys.executable, "-c", script, "resume", run, "-n", "16"], capture_output=True, text=True)
    assert done.stdout.split() == ["2", "False"]
    assert "--trust own_code.Net --trust own_code.Wrap --trust own_code.Watch --trust own_code " in done.stderr


def test_a_guarded_scripts_class_is_imported_from_the_script(enter, monkeypatch, tmp_path):
    from stable_baselines3 import PPO

    project = enter("project")
    script, source = project / "own_code.py", CODE.replace("gym.register", "# ")
    for guard, name in (("", "bare.zip"), ('if __name__ == "__main__":\n    pass\n', "guarded.zip")):
        script.write_text(source + guard)
        main = type(sys)("__main__")
        main.__file__ = str(script)
        exec(source, vars(main))
        with monkeypatch.context() as patch:
            patch.setitem(sys.modules, "__main__", main)
            model = PPO("MlpPolicy", "CartPole-v1", policy_kwargs={"features_extractor_class": main.Net})
            assert type(zoo.load(zoo.save(model, name)).model.policy.features_extractor) is main.Net
    enter("elsewhere")
    with pytest.raises(zoo.ZooError, match=r"--trust your_module\.Net"):
        zoo.load(project / "bare.zip")
    assert type(zoo.load(project / "guarded.zip").model.policy.features_extractor).__module__ == "own_code"


def test_trust_in_an_installed_package_keeps_the_current_folder_off_the_path(enter):
    download = enter("download")
    assert Trust(("colorsys.rgb_to_hsv",)).import_name("colorsys.rgb_to_hsv")(0, 0, 0) == (0, 0, 0)
    assert str(download) not in sys.path


@pytest.mark.parametrize(("key", "value"), [("batch_size", 10**10), ("n_steps", 10**9), ("n_epochs", 10**9)])
def test_a_source_can_not_ask_training_for_any_size(key, value, zoo_cli, tmp_path):
    source = changed(tmp_path / "m.zip", **{key: value})
    outcome = zoo_cli("resume", source, "--env", "CartPole", "-n", 16, "-f", tmp_path)
    assert outcome.status == 2
    assert f"--hyperparams {key}:VALUE" in outcome.stderr


def test_an_allowed_class_serves_only_in_its_own_role(ppo_run, zoo_cli, tmp_path):
    from stable_baselines3.common.vec_env import VecFrameStack

    members = members_of(ppo_run / "CartPole-v1.zip")
    manifest = json.loads(members["zoo.json"])
    manifest["recipe"]["env_wrapper"] = ["torch.nn.PReLU"]
    as_wrapper = write_zip(tmp_path / "a.zip", members | {"zoo.json": json.dumps(manifest)})
    in_model = changed(tmp_path / "b.zip", policy_kwargs=pickled({"activation_fn": VecFrameStack}))
    for source in (as_wrapper, in_model):
        assert "not what that class is for" in zoo_cli("eval", source, "--env", "CartPole").stderr


def test_python_dash_m_imports_nothing_from_the_current_folder(tmp_path):
    for module in ("argparse", "signal", "platformdirs", "numpy"):
        (tmp_path / f"{module}.py").write_text("open('ran', 'w').close()")
    done = subprocess.run([sys.executable, "-m", "zoo", "inspect", "."], cwd=tmp_path, capture_output=True, text=True)
    assert "holds no checkpoint" in done.stderr
    assert not (tmp_path / "ran").exists(), done.stderr
