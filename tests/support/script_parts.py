"""The parts that users' scripts are made of. Each run of a script loads this anew, as a new process would."""

import collections
import copy
import dataclasses
import datetime
import enum
import functools
import itertools
import random
import types

import gymnasium as gym
import numpy as np
import pandas as pd
import torch
from sb3_contrib import TRPO, RecurrentPPO
from stable_baselines3 import A2C, DQN, PPO, SAC, TD3
from stable_baselines3.common.callbacks import BaseCallback, EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.noise import OrnsteinUhlenbeckActionNoise
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnvWrapper, VecFrameStack, VecNormalize

# Each kind of state gives a number that depends on all of its earlier calls.
STATES = {}
LEVEL, SETTINGS = 0, {"wind": [0.0]}
Pair = collections.namedtuple("Pair", "count items")


def state(make):
    STATES[make.__name__] = make
    return make


@dataclasses.dataclass(slots=True)
class Slots:
    step: int = 0


@dataclasses.dataclass(frozen=True)
class Key:
    rank: int


class Phase(enum.Enum):
    SEEK, REST, FLEE = 0, 1, 2


@state
class InSlots:
    def __init__(self):
        self.inner, self.reset = Slots(), 0

    def __call__(self):
        self.inner.step += 1
        self.reset += self.inner.step
        return self.reset % 7


@state
class NewObjects:
    def __init__(self):
        self.pair, self.seen, self.phase = Pair(0, []), collections.defaultdict(lambda: [0]), Phase.SEEK

    def __call__(self):
        self.pair = Pair(self.pair.count + 1, [*self.pair.items[-2:], Slots(self.pair.count)])
        self.seen[Key(self.pair.count % 5)][0] += self.pair.items[0].step
        self.phase = Phase((self.phase.value + 1) % 3)
        return self.seen[Key(2)][0] % 5 + (self.phase is Phase.REST)


@state
class OnTheClass:
    calls = 0

    def __call__(self):
        OnTheClass.calls += 1
        return self.calls % 11


@state
def in_a_closure():
    total = np.float32(1)

    def call():
        nonlocal total
        total = total * np.float32(1.01) % 3
        return total

    return call


@state
def in_globals():
    def call():
        global LEVEL
        LEVEL += 1
        SETTINGS["wind"][0] += LEVEL % 3
        return SETTINGS["wind"][0] % 5

    return call


@state
class Iterators:
    def __init__(self):
        self.count, self.data = itertools.count(), [3, 1, 4, 1, 5]
        self.cycle, self.rows = itertools.cycle([1, 2, 7]), iter(())

    def __call__(self):
        if (row := next(self.rows, None)) is None:
            self.rows, row = enumerate(self.data), (0, 0)
        return next(self.count) % 4 + next(self.cycle) + sum(row)


@state
class Tables:
    def __init__(self):
        self.totals = pd.DataFrame({"sum": [0.0, 0.0], "name": ["a", "b"]}, pd.date_range("2020", periods=2))
        self.day, self.row = pd.Timestamp("2020-01-01"), None

    def __call__(self):
        self.day += datetime.timedelta(hours=5)
        if self.day.hour % 8 == 0:
            self.totals.iloc[self.day.day % 2, 0] += 1 + (0 if self.row is None else self.row["sum"] % 3)
            self.row = self.totals.iloc[0].copy()
        return self.day.hour % 3 + (0 if self.row is None else self.row["sum"] % 5)


@state
class Generators:
    def __init__(self):
        self.torch, self.python = torch.Generator().manual_seed(1), random.Random(2)
        self.numpy = np.random.default_rng(3), np.random.RandomState(4)

    def __call__(self):
        return torch.rand(1, generator=self.torch).item() + self.python.random() + sum(g.random() for g in self.numpy)


@state
class Network:
    def __init__(self):
        self.net, self.optimizer, self.calls = torch.nn.Linear(1, 1), None, 0

    def __call__(self):
        self.calls += 1
        if self.calls == 9:
            self.optimizer = torch.optim.SGD(self.net.parameters(), 0.1, momentum=0.9)
            self.rates = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.9)
        if self.optimizer and self.calls % 8 == 0:
            self.optimizer.zero_grad()
            self.net(torch.ones(1)).square().sum().backward()
            self.optimizer.step()
            self.rates.step()
        return self.net.bias.item()


@state
class Arrays:
    def __init__(self):
        self.whole = self.part = None

    def __call__(self):
        if self.whole is None:
            self.whole = np.asfortranarray(np.arange(6.0).reshape(2, 3))
            self.part = self.whole[:, 1]
        self.part += 0.5
        return self.whole.ravel("K")[2] % 3


