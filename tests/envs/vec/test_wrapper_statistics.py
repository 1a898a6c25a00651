"""Wherever an agent acts, Gymnasium's NormalizeObservation has the statistics that it was trained with."""

import shutil
import zipfile
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import wrappers
from stable_baselines3 import PPO
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecFrameStack

import zoo
from zoo.checkpoint.formats.wrapper_statistics import MEMBER
from zoo.sources.resolve import resolve

SMALL = {"n_steps": 32, "batch_size": 32, "n_epochs": 1, "policy_kwargs": {"net_arch": [8]}}
RAW = np.random.default_rng(0).normal(size=(20, 3)).astype(np.float32)


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def pendulum():
    return gym.make("Pendulum-v1", max_episode_steps=20)


def normalizing():
    return wrappers.NormalizeObservation(pendulum())


def tiny(env):
    model = PPO("MlpPolicy", env, seed=0, **SMALL)
    model.policy.action_net.weight.data *= 100  # so that its actions depend on what it sees
    return model


def act(model, running, raw):
    return model.predict(np.float32((raw - running.mean) / np.sqrt(running.var + 1e-8)), deterministic=True)[0]


def rewards(source, **options):
    return zoo.evaluate(source, episodes=1, **options)["mean_reward"]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A model, its statistics, its run, and the score of the model on an env that is normalised by hand."""
    env, folder = normalizing(), tmp_path_factory.mktemp("run")
    model = tiny(env)
    zoo.learn(model, 64, folder=folder, engine="sb3", eval_env=pendulum, eval_freq=32, eval_episodes=1)
    mean, deviation = env.obs_rms.mean, np.sqrt(env.obs_rms.var + 1e-8)
    by_hand = wrappers.TransformObservation(pendulum(), lambda raw: (raw - mean) / deviation, env.observation_space)
    return model, env.obs_rms, folder, rewards(PPO.load(resolve(folder).path), env=by_hand)


def test_a_run_leaves_a_script_what_sb3_would_give_it(trained):
    model, running, *_ = trained
    stock = tiny(env := normalizing()).learn(64)
    np.testing.assert_array_equal(running.mean, env.obs_rms.mean)
    np.testing.assert_array_equal(model.policy.parameters_to_vector(), stock.policy.parameters_to_vector())


def test_every_score_uses_them_frozen(trained, hub):
    model, _, folder, expected = trained
    zoo.migrate(folder, "migrated.zip")
    zoo.push(model, "me/live", episodes=1, video=False)
    zoo.push(zoo.load(folder), "me/loaded", episodes=1, video=False)
    for source in (folder, model, zoo.load(folder), "migrated.zip", "me/live", "me/loaded"):
        assert rewards(source) == expected, source


@pytest.mark.parametrize("make", [pendulum, normalizing])
def test_an_env_that_is_passed_gets_them_and_keeps_its_own(trained, make):
    *_, folder, expected = trained
    assert rewards(folder, env=make) == expected
    assert rewards(folder, env=(env := make())) == expected
    if make is normalizing:
        assert env.obs_rms.count < 1
        assert env.update_running_mean


def test_a_runs_evaluations_use_the_latest():
    seen = []

    class NormalizeObservation(wrappers.NormalizeObservation):
        def observation(self, observation):
            seen.append((model.num_timesteps, np.array_equal(self.obs_rms.mean, env.obs_rms.mean)))
            return super().observation(observation)

    model, watched = tiny(env := normalizing()), NormalizeObservation(pendulum())
    zoo.learn(model, 64, folder="run", engine="sb3", eval_env=watched, eval_freq=32, eval_episodes=1)
    assert {each for each in seen if each[0]} == {(32, True), (64, True)}


def test_predict_and_an_export_take_raw_observations(trained):
    model, running, folder, _ = trained
    agent = zoo.load(folder)
    np.testing.assert_allclose(agent.predict(RAW, deterministic=True)[0], act(model, running, RAW), atol=1e-5)
    np.testing.assert_array_equal(agent.make_env().reset(seed=1)[0], pendulum().reset(seed=1)[0])
    result = zoo.export(folder, "policy.h")
    assert result["normalized"]
    assert result["wrappers"] == []

    runtime = pytest.importorskip("onnxruntime")
    zoo.export(model, "policy.onnx")
    (actions,) = runtime.InferenceSession("policy.onnx").run(["action"], {"observation": RAW})
    np.testing.assert_allclose(actions, act(model, running, RAW), atol=1e-4)


def test_under_another_observation_wrapper_they_stay_with_the_env():
    inner = normalizing()
    zoo.save(tiny(wrappers.FrameStackObservation(inner, 2)).learn(32), "agent.zip")
    expected = (pendulum().reset(seed=1)[0] - inner.obs_rms.mean) / np.sqrt(inner.obs_rms.var + 1e-8)
    np.testing.assert_array_equal(zoo.load("agent.zip").make_env().reset(seed=1)[0], [expected] * 2)
    assert f"mean={inner.obs_rms.mean.tolist()}" in zoo.export("agent.zip", "policy.h")["wrappers"][0]


def test_a_wrapper_that_neither_steps_nor_resets_leaves_them_to_predict():
    zoo.save(tiny(gym.Wrapper(normalizing())), "agent.zip")
    assert resolve("agent.zip").read().input_statistics is not None


def vector_wrapped():
    return zoo.GymVecEnv(wrappers.vector.NormalizeObservation(gym.vector.SyncVectorEnv([pendulum] * 2)))


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize(
    "make",
    [
        lambda: VecFrameStack(DummyVecEnv([normalizing] * 2), 2),
        lambda: SubprocVecEnv([normalizing] * 2, "fork"),
        lambda: zoo.GymVecEnv(gym.vector.AsyncVectorEnv([normalizing] * 2)),
        vector_wrapped,
    ],
    ids=["stacked", "subproc", "async", "vector wrapper"],
)
def test_those_of_several_envs_are_pooled(make):
    venv, plain = make(), DummyVecEnv([pendulum] * 2)
    model = tiny(venv)
    plain.seed(0), venv.reset()
    seen = [plain.reset()]
    for actions in np.random.default_rng(0).normal(size=(15, 2, 1)).astype(np.float32):
        venv.step(actions)
        seen.append(plain.step(actions)[0])
    (stored,) = resolve(zoo.save(model, "agent.zip")).read().wrapper_statistics
    np.testing.assert_allclose(stored.moments.mean, np.mean(seen, (0, 1)), atol=1e-4)
    np.testing.assert_allclose(stored.moments.var, np.var(seen, (0, 1)), atol=1e-4)
    assert stored.is_last
    assert rewards("agent.zip", env=venv) == pytest.approx(rewards("agent.zip"))
    assert rewards(model) == rewards("agent.zip")
    venv.close()


def test_training_goes_on_from_them(zoo_cli):
    def moments(*line):
        run = zoo_cli(*line, "--engine", "sb3", "--eval-freq", -1, "--eval-episodes", 1, "--json").json["run"]
        return run, resolve(run).read().input_statistics.obs_rms

    names = "env_wrapper:[gymnasium.wrappers.NormalizeObservation,gymnasium.wrappers.NormalizeReward]"
    train = [
        "train",
        "--algo",
        "a2c",
        "--env",
        "Pendulum",
        "--seed",
        "1",
        "--env-kwargs",
        "max_episode_steps:20",
        "--hyperparams",
    ]
    train += [names, "n_envs:2", "n_steps:8", "normalize:false", "use_sde:false", "learning_rate:0.01"]
    whole, expected = moments(*train, "-n", 128)
    half, _ = moments(*train, "-n", 64)
    np.testing.assert_array_equal(moments("resume", half, "-n", 64)[1].mean, expected.mean)
    assert moments("finetune", whole, "-n", 64)[1].count > expected.count + 32
    assert moments("train", "--like", whole, "-n", 64)[1].count < expected.count


def test_a_zip_that_lacks_them_says_so_and_is_not_exported(trained, capsys):
    with zipfile.ZipFile(resolve(trained[2]).path) as source, zipfile.ZipFile("old.zip", "w") as old:
        for name in set(source.namelist()) - {MEMBER}:
            old.writestr(name, source.read(name))
    assert "missing-statistics" in [finding["code"] for finding in zoo.inspect("old.zip")["findings"]]
    rewards("old.zip")
    assert "statistics were not saved" in capsys.readouterr().err
    with pytest.raises(zoo.ZooError, match="--force"):
        zoo.export("old.zip", "policy.h")

    with zipfile.ZipFile(shutil.copy("old.zip", Path("damaged.zip")), "a") as damaged:
        damaged.writestr(MEMBER, '[{"mean": [1]}]')
    with pytest.raises(zoo.ZooError, match=f"{MEMBER} in .* is damaged"):
        zoo.load("damaged.zip")
