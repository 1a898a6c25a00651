"""The env that is scored is the env that trained, whatever was done to it after it was made."""

import logging
import pickle
import time
from dataclasses import dataclass
from functools import cached_property

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
import torch
import yaml
from gymnasium.wrappers import FrameStackObservation
from sb3_contrib import MaskablePPO
from sb3_contrib.common.wrappers import ActionMasker
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import SubprocVecEnv

import zoo
from zoo.agents.global_state import capture_generators
from zoo.envs.build.vectorize import build_env
from zoo.envs.from_user import named_spec
from zoo.envs.ids import register
from zoo.envs.record.check import record_any

SMALL = {"policy_kwargs": {"net_arch": [4]}, "n_steps": 8, "batch_size": 8, "n_epochs": 1, "seed": 0, "device": "cpu"}
MADE = []


@dataclass
class Tariff:
    rate: float = 1.0
    uses: int = 0

    def update(self):
        self.uses += 1


class Shop(gym.Env):
    observation_space, action_space = gym.spaces.Box(0, 1, (1,)), gym.spaces.Discrete(2)
    tip = 0

    def __init__(self, price=1.0):
        self.price, self.tariff, self.weights, self.bonus = price, Tariff(), np.ones(2), None
        self.sales, self.stock, self.opened, self.number = [], np.zeros(2), time.time(), len(MADE)
        MADE.append(self)

    def reset(self, *, seed=None, options=None):
        self.clock = 0
        if options:
            self.tip = options["tip"]
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.clock += 1
        self.sales.append(action)
        self.tariff.update()
        stock = self.stock
        stock[action] -= 1
        reward = self.price * self.tariff.rate * self.weights.mean() + self.tip + (self.bonus() if self.bonus else 0)
        return np.zeros(1, np.float32), reward, self.clock == 2, False, {}

    def open_doors(self, _env):
        return np.array([True, False])


class Deadline(gym.Wrapper):
    def __init__(self, env):
        super().__init__(env)
        self.is_due = False

    def step(self, action):
        observation, reward, terminated, _, info = self.env.step(action)
        return observation, reward, terminated, self.is_due, info


def changed(env, change):
    change(env)
    return env


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (lambda env: setattr(env.unwrapped, "tip", 4), 10),
        (lambda env: setattr(env.unwrapped.tariff, "rate", 3.0), 6),
        (lambda env: env.unwrapped.weights.fill(4), 8),
        (lambda env: setattr(env, "is_due", True), 1),
    ],
)
def test_plain_attributes_are_kept(tmp_path, change, expected):
    model = PPO("MlpPolicy", changed(Deadline(Shop()), change), **SMALL)
    assert zoo.evaluate(model, episodes=1)["mean_reward"] == expected
    assert zoo.evaluate(zoo.save(model, tmp_path / "a"), episodes=1)["mean_reward"] == expected


def test_a_run_ends_with_the_env_that_its_callback_left(tmp_path):
    env = Shop()

    def raise_the_tip(_locals, _globals):
        env.tip = 2000
        return True

    run = zoo.learn(PPO("MlpPolicy", env, **SMALL), 8, folder=tmp_path, callback=raise_the_tip, engine="sb3")
    assert zoo.evaluate(run, episodes=1)["mean_reward"] == 4002


def test_for_any_other_a_live_model_gets_a_copy_and_a_stored_one_asks(tmp_path):
    env = Shop()
    env.bonus, env.dice = lambda: 5, np.random.default_rng(0)
    model = PPO("MlpPolicy", env, **SMALL)
    assert zoo.evaluate(model, episodes=2)["returns"] == [12, 12]
    assert env.sales == []
    with pytest.raises(zoo.ZooError, match=r"could not be recorded: bonus.*--env"):
        zoo.evaluate(zoo.save(model, tmp_path / "a"))


def test_another_table_or_a_replaced_method_is_noticed():
    class Market(Shop):
        def __init__(self):
            super().__init__()
            self.prices, self.logger = pd.DataFrame({"price": [1.0]}), logging.getLogger()

    env = Market()
    env.prices, env.step = env.prices * 2, lambda action: None
    assert record_any(env).gaps[0].endswith("Market.step.")
    del env.step
    (gap,) = record_any(env).gaps
    assert gap.endswith("prices.")


