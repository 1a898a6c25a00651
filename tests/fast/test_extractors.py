"""Any features extractor trains on the fast engine as it does under SB3: compiled if it can be, and else in torch."""

import copy

import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import DummyVecEnv
from torch import nn

import zoo
from tests.fast.test_parity import assert_same_run
from tests.fast.toys import CLASSES, At, Toy, assert_close, box, learn, state_of

pytestmark = pytest.mark.filterwarnings("ignore:You have specified a mini-batch size")

WINDOW = box(5, 4)
CALLS = []


class Base(BaseFeaturesExtractor):
    def __init__(self, space):
        super().__init__(space, 8)
        self.first, self.second, self.each = nn.Linear(20, 8), nn.Linear(8, 8), nn.Linear(4, 8)
        self.norm, self.batch_norm, self.dropout = nn.LayerNorm(8), nn.BatchNorm1d(8), nn.Dropout(0.3)
        self.steps, self.scale = 2, 0.5


class Residual(Base):
    def forward(self, x):
        x = torch.relu(self.first(1 - x.flatten(1) / 3))
        for _ in range(self.steps):
            y = self.second(x)
            y += 0.5 * x
            x = self.norm(y) - x.tanh()
        return x


class Reordered(Base):
    def forward(self, x):
        batch, _, _ = x.shape
        early, late = x.permute(0, 2, 1).reshape(batch, -1).chunk(2, dim=1)
        steps = self.each(x[:, 1::2]).sigmoid()
        return torch.stack([self.first(torch.cat([late, early], 1)), steps[:, -1], steps.mean(1)], 2).mean(-1)


class Checking(Base):
    def __init__(self, space):
        super().__init__(space)
        self.device, self.activation, self.shortcut = torch.device("cpu"), torch.tanh, None
        self.dropout = nn.Dropout(0.0)

    def forward(self, x):
        if x.dim() == 2 or len(x.shape) != 3 or self.shortcut is not None:
            x = x.unsqueeze(0)
        steps = self.dropout(self.activation(self.each(x.to(self.device, torch.float32))))
        pooled = steps.max(dim=1).values - steps.sum(1, keepdim=True)[:, 0] / x.shape[1]
        for index, step in enumerate(steps.unbind(1)):
            pooled = pooled + -step / (index + 1)
        return pooled.view(-1, self.features_dim)


class Normalised(Base):
    def forward(self, x):
        CALLS.append((tuple(x.shape), self.training))
        return self.dropout(self.batch_norm(self.first(x.flatten(1))))


class Branching(Base):
    """Its second layer gets a gradient in some minibatches only."""

    def forward(self, x):
        features = self.first(x.flatten(1))
        return self.second(features) if x[0, 0, 0] > 0 else features


class Attention(Base):
    def __init__(self, space):
        super().__init__(space)
        self.layer = nn.TransformerEncoderLayer(8, 2, 16, 0.1, batch_first=True)

    def forward(self, x):
        return self.layer(self.each(x)).mean(1)


class Transformer(Attention):
    def __init__(self, space):
        super().__init__(space)
        self.layer = nn.TransformerEncoderLayer(8, 2, 16, 0.0, batch_first=True)


class Transformers(Attention):
    def __init__(self, space):
        super().__init__(space)
        layer = nn.TransformerEncoderLayer(8, 4, 5, 0.0, "gelu", batch_first=True, norm_first=True, bias=False)
        self.layer = nn.TransformerEncoder(layer, 2, nn.LayerNorm(8), enable_nested_tensor=False)


class Scaled(Base):
    def forward(self, x):
        return self.first(x.flatten(1)) * self.scale


class Centred(Base):
    def forward(self, x):
        return self.first((x - x.mean(0)).flatten(1))


class ByBatchSize(Base):
    def forward(self, x):
        return self.first(x.flatten(1) / x.shape[0])


class InLargeBatches(Base):
    def forward(self, x):
        return self.first(x.flatten(1) * (2 if x.size(0) > 4 else 1))


class ByPieces(Base):
    def forward(self, x):
        return self.first(x.flatten(1) * len(x.split(4)))


