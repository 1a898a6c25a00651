"""Cheaper steps for Gymnasium-Robotics' Fetch tasks, with the same results to the last bit.

Half of a stock step goes on finding joints and sites by name. Here they are found once.
"""

import hashlib
import inspect
from typing import Any

import numpy as np

from zoo.envs.families.family import Family

_TASKS = {f"gymnasium_robotics.envs.fetch.{task}" for task in ("reach", "push", "slide", "pick_and_place")}
_REPLACED = ("_set_action", "_step_callback", "_get_obs")
_BYPASSED = (*_REPLACED, "generate_mujoco_observations")
_CHECKED_SOURCES = {"51aff8b4a2291c80"}  # gymnasium-robotics 1.4.2
_FINGERS = ("robot0:r_gripper_finger_joint", "robot0:l_gripper_finger_joint")
_ROTATION = np.array([1.0, 0.0, 1.0, 0.0])


class _Shortcuts:
    """Stand-ins for the env's methods of the same names."""

    def __init__(self, env: Any) -> None:
        from gymnasium_robotics.utils.rotations import mat2euler

        self._env, self._mujoco, self._mat2euler = env, env._mujoco, mat2euler
        model = env.model
        self._fingers = np.array([model.joint(name).qposadr[0] for name in _FINGERS])
        self._finger_speeds = np.array([model.joint(name).dofadr[0] for name in _FINGERS])
        self._actuated = model.jnt_qposadr[model.actuator_trnid[:, 0]]
        self._wrist = model.body("robot0:gripper_link").id
        self._grip = model.site("robot0:grip").id
        self._object = model.site("object0").id if env.has_object else None
        self._linear, self._angular = np.zeros((2, 3, model.nv))  # Jacobians

    def _set_action(self, action: np.ndarray) -> None:
        env, data = self._env, self._env.data
        if len(self._actuated):
            data.ctrl[:] = data.qpos[self._actuated] + (0.0 if env.block_gripper else action[3])
        data.mocap_pos[0] = data.xpos[self._wrist] + action[:3] * 0.05
        data.mocap_quat[0] = data.xquat[self._wrist] + _ROTATION

    def _step_callback(self) -> None:
        env = self._env
        if env.block_gripper:
            env.data.qpos[self._fingers] = 0.0
            self._mujoco.mj_forward(env.model, env.data)

    def _get_obs(self) -> dict[str, np.ndarray]:
        env, model, data = self._env, self._env.model, self._env.data
        dt, speeds = env.n_substeps * model.opt.timestep, data.qvel
        achieved = grip = data.site_xpos[self._grip]
        self._mujoco.mj_jacSite(model, data, self._linear, None, self._grip)
        grip_velocity = self._linear @ speeds * dt
        fingers, finger_speeds = data.qpos[self._fingers], speeds[self._finger_speeds] * dt
        if self._object is None:
            parts = [grip, fingers]
        else:
            achieved = data.site_xpos[self._object]
            self._mujoco.mj_jacSite(model, data, self._linear, self._angular, self._object)
            rotation = self._mat2euler(data.site_xmat[self._object].reshape(3, 3))
            velocity, spin = self._linear @ speeds * dt - grip_velocity, self._angular @ speeds * dt
            parts = [grip, achieved, achieved - grip, fingers, rotation, velocity, spin]
        observation = np.concatenate([*parts, grip_velocity, finger_speeds])
        return {"observation": observation, "achieved_goal": achieved.copy(), "desired_goal": env.goal.copy()}


def _source_digest(env: Any) -> str | None:
    """Of the code that the shortcuts stand in for."""
    helpers = [value for value in vars(env._utils).values() if inspect.isfunction(value)]
    try:
        sources = [inspect.getsource(code) for code in (*(getattr(env, name) for name in _BYPASSED), *helpers)]
        sources.append(inspect.getsource(inspect.getmodule(env._set_action)))  # type: ignore[arg-type]
    except (OSError, TypeError):
        return None
    return hashlib.sha256("".join(sources).encode()).hexdigest()[:16]


def _shortcuts(env: Any) -> dict[str, Any]:
    """The methods to replace: none, unless `env` is a stock Fetch env that runs the code which we checked."""
    if type(env).__module__ not in _TASKS or not hasattr(env, "_mujoco") or not vars(env).keys().isdisjoint(_BYPASSED):
        return {}
    if _source_digest(env) not in _CHECKED_SOURCES:
        return {}
    shortcuts = _Shortcuts(env)
    return {name: getattr(shortcuts, name) for name in _REPLACED}


FAMILY = Family(r"gymnasium_robotics\.envs\.fetch\.", shortcuts=_shortcuts)
