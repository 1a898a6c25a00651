"""Small envs of any shape, and seeded random models on them."""

import random
from dataclasses import dataclass

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from sb3_contrib import TQC
from stable_baselines3 import DDPG, DQN, PPO, SAC, TD3, HerReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.logger import KVWriter, Logger
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.noise import NormalActionNoise, OrnsteinUhlenbeckActionNoise
from stable_baselines3.common.utils import LinearSchedule
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize
from torch import nn

from zoo.agents import ppo
from zoo.agents.dsac import DSAC
from zoo.fast.engine import use_engine

CLASSES = {"ppo": PPO, "ppo+": ppo.PPO, "sac": SAC, "tqc": TQC, "dsac": DSAC, "td3": TD3, "ddpg": DDPG, "dqn": DQN}
ALGORITHMS = [*CLASSES, "sac/her", "tqc/her", "td3/her", "dqn/her"]


class Toy(gymnasium.Env):
    """Random observations, a reward that depends on the action, and episodes that end in both ways."""

    def __init__(self, observation_space, action_space):
        self.observation_space, self.action_space = observation_space, action_space

    def _observe(self, space):
        if isinstance(space, spaces.Dict):
            return {key: self._observe(part) for key, part in space.items()}
        if isinstance(space, spaces.Box):
            return self.np_random.normal(0.3, 1.5, space.shape).astype(space.dtype)
        return self.np_random.integers(space.n if isinstance(space, spaces.Discrete) else 2, size=space.shape or None)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.age = 0
        return self._observe(self.observation_space), {}

    def step(self, action):
        self.age += 1
        reward = float(np.sin(np.sum(action)) + self.np_random.normal())
        terminated = bool(self.np_random.random() < 0.1)
        info = {"is_success": reward > 0, "bonus": self.age / 10}
        return self._observe(self.observation_space), reward, terminated, self.age == 7, info

    def compute_reward(self, achieved_goal, desired_goal, infos):
        bonus = np.array([info.get("bonus", 0) for info in infos])
        return bonus - np.linalg.norm(achieved_goal - desired_goal, axis=-1)


def box(*shape, dtype=np.float32):
    return spaces.Box(-np.inf, np.inf, shape, dtype)


def _observation_space(pick, her):
    if her:
        goal = box(pick.randint(1, 3), dtype=np.float64)
        return spaces.Dict(observation=box(pick.randint(1, 12)), achieved_goal=goal, desired_goal=goal)
    mixed = spaces.Dict(b=box(pick.randint(1, 5), dtype=np.float64), a=spaces.Discrete(3), c=spaces.MultiBinary(2))
    return pick.choice([box(pick.randint(1, 40)), box(pick.randint(1, 9)), box(2, 3), mixed, spaces.Discrete(5)])


def _ppo_arguments(pick, ours):
    arguments = {
        "n_steps": pick.choice([8, 21, 50]),
        "batch_size": pick.choice([7, 20, 64, 150]),
        "n_epochs": pick.randint(1, 3),
        "gae_lambda": pick.uniform(0.8, 1),
        "clip_range": pick.choice([0.2, 0.02, LinearSchedule(0.1, 0.01, 1)]),
        "clip_range_vf": pick.choice([None, 0.05]),
        "normalize_advantage": pick.random() < 0.7,
        "ent_coef": pick.choice([0, 0.05]),
        "vf_coef": pick.choice([0.5, 2]),
        "max_grad_norm": pick.choice([0.5, 100]),
        "target_kl": pick.choice([None, None, 1e-3]),
    }
    if ours:
        arguments |= {key: pick.random() < 0.6 for key in ("normalize_value", "shared_trunk", "smooth_clamp")}
        arguments |= {"adaptive_kl": pick.choice([None, 1e-4, 0.008]), "reward_scale": pick.choice([1, 0.1])}
    return arguments


