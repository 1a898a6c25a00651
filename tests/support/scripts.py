"""A user's script in small: its model, and a crash after which it is run again."""

import math

import gymnasium as gym
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env

import zoo
from tests.support.user_code import Line

SMALL = {"policy_kwargs": {"net_arch": [8]}, "seed": 1}
TINY_PPO = {"n_steps": 32, "batch_size": 32, "n_epochs": 2, **SMALL}
OFF_POLICY = {"learning_starts": 50, "batch_size": 16, "buffer_size": 1000, **SMALL}


class Crash(BaseCallback):
    def __init__(self, at):
        super().__init__()
        self.at = at

    def _on_step(self):
        if self.num_timesteps >= self.at:
            raise RuntimeError("preempted")
        return True


def line():
    return gym.wrappers.TimeLimit(Line(), 20)


def ppo(env=None, **changes):
    return PPO("MlpPolicy", env or make_vec_env(line, 2), **TINY_PPO | changes)


def weights(model):
    return {name: tensor.numpy().tobytes() for name, tensor in model.policy.state_dict().items()}


def interrupted(build, folder, steps=384, callbacks=list, **options):
    """The model of a script that crashes twice, each time some way past a resume point, and is run again."""
    for at in (steps * 4 // 10, steps * 8 // 10, math.inf):
        model, own = build(), callbacks()
        try:
            zoo.learn(model, steps, [*own, Crash(at)], folder=folder, save_freq=steps // 4, **options)
        except RuntimeError as error:
            assert str(error) == "preempted"
        model.env.close()
    return model, own


def assert_resumes_exactly(build, tmp_path, capsys, steps=384, callbacks=list, **options):
    whole, own = build(), callbacks()
    zoo.learn(whole, steps, [*own, Crash(math.inf)], folder=tmp_path / "whole", **options)
    whole.env.close()
    pieces, own_again = interrupted(build, tmp_path / "pieces", steps, callbacks, **options)
    stderr = capsys.readouterr().err
    assert stderr.count("from step") == 2
    assert "not exact" not in stderr
    assert weights(pieces) == weights(whole)
    assert [episode["r"] for episode in pieces.ep_info_buffer] == [episode["r"] for episode in whole.ep_info_buffer]
    return own, own_again
