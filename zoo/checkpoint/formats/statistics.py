"""VecNormalize's statistics and settings, from any SB3 version's pickle."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from zoo.checkpoint.formats.damage import MAX_DATA_BYTES, LimitError, reading, refuse_non_pickle, size_text
from zoo.checkpoint.formats.inert import Instance
from zoo.checkpoint.formats.spaces import Space, read_space
from zoo.checkpoint.formats.unpickle import unpickle
from zoo.errors import ZooError

MEMBER = "vecnormalize.pkl"
SETTINGS: dict[str, Any] = {
    **dict.fromkeys(("norm_obs", "norm_reward"), bool),
    **dict.fromkeys(("clip_obs", "clip_reward", "gamma", "epsilon"), float),
}


@dataclass(frozen=True, eq=False)
class Moments:
    mean: np.ndarray
    var: np.ndarray
    count: float


@dataclass(frozen=True, eq=False)
class Statistics:
    """The fields have VecNormalize's names. For Dict observations, `obs_rms` has the keys that are normalised."""

    obs_rms: Moments | dict[str, Moments] | None
    ret_rms: Moments
    norm_obs: bool = True
    norm_reward: bool = True
    clip_obs: float = 10.0
    clip_reward: float = 10.0
    gamma: float = 0.99
    epsilon: float = 1e-8
    observation_space: Space | None = field(default=None, repr=False)  # before any frame stack or transposition
    # What else the file shows of the run that it is from:
    action_space: Space | None = field(default=None, repr=False)
    last_observation: Any = field(default=None, repr=False)  # raw, of each env
    n_envs: int = 1
    training: bool = True

    @property
    def steps(self) -> float:
        """How many steps they have counted. Observations are also counted at each `reset`, which `learn` calls once."""
        return next((moments.count - self.n_envs for moments in self.by_key.values()), self.ret_rms.count)

    def same_as(self, other: "Statistics") -> bool:
        """Whether both normalise observations alike."""
        ours, theirs = self.by_key, other.by_key
        return (self.clip_obs, self.epsilon, ours.keys()) == (other.clip_obs, other.epsilon, theirs.keys()) and all(
            np.array_equal([ours[key].mean, ours[key].var], [theirs[key].mean, theirs[key].var]) for key in ours
        )

    @property
    def settings(self) -> dict[str, Any]:
        """VecNormalize's keyword arguments."""
        keys = {"norm_obs_keys": list(self.obs_rms)} if isinstance(self.obs_rms, dict) else {}
        return {key: getattr(self, key) for key in SETTINGS} | keys

    @property
    def by_key(self) -> dict[str | None, Moments]:
        """The observations' moments, under None when they are not a Dict."""
        if isinstance(self.obs_rms, dict):
            return dict(self.obs_rms.items())
        return {None: self.obs_rms} if self.obs_rms else {}


def read_statistics(path: Path) -> Statistics:
    with reading(path):
        if path.exists() and not path.is_file():
            raise ZooError(f"{path} is not a regular file. Name the file that VecNormalize saved.")
        if path.stat().st_size > MAX_DATA_BYTES:
            raise LimitError(f"it is over the limit of {size_text(MAX_DATA_BYTES)} for statistics")
        return parse_statistics(path.read_bytes(), str(path))


def parse_statistics(raw: bytes, origin: str) -> Statistics:
    refuse_non_pickle(raw[:4096], origin, "the statistics")
    with reading(origin):
        stored = unpickle(raw).value
        state = stored.state if isinstance(stored, Instance) else None
        if not (isinstance(state, dict) and "ret_rms" in state):
            what = (
                f"it asks for {stored.path}, which is not run" if isinstance(stored, Instance) else "it is other data"
            )
            raise ZooError(f"{origin} doesn't hold VecNormalize's statistics: {what}. Replace or remove that file.")
        settings: dict[str, Any] = {key: kind(state[key]) for key, kind in SETTINGS.items() if key in state}
        space, actions = (read_space(state.get(key)) for key in ("observation_space", "action_space"))
        return Statistics(
            _observation_moments(state) if settings.get("norm_obs", True) else None,
            _moments(state["ret_rms"]),
            **settings,
            observation_space=space if isinstance(space, Space) else None,
            action_space=actions if isinstance(actions, Space) else None,
            last_observation=state.get("old_obs"),
            n_envs=max(int(state.get("num_envs", 1)), 1),
            training=bool(state.get("training", True)),
        )


def _observation_moments(state: dict[str, Any]) -> Moments | dict[str, Moments]:
    stored = state["obs_rms"]
    if not isinstance(stored, dict):
        return _moments(stored)
    keys = state.get("norm_obs_keys") or stored  # before 1.4 every key was normalised
    return {str(key): _moments(stored[key]) for key in keys}


def _moments(stored: Instance) -> Moments:
    mean, var = (np.array(stored.state[key], dtype=np.float64) for key in ("mean", "var"))
    if mean.shape != var.shape:
        raise ValueError("its means and variances have different shapes")
    return Moments(mean, var, float(stored.state["count"]))
