"""The options that we add to SAC, TQC, TD3 and DDPG."""

import copy
import math
import warnings
import zipfile
from pkgutil import resolve_name

import numpy as np
import pytest
import stable_baselines3 as sb3
import torch
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env

import zoo
from tests.fast.toys import CLASSES, assert_close, learn, random_model, state_of
from tests.support import user_code
from tests.support.runs import MISHAPS, USER_CODE, differing, final_zip, only_run
from zoo.agents.classes import accepted_keys
from zoo.algorithms import off_policy
from zoo.fast.engine import use_engine
from zoo.recipes.algorithms import ALGORITHMS, Algorithm

NAMES = ("sac", "tqc", "td3", "ddpg")
MOTION = {"motion_bonus": 0.5, "motion_fraction": 0.9, "still_episodes": 0.2, "still_goals": 0.3}
EVERY_OPTION = {"overlap": True, "random_actions": 0.3, **MOTION}


def tiny(**settings):
    return {
        "policy_kwargs": {"net_arch": [8]},
        "buffer_size": 1000,
        "batch_size": 16,
        "device": "cpu",
        "seed": 0,
    } | settings


@pytest.fixture
def with_options(monkeypatch):
    def build(algo, seed, **options):
        name = algo.partition("/")[0]
        with monkeypatch.context() as patch:
            patch.setitem(CLASSES, name, getattr(off_policy, name.upper()))
            return random_model(algo, seed, train_freq=1, **options)

    return build


@pytest.mark.parametrize("name", NAMES)
def test_the_table_lists_exactly_the_arguments_that_we_add(name):
    algorithm = ALGORITHMS[name]
    stock = Algorithm(name, algorithm.path, algorithm.actions)
    assert accepted_keys(algorithm).keys() - accepted_keys(stock).keys() == set(algorithm.options) == set(EVERY_OPTION)


def test_with_no_option_on_it_is_the_stock_algorithm(with_options):
    stock = learn(random_model("sac/her", 1, train_freq=1), "sb3")
    assert_close(learn(with_options("sac/her", 1), "sb3").state, stock.state, 0)


@pytest.mark.parametrize(
    ("algo", "seed", "options"),
    [
        ("sac/her", 0, EVERY_OPTION),
        ("td3/her", 1, MOTION),
        ("tqc/her", 2, {"overlap": True}),
        ("td3", 3, {"overlap": True, "gradient_steps": -1}),
        ("ddpg", 4, {"random_actions": 0.5}),
    ],
)
def test_the_engines_agree_and_threads_change_nothing(with_options, algo, seed, options):
    stock, alone, beside = (
        learn(with_options(algo, seed, **options), *engine) for engine in (("sb3", 1), ("fast", 1), ("fast", 2))
    )
    assert stock.model._n_updates > 10
    assert beside.observer.events == stock.observer.events
    assert_close(beside.observer.steps, stock.observer.steps, 3e-4)
    assert_close(beside.state, stock.state, 3e-4)
    assert_close(beside.state, alone.state, 0)


@pytest.mark.parametrize("engine", ["sb3", "fast"])
def test_with_overlap_the_policy_acts_one_update_behind(engine):
    class Watcher(BaseCallback):
        def _on_rollout_start(self):
            self.expected = self.model.predict(self.model._last_obs)[0]

        def _on_step(self):
            np.testing.assert_allclose(self.locals["actions"], self.expected, atol=1e-5)
            updates.append(self.model._n_updates)
            return True

    updates = []
    model = off_policy.DDPG("MlpPolicy", "Pendulum-v1", overlap=True, learning_starts=0, learning_rate=0.02, **tiny())
    with use_engine(model, engine, 2):
        model.learn(6, Watcher())
    assert updates == [0, 1, 2, 3, 4, 5]


def test_an_env_that_fails_beside_an_update_is_heard():
    model = off_policy.SAC("MlpPolicy", "Pendulum-v1", overlap=True, learning_starts=2, **tiny())
    with use_engine(model, "fast", 2):
        model.learn(5)
        model.env.envs[0].step = user_code.crash
        with pytest.raises(RuntimeError, match="the simulator crashed"):
            model.learn(5, reset_num_timesteps=False)