class OtherDropout(Attention):
    def __init__(self, space):
        super().__init__(space)
        self.layer = nn.TransformerEncoderLayer(8, 2, 16, 0.0, batch_first=True)
        self.layer.dropout = nn.AlphaDropout(0.3)


class Aliased(Base):
    def forward(self, x):
        y = same = self.first(x.flatten(1))
        y += 1
        return y + self.second(same)


class AlwaysEvaluating(Normalised):
    def train(self, mode=True):
        return super().train(False)


class Constrained(Base):
    def forward(self, x):
        self.first.weight.data = torch.renorm(self.first.weight.data, 2, 0, 0.5) * 0.98
        return self.first(x.flatten(1))


class Thawing(Base):
    def __init__(self, space):
        super().__init__(space)
        self.requires_grad_(False)

    def forward(self, x):
        self.steps += self.training
        self.first.requires_grad_(self.steps > 4)
        return self.first(x.flatten(1))


class Halving(Base):
    def forward(self, x):
        x /= 2
        return self.first(x.flatten(1).clone())


class Scripted(Base):
    def __init__(self, space):
        super().__init__(space)
        self.dropout = torch.jit.script(self.dropout)

    def forward(self, x):
        return self.dropout(self.first(x.flatten(1)))


class Lazy(Base):
    def __init__(self, space):
        super().__init__(space)
        self.first = nn.LazyLinear(8)

    def forward(self, x):
        return self.first(x.flatten(1))


class Images(BaseFeaturesExtractor):
    def __init__(self, space):
        super().__init__(space, 8 + 3)
        self.pixels = nn.Sequential(nn.Flatten(), nn.Linear(3 * 6 * 5, 8))

    def forward(self, observations):
        return torch.cat([self.pixels(observations["camera"]), observations["kind"].flatten(1)], 1)


class ImagesInTorch(Images):
    def forward(self, observations):
        return super().forward(observations).sin()


class Camera(Toy):
    def _observe(self, space):
        is_image = getattr(space, "dtype", None) == np.uint8
        return self.np_random.integers(256, size=space.shape, dtype=np.uint8) if is_image else super()._observe(space)


CAMERA = spaces.Dict(camera=spaces.Box(0, 255, (6, 5, 3), np.uint8), kind=spaces.Discrete(3))
COMPILED = [Checking, Transformer, Transformers, Residual, Reordered, Images]
IN_TORCH = [Normalised, Branching, Attention, Scaled, Centred, ByBatchSize, Aliased, AlwaysEvaluating, ImagesInTorch]
IN_TORCH += [InLargeBatches, ByPieces, OtherDropout]


def build(algo, extractor, n_envs=2, **policy):
    space = CAMERA if issubclass(extractor, Images) else WINDOW
    actions = spaces.Discrete(3) if algo in ("dqn", "qrdqn", "maskable") else spaces.Box(-1, 1, (2,))
    env = DummyVecEnv([lambda: Monitor(Camera(space, actions))] * n_envs)
    sizes = {"buffer_size": 64, "learning_starts": 8, "batch_size": 9, "train_freq": 4, "tau": 0.3}
    if algo in ("ppo", "ppo+", "maskable"):
        sizes = {"n_steps": 8, "batch_size": 6, "n_epochs": 2}
    if algo in ("a2c", "vpg"):
        sizes = {"n_steps": 8} | ({"vf_steps": 2} if algo == "vpg" else {})
    if algo.endswith("dqn"):
        sizes["target_update_interval"] = 6
    if algo == "crossq":
        del sizes["tau"]
    policy = {"net_arch": [7], "features_extractor_class": extractor, "optimizer_kwargs": {"eps": 1e-3}} | policy
    name = "MultiInputPolicy" if space is CAMERA else "MlpPolicy"
    return CLASSES[algo](name, env, seed=0, learning_rate=2e-3, policy_kwargs=policy, **sizes)


