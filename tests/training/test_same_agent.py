"""Before its first update a retrained agent acts as its parent did, and what was frozen or finished stays so."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import VecNormalize

import zoo
from tests.support.runs import final_zip
from zoo.api import train
from zoo.errors import ZooError

QUICK = {"eval_freq": -1, "progress": False, "seed": 1, "engine": "sb3"}
TINY = {"n_steps": 32, "batch_size": 32, "n_epochs": 1, "learning_rate": 0.05, "policy_kwargs": {"net_arch": [8]}}
STILL = {"learning_rate": 1e-12}
TIME = "sb3_contrib.common.wrappers.TimeFeatureWrapper"
NORMALIZE = "gymnasium.wrappers.NormalizeObservation"
FLATTEN = "gymnasium.wrappers.FlattenObservation"


class Rover(gym.Env):
    """Its two sensors may get a third at `place`, or under the key `place`."""

    edited_place = None  # stands for a change to the class's code

    def __init__(self, place=None, keyed=False, seeded=True, choices=0):
        self.place, self.keyed = Rover.edited_place if place is None else place, keyed
        self.noise = None if seeded else np.random.default_rng()
        box = gym.spaces.Box(-9, 9, (2 + (self.place is not None and not keyed),), np.float32)
        self.observation_space = gym.spaces.Dict(dict.fromkeys(["b", *(self.place or "")], box)) if keyed else box
        self.action_space = gym.spaces.Discrete(choices) if choices else gym.spaces.Box(-9, 9, (1,), np.float32)

    def look(self):
        values = (self.noise or self.np_random).uniform(1, 5, 2).astype(np.float32)
        if self.keyed:
            return {key: values if key == "b" else -values for key in self.observation_space}
        return values if self.place is None else np.insert(values, self.place, -values.sum() / 2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.look(), {}

    def step(self, action):
        print(end="@")  # a count that no resume can put back
        return self.look(), -abs(float(np.sum(action)) - 0.5), False, False, {}


class Doubled(gym.ObservationWrapper):
    def observation(self, observation):
        return 2 * observation


class Halved(gym.ActionWrapper):
    def action(self, action):
        return action / 2


class Noisy(gym.ObservationWrapper):
    def __init__(self, env):
        super().__init__(env)
        self.noise = np.random.default_rng()

    def observation(self, observation):
        return observation + self.noise.random(2, np.float32)


class Repeated(gym.Wrapper):
    def step(self, action):
        result = self.env.step(action)
        return result if result[3] else self.env.step(action)


class Projected(BaseFeaturesExtractor):
    def __init__(self, observation_space):
        super().__init__(observation_space, 4)
        self.matrix = torch.randn(2, 4)

    def forward(self, observations):
        return observations @ self.matrix


class Normed(BaseFeaturesExtractor):
    def __init__(self, observation_space):
        super().__init__(observation_space, 2)
        self.norm = torch.nn.BatchNorm1d(2)

    def forward(self, observations):
        return self.norm(observations)


gym.register("SameAgentRover-v0", Rover, max_episode_steps=20)


def slow(*case):
    return pytest.param(*case, marks=pytest.mark.slow)


@pytest.fixture
def parent(tmp_path):
    def make(hyperparams=(), **env_kwargs):
        how = {"hyperparams": TINY | dict(hyperparams), "env_kwargs": env_kwargs, "log_folder": tmp_path}
        return train("ppo", "SameAgentRover-v0", n_timesteps=64, **how, **QUICK)

    return make


@pytest.fixture
def retrain(tmp_path):
    def run(how, source, hyperparams=(), **more):
        return how(source, 1, hyperparams=STILL | dict(hyperparams), log_folder=tmp_path / "new", **QUICK | more)

    return run


def actions(source):
    """Along one episode of the agent's own env, with seeded sensors."""
    agent = zoo.load(source)
    env = agent.make_env(env_kwargs={"seeded": True})
    seen = [env.reset(seed=3)[0], *(env.step(np.zeros(env.action_space.shape, int))[0] for _ in range(9))]
    return np.array([agent.predict(each, deterministic=True)[0] for each in seen])


def weights(source):
    return zoo.load(source).model.policy.state_dict()


def unchanged(before, after):
    before, after = weights(before), weights(after)
    return {name for name in before if torch.equal(before[name], after[name])}


