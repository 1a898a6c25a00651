"""The env on which a live model is scored. The one that it trains on is never stepped, if it can be made again."""

from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from typing import Any

from gymnasium.wrappers import RecordVideo
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecEnv, VecNormalize

from zoo.checkpoint.formats.statistics import Statistics
from zoo.envs.build.vectorize import build_env
from zoo.envs.from_user import named_spec
from zoo.envs.layers import base_of, find_wrapper, simulators
from zoo.envs.record.check import record_env
from zoo.envs.record.copies import NotCopyable, copy_env
from zoo.envs.record.describe import describe_single
from zoo.envs.spec import HOW_TO_PASS, EnvSpec, with_own_wrappers, without_attributes
from zoo.envs.vec.normalize import statistics_of
from zoo.envs.vec.wrapper_statistics import wrapper_statistics_of
from zoo.errors import ZooError
from zoo.notes import note

_WRITE_FILES = (Monitor, RecordVideo)


def live_env_spec(
    model: BaseAlgorithm, env: Any, env_kwargs: Mapping[str, Any], gym_packages: Sequence[str]
) -> tuple[EnvSpec, Statistics | None, str | None]:
    """`env` or the model's own, with the model's wrappers; a copy of its statistics; and the id of its own env."""
    named = None if env is None else named_spec(env, gym_packages)
    if model.env is None:
        if named is None:
            raise ZooError("This model has no env. Pass one as env=: an id, a class, a function, an env or a VecEnv.")
        spec = replace(named, kwargs={**named.kwargs, **env_kwargs})
        return spec, statistics_in(spec), None

    own = record_env(model.env)
    if named is None or simulators(named.target) & simulators(model.env):
        duplicate = duplicate_env(model.env, own)
        if duplicate is None and named is None:
            raise ZooError(f"Can't make the model's env again. {' '.join(own.gaps)} {HOW_TO_PASS}")
        if duplicate is None:
            note("the model's own env is played, so its open episodes end and its monitor logs the new ones")
            model._last_obs = None  # SB3 then resets the env before it trains on
        named = duplicate or named
    assert named is not None
    inherited = own.kwargs if named.name == own.name and named.described is None else {}
    gaps = named.gaps if named.described else (*named.gaps, *_wrapper_gaps(model.env, own))
    kwargs = without_attributes({**named.kwargs, **inherited}, env_kwargs) | dict(env_kwargs)
    spec = with_own_wrappers(replace(named, kwargs=kwargs, recipe=own.recipe, gaps=gaps))
    spec = replace(spec, wrapper_statistics=wrapper_statistics_of(model.env))
    vec_normalize = model.get_vec_normalize_env()
    return spec, statistics_of(vec_normalize) if vec_normalize else statistics_in(spec), own.id


def statistics_in(spec: EnvSpec) -> Statistics | None:
    """Those of a VecNormalize in an env that the user passed."""
    if spec.target is None or isinstance(spec.target, type) or (spec.described and not spec.recipe.get("normalize")):
        return None
    with closing(build_env(spec)) as venv:
        vec_normalize = find_wrapper(venv, VecNormalize)
        return statistics_of(vec_normalize) if vec_normalize else None


def _wrapper_gaps(venv: VecEnv, own: EnvSpec) -> list[str]:
    """Those that remain when the user names the env itself."""
    of_simulator = [
        gap for env in getattr(base_of(venv), "envs", ())[:1] for gap in describe_single(env.unwrapped).gaps
    ]
    return [gap for gap in own.gaps if gap not in of_simulator]


def duplicate_env(venv: VecEnv, own: EnvSpec) -> EnvSpec | None:
    """Another env like those in `venv`: made from its description, or else a copy where that is safe."""
    envs = getattr(base_of(venv), "envs", None)
    if not own.gaps:
        return (
            replace(own, target=type(envs[0].unwrapped)) if envs and ":" in own.id else named_spec(own.id, own.packages)
        )
    with suppress(ZooError, NotCopyable):
        if envs:
            duplicate = named_spec(partial(copy_env, envs[0], _WRITE_FILES))
            for gap in (gap for gap in own.gaps if gap not in duplicate.gaps):
                note(f"the env is made again, and may differ. {gap}")
            return replace(duplicate, gaps=own.gaps)
    return None