def _off_policy_arguments(pick, algo, her, observation_space, action_space, n_envs):
    arguments = {
        "buffer_size": pick.choice([16, 200]) * n_envs,
        "learning_starts": 8 * n_envs,
        "batch_size": pick.choice([1, 9, 32, 75, 200]),
        "tau": pick.choice([0.005, 0.3]),
        "train_freq": pick.choice([2, 3, (1, "episode") if n_envs == 1 else 4]),
        "gradient_steps": pick.choice([1, 2]),
    }
    if her:
        arguments["replay_buffer_class"] = HerReplayBuffer
        arguments["replay_buffer_kwargs"] = {
            "n_sampled_goal": pick.choice([1, 4]),
            "goal_selection_strategy": pick.choice(["future", "future", "final", "episode"]),
            "copy_info_dict": pick.random() < 0.3,
        }
        arguments["batch_size"] = max(arguments["batch_size"], 9)
    elif not isinstance(observation_space, spaces.Dict):
        arguments["n_steps"] = pick.choice([1, 1, 3])
    if algo == "dqn":
        return arguments | {"target_update_interval": 5, "max_grad_norm": pick.choice([0.1, 10])}
    noise = pick.choice([None, NormalActionNoise, OrnsteinUhlenbeckActionNoise])
    arguments["action_noise"] = noise and noise(np.zeros(action_space.shape), np.full(action_space.shape, 0.2))
    if algo in ("sac", "tqc", "dsac"):
        arguments |= {"ent_coef": pick.choice(["auto", "auto_0.2", 0.1]), "target_update_interval": pick.randint(1, 2)}
    if algo == "dsac":
        arguments |= {"max_ent_coef": pick.choice([10, 0.2]), "target_entropy": pick.choice(["auto", 20])}
    if algo == "td3":
        arguments |= {"policy_delay": pick.randint(1, 3), "target_noise_clip": pick.choice([0.1, 0.5])}
    return arguments


def random_model(algo, seed, **overrides):
    """The same arguments give the same model, and leave the global generators in the same state."""
    pick = random.Random(f"{algo} {seed}")
    algo, _, her = algo.partition("/")
    on_policy = algo.startswith("ppo")
    observation_space = _observation_space(pick, her)
    action_space = spaces.Box(-1, pick.choice([1, 3]), (pick.randint(1, 5),))
    if algo == "dqn" or (on_policy and pick.random() < 0.5):
        action_space = spaces.Discrete(pick.randint(2, 7))
    n_envs = pick.choice([1, 2, 3, 70 if on_policy else 4])
    env = DummyVecEnv([lambda: Monitor(Toy(observation_space, action_space))] * n_envs)
    if pick.random() < 0.6 and not isinstance(observation_space, spaces.Discrete):
        keys = ["b"] if isinstance(observation_space, spaces.Dict) and not her else None
        flags = {"norm_obs": pick.random() < 0.8, "norm_reward": pick.random() < 0.7}
        env = VecNormalize(env, norm_obs_keys=keys, clip_obs=pick.choice([1.5, 10]), **flags)

    def layers():
        return [pick.choice([3, 16, 33, 64, 90, 130]) for _ in range(pick.choice([0, 1, 2, 2, 3]))]

    # Adam's first steps are the gradient's sign, which rounding decides for a tiny gradient unless epsilon is larger.
    policy = {
        "activation_fn": pick.choice([nn.Tanh, nn.ReLU, nn.ELU]),
        "net_arch": layers(),
        "optimizer_class": pick.choice([torch.optim.Adam, torch.optim.Adam, torch.optim.AdamW]),
        "optimizer_kwargs": {"eps": 1e-4, "weight_decay": pick.choice([0, 0, 0.01])},
    }
    if algo not in ("dqn", "ppo+") and pick.random() < 0.5:
        policy["net_arch"] = {"pi": layers(), "vf" if on_policy else "qf": layers()}
    if algo in ("sac", "tqc", "dsac", "td3"):
        policy["n_critics"] = pick.choice([1, 2, 2, 3])
    if algo in ("tqc", "dsac"):
        policy["n_quantiles"] = pick.choice([4, 25])
    if on_policy:
        arguments = _ppo_arguments(pick, algo == "ppo+")
        if n_envs == 70:
            arguments |= {"n_steps": 8, "batch_size": pick.choice([150, 512])}
    else:
        arguments = _off_policy_arguments(pick, algo, her, observation_space, action_space, n_envs)
    arguments |= {"learning_rate": pick.choice([1e-3, LinearSchedule(2e-3, 1e-4, 1)]), "gamma": pick.uniform(0.8, 1)}
    name = "MultiInputPolicy" if isinstance(observation_space, spaces.Dict) else "MlpPolicy"
    return CLASSES[algo](name, env, seed=seed, device="cpu", **({"policy_kwargs": policy} | arguments | overrides))