@pytest.mark.parametrize(
    ("recipe", "env_kwargs", "new_recipe", "new_kwargs"),
    [
        slow({"env_wrapper": TIME}, {}, {}, {"place": 2}),
        ({"env_wrapper": TIME, "frame_stack": 2}, {"seeded": False}, {}, {"place": 2}),
        slow({"env_wrapper": FLATTEN}, {"keyed": True}, {}, {"place": "a"}),
        ({"frame_stack": 2}, {}, {"frame_stack": 3}, {"place": 0}),
        slow({"env_wrapper": {"gymnasium.wrappers.FrameStackObservation": {"stack_size": 2}}}, {}, {}, {"place": 1}),
        slow({"env_wrapper": [TIME, NORMALIZE]}, {}, {}, {"place": 0}),
        slow({}, {}, {"env_wrapper": TIME}, {}),
        slow({}, {}, {"env_wrapper": Repeated}, {}),
        ({}, {"choices": 2}, {}, {"choices": 9}),
    ],
)
def test_what_is_added_changes_no_action(parent, retrain, tmp_path, capsys, recipe, env_kwargs, new_recipe, new_kwargs):
    source = parent(recipe, **env_kwargs)
    tuned = tmp_path / "tuned"
    with pytest.raises(ZeroDivisionError):  # which leaves the resume point from before the first step
        retrain(zoo.finetune, source, new_recipe, env_kwargs=new_kwargs, folder=tuned, callback=lambda *_: 1 / 0)
    assert "actions" not in capsys.readouterr().err
    count = 1 if new_recipe.get("env_wrapper") is Repeated else None
    # The first reset moves a NormalizeObservation's statistics a little.
    np.testing.assert_allclose(
        actions(tuned)[:count], actions(source)[:count], atol=0.1 if NORMALIZE in str(recipe) else 1e-4
    )


def test_an_env_whose_code_has_gained_a_sensor(parent, retrain, monkeypatch, capsys):
    source = parent({"env_wrapper": TIME})
    before = actions(source)
    monkeypatch.setattr(Rover, "edited_place", 2)
    np.testing.assert_allclose(actions(retrain(zoo.finetune, source)), before, atol=1e-4)
    assert "taken to have gained or lost values at their end" in capsys.readouterr().err


@pytest.mark.parametrize("override", [{}, slow({"normalize": True})])
def test_the_settings_of_the_statistics_carry_over(retrain, tmp_path, override):
    settings = {"clip_obs": 1.0, "clip_reward": 2.0, "epsilon": 0.01, "gamma": 0.9}
    env = VecNormalize(make_vec_env("SameAgentRover-v0", seed=0), **settings)
    PPO("MlpPolicy", env, **TINY).learn(32).save(tmp_path / "model")
    env.save(tmp_path / "vecnormalize.pkl")
    tuned = retrain(zoo.finetune, tmp_path / "model.zip", override, env="SameAgentRover-v0")
    new = VecNormalize.load(next(tuned.rglob("vecnormalize.pkl")), env.venv)
    assert {key: getattr(new, key) for key in settings} == settings


@pytest.mark.parametrize("how", [zoo.resume, zoo.finetune])
@pytest.mark.parametrize(
    ("recipe", "change", "cause"),
    [
        ({}, {"normalize": True}, "normalised in another way"),
        slow({"normalize": True}, {"normalize": False}, "normalised in another way"),
        slow({"normalize": True}, {"normalize": {"clip_obs": 0.1}}, "normalised in another way"),
        slow({}, {"env_wrapper": NORMALIZE}, "its wrappers"),
        ({"env_wrapper": Doubled}, {"env_wrapper": Repeated}, "its wrappers"),
        ({"env_wrapper": Halved}, {"env_wrapper": Repeated}, "its wrappers"),
        slow({"policy_kwargs": {"features_extractor_class": Projected}}, {}, "torch buffers"),
    ],
)
def test_another_agent_is_refused(parent, retrain, tmp_path, how, recipe, change, cause):
    with pytest.raises(ZooError, match=rf"differ by .*{cause}"):
        retrain(how, parent(recipe), change)
    assert not (tmp_path / "new").exists()


def test_an_added_action_wrapper_is_measured(parent, retrain, capsys):
    retrain(zoo.finetune, parent({"env_wrapper": Doubled}), {"env_wrapper": [Doubled, Halved]})
    assert "the new wrappers make something else of it: its actions differ by" in capsys.readouterr().err


def test_a_wrappers_own_noise_is_no_change(parent, retrain, capsys):
    retrain(zoo.finetune, parent({"env_wrapper": Noisy}), {"env_wrapper": [Noisy, gym.wrappers.NormalizeReward]})
    assert "actions" not in capsys.readouterr().err