@pytest.mark.parametrize("algo", ["sac/her", "td3", "dqn"])
def test_a_quiet_callback_hears_only_the_steps_that_it_asks_for(algo):
    class Quiet(BaseCallback):
        def quiet_until(self):
            return math.inf if heard else 20 * self.model.n_envs

        def _on_step(self):
            heard.append(self.num_timesteps)
            return True

    heard, expected, model = [], learn(random_model(algo, 1), "fast"), random_model(algo, 1)
    with use_engine(model, "fast", 1):
        model.learn(26 * model.n_envs, Quiet())
    assert heard == [20 * model.n_envs]
    assert_close(state_of(model), expected.state, 0)


def test_a_subclass_may_swap_its_buffer_with_no_callback_in_sight():
    class Forgetful(sb3.SAC):
        def _on_step(self):
            if self.num_timesteps == 8:
                self.replay_buffer = copy.deepcopy(self.replay_buffer)
                self.replay_buffer.rewards[:] = 100

    def state(engine):
        model = Forgetful("MlpPolicy", "Pendulum-v1", learning_starts=4, **tiny())
        with use_engine(model, engine, 1):
            return state_of(model.learn(12))

    assert_close(state("fast"), state("sb3"), 1e-3)


def test_random_actions_replace_their_share():
    env = make_vec_env("Pendulum-v1", 20)
    model = off_policy.TD3("MlpPolicy", env, random_actions=0.3, learning_starts=0, gradient_steps=0, **tiny())
    buffer = model.learn(1000).replay_buffer
    stored, chosen = buffer.actions.ravel(), model.predict(buffer.observations.reshape(-1, 3))[0].ravel()
    drawn = stored[np.abs(stored - model.policy.scale_action(chosen)) > 1e-5]
    assert len(drawn) / len(stored) == pytest.approx(0.3, abs=0.04)
    assert drawn.std() == pytest.approx(math.sqrt(1 / 3), abs=0.05)


class Block(user_code.GoalLine):
    """In every other episode of ten steps the achieved goal moves, during the first five. The real goal is far away."""

    episodes = 0

    def reset(self, **kwargs):
        self.episodes, self.age = self.episodes + 1, 0
        self.position, self.goal = np.zeros(2, np.float32), np.full(2, -9, np.float32)
        return self._observation(), {}

    def step(self, action):
        self.age += 1
        self.position = self.position + np.float32(self.episodes % 2 and self.age <= 5)
        return self._observation(), -1.0, False, self.age == 10, {}

    def _observation(self):
        return super()._observation() | {"observation": np.array([self.episodes % 2, self.age], np.float32)}


def sample_of(**options):
    """Halfway through a run, from a buffer that has wrapped round, and holds an open episode."""
    settings = tiny(buffer_size=94, learning_starts=1000, replay_buffer_class=sb3.HerReplayBuffer)
    model = off_policy.SAC("MultiInputPolicy", make_vec_env(Block, 2), **settings, **options).learn(126)
    model._current_progress_remaining = 0.5
    batch = model.sampler().sample(10_000)
    seen = {key: part.numpy()[:, 0] for key, part in batch.observations.items()}
    assert torch.equal(batch.observations["desired_goal"], batch.next_observations["desired_goal"])
    assert not batch.dones.any()
    moved = batch.next_observations["achieved_goal"].numpy()[:, 0] - seen["achieved_goal"]
    return seen["observation"], seen["achieved_goal"], moved, seen["desired_goal"], batch.rewards.numpy()[:, 0]


def test_still_episodes_are_sampled_less_often():
    moving, _, _, goals, _ = sample_of(still_episodes=0.25)
    assert moving.mean() == pytest.approx(1 / 1.25, abs=0.02)
    assert (goals == -9).mean() == pytest.approx(0.2, abs=0.001)


