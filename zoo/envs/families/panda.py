"""panda-gym's robot arms."""

import sys
from importlib.resources import files
from typing import Any

import gymnasium as gym
import numpy as np

from zoo.envs.families.family import Family
from zoo.errors import ZooError

_POINTING_DOWN = np.array([1.0, 0.0, 0.0, 0.0])
_UPRIGHT = np.array([0.0, 0.0, 0.0, 1.0])
_OPEN = 0.04  # metres that a finger can travel
_HIGHEST = 0.12  # metres above the resting block


class HeadStart(gym.Wrapper):
    """In `share` of the episodes the gripper begins above the block's place: holding the block, or open.

    Random actions almost never lift it. The idea is from Andrychowicz et al., Hindsight Experience Replay (2017), who
    start half of their training episodes with the block held.
    """

    def __init__(self, env: gym.Env, share: float) -> None:
        super().__init__(env)
        self._panda: Any = env.unwrapped
        self._share = share
        if type(self._panda).__name__ != "PandaPickAndPlaceEnv":
            raise ZooError("head_start is for PandaPickAndPlace only. Pass --hyperparams head_start:0.")

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        observation, info = self.env.reset(seed=seed, options=options)
        rng, panda = self.np_random, self._panda
        rng.random(8)  # the task's generator has the same seed, and has spent these on the goal and the block
        if rng.random() >= self._share:
            return observation, info
        holding = rng.random() < 0.5
        place = observation["achieved_goal"] + [0, 0, rng.uniform(0, _HIGHEST)]
        fingers = [panda.task.object_size / 2 if holding else _OPEN] * 2
        for _ in range(3):  # inverse kinematics starts from the present pose, and stops short
            arm = panda.robot.inverse_kinematics(panda.robot.ee_link, place, _POINTING_DOWN)[:7]
            panda.robot.set_joint_angles(np.concatenate([arm, fingers]))
        if holding:
            panda.sim.set_base_pose("object", panda.robot.get_ee_position(), _UPRIGHT)
        observation = panda._get_obs()
        return observation, {"is_success": panda.task.is_success(observation["achieved_goal"], panda.task.get_goal())}


def explain_missing_texture(error: Exception, env_id: str) -> None:
    """Raise a clearer error if this is the one that PandaFlip gives as it is made."""
    if type(error).__module__ == "pybullet" and "texture" in str(error) and "panda_gym" in sys.modules:
        texture = files("panda_gym") / "assets" / "colored_cube.png"
        if not texture.is_file():
            raise ZooError(
                f"Can't make {env_id}, because panda-gym's wheel lacks {texture}. Copy that file from panda-gym's "
                "repository, or put any PNG image there: it only colours the cube."
            ) from None


class _SeedEachReset(gym.Wrapper):
    """panda-gym draws its goals from a generator of its own, which an unseeded reset seeds from the OS."""

    added_by_zoo = True

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        return self.env.reset(seed=int(self.np_random.integers(2**31)) if seed is None else seed, options=options)


FAMILY = Family(
    r"\bpanda_gym\.",
    wrap=_SeedEachReset,
    replay_obstacle="panda-gym keeps a random generator and a simulator state of its own",
)