@state
class Functions:
    def __init__(self):
        self.options = types.SimpleNamespace(function=lambda: 0)

    def __call__(self):
        value = self.options.function()
        makers = [lambda: (value + 1) % 9, functools.partial(self.double, value)]
        self.options.function = makers[value % 2]
        return value

    def double(self, value):
        return (2 * value + 2) % 9


class Walk(gym.Env):
    observation_space = gym.spaces.Box(-99, 99, (2,), np.float32)
    action_space = gym.spaces.Box(-1, 1, (2,), np.float32)
    opponent, wind = None, 0.0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.time = self.np_random.normal(size=2).astype(np.float32), 0
        return self.place, {}

    def step(self, action):
        push = 0 if self.opponent is None else self.opponent.predict(self.place)[0]
        self.place = (0.9 * self.place + 0.1 * action + 0.1 * push + self.wind).astype(np.float32)
        self.time += 1
        return self.place, -float(self.place @ self.place), False, self.time == 13, {}


class GlobalNoise(Walk):
    def step(self, action):
        return super().step(action + np.random.normal() * random.random())


ENVS = {
    "walk": Walk,
    "global noise": GlobalNoise,
    "discrete": lambda: gym.make("CartPole-v1"),
    "box2d": lambda: gym.make("LunarLanderContinuous-v3", max_episode_steps=50),
    "mujoco": lambda: gym.make("InvertedPendulum-v5"),
}


class Bonus(gym.RewardWrapper):
    def __init__(self, env, make):
        super().__init__(env)
        self.bonus = make()

    def reward(self, reward):
        return reward + 0.1 * float(self.bonus())


class VecBonus(VecEnvWrapper):
    def __init__(self, venv, make):
        super().__init__(venv)
        self.bonus = make()

    def reset(self):
        return self.venv.reset()

    def step_wait(self):
        observations, rewards, dones, infos = self.venv.step_wait()
        return observations, rewards + np.float32(self.bonus()) / 10, dones, infos


class Steer(BaseCallback):
    """Its state is made as it is built, as training starts, or in the middle of training."""

    def __init__(self, make, when):
        super().__init__()
        self.make, self.when, self.state = make, when, make() if when == "built" else None

    def _on_training_start(self):
        self.state = self.make() if self.when == "start" else self.state

    def _on_step(self):
        self.state = self.make() if self.when == "later" and self.n_calls == 5 else self.state
        self.locals["rewards"] += np.float32(self.state() if self.state else 0) / 10
        return True


def swap_optimizer(model):
    holder = getattr(model, "critic", model.policy)
    holder.optimizer = torch.optim.RMSprop(holder.parameters())


def swap_schedule(model):
    rate = 1e-5 * model.num_timesteps
    model.lr_schedule = lambda left: rate


def swap_noise(model):
    if isinstance(model, SAC | TD3) and model.n_envs == 1:
        model.action_noise = OrnsteinUhlenbeckActionNoise(*np.full((2, *model.action_space.shape), 0.2))


def change_gamma(model):
    model.gamma = 0.5
    if hasattr(model, "rollout_buffer"):
        model.rollout_buffer.gamma = 0.5


def change_the_env(model):
    for env in model.env.unwrapped.envs:
        if isinstance(env.unwrapped, Walk):
            env.unwrapped.wind += 0.1
        elif hasattr(env.unwrapped, "model"):
            env.unwrapped.model.body_mass[:] *= 1.5


def add_an_opponent(model):
    for env in model.env.unwrapped.envs:
        if isinstance(env.unwrapped, Walk) and model.observation_space.shape == (2,):
            env.unwrapped.opponent = PPO("MlpPolicy", Walk(), n_steps=2, batch_size=2, policy_kwargs={"net_arch": []})


def freeze_a_layer(model):
    next(model.policy.parameters()).requires_grad_(False)


def ignore(model):
    pass


CHANGES = [swap_optimizer, swap_schedule, swap_noise, change_gamma, change_the_env, add_an_opponent, freeze_a_layer]


class Milestone(BaseCallback):
    def __init__(self, change):
        super().__init__()
        self.change, self.logged = change, []

    def _on_step(self):
        if self.n_calls == 11:
            self.change(self.model)
        return True

    def _on_rollout_end(self):
        self.logged.append(sorted(key for key in self.logger.name_to_value if not key.startswith("time/")))


class Killed(BaseException):
    pass


class Kill(BaseCallback):
    def __init__(self, is_due):
        super().__init__()
        self.is_due = is_due

    def _on_step(self):
        if self.is_due():
            raise Killed
        return True