def assert_same_on_both_engines(make, callbacks=()):
    runs, calls = [], []
    for engine in ("fast", "sb3"):
        CALLS.clear()
        runs.append(learn(make(), engine, callbacks=copy.deepcopy(callbacks)))
        calls.append(list(CALLS))
    assert runs[0].model._n_updates >= 3
    assert calls[0] == calls[1]
    assert_same_run(*runs, tolerance=1e-3)


@pytest.fixture(autouse=True)
def no_fallback(capsys):
    yield
    assert "SB3's engine" not in capsys.readouterr().err


@pytest.mark.parametrize("extractor", COMPILED + IN_TORCH)
@pytest.mark.parametrize("algo", ["ppo", "dqn"])
def test_an_extractor_matches_sb3(algo, extractor):
    assert_same_on_both_engines(lambda: build(algo, extractor))


@pytest.mark.parametrize("shared", [True, False])
@pytest.mark.parametrize("algo", ["ppo", "ppo+", "a2c", "vpg", "maskable", "sac", "tqc", "dsac", "td3", "crossq"])
def test_torch_gets_sb3s_calls_in_sb3s_order(algo, shared):
    assert_same_on_both_engines(lambda: build(algo, Normalised, share_features_extractor=shared))


@pytest.mark.parametrize("extractor", [Residual, Branching])
@pytest.mark.parametrize("algo", ["ppo", "sac"])
@pytest.mark.parametrize("frozen", ["first", ""])
def test_frozen_weights_match_sb3(algo, extractor, frozen):
    def make():
        model = build(algo, extractor, share_features_extractor=False)
        for module in model.policy.modules():
            if isinstance(module, extractor):
                module.get_submodule(frozen).requires_grad_(False)
        return model

    assert_same_on_both_engines(make)


@pytest.mark.parametrize(
    ("algo", "shared"), [("ppo", True), ("ppo", False), ("vpg", True), ("dqn", None), ("qrdqn", None)]
)
def test_hidden_layers_that_the_kernels_lack_run_in_torch(algo, shared):
    sharing = {} if shared is None else {"share_features_extractor": shared}
    assert_same_on_both_engines(lambda: build(algo, Normalised, activation_fn=nn.PReLU, **sharing))


@pytest.mark.parametrize("extractor", COMPILED + IN_TORCH[:1])
def test_only_an_extractor_in_torch_is_called(extractor):
    with zoo.accelerate(model := build("ppo", extractor), engine="fast"):
        model.learn(16)
        with torch.profiler.profile() as profile:
            model.learn(16)
    assert any(event.name == "aten::linear" for event in profile.events()) == (extractor in IN_TORCH)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.parametrize(
    ("algo", "extractor"),
    [
        *((algo, extractor) for algo in ("ppo", "sac") for extractor in (Constrained, Thawing)),
        ("td3", Constrained),
        ("crossq", Halving),
        pytest.param("ppo", Scripted, marks=pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="torch 2.16")),
    ],
)
def test_what_an_extractor_in_torch_changes_counts_at_once(algo, extractor):
    def make():
        model = build(algo, extractor)
        if algo == "ppo":  # SB3's engine logs the gradient of a weight that thaws within an update only after clipping
            model.max_grad_norm = 1e3
        return model

    assert_same_on_both_engines(make)


@pytest.mark.parametrize(("algo", "network"), [("dqn", "q_net"), ("dqn", "q_net_target"), ("td3", "critic_target")])
def test_a_layer_that_a_callback_puts_into_one_network_matches_sb3(algo, network):
    def add_dropout(model):
        extractor = getattr(model, network).features_extractor
        extractor.norm = nn.Sequential(extractor.norm, nn.Dropout(0.5))

    assert_same_on_both_engines(lambda: build(algo, Residual), callbacks=[At(9, add_dropout)])