def length_of(model):
    """Enough steps for several updates in a row, and for a small replay buffer to wrap around."""
    return model.n_envs * (3 * model.n_steps if isinstance(model, PPO) else 26)


def _plain(value):
    if isinstance(value, dict):
        return {key: _plain(part) for key, part in value.items()}
    return value.detach().numpy().copy() if isinstance(value, torch.Tensor) else np.copy(value)


class Witness(BaseCallback, KVWriter):
    """Keeps everything that a callback and a log are shown."""

    SHOWN = ("actions", "clipped_actions", "buffer_actions", "values", "log_probs", "obs_tensor", "new_obs", "rewards")
    COUNTED = ("dones", "n_steps", "num_collected_steps", "num_collected_episodes")

    def __init__(self):
        super().__init__()
        self.events, self.steps, self.logs, self.kinds = [], [], [], {}

    def _on_rollout_start(self):
        self.events.append(("start", self.model.num_timesteps))
        self.write(self.logger.name_to_value, {})

    def _on_rollout_end(self):
        self.events.append(("end", self.model.num_timesteps))

    def _on_training_end(self):
        self.write(self.logger.name_to_value, {})

    def _on_step(self):
        self.events.append(("step", self.num_timesteps))
        self.steps.append({key: _plain(self.locals[key]) for key in self.SHOWN + self.COUNTED if key in self.locals})
        self.kinds = {key: key == "env" or type(value) for key, value in self.locals.items()}
        return True

    def write(self, key_values, key_excluded, step=0):
        self.logs.append(
            {key: value for key, value in key_values.items() if key not in ("time/fps", "time/time_elapsed")}
        )


def state_of(model):
    """All that training changes, as nested dicts of arrays."""
    state = {"updates": model._n_updates, "steps": model.num_timesteps, "last": _plain(model._last_obs)}
    for name, saved in model.get_parameters().items():
        state[name] = _plain(saved["state"] if name.endswith("optimizer") else saved)
    if getattr(model, "log_ent_coef", None) is not None:
        state["log_ent_coef"] = _plain(model.log_ent_coef)
    if normalized := model.get_vec_normalize_env():
        running = getattr(normalized, "obs_rms", {})
        for key, moments in {
            **(running if isinstance(running, dict) else {"obs": running}),
            "": normalized.ret_rms,
        }.items():
            state[f"moments {key}"] = _plain(vars(moments))
    if buffer := getattr(model, "replay_buffer", None):
        names = ("observations", "next_observations", "actions", "rewards", "dones", "timeouts", "pos")
        state["buffer"] = {name: _plain(getattr(buffer, name)) for name in names if hasattr(buffer, name)}
    return state


@dataclass
class Run:
    model: object
    witness: Witness
    state: dict


def learn(model, engine, threads=1, steps=None, callbacks=(), **options):
    witness = Witness()
    model.set_logger(Logger(None, [witness]))
    with use_engine(model, engine, threads) as chosen:
        assert chosen == engine
        model.learn(steps or length_of(model), [witness, *callbacks], log_interval=1, **options)
    return Run(model, witness, state_of(model))


def assert_close(actual, expected, tolerance, where=""):
    """Nested dicts and lists of arrays. An array may differ by `tolerance` times its largest entry, or at least 0.1."""
    if isinstance(expected, list):
        actual, expected = dict(enumerate(actual)), dict(enumerate(expected))
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys(), where
        for key in expected:
            assert_close(actual[key], expected[key], tolerance, f"{where}/{key}")
        return
    assert np.shape(actual) == np.shape(expected), where
    scale = max(np.abs(np.nan_to_num(np.asarray(expected, float))).max(initial=0), 0.1)
    np.testing.assert_allclose(np.asarray(actual, float), expected, rtol=0, atol=tolerance * scale, err_msg=where)