SMALL = {"policy_kwargs": {"net_arch": [8]}, "seed": 1}
OFF_POLICY = {"learning_starts": 20, "batch_size": 8, "buffer_size": 500, "train_freq": 4}
LSTM = {"policy_kwargs": {"net_arch": [8], "lstm_hidden_size": 4}, "seed": 1}
MODELS = {
    "ppo": lambda env: PPO("MlpPolicy", env, n_steps=8, batch_size=8, n_epochs=1, **copy.deepcopy(SMALL)),
    "a2c": lambda env: A2C("MlpPolicy", env, use_sde=env.action_space.shape != (), **copy.deepcopy(SMALL)),
    "trpo": lambda env: TRPO("MlpPolicy", env, n_steps=16, batch_size=16, n_critic_updates=1, **copy.deepcopy(SMALL)),
    "lstm": lambda env: RecurrentPPO("MlpLstmPolicy", env, n_steps=8, batch_size=8, n_epochs=1, **copy.deepcopy(LSTM)),
    "sac": lambda env: (SAC if env.action_space.shape else DQN)("MlpPolicy", env, **OFF_POLICY, **copy.deepcopy(SMALL)),
    "td3": lambda env: (TD3 if env.action_space.shape else DQN)("MlpPolicy", env, **OFF_POLICY, **copy.deepcopy(SMALL)),
}


@dataclasses.dataclass(frozen=True)
class Choices:
    model: str = "ppo"
    env: str = "walk"
    n_envs: int = 1
    vec: str = "plain"
    state: str = "InSlots"
    holder: str = "built"
    change: str = "ignore"
    evaluates: bool = False
    rounds: tuple = ((64, True),)  # the steps of each, and its reset_num_timesteps
    between: str = "ignore"


def choose(rng):
    changes = [change.__name__ for change in CHANGES]
    choices = Choices(
        rng.choice(list(MODELS)),
        rng.choice(list(ENVS)),
        rng.choice([1, 2]),
        rng.choice(["plain", "normalize", "stack", "unmonitored"]),
        rng.choice(list(STATES)),
        rng.choice(["env", "vec", "built", "start", "later"]),
        rng.choice(changes),
        rng.random() < 0.3,
        tuple((rng.choice([32, 48]), rng.random() < 0.3) for _ in range(rng.choice([1, 2, 3]))),
        rng.choice([*changes, "play", "play"]),
    )
    is_supported = choices.model != "trpo" or not {"freeze_a_layer", "swap_optimizer"} & {
        choices.change,
        choices.between,
    }
    return dataclasses.asdict(choices) if is_supported else choose(rng)


def play(model):
    return evaluate_policy(model, model.get_env(), 1, warn=False)


def script(learn, is_due, **chosen):
    """Return what the script sees after each round."""
    choices = Choices(**chosen)
    make = STATES[choices.state]
    torch.manual_seed(0)

    def make_env():
        return Bonus(ENVS[choices.env](), make) if choices.holder == "env" else ENVS[choices.env]()

    is_monitored = choices.vec != "unmonitored"
    venv = make_vec_env(make_env, choices.n_envs, seed=0) if is_monitored else DummyVecEnv([make_env] * choices.n_envs)
    venv = VecBonus(venv, make) if choices.holder == "vec" else venv
    venv = (
        VecNormalize(venv) if choices.vec == "normalize" else VecFrameStack(venv, 2) if choices.vec == "stack" else venv
    )
    model = MODELS[choices.model](venv)
    milestone = Milestone(globals()[choices.change])
    callbacks = [milestone, Kill(is_due)]
    callbacks += [Steer(make, choices.holder)] * (choices.holder in ("built", "start", "later"))
    scores = []
    if choices.evaluates and choices.vec == "plain" and choices.holder != "vec":
        callbacks.append(
            EvalCallback(make_vec_env(ENVS[choices.env], seed=5), eval_freq=15, n_eval_episodes=1, verbose=0)
        )
    for steps, resets in choices.rounds:
        learn(model, steps, callback=callbacks, reset_num_timesteps=resets)
        scores.append(
            {
                "steps": model.num_timesteps,
                "weights": model.policy.parameters_to_vector().tobytes(),
                "returns": [episode["r"] for episode in model.ep_info_buffer],
                "logged": [*milestone.logged, sorted(key for key in model.logger.name_to_value if "time/" not in key)],
                "evaluation": getattr(callbacks[-1], "last_mean_reward", None),
                "between": globals()[choices.between](model),
                "random": (np.random.random(), random.random(), torch.rand(1).item()),
            }
        )
    return scores