def test_own_hidden_layers_take_features_of_another_shape_than_is_declared():
    class Steps(Base):
        def forward(self, x):
            return self.each(x).sin()

    class Hidden(nn.Module):
        latent_dim_pi = latent_dim_vf = 7

        def __init__(self):
            super().__init__()
            self.layers = nn.Sequential(nn.Flatten(), nn.Linear(5 * 8, 7))

        def forward(self, x):
            return self.forward_actor(x), self.forward_critic(x)

        def forward_actor(self, x):
            return self.layers(x)

        forward_critic = forward_actor

    def make():
        model = build("ppo", Steps)
        model.policy.mlp_extractor = Hidden()
        model.policy.optimizer = torch.optim.Adam(model.policy.parameters(), eps=1e-3)
        return model

    assert_same_on_both_engines(make)


def replace_one_name(model):
    model.policy.features_extractor = Residual(WINDOW)
    model.policy.optimizer = torch.optim.Adam(model.policy.parameters(), eps=1e-3)


def share_memory(model):
    hidden = model.policy.mlp_extractor
    hidden.value_net[0].weight.data = hidden.policy_net[0].weight.data


@pytest.mark.parametrize(("change", "reason"), [(replace_one_name, "one module"), (share_memory, "same memory")])
def test_sb3_trains_a_policy_whose_parts_are_not_shared_as_they_seem(change, reason, capsys):
    assert_same_on_both_engines(lambda: build("ppo", Residual), callbacks=[At(3, change)])
    assert reason in capsys.readouterr().err


def test_sb3_makes_the_first_call_of_a_lazy_layer(capsys):
    runs = []
    for engine in ("auto", "sb3"):
        with zoo.accelerate(model := build("ppo", Lazy, ortho_init=False), engine=engine):
            runs.append(state_of(model.learn(32)))
    assert_close(*runs, 1e-3)
    assert "lazy layer" in capsys.readouterr().err


def test_a_run_refuses_a_lazy_layer_without_weights(tmp_path):
    with pytest.raises(zoo.ZooError, match="lazy layer"):
        zoo.learn(build("ppo", Lazy, ortho_init=False), 32, folder=tmp_path)


@pytest.mark.parametrize("extractor", [Images, Residual])
def test_a_rollout_that_is_too_large_for_tables_trains_to_the_same_bits(extractor, monkeypatch):
    whole = learn(build("ppo", extractor), "fast").model
    monkeypatch.setattr("zoo.fast.seam._MOST_TABLE_BYTES", 0)
    assert_close(state_of(learn(build("ppo", extractor), "fast").model), state_of(whole), 0)


def hook(extractor):
    extractor.second.register_forward_hook(lambda _, x, y: CALLS.append(len(y)) or y / 2)


@pytest.mark.parametrize(
    ("extractor", "change"),
    [(Residual, hook), (Residual, lambda it: setattr(it, "steps", 1)), (Scaled, lambda it: setattr(it, "scale", 2.0))],
)
def test_a_change_to_an_extractor_counts_from_the_next_step(extractor, change):
    changing = At(3, lambda model: change(model.policy.features_extractor))
    assert_same_on_both_engines(lambda: build("ppo", extractor), callbacks=[changing])


@pytest.mark.parametrize(
    "algo", ["ppo", "sac", *(pytest.param(algo, marks=pytest.mark.slow) for algo in ("vpg", "qrdqn", "crossq"))]
)
def test_a_run_resumes_exactly_with_an_extractor_in_torch(algo, tmp_path):
    whole = build(algo, Attention)
    zoo.learn(whole, 64, folder=tmp_path / "whole")

    def interrupt(_):
        if not CALLS:
            CALLS.append(1)
            raise KeyboardInterrupt

    CALLS.clear()
    with pytest.raises(KeyboardInterrupt):
        zoo.learn(build(algo, Attention), 64, At(21, interrupt), folder=tmp_path / "cut", save_freq=16)
    zoo.learn(resumed := build(algo, Attention), 64, At(21, interrupt), folder=tmp_path / "cut", save_freq=16)
    assert_close(state_of(resumed), state_of(whole), 0)


def test_an_extractor_that_returns_other_features_than_it_declares_is_named():
    class Narrow(Base):
        def forward(self, x):
            return self.first(x.flatten(1)).cos()[:, :1]

    with zoo.accelerate(model := build("ppo", Narrow)), pytest.raises(zoo.ZooError, match="Narrow returned"):
        model.learn(16)