@pytest.mark.parametrize("layer", [lambda env: env, lambda env: env.unwrapped])
def test_a_stock_env_whose_reset_was_replaced_is_asked_for(layer):
    env = gym.make("Pendulum-v1")
    reset = layer(env).reset
    layer(env).reset = lambda seed=None, options=None: reset(seed=seed, options={"x_init": 0.1})
    with pytest.raises(zoo.ZooError, match=r"replaced.*\.reset\. Pass a function"):
        zoo.evaluate(PPO("MlpPolicy", env, **SMALL))


def test_gymnasiums_own_wrappers_are_copied_with_a_lambda_above_them():
    env = gym.wrappers.TransformReward(gym.wrappers.FlattenObservation(Shop()), lambda reward: 0.0)
    assert zoo.evaluate(PPO("MlpPolicy", env, **SMALL), episodes=1)["mean_reward"] == 2
    assert env.unwrapped.sales == []


@pytest.mark.parametrize("mode", ["async", "vector_entry_point"])
def test_attributes_of_a_vector_env_are_kept(mode):
    venv = zoo.GymVecEnv(gym.make_vec("CartPole-v1", 2, mode))
    assert record_any(venv).kwargs == {}
    venv.set_attr("gravity", 2.0)
    assert record_any(venv).kwargs == {"set_attributes": {"gravity": 2.0}}
    venv.close()


def test_a_model_is_saved_after_its_workers_were_closed(tmp_path):
    in_workers = SubprocVecEnv([Shop], "fork"), zoo.GymVecEnv(gym.vector.AsyncVectorEnv([Shop], context="fork"))
    for rank, venv in enumerate(in_workers):
        model = PPO("MlpPolicy", venv, **SMALL)
        venv.close()
        assert zoo.evaluate(zoo.save(model, tmp_path / f"{rank}"), env=Shop, episodes=1)["mean_reward"] == 2
    with pytest.raises(zoo.ZooError, match=r"had been closed.*--env"):
        zoo.evaluate(tmp_path / "0.zip")


def test_the_check_takes_no_state_for_a_setting_and_leaves_no_trace():
    model = PPO("MlpPolicy", make_vec_env(lambda: FrameStackObservation(Shop(price=7.5), 2), 2), **SMALL).learn(16)
    before = len(MADE), pickle.dumps(capture_generators())
    record = record_any(model.env)
    assert record.kwargs == {"price": 7.5}
    assert record.gaps == ()
    assert (len(MADE), pickle.dumps(capture_generators())) == before


def test_state_that_is_changed_through_a_view_or_cached_is_no_setting():
    class Ledger(Shop):
        def __init__(self):
            super().__init__()
            self.table, self.counts, self.total = pd.DataFrame({"sold": [0]}), np.zeros(2), torch.zeros(1)
            self.seen, self.queues = {"a": set()}, [[]]

        @cached_property
        def prices(self):
            return np.ones(2000)

        def step(self, action):
            self.table.loc[0, "sold"] += 1
            np.add.at(self.counts, action, self.prices[0])
            self.total.add_(1)
            self.seen.get("a").add(action)
            for rank, queue in enumerate(self.queues):
                queue.append(rank)
            return super().step(action)

    record = record_any(PPO("MlpPolicy", make_vec_env(Ledger, 2), **SMALL).learn(8).env)
    assert (record.kwargs, record.gaps) == ({}, ())


@pytest.mark.parametrize("env_id", ["BipedalWalker-v3", "Taxi-v4", "Reacher-v5", "FetchPush-v4"])
def test_a_stock_env_that_has_been_played_is_unchanged(env_id):
    register(env_id)
    env = gym.make(env_id)
    env.reset(seed=0)
    env.step(env.action_space.sample())
    record = record_any(env)
    assert record.kwargs == {}
    assert record.gaps == ()


def test_an_env_that_writes_a_file_is_not_made_again(tmp_path, capsys):
    class Logged(Shop):
        def __init__(self):
            with open(tmp_path / "log", "w"):  # noqa: PTH123
                super().__init__()

    env = Logged()
    (tmp_path / "log").write_text("kept")
    record_any(env)
    assert (tmp_path / "log").read_text() == "kept"
    assert "no second one is made" in capsys.readouterr().err


