"""The env on which a live model is scored. The one that it trains on is never stepped, if it can be made again."""

from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from typing import Any

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecEnv, VecNormalize

from zoo.checkpoint.formats.statistics import Statistics
from zoo.envs.borrowed import with_copies
from zoo.envs.build import build_env
from zoo.envs.describe import describe_env, describe_single
from zoo.envs.layers import simulators
from zoo.envs.setup import HOW_TO_PASS, EnvSetup, named_setup, with_own_wrappers
from zoo.envs.statistics import statistics_of
from zoo.envs.vector import layer
from zoo.errors import ZooError
from zoo.notes import note


def live_setup(
    model: BaseAlgorithm, env: Any, env_kwargs: Mapping[str, Any], gym_packages: Sequence[str]
) -> tuple[EnvSetup, Statistics | None, str | None]:
    """`env` or the model's own, with the model's wrappers; a copy of its statistics; and the id of its own env."""
    named = None if env is None else named_setup(env, gym_packages)
    if model.env is None:
        if named is None:
            raise ZooError("This model has no env. Pass one as env=: an id, a class, a function, an env or a VecEnv.")
        setup = replace(named, kwargs={**named.kwargs, **env_kwargs})
        return setup, statistics_in(setup), None

    own = describe_env(model.env)
    if named is None or simulators(named.target) & simulators(model.env):
        twin = _twin(model.env, own)
        if twin is None and named is None:
            raise ZooError(f"Can't make the model's env again. {' '.join(own.gaps)} {HOW_TO_PASS}")
        if twin is None:
            note("the model's own env is played, so its open episodes end and its monitor logs the new ones")
            model._last_obs = None  # SB3 then resets the env before it trains on
        named = twin or named
    assert named is not None
    inherited = own.kwargs if named.name == own.name and named.described is None else {}
    gaps = named.gaps if named.described else (*named.gaps, *_wrapper_gaps(model.env, own))
    kwargs = {**named.kwargs, **inherited, **env_kwargs}
    setup = with_own_wrappers(replace(named, kwargs=kwargs, recipe=own.recipe, gaps=gaps))
    vec_normalize = model.get_vec_normalize_env()
    return setup, statistics_of(vec_normalize) if vec_normalize else statistics_in(setup), own.id


def statistics_in(setup: EnvSetup) -> Statistics | None:
    """Those of a VecNormalize in an env that the user passed."""
    if (
        setup.target is None
        or isinstance(setup.target, type)
        or (setup.described and not setup.recipe.get("normalize"))
    ):
        return None
    with closing(build_env(setup)) as venv:
        vec_normalize = layer(venv, VecNormalize)
        return statistics_of(vec_normalize) if vec_normalize else None


def _wrapper_gaps(venv: VecEnv, own: EnvSetup) -> list[str]:
    """Those that remain when the user names the env itself."""
    bare = [gap for env in getattr(venv.unwrapped, "envs", ())[:1] for gap in describe_single(env.unwrapped).gaps]
    return [gap for gap in own.gaps if gap not in bare]


def _twin(venv: VecEnv, own: EnvSetup) -> EnvSetup | None:
    """Another env like those in `venv`: made from its description, or else a copy where that is safe."""
    envs = getattr(venv.unwrapped, "envs", None)
    if not own.gaps:
        return (
            replace(own, target=type(envs[0].unwrapped))
            if envs and ":" in own.id
            else named_setup(own.id, own.packages)
        )
    with suppress(ZooError):
        if envs:
            twin = named_setup(with_copies(envs[0], 2)[1])
            for gap in (gap for gap in own.gaps if gap not in twin.gaps):
                note(f"the env is made again, and may differ. {gap}")
            return replace(twin, gaps=own.gaps)
    return None