@pytest.mark.slow
def test_the_remedies_of_the_refusals_work(parent, retrain, capsys):
    source = parent()
    rewards_only = retrain(zoo.resume, source, {"normalize.norm_obs": False})
    np.testing.assert_allclose(actions(rewards_only), actions(source), atol=1e-4)
    retrain(zoo.finetune, source, env=lambda: Doubled(gym.make("SameAgentRover-v0")))
    assert "with this env's own wrappers" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("change", "env_kwargs", "what"),
    [({"policy_kwargs": {"activation_fn": torch.nn.ReLU}}, {}, "layers"), ({}, {"place": None}, "observations")],
)
def test_an_unavoidable_change_is_measured(parent, retrain, capsys, change, env_kwargs, what):
    retrain(zoo.finetune, parent(place=0), change, env_kwargs=env_kwargs)
    (line,) = [line for line in capsys.readouterr().err.splitlines() if f"with other {what}" in line]
    assert "on average" in line


def test_an_exact_resume_takes_no_step_for_the_check(parent, tmp_path, capsys):
    source = parent()
    capsys.readouterr()
    zoo.resume(source, 32, log_folder=tmp_path, progress=False)
    assert capsys.readouterr().out.count("@") == 64 % 20 + 32  # the open episode again, and one rollout


@pytest.mark.parametrize("way", ["callback", slow("script"), slow("optimizer"), slow("plain SB3")])
def test_what_was_frozen_stays_frozen(tmp_path, way):
    env = VecNormalize(make_vec_env("SameAgentRover-v0", seed=0), training=False)
    model = PPO("MlpPolicy", env, **TINY)
    layer, source = model.policy.mlp_extractor.policy_net, tmp_path / "source"
    if way == "optimizer":
        others = [each for each in model.policy.parameters() if not any(each is own for own in layer.parameters())]
        model.policy.optimizer = torch.optim.Adam(others)
    elif way != "callback":
        layer.requires_grad_(False)
    if way == "plain SB3":
        model.learn(32).save(tmp_path / "source.zip")
        env.save(tmp_path / "vecnormalize.pkl")
        source = tmp_path / "source.zip"
    else:
        zoo.learn(
            model, 32, (lambda *_: bool(layer.requires_grad_(False))) if way == "callback" else None, folder=source
        )
    how = {"env": "SameAgentRover-v0", "log_folder": tmp_path / "new", **QUICK}
    resumed = zoo.resume(source, 32, **how)
    tuned = zoo.finetune(resumed, 32, **how)
    assert unchanged(source, tuned) == {"mlp_extractor.policy_net.0.weight", "mlp_extractor.policy_net.0.bias"}
    assert (zoo.load(tuned)._statistics.obs_rms.count < 1) == (way != "plain SB3")


@pytest.mark.slow
def test_frozen_batch_normalisation_keeps_its_statistics_until_it_is_thawed(parent, tmp_path):
    source, how = parent({"policy_kwargs": {"features_extractor_class": Normed}}), {"log_folder": tmp_path, **QUICK}
    resumed = zoo.resume(zoo.finetune(source, 32, freeze="norm", **how), 32, **how)
    assert "features_extractor.norm.running_mean" in unchanged(source, resumed)
    assert unchanged(resumed, zoo.finetune(resumed, 32, freeze="none", **how)) == set()


@pytest.mark.parametrize("end", [{"stop_at_reward": -1e9, "eval_freq": 32}, slow({"callback": lambda *_: False})])
def test_a_run_that_ended_early_is_not_trained_in_place(tmp_path, end):
    how = {"log_folder": tmp_path, "eval_episodes": 1}
    run = train("ppo", "SameAgentRover-v0", n_timesteps=640, hyperparams=TINY, **how, **QUICK | end)
    before, steps = final_zip(run).read_bytes(), zoo.inspect(run)["num_timesteps"]
    with pytest.raises(ZooError, match="pass -n"):
        zoo.resume(run, **how)
    assert zoo.inspect(zoo.resume(run, 96, **how))["num_timesteps"] == steps + 96
    assert final_zip(run).read_bytes() == before


@pytest.mark.parametrize(
    ("source", "change", "keeps"),
    [
        slow("run", {"seed": 5}, True),
        slow("run", {"hyperparams": {"n_envs": 3}}, True),
        ("run", {"hyperparams": {"normalize.norm_obs": False}}, True),
        slow("run", {"env_kwargs": {"seeded": False}}, False),
        slow("zip", {}, True),
        ("zip", {"env_kwargs": {"seeded": False}}, False),
    ],
)
def test_experience_is_kept_unless_the_env_is_another(tmp_path, capsys, source, change, keeps):
    recipe, how = {"learning_starts": 99, "policy_kwargs": {"net_arch": [8]}}, {"log_folder": tmp_path, **QUICK}
    run = train("sac", "SameAgentRover-v0", n_timesteps=30, hyperparams=recipe, save_replay_buffer=True, **how)
    zoo.resume(run if source == "run" else final_zip(run), 3, **how | change)
    assert ("refill" not in capsys.readouterr().err) == keeps