def test_a_mujoco_model_keeps_its_physics_in_a_record_and_in_a_copy(tmp_path):
    env = gym.make("InvertedPendulum-v5")
    env.unwrapped.model.opt.gravity[2] = -1.5
    stored = zoo.load(zoo.save(PPO("MlpPolicy", env, **SMALL), tmp_path / "a")).make_env()
    copied = build_env(named_spec(env), n_envs=2, training=True).unwrapped.envs[1]
    assert [each.unwrapped.model.opt.gravity[2] for each in (stored, copied)] == [-1.5, -1.5]


@pytest.mark.slow
def test_highway_envs_configure_is_recorded(tmp_path):
    pytest.importorskip("highway_env")
    env = gym.make("highway-fast-v0")
    env.unwrapped.configure({"duration": 2, "observation": {"type": "Kinematics", "vehicles_count": 3}})
    env.reset()
    assert zoo.evaluate(zoo.save(PPO("MlpPolicy", env, **SMALL), tmp_path / "a"), episodes=1)["mean_length"] <= 2


@pytest.mark.parametrize("path", ["__class__", "spec.id", "_mujoco.mj_step", "step.__func__.x"])
def test_no_recorded_path_leads_out_of_the_env(path):
    with pytest.raises(zoo.ZooError, match="Can't set the attribute"):
        zoo.evaluate("zoo:dqn/CartPole", env_kwargs={"set_attributes": {path: 1}})


def test_a_runs_config_gives_its_env_and_a_later_argument_wins(zoo_cli, tmp_path):
    env = changed(gym.make("Pendulum-v1", max_episode_steps=4), lambda env: setattr(env.unwrapped, "g", 2.0))
    first = zoo.learn(PPO("MlpPolicy", env, **SMALL), 8, folder=tmp_path / "first", engine="sb3")
    config = first / "Pendulum-v1/config.yml"
    train = ["train", "--algo", "ppo", "--env", "Pendulum", "-c", config, "-f", tmp_path, "--engine", "sb3"]
    assert zoo_cli(*train, "--eval-freq", -1).status == 0
    again = zoo.load(tmp_path / "ppo/Pendulum-v1_1")
    assert again.make_env().unwrapped.g == 2.0
    assert again.make_env().spec.max_episode_steps == 4
    assert again.make_env(env_kwargs={"g": 5.0}).unwrapped.g == 5.0
    config.write_text(yaml.safe_dump(yaml.safe_load(config.read_text()) | {"env_gaps": "It had wind."}))
    assert "It had wind. Pass a function" in zoo_cli(*train).stderr


def only_left(env):
    return np.array([True, False])


@pytest.mark.parametrize("masks", [only_left, "open_doors"])
def test_a_named_mask_function_is_recorded(tmp_path, masks):
    stored = zoo.save(MaskablePPO("MlpPolicy", ActionMasker(Shop(), masks), **SMALL), tmp_path / "a")
    assert zoo.evaluate(stored, episodes=1)["mean_reward"] == 2


def test_an_unnamed_one_is_asked_for_and_not_trusted(zoo_cli, tmp_path):
    stored = zoo.save(MaskablePPO("MlpPolicy", ActionMasker(Shop(), lambda env: [1, 0]), **SMALL), tmp_path / "a")
    assert "Pass a function that makes it" in zoo_cli("eval", stored).stderr
    assert "--trust '<" not in zoo_cli("inspect", stored).stdout


def test_stock_sb3_loads_a_migrated_zip_with_the_env_that_it_records(tmp_path):
    old = gym.Wrapper(gym.make("LunarLander-v3"))
    old.observation_space = gym.spaces.Box(-np.inf, np.inf, (8,), np.float32)
    model = PPO("MlpPolicy", old, **SMALL)
    model.save(tmp_path / "old")
    result = zoo.migrate(tmp_path / "old.zip", tmp_path / "new.zip", env="LunarLander-v2")
    loaded = PPO.load(tmp_path / "new.zip", env=gym.make(result["env"]), device="cpu")
    seen = np.random.default_rng(0).normal(0, 20, (9, 8))
    assert (loaded.predict(seen, deterministic=True)[0] == model.predict(seen, deterministic=True)[0]).all()
