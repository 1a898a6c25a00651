"""Whether an agent's spaces fit an env's."""

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecEnv

from zoo.errors import ZooError
from zoo.notes import note


def shape_of(space: spaces.Space) -> str:
    """A space without its bounds, such as `Box(8,)`."""
    if isinstance(space, spaces.Dict):
        return f"Dict({', '.join(f'{key}: {shape_of(space[key])}' for key in sorted(space.spaces))})"
    if isinstance(space, spaces.Discrete):
        return f"Discrete({space.n})"
    if isinstance(space, spaces.MultiDiscrete):
        return f"MultiDiscrete({space.nvec.tolist()})"
    return f"{type(space).__name__}{space.shape or ''}"


def is_goal_space(space: spaces.Space) -> bool:
    return isinstance(space, spaces.Dict) and {"achieved_goal", "desired_goal"} <= space.spaces.keys()


def check_fit(model: BaseAlgorithm, venv: VecEnv, env_id: str) -> None:
    """Another shape is an error. Other bounds are only a note, since they change between an env's versions."""
    seen = BaseAlgorithm._wrap_env(venv)  # images reach a model with their channels first
    for kind in ("observation", "action"):
        ours, theirs = getattr(model, f"{kind}_space"), getattr(seen, f"{kind}_space")
        if shape_of(ours) != shape_of(theirs):
            raise ZooError(
                f"The agent's {kind}s are {shape_of(ours)}, but {env_id}'s are {shape_of(theirs)}. "
                "Pass its own env with --env and --env-kwargs, or record its wrappers with "
                "`zoo migrate --hyperparams env_wrapper:NAME frame_stack:N`."
            )
        if not _same_bounds(ours, theirs):
            note(f"the bounds of {env_id}'s {kind}s differ from those that the agent was trained with")


def _same_bounds(a: spaces.Space, b: spaces.Space) -> bool:
    if isinstance(a, spaces.Dict) and isinstance(b, spaces.Dict):
        return all(_same_bounds(a[key], b[key]) for key in a.spaces)
    if isinstance(a, spaces.Box) and isinstance(b, spaces.Box):
        return np.allclose(a.low, b.low) and np.allclose(a.high, b.high)
    return True
