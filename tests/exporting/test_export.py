import json
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3 import PPO
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, FlattenExtractor
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecNormalize
from torch import nn

import zoo
from tests.support.export import (
    FAR,
    IMAGE,
    LOPSIDED,
    MIXED,
    VECTOR,
    Noise,
    build,
    far_from_zero,
    normalizing,
    raw_batch,
)
from zoo.recipes.algorithms import ALGORITHMS

onnxruntime = pytest.importorskip("onnxruntime")
pytest.importorskip("onnx")

OLD = Path(__file__).parents[1] / "fixtures/old"


@pytest.fixture
def export(zoo_cli, tmp_path):
    def run(source, *flags):
        report = zoo_cli("export", source, "-o", tmp_path / "policy.onnx", "--json", "--force", *flags).json
        return report, onnxruntime.InferenceSession(report["path"])

    return run


@pytest.mark.parametrize("algo", ALGORITHMS)
def test_every_algorithm_acts_on_raw_observations_as_sb3_does(export, tmp_path, algo):
    algorithm = ALGORITHMS[algo]
    venv = normalizing(VECTOR, LOPSIDED if "Box" in algorithm.actions else spaces.Discrete(4))
    model = build(tmp_path / "agent.zip", algo, venv)
    report, session = export(tmp_path / "agent.zip")
    feed = {"observation": raw_batch(VECTOR)}
    if algorithm.recurrent:
        feed |= dict.fromkeys(("state_h", "state_c"), np.zeros((1, 32, 256), np.float32))
        feed["episode_start"] = np.ones(32, bool)
    if algorithm.masked:
        feed["action_masks"] = np.ones((32, 4), bool)
    expected, _ = model.predict(venv.normalize_obs(feed["observation"]), deterministic=True)
    assert report["normalized"]
    assert len(np.unique(expected, axis=0)) > 1
    np.testing.assert_allclose(session.run(["action"], feed)[0], expected, atol=1e-4)


@pytest.mark.parametrize(
    ("algo", "observations", "actions", "arguments"),
    [
        ("ppo", spaces.Discrete(5), spaces.MultiDiscrete([3, 4]), {}),
        ("a2c", spaces.MultiDiscrete([3, 4]), spaces.MultiBinary(3), {}),
        ("dqn", spaces.MultiBinary(6), spaces.Discrete(3), {}),
        ("ppo", spaces.Box(-1, 1, (2, 3)), spaces.Box(-1, 1, (2, 2)), {"use_sde": True}),
        ("ppo", VECTOR, LOPSIDED, {"use_sde": True, "policy_kwargs": {"squash_output": True}}),
        ("sac", VECTOR, LOPSIDED, {"use_sde": True}),
        ("ppo", IMAGE, spaces.Box(-1, 1, (2,)), {"policy": "Cnn"}),
    ],
)
def test_spaces_and_policies(export, tmp_path, algo, observations, actions, arguments):
    model = build(tmp_path / "agent.zip", algo, Noise(observations, actions), **arguments)
    _, session = export(tmp_path / "agent.zip")
    batch = raw_batch(observations)
    expected, _ = model.predict(batch, deterministic=True)
    np.testing.assert_allclose(session.run(None, {"observation": batch})[0], expected, atol=1e-4)


def test_a_dict_has_an_input_for_each_key_and_only_some_are_normalised(export, tmp_path):
    venv = normalizing(MIXED, spaces.Box(-9, 9, (2,)), norm_obs_keys=["action"])
    model = build(tmp_path / "agent.zip", "ppo", venv, "MultiInput")
    _, session = export(tmp_path / "agent.zip")
    batch = raw_batch(MIXED)
    expected, _ = model.predict(venv.normalize_obs(batch), deterministic=True)
    batch["observation_action"] = batch.pop("action")
    np.testing.assert_allclose(session.run(None, batch)[0], expected, atol=1e-4)


def test_the_lstm_state_carries_over_until_an_episode_starts(export, tmp_path):
    lstm = {"n_lstm_layers": 2, "lstm_hidden_size": 5}
    model = build(tmp_path / "agent.zip", "ppo_lstm", Noise(VECTOR, spaces.Box(-9, 9, (2,))), policy_kwargs=lstm)
    report, session = export(tmp_path / "agent.zip")
    assert report["outputs"][1] == {"name": "next_state_h", "dtype": "float32", "shape": [2, "batch", 5]}
    h = c = np.zeros((2, 3, 5), np.float32)
    state = None
    for step, batch in enumerate(raw_batch(VECTOR, 18).reshape(6, 3, 3)):
        starts = np.arange(3) == step - 2
        action, h, c = session.run(None, {"observation": batch, "state_h": h, "state_c": c, "episode_start": starts})
        expected, state = model.predict(batch, state, starts, deterministic=True)
        np.testing.assert_allclose(action, expected, atol=1e-4)