@pytest.mark.parametrize("share", [0, 0.5])
def test_goals_reached_without_moving_give_way_to_the_real_one(share):
    _, places, moved, goals, rewards = sample_of(still_goals=share)
    assert (goals == places)[moved == 0].mean() == pytest.approx(0.8 * share, abs=0.02)
    assert (goals > places)[moved == 1].mean() == pytest.approx(0.8, abs=0.03)
    np.testing.assert_array_equal(rewards, -1.0 * (places + moved != goals))


@pytest.mark.parametrize(("fraction", "left"), [(1, 0.25), (0.625, 0.1), (0.4, 0)])
def test_a_step_that_moves_the_goal_costs_less_by_what_is_left_of_the_bonus(fraction, left):
    _, places, moved, goals, rewards = sample_of(motion_bonus=0.5, motion_fraction=fraction)
    assert moved.any()
    np.testing.assert_allclose(rewards, -(1 - left * moved) * (places + moved != goals), rtol=1e-6)


def test_sampling_before_an_episode_has_ended_gets_sb3s_advice():
    settings = tiny(learning_starts=2, replay_buffer_class=sb3.HerReplayBuffer)
    with pytest.raises(RuntimeError, match="before the end of the first episode"):
        off_policy.SAC("MultiInputPolicy", Block(), **settings, **MOTION).learn(5)


@pytest.mark.parametrize(("algo", "engine"), [("sac", "fast"), ("td3", "sb3")])
def test_a_run_resumes_exactly_and_stock_sb3_loads_it(zoo_cli, tmp_path, monkeypatch, algo, engine):
    recipe = ["learning_starts:100", "batch_size:16", "policy_kwargs:dict(net_arch=[8])", "buffer_size:150", "n_envs:2"]
    recipe += ["normalize:true", f"callback:{MISHAPS}", *(f"{key}:{value}" for key, value in EVERY_OPTION.items())]
    train = ["train", "--algo", algo, "--env", "GoalLine", "-n", 200, "--seed", 3, "--gym-packages", USER_CODE]
    train += ["--engine", engine, "--eval-freq", -1, "--hyperparams", *recipe]
    assert zoo_cli(*train, "-f", tmp_path / "whole").status == 0
    monkeypatch.setitem(user_code.SCRIPT, 165, user_code.ctrl_c)
    assert zoo_cli(*train, "-f", tmp_path / "pieces").status == 130
    resumed = zoo_cli("resume", only_run(tmp_path / "pieces"), "--trust", MISHAPS, "--trust", USER_CODE)
    assert resumed.status == 0
    assert "not exact" not in resumed.stderr
    path, whole = (final_zip(only_run(tmp_path / name)) for name in ("pieces", "whole"))
    assert differing(path, whole) == []

    summary = zoo.inspect(path)
    assert summary["algorithm"] == algo
    assert EVERY_OPTION.items() <= summary["hyperparameters"].items()
    with zipfile.ZipFile(path) as archive:
        assert b"zoo." not in archive.read("data")
    with warnings.catch_warnings(action="error"):
        stock = resolve_name(ALGORITHMS[algo].path).load(path, user_code.GoalLine(), device="cpu")
    assert type(stock.replay_buffer) is sb3.HerReplayBuffer


@pytest.mark.parametrize(
    ("env", "hyperparams", "advice"),
    [
        ("Pendulum", "overlap:true train_freq:4", "Set train_freq to 1"),
        ("Pendulum", "random_actions:1.5", "from 0 to 1"),
        ("FetchReach", "still_episodes:0", "from 0.01 to 1"),
        ("Pendulum", "motion_bonus:0.5", "--hyperparams motion_bonus:0"),
    ],
)
def test_an_option_that_cannot_work_is_refused(zoo_cli, tmp_path, env, hyperparams, advice):
    train = ["train", "--algo", "sac", "--env", env, "-f", tmp_path, "--hyperparams", *hyperparams.split()]
    outcome = zoo_cli(*train)
    assert outcome.status == 2
    assert advice in outcome.stderr


@pytest.mark.slow
def test_fetch_push_learns(zoo_cli, tmp_path):
    run = zoo_cli("train", "--algo", "sac", "--env", "FetchPush", "--seed", 1, "-f", tmp_path, "--json").json["run"]
    assert zoo.evaluate(run, episodes=100)["success_rate"] >= 0.8
