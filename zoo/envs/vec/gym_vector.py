"""A Gymnasium `VectorEnv` behind SB3's VecEnv interface."""

import time
from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices

from zoo.envs.spaces import parts_of
from zoo.envs.vec.episodes import episode_info, is_episode_report
from zoo.envs.vec.partial_reset import expects_reset_step, reset_some
from zoo.errors import ZooError

_OF_SINGLE_ENVS = (SyncVectorEnv, AsyncVectorEnv)


class GymVecEnv(VecEnv):
    """Makes a Gymnasium `VectorEnv` an env for any SB3 model. Episodes are logged, as the env reports them if it does.

    SB3 wants an env reset within the step that ends its episode. A vector env that resets only in its next step, and
    can't be told to reset some of its envs, is refused.

    :param env: The vector env.
    """

    def __init__(self, env: VectorEnv) -> None:
        if not isinstance(env, VectorEnv):
            raise ZooError(f"Expected a gymnasium.vector.VectorEnv, not {type(env).__name__}.")
        for name in ("num_envs", "single_observation_space", "single_action_space"):
            if not hasattr(env, name):
                raise ZooError(f"{type(env).__name__} has no {name}. Set it in the vector env's __init__.")
        space = env.single_observation_space
        if any(part.shape is None for part in parts_of(space).values()):
            raise ZooError(f"SB3 takes arrays or one Dict of them as observations, not {space}. Flatten them first.")
        self.vector_env, self.spec = env, env.spec
        super().__init__(env.num_envs, space, env.single_action_space)
        stated = getattr(env.unwrapped, "autoreset_mode", None) or env.metadata.get("autoreset_mode")
        try:
            self._mode = AutoresetMode(stated or AutoresetMode.NEXT_STEP)
        except ValueError:
            raise ZooError(f"Unknown autoreset_mode {stated!r}. Use a gymnasium.vector.AutoresetMode.") from None
        if self._mode is AutoresetMode.NEXT_STEP and (layer := expects_reset_step(env)) is not None:
            raise _needs_another_mode(env, layer)
        self._returns, self._lengths = np.zeros((2, self.num_envs))
        self._has_monitors = isinstance(env.unwrapped, _OF_SINGLE_ENVS) and (
            self.has_attr("get_episode_rewards")  # SB3's Monitor, and then Gymnasium's RecordEpisodeStatistics
            or (self.has_attr("_stats_key") and "episode" in self.get_attr("_stats_key"))
        )
        self._started = time.time()

    def reset(self) -> Any:
        if any(options != self._options[0] for options in self._options):
            raise ZooError("A vector env takes the same reset options for all its envs. Pass one dict.")
        observations, infos = self.vector_env.reset(seed=self._seeds[0], options=self._options[0] or None)
        self._reset_seeds()
        self._reset_options()
        self.reset_infos = self._unbatched(infos)
        self._returns[:] = self._lengths[:] = 0
        return self._copy(observations)

    def step_async(self, actions: np.ndarray) -> None:
        self._actions = actions

    def step_wait(self) -> Any:
        observations, rewards, terminated, truncated, batched = self.vector_env.step(self._actions)
        observations, infos = self._copy(observations), self._unbatched(batched, {"TimeLimit.truncated": False})
        dones = np.logical_or(terminated, truncated)
        self._returns += rewards
        self._lengths += 1
        rewards = np.array(rewards, np.float32)
        for index in dones.nonzero()[0].tolist():
            infos[index] = self._final_info(index, infos[index], observations, cut_short=not terminated[index])
        if self._mode is not AutoresetMode.SAME_STEP and dones.any():
            self._reset_some(dones, observations)
        return observations, rewards, dones, infos

    def _final_info(self, index: int, info: dict[str, Any], observations: Any, cut_short: bool) -> dict[str, Any]:
        reported = info.pop("episode", None)
        if self._mode is not AutoresetMode.SAME_STEP:
            last = _row(observations, index)
        elif "final_obs" in info:
            self.reset_infos[index], last, info = info, info.pop("final_obs"), info.pop("final_info", None) or {}
            reported = info.pop("episode", reported)
        else:
            raise ZooError(
                "A vector env that resets in the same step must put each episode's last observation in "
                "infos['final_obs'], as Gymnasium's do."
            )
        info = info | {"TimeLimit.truncated": cut_short, "terminal_observation": self._copy(last)}
        if is_episode_report(reported):
            info["episode"] = reported | episode_info(reported["r"], reported["l"], self._started)
        elif self._has_monitors and not cut_short:  # as when a life is lost: under the monitor, the episode goes on
            return info
        else:
            info["episode"] = episode_info(self._returns[index], self._lengths[index], self._started)
        self._returns[index] = self._lengths[index] = 0
        return info

    def _reset_some(self, dones: np.ndarray, observations: Any) -> None:
        fresh, batched = reset_some(self.vector_env, dones)
        for key in observations if isinstance(observations, dict) else [...]:
            observations[key][dones] = np.asarray(fresh[key])[dones]
        for index, info in enumerate(self._unbatched(batched)):
            if dones[index]:
                self.reset_infos[index] = info

    def _copy(self, observations: Any) -> Any:
        """The env may write its next observations into the same arrays."""
        space = self.observation_space
        if isinstance(space, spaces.Dict):
            return {key: np.array(observations[key], part.dtype) for key, part in space.spaces.items()}
        return np.array(observations, space.dtype)

    def _unbatched(self, batched: dict[str, Any], start: dict[str, Any] | None = None) -> list[dict[str, Any]]:
        """An info for each env. Gymnasium has an array for each key, and under `_key` which envs have it."""
        infos = [dict(start or ()) for _ in range(self.num_envs)]
        for key, values in batched.items():
            if str(key).startswith("_") and key[1:] in batched:
                continue
            if key == "final_obs" and isinstance(values, dict):
                values = [_row(values, index) for index in range(self.num_envs)]
            elif isinstance(values, dict):
                values = self._unbatched(values)
            elif isinstance(values, np.ndarray | list | tuple) and np.iterable(values) and len(values) == len(infos):
                values = values.copy() if isinstance(values, np.ndarray) else values
            else:  # one value for all
                values = [values] * self.num_envs
            mask = batched.get(f"_{key}")
            for index in range(self.num_envs) if mask is None else np.flatnonzero(mask).tolist():
                infos[index][key] = values[index]
        return infos

    def close(self) -> None:
        self.vector_env.close()

    def _owner(self, name: str) -> Any:
        """The outermost of the vector env's wrappers that has an attribute."""
        env: Any = self.vector_env
        while not hasattr(env, name) and isinstance(env, gym.vector.VectorWrapper):
            env = env.env
        return env

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        base = self.vector_env.unwrapped
        if attr_name == "render_mode" or not isinstance(base, _OF_SINGLE_ENVS):
            return [getattr(self._owner(attr_name), attr_name) for _ in self._get_indices(indices)]
        if not all(base.call("has_wrapper_attr", attr_name)):  # an error would end a worker process
            raise AttributeError(f"The envs have no attribute {attr_name!r}.")
        values = base.call("get_wrapper_attr", attr_name)
        return [values[index] for index in self._get_indices(indices)]

    def has_attr(self, attr_name: str) -> bool:
        base = self.vector_env.unwrapped
        if isinstance(base, _OF_SINGLE_ENVS):
            return all(base.call("has_wrapper_attr", attr_name))
        return super().has_attr(attr_name)

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        base, chosen = self.vector_env.unwrapped, {index % self.num_envs for index in self._get_indices(indices)}
        if isinstance(base, _OF_SINGLE_ENVS):
            old = self.get_attr(attr_name) if len(chosen) < self.num_envs else [None] * self.num_envs
            base.set_attr(attr_name, [value if index in chosen else kept for index, kept in enumerate(old)])
        elif len(chosen) == self.num_envs:
            setattr(self._owner(attr_name), attr_name, value)
        else:
            raise ZooError(f"{type(base).__name__} has one {attr_name} for all its envs. Leave out `indices`.")

    def env_method(self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any) -> list[Any]:
        """A vector env of the user's own is called once. Its `action_masks` give a row for each env."""
        base, chosen = self.vector_env.unwrapped, list(self._get_indices(indices))
        if isinstance(base, SyncVectorEnv):
            return [base.envs[index].get_wrapper_attr(method_name)(*args, **kwargs) for index in chosen]
        if len(chosen) < self.num_envs and method_name != "compute_reward":  # which keeps no state
            raise ZooError(f"{type(base).__name__} calls {method_name} for all its envs. Leave out `indices`.")
        if isinstance(base, AsyncVectorEnv):
            results = base.call(method_name, *args, **kwargs)
        else:
            result = getattr(self._owner(method_name), method_name)(*args, **kwargs)
            results = result if method_name == "action_masks" else (result,) * self.num_envs
        return [results[index] for index in chosen]

    def env_is_wrapped(self, wrapper_class: type[gym.Wrapper], indices: VecEnvIndices = None) -> list[bool]:
        return [wrapper_class is Monitor for _ in self._get_indices(indices)]

    def get_images(self) -> Sequence[Any]:
        return self.vector_env.render() or [None] * self.num_envs


def _needs_another_mode(env: VectorEnv, layer: VectorEnv) -> ZooError:
    remedy = (
        "Make it with gym.make_vec(id, n, 'sync', vector_kwargs={'autoreset_mode': 'SameStep'}), or give a "
        "SyncVectorEnv or an AsyncVectorEnv that autoreset_mode."
    )
    if layer is env.unwrapped:
        remedy += (
            " A vector env of your own must reset in the same step, or only the envs in options['reset_mask'], and "
            "say which in metadata['autoreset_mode']."
        )
    else:
        remedy += " Under observation wrappers, use the mode 'Disabled'."
    return ZooError(
        f"The vector env resets in the step after an episode's end, and {type(layer).__name__} may depend on that "
        f"step, which SB3 would learn from as a transition. {remedy}"
    )


def _row(batch: Any, index: int) -> Any:
    return {key: part[index] for key, part in batch.items()} if isinstance(batch, dict) else batch[index]


def as_vec_env(env: VecEnv | gym.vector.VectorEnv) -> VecEnv:
    return env if isinstance(env, VecEnv) else GymVecEnv(env)