@pytest.mark.parametrize(
    ("actions", "mask", "only"),
    [
        (spaces.Discrete(3), [0, 0, 1], 2),
        (spaces.MultiDiscrete([2, 3]), [0, 1, 1, 0, 0], [1, 0]),
        (spaces.MultiBinary(2), [0, 1, 1, 0], [1, 0]),
    ],
)
def test_masked_actions_are_never_taken(export, tmp_path, actions, mask, only):
    build(tmp_path / "agent.zip", "ppo_mask", Noise(VECTOR, actions))
    _, session = export(tmp_path / "agent.zip")
    feed = {"observation": raw_batch(VECTOR), "action_masks": np.array([mask] * 32, bool)}
    assert session.run(None, feed)[0].tolist() == [only] * 32


def test_wrappers_are_named_and_a_stack_of_raw_frames_acts_as_in_training(export, tmp_path):
    actions = spaces.Box(-9, 9, (2,))
    recipe = {"frame_stack": 3, "env_wrapper": {"gymnasium.wrappers.TimeLimit": {"max_episode_steps": 9}}}
    trained = VecFrameStack(normalizing(VECTOR, actions), 3)
    model = build(tmp_path / "agent.zip", "ppo", trained, recipe=recipe)
    report, session = export(tmp_path / "agent.zip")
    assert report["wrappers"] == [
        "gymnasium.wrappers.TimeLimit(max_episode_steps=9)",
        "stable_baselines3.common.vec_env.VecFrameStack(n_stack=3)",
    ]
    assert json.loads(session.get_modelmeta().custom_metadata_map["wrappers"]) == report["wrappers"]

    def first_stacks(venv):
        VECTOR.seed(2)
        return np.concatenate([venv.reset(), *(venv.step(np.zeros((1, 2)))[0] for _ in range(3))])

    raw = first_stacks(VecFrameStack(DummyVecEnv([lambda: Noise(VECTOR, actions)]), 3))
    expected, _ = model.predict(first_stacks(trained), deterministic=True)
    np.testing.assert_allclose(session.run(None, {"observation": raw})[0], expected, atol=1e-4)


def test_an_env_whose_images_have_their_channels_first_keeps_them_so(export, tmp_path):
    first = spaces.Box(0, 255, (3, 36, 40), np.uint8)
    gym.register("ChannelsFirst-v0", lambda: Noise(first, spaces.Discrete(2)))
    build(tmp_path / "agent.zip", "a2c", Noise(first, spaces.Discrete(2)), "Cnn")
    report, _ = export(tmp_path / "agent.zip", "--env", "ChannelsFirst")
    assert report["inputs"] == [{"name": "observation", "dtype": "uint8", "shape": ["batch", 3, 36, 40]}]


class Branching(FlattenExtractor):
    def forward(self, observations):
        return observations if len(observations) == 2 else -observations


def test_own_code_needs_trust_and_a_wrong_graph_is_not_written(zoo_cli, tmp_path):
    own = {"features_extractor_class": Branching}
    build(tmp_path / "agent.zip", "ppo", Noise(VECTOR, spaces.Box(-9, 9, (2,))), policy_kwargs=own)
    command = ["export", tmp_path / "agent.zip", "-o", tmp_path / "policy.onnx"]
    outcome = zoo_cli(*command)
    assert outcome.status == 2
    assert "--trust" in outcome.stderr
    outcome = zoo_cli(*command, "--trust", f"{__name__}.Branching")
    assert outcome.status == 1, outcome.stderr
    assert "doesn't act as the agent does" in outcome.stderr
    assert not (tmp_path / "policy.onnx").exists()


def live_model(pool, layer=nn.Identity):
    """A model that has trained, and whose extractor can't be imported. `pool` turns its frames into features."""

    class Local(BaseFeaturesExtractor):
        def __init__(self, space):
            super().__init__(space, 4)
            self.layer = layer()

        def forward(self, frames):
            return pool(self.layer, frames)

    arguments = {"features_extractor_class": Local, "net_arch": [8], "ortho_init": False}
    env = Noise(spaces.Box(-1, 1, (3, 4)), spaces.Box(-9, 9, (2,)))
    return PPO("MlpPolicy", env, n_steps=4, batch_size=4, n_epochs=1, policy_kwargs=arguments, seed=0).learn(4)


def encoder():
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 1)


@pytest.mark.parametrize(
    ("layer", "pool"),
    [
        (encoder, lambda layer, x: layer(x).mean(1)),
        (encoder, lambda layer, x: layer(x, src_key_padding_mask=(x[:, :1, 0] > 0) & (torch.arange(3) > 1)).mean(1)),
        (lambda: nn.MultiheadAttention(4, 2, batch_first=True), lambda layer, x: layer(x, x, x)[0].mean(1)),
    ],
)
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_a_live_model_with_attention_exports_as_it_is_now(tmp_path, layer, pool):
    model = live_model(pool, layer)
    model.policy.mlp_extractor.policy_net[1] = nn.Softsign()
    session = onnxruntime.InferenceSession(zoo.export(model, tmp_path / "policy.onnx")["path"])
    assert model.policy.training
    assert torch.backends.mha.get_fastpath_enabled()
    batch = raw_batch(model.observation_space)
    expected, _ = model.predict(batch, deterministic=True)
    np.testing.assert_allclose(session.run(None, {"observation": batch})[0], expected, atol=1e-4)


