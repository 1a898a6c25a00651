"""Tic-tac-toe by self-play: the agent plays against a pool of its own earlier policies, in rounds.

    python examples/self_play.py

You can kill it at any time. When you run it again, each finished round returns at once, the pool comes back, and it
ends with the same weights as a run that was never interrupted.
"""

import argparse
import copy

import gymnasium as gym
import numpy as np
import torch
from sb3_contrib import MaskablePPO
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env

import zoo

LINES = np.array([(0, 1, 2), (3, 4, 5), (6, 7, 8), (0, 3, 6), (1, 4, 7), (2, 5, 8), (0, 4, 8), (2, 4, 6)])


class TicTacToe(gym.Env):
    """The agent's marks are 1 and its opponent's -1. Half of the opponents are from `pool`, the rest random."""

    def __init__(self, pool=()):
        self.observation_space = gym.spaces.Box(-1, 1, (9,), np.float32)
        self.action_space = gym.spaces.Discrete(9)
        self.pool = pool

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.board = np.zeros(9, np.float32)
        self.opponent = None
        if self.pool and self.np_random.random() < 0.5:
            self.opponent = self.pool[self.np_random.integers(len(self.pool))]
        if self.np_random.random() < 0.5:  # the opponent begins
            self.board[self.reply()] = -1
        return self.board.copy(), {}

    def step(self, action):
        self.board[action] = 1
        if not self.winner() and self.action_masks().any():
            self.board[self.reply()] = -1
        winner = self.winner()
        is_over = bool(winner) or not self.action_masks().any()
        return self.board.copy(), float(winner), is_over, False, {"is_success": winner == 1}

    def action_masks(self):
        return self.board == 0

    def winner(self):
        sums = self.board[LINES].sum(axis=1).tolist()
        return (3 in sums) - (-3 in sums)

    def reply(self):
        """Gumbel noise on the logits draws a move from the opponent's policy."""
        logits = self.np_random.gumbel(size=9)
        if self.opponent is not None:
            with torch.no_grad():
                logits += self.opponent(torch.from_numpy(-self.board)).numpy()
        return np.where(self.action_masks(), logits, -np.inf).argmax()


class JoinPool(BaseCallback):
    """Adds a copy of the policy's actor to the pool after every `period` steps."""

    def __init__(self, pool, period):
        super().__init__()
        self.pool, self.period = pool, period

    def _on_step(self):
        return True

    def _on_rollout_start(self):
        if len(self.pool) < self.model.num_timesteps // self.period:
            policy = self.model.policy
            self.pool.append(copy.deepcopy(torch.nn.Sequential(policy.mlp_extractor.policy_net, policy.action_net)))


def train(folder, rounds, steps):
    pool = []
    env = make_vec_env(TicTacToe, n_envs=8, env_kwargs={"pool": pool})
    model = MaskablePPO("MlpPolicy", env, learning_rate=2e-3, n_steps=64, batch_size=128, seed=0, device="cpu")
    join_pool = JoinPool(pool, period=steps // 2)
    for number in range(1, rounds + 1):
        zoo.learn(model, steps, join_pool, folder=folder, reset_num_timesteps=False, save_freq=steps // 2)
        wins = zoo.evaluate(model, env=TicTacToe, episodes=200)["success_rate"]
        print(f"Round {number}: a pool of {len(pool)}, and {wins:.0%} wins against a random player")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--folder", default="logs/self-play")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--steps", type=int, default=10_240, help="in each round")
    train(**vars(parser.parse_args()))
