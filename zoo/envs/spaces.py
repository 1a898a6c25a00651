"""Gymnasium's spaces: to and from a checkpoint's inert ones, and whether an agent's fit an env's."""

import warnings
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecEnv

from zoo.checkpoint.formats.damage import reading
from zoo.checkpoint.formats.spaces import Space
from zoo.envs.setups import setups_between
from zoo.errors import ZooError
from zoo.notes import note
from zoo.recipes.known_envs import matching_envs


def build_space(space: Space) -> spaces.Space:
    with reading(f"The stored space {space}"), warnings.catch_warnings(action="ignore"):
        try:
            return _build(space)
        except AssertionError as error:
            raise ValueError(error) from None


def _build(space: Space) -> spaces.Space:
    match space.kind:
        case "Box":
            return _box(space.low.copy(), space.high.copy())
        case "Discrete":
            return spaces.Discrete(int(space.counts), start=int(space.low))
        case "MultiDiscrete":
            return spaces.MultiDiscrete(space.counts, start=space.low)
        case "MultiBinary":
            return spaces.MultiBinary(space.shape[0] if len(space.shape) == 1 else space.shape)
        case "Tuple":
            return spaces.Tuple([_build(part) for part in space.spaces.values()])
    return spaces.Dict([(key, _build(part)) for key, part in space.spaces.items()])  # a list keeps its order


def _box(low: np.ndarray, high: np.ndarray) -> spaces.Box:
    """gym took bounds that Gymnasium refuses, such as NaN or a `low` above `high`, and actions depend on them."""
    valid = low <= high
    box = spaces.Box(np.where(valid, low, 0), np.where(valid, high, 0), dtype=low.dtype.type)
    box.low, box.high = low, high
    return box


def inert_space(space: spaces.Space) -> Space | None:
    """None for a kind of space that SB3 has no policy for."""
    match space:
        case spaces.Box():
            return Space("Box", space.low, space.high)
        case spaces.Discrete():
            return Space("Discrete", np.asarray(space.start), np.asarray(space.start + space.n - 1))
        case spaces.MultiDiscrete():
            return Space("MultiDiscrete", space.start, space.start + space.nvec - 1)
        case spaces.MultiBinary():
            return Space("MultiBinary", np.zeros(space.shape, np.int8), np.ones(space.shape, np.int8))
        case spaces.Dict():
            parts: dict[str, Any] = {key: inert_space(part) for key, part in space.spaces.items()}
            return Space("Dict", spaces=parts) if all(parts.values()) else None
    return None


def shape_of(space: spaces.Space) -> str:
    """A space without its bounds, such as `Box(8,)`."""
    if isinstance(space, spaces.Dict):
        return f"Dict({', '.join(f'{key}: {shape_of(space[key])}' for key in sorted(space.spaces))})"
    if isinstance(space, spaces.Discrete):
        return f"Discrete({space.n})"
    if isinstance(space, spaces.MultiDiscrete):
        return f"MultiDiscrete({space.nvec.tolist()})"
    return f"{type(space).__name__}{space.shape or ''}"


def parts_of(space: spaces.Space) -> dict[str | None, spaces.Space]:
    """A Dict's spaces by key, or any other space under None."""
    return dict(space.spaces.items()) if isinstance(space, spaces.Dict) else {None: space}


def is_goal_space(space: spaces.Space) -> bool:
    return isinstance(space, spaces.Dict) and {"achieved_goal", "desired_goal"} <= space.spaces.keys()


def check_agent_fits_env(model: BaseAlgorithm, venv: VecEnv, env_id: str, has_raw_images: bool = False) -> None:
    """Another shape is an error. Other bounds are only a note, since they change between an env's versions.

    With `has_raw_images`, the env's images have yet to be normalised, after which they count as images no more.
    """
    seen = venv if has_raw_images else BaseAlgorithm._wrap_env(venv)  # images reach a model with their channels first
    for kind, ours, theirs in (
        ("observation", model.observation_space, seen.observation_space),
        ("action", model.action_space, seen.action_space),
    ):
        if shape_of(ours) != shape_of(theirs):
            raise ZooError(
                f"The agent's {kind}s are {shape_of(ours)}, but {env_id}'s are {shape_of(theirs)}. "
                + remedy_for_spaces(model, seen, env_id, "`zoo migrate SOURCE -o new.zip --env {env} {flags}`")
            )
        if not (_same_bounds(ours, theirs) or (has_raw_images and kind == "observation")):
            note(f"the bounds of {env_id}'s {kind}s differ from those that the agent was trained with")


def remedy_for_spaces(model: BaseAlgorithm, venv: VecEnv, env_id: str, command: str = "{flags}") -> str:
    """What to pass for an agent whose spaces are not those of `venv`. `command` is what takes the flags."""
    same_actions = shape_of(model.action_space) == shape_of(venv.action_space)
    setups = setups_between(venv.observation_space, model.observation_space, env_id) if same_actions else []
    envs = matching_envs(shape_of(model.observation_space), shape_of(model.action_space))
    advice = [f"If it had {each.about}, use {command.format(env=env_id, flags=each.flags)}." for each in setups]
    if envs:
        unchanged = "with no frame_stack or wrapper that changes their shape"
        advice.append(f"Its spaces match {', '.join(envs)}: pass --env {envs[0]}, {unchanged}.")
    wrappers = command.format(env=env_id, flags="--hyperparams env_wrapper:NAME frame_stack:N")
    return " ".join(advice) or f"Pass its own env with --env and --env-kwargs, or name its wrappers with {wrappers}."


def _same_bounds(a: spaces.Space, b: spaces.Space) -> bool:
    if isinstance(a, spaces.Dict) and isinstance(b, spaces.Dict):
        return all(_same_bounds(a[key], b[key]) for key in a.spaces)
    if isinstance(a, spaces.Box) and isinstance(b, spaces.Box):
        return np.allclose(a.low, b.low) and np.allclose(a.high, b.high)
    return True