@pytest.mark.parametrize(
    ("pool", "cause"),
    [
        (lambda _, x: x[:, 0] + torch.rand_like(x[:, 0]), "draws random numbers"),
        (lambda _, x: x[:, 0] if x[0, 0, 0] > 0 else x[:, 1], r"branches on its input.* at .*test_export\.py:\d+"),
        (lambda _, x: x.reshape(len(x), 3, 4)[:, 0], "takes a Python value"),
        (lambda _, x: (x.sum(1).tanh() * 1e7).sin(), "float32's precision"),
        (lambda _, x: x[:, 0] if len(x) != 7 else x[:, 0].log(), "own predict fails"),
        (lambda _, x: torch.fft.fft(x).real[:, 0], "aten::fft_fft"),
    ],
)
def test_a_failure_names_its_cause_and_prints_nothing(tmp_path, capfd, pool, cause):
    with pytest.raises(zoo.ZooError, match=cause):
        zoo.export(live_model(pool), tmp_path / "policy.onnx")
    assert capfd.readouterr().out == ""


def test_a_predict_of_the_models_own_is_named(tmp_path):
    model = live_model(lambda _, x: x[:, 0])
    model.predict = lambda *args, predict=model.predict, **kwargs: (-predict(*args, **kwargs)[0], None)
    with pytest.raises(zoo.ZooError, match="predict has code of its own"):
        zoo.export(model, tmp_path / "policy.onnx")


def test_observations_far_from_zero_are_taken_in_float64(export, tmp_path):
    model = build(tmp_path / "agent.zip", "ppo", venv := far_from_zero())
    _, session = export(tmp_path / "agent.zip")
    expected, _ = model.predict(venv.normalize_obs(raw_batch(FAR)), deterministic=True)
    np.testing.assert_allclose(session.run(None, {"observation": raw_batch(FAR)})[0], expected, atol=1e-4)


@pytest.mark.parametrize(
    "name", ["0.8.0-ppo-normalize", "1.0-her-wrapped", "1.0-sac-sde-net-arch", "1.3.0-ppo-cnn-sgd", "1.6.2-lstm"]
)
def test_old_checkpoints(export, name):
    report, session = export(OLD / name)
    assert report["check"]["max_error"] < 1e-5
    assert report["normalized"] == ("normalize" in name)
    assert all("batch" in given.shape for given in session.get_inputs())


def test_a_real_old_agent_still_lands(export, shared):
    _, session = export(shared / "checkpoints/rl-zoo/ppo/LunarLander-v2_1")
    env = gym.wrappers.RecordEpisodeStatistics(gym.make("LunarLander-v3"))
    for seed in range(3):
        observation, info = env.reset(seed=seed)
        while "episode" not in info:
            observation, *_, info = env.step(session.run(None, {"observation": observation[None]})[0][0])
    assert np.mean(env.return_queue) > 150


def test_a_file_is_replaced_only_on_request(zoo_cli, tmp_path):
    out = tmp_path / "policy.onnx"
    out.write_text("mine")
    command = ["export", OLD / "2.6.0-closures", "-o", out]
    assert zoo_cli(*command).status == 2
    assert out.read_text() == "mine"
    assert "observation: float32[batch, 4]" in zoo_cli(*command, "--force").stdout


def test_an_agent_that_lost_its_statistics_is_refused(zoo_cli, tmp_path):
    build(tmp_path / "agent.zip", "a2c", Noise(VECTOR, LOPSIDED), recipe={"normalize": True})
    outcome = zoo_cli("export", tmp_path / "agent.zip", "-o", tmp_path / "policy.onnx")
    assert outcome.status == 2
    assert "vecnormalize.pkl" in outcome.stderr


def test_a_live_model_without_its_statistics_is_told_to_set_its_env(tmp_path):
    venv = VecNormalize(DummyVecEnv([lambda: gym.make("CartPole-v1")]))
    PPO("MlpPolicy", venv, n_steps=2, batch_size=2, n_epochs=1).learn(2).save(tmp_path / "agent.zip")
    with pytest.raises(zoo.ZooError, match=r"model\.set_env"):
        zoo.export(PPO.load(tmp_path / "agent.zip"), tmp_path / "policy.onnx")


def test_it_says_how_to_install_onnx(zoo_cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnx", None)
    monkeypatch.delitem(sys.modules, "zoo.exporting.export", raising=False)
    outcome = zoo_cli("export", OLD / "2.6.0-closures")
    assert outcome.status == 2
    assert "pip install '.[onnx]'" in outcome.stderr
