"""SAC, TQC, TD3 and DDPG with options for slow simulators and for goal envs.

The options are plain attributes and the replay buffer stays SB3's own, so the stock classes load what these save.
"""

from numbers import Real
from typing import Any, Self

import numpy as np
import sb3_contrib
import stable_baselines3 as sb3
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback, RolloutReturn, TrainFreq, TrainFrequencyUnit

from zoo.algorithms.hindsight import MotionSampler
from zoo.errors import ZooError
from zoo.patching import patched

NO_MOTION = {"still_episodes": 1, "still_goals": 1, "motion_bonus": 0}  # the values that leave HER as it is
_LEAST_SHARES = {
    "random_actions": 0,
    "still_episodes": 0.01,
    "still_goals": 0,
    "motion_bonus": 0,
    "motion_fraction": 0.01,
}


class OffPolicyOptions(OffPolicyAlgorithm):
    """More arguments for an off-policy algorithm, each of which works alone.

    `random_actions` is from Andrychowicz et al., "Hindsight Experience Replay", 2017. The others are our own. For ideas
    like `still_episodes` and `still_goals`, see Zhao and Tresp, "Energy-Based Hindsight Experience Prioritization",
    2018, and Manela and Biess, "Bias-reduced hindsight experience replay with virtual goal prioritization", 2021.

    :param overlap: Choose each action before the last step's update and not after it. The policy acts one update
        behind, and the fast engine runs that update while the envs step.
    :param random_actions: The share of training actions that are drawn uniformly, as in the warm-up.
    :param still_episodes: With HER, how often an episode whose achieved goal stayed still is sampled, where 1 is as
        often as any other.
    :param still_goals: With HER, the share that is used of the relabelled goals which are reached without moving. In
        place of the others a transition keeps its real goal.
    :param motion_bonus: With HER, the share of a negative reward that is waived in a step that moves the achieved
        goal. Logged returns stay as they were.
    :param motion_fraction: The fraction of the run over which that bonus falls to zero.
    """

    def __init__(
        self,
        policy: str | type[BasePolicy],
        env: GymEnv | str,
        *,
        overlap: bool = False,
        random_actions: float = 0.0,
        still_episodes: float = 1.0,
        still_goals: float = 1.0,
        motion_bonus: float = 0.0,
        motion_fraction: float = 1.0,
        **kwargs: Any,
    ) -> None:
        self.overlap = overlap
        self.random_actions = random_actions
        self.still_episodes = still_episodes
        self.still_goals = still_goals
        self.motion_bonus = motion_bonus
        self.motion_fraction = motion_fraction
        super().__init__(policy, env, **kwargs)

    def _setup_model(self) -> None:
        for key, least in _LEAST_SHARES.items():
            if not (isinstance(value := getattr(self, key), Real) and least <= float(value) <= 1):
                raise ZooError(f"{key} can't be {value}. Set it to a number from {least} to 1.")
        if self._favours_motion() and self.replay_buffer_class is not sb3.HerReplayBuffer:
            raise ZooError(
                "still_episodes, still_goals and motion_bonus are for a goal env with SB3's own HerReplayBuffer. "
                "Set replay_buffer_class to that, or set them to 1, 1 and 0."
            )
        super()._setup_model()
        if self.overlap and self.train_freq != TrainFreq(1, TrainFrequencyUnit.STEP):
            raise ZooError("overlap runs the updates beside each step. Set train_freq to 1, or overlap to false.")

    def _favours_motion(self) -> bool:
        return any(getattr(self, key) != neutral for key, neutral in NO_MOTION.items())

    def sampler(self) -> Any:
        """What minibatches are drawn from."""
        if not self._favours_motion():
            return self.replay_buffer
        assert isinstance(self.replay_buffer, sb3.HerReplayBuffer)
        left = (self._current_progress_remaining - (1 - self.motion_fraction)) / self.motion_fraction
        bonus = self.motion_bonus * max(left, 0)
        return MotionSampler(self.replay_buffer, self.still_episodes, self.still_goals, bonus)

    def train(self, gradient_steps: int, batch_size: int = 64) -> None:
        buffer, self.replay_buffer = self.replay_buffer, self.sampler()
        try:
            super().train(gradient_steps, batch_size)
        finally:
            self.replay_buffer = buffer

    def learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        log_interval: int = 4,
        tb_log_name: str | None = None,
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> Self:
        tb_log_name = tb_log_name or type(self).__name__
        if not self.overlap:
            return super().learn(
                total_timesteps, callback, log_interval, tb_log_name, reset_num_timesteps, progress_bar
            )
        total_timesteps, callback = self._setup_learn(
            total_timesteps, callback, reset_num_timesteps, tb_log_name, progress_bar
        )
        callback.on_training_start(locals(), globals())
        assert self.env is not None and self.replay_buffer is not None and isinstance(self.train_freq, TrainFreq)
        while self.num_timesteps < total_timesteps:  # each rollout makes its own updates
            settings = (self.train_freq, self.replay_buffer, self.action_noise, self.learning_starts, log_interval)
            if not self.collect_rollouts(self.env, callback, *settings).continue_training:
                break
        callback.on_training_end()
        return self

    def overlapped_updates(self) -> int:
        """The number of gradient steps that go with the coming step of the envs."""
        if not self.overlap or self.num_timesteps <= self.learning_starts:
            return 0
        return self.gradient_steps if self.gradient_steps >= 0 else self.n_envs

    def train_overlapped(self) -> None:
        """Make those steps, between the choice of an action and the envs' step."""
        if updates := self.overlapped_updates():
            self.train(gradient_steps=updates, batch_size=self.batch_size)
            self.policy.set_training_mode(False)

    def with_random_actions(self, actions: np.ndarray, scaled: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Replace some of the actions, both as the envs take them and as the buffer stores them."""
        if self.random_actions and len(envs := np.flatnonzero(np.random.rand(len(scaled)) < self.random_actions)):
            scaled[envs] = np.random.uniform(-1, 1, scaled[envs].shape)
            actions = self.policy.unscale_action(scaled)
        return actions, scaled

    def _sample_action(
        self, learning_starts: int, action_noise: ActionNoise | None = None, n_envs: int = 1
    ) -> tuple[np.ndarray, np.ndarray]:
        return self.with_random_actions(*super()._sample_action(learning_starts, action_noise, n_envs))

    def collect_rollouts(self, *args: Any, **kwargs: Any) -> RolloutReturn:
        sample_action = self._sample_action

        def sample_and_train(*settings: Any) -> tuple[np.ndarray, np.ndarray]:
            actions = sample_action(*settings)
            self.train_overlapped()
            return actions

        with patched(self, _sample_action=sample_and_train):
            return super().collect_rollouts(*args, **kwargs)


class SAC(OffPolicyOptions, sb3.SAC):
    pass


class TQC(OffPolicyOptions, sb3_contrib.TQC):
    pass


class TD3(OffPolicyOptions, sb3.TD3):
    pass


class DDPG(OffPolicyOptions, sb3.DDPG):
    pass
