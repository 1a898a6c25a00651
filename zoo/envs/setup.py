"""What it takes to build an agent's env again, and how much of that a checkpoint may decide.

An env that is named in text costs no import of torch or SB3, so a mistake is refused at once.
"""

import inspect
import sys
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import Any

import gymnasium as gym
import numpy as np

from zoo.checkpoint.formats.spaces import Space
from zoo.checkpoint.manifest import Manifest
from zoo.checkpoint.read import Checkpoint
from zoo.envs.ids import (
    env_creator,
    import_packages,
    is_well_known,
    module_of,
    register,
    resolve_env_id,
    resolve_in_module,
)
from zoo.errors import ZooError
from zoo.notes import note
from zoo.recipes.env_settings import check_recorded, class_name, env_import, env_trust_names
from zoo.recipes.known_envs import PROVIDERS, SPACES, matching_envs, provider_of
from zoo.recipes.names import trust_flags
from zoo.recipes.parse import ENV_KEYS, names_in
from zoo.recipes.trust import NO_TRUST, Trust
from zoo.recipes.values import Name, Recipe, merge_recipes, name_of

FLATTEN = Name("gymnasium.wrappers.FlattenObservation")
HOW_TO_PASS = "Pass a function that makes it: env=make_env in Python, or --env your_module:make_env."
_IMPORTS_ITS_ARGUMENT = ("gymv21environment", "gymv26environment")

Wrappers = list[tuple[Name, dict[str, Any]]]


@dataclass(frozen=True)
class EnvSetup:
    id: str  # what is recorded: a registered id, or `module:Class`
    kwargs: dict[str, Any] = field(default_factory=dict)
    packages: tuple[str, ...] = ()  # only modules that the user named or trusts
    recipe: Recipe = field(default_factory=dict)  # its wrappers, frame stack and normalisation apply
    trust: Trust = NO_TRUST
    gaps: tuple[str, ...] = ()  # sentences that say what the other fields miss of a live env
    target: Any = field(default=None, compare=False, repr=False)  # a class, factory, env or VecEnv to build from
    described: "EnvSetup | None" = field(default=None, compare=False, repr=False)  # what `target` has built in

    @property
    def name(self) -> str:
        """The id without its module. It may hold a `/`, as `ALE/Pong-v5` does."""
        return self.id.rpartition(":")[2]

    @property
    def creator(self) -> Any:
        """The class or function that makes the env."""
        if ":" not in self.id and (self.target is None or self.id in gym.registry):
            return env_creator(self.id)
        return self.target if callable(self.target) else type(getattr(self.target, "unwrapped", None))

    @property
    def max_episode_steps(self) -> int | None:
        wrappers = self.recipe.get("env_wrapper") or ()
        limits = [arguments.get("max_episode_steps") for name, arguments in wrappers if class_name(name) == "TimeLimit"]
        if self.kwargs.get("max_episode_steps") is not None:
            limits.append(self.kwargs["max_episode_steps"])
        elif ":" not in self.id:
            register(self.id)
            limits.append(gym.registry[self.id].max_episode_steps if self.id in gym.registry else None)
        elif inspect.isfunction(self.target) and self.described is None:  # a factory may add a limit of its own
            from zoo.envs.describe import describe_product

            limits.append(replace(describe_product(self), target=None).max_episode_steps)
        return min((limit for limit in limits if isinstance(limit, int) and limit > 0), default=None)


def named_setup(env: Any, gym_packages: Sequence[str] = ()) -> EnvSetup:
    """The env that the user named or passed: an id, `module:Name`, a class, a factory, an env or a vector env."""
    packages = tuple(dict.fromkeys([gym_packages] if isinstance(gym_packages, str) else gym_packages))
    import_packages(packages)
    if isinstance(env, str):
        module, _, name = (part.strip() for part in env.rpartition(":"))
        if not module:
            return EnvSetup(resolve_env_id(name), packages=packages)
        found = resolve_in_module(module, name)
        if isinstance(found, str):
            return EnvSetup(found, packages=tuple(dict.fromkeys([*packages, module])))
        return EnvSetup(f"{module}:{name}", packages=packages, target=found)
    if _is_importable(env):
        return EnvSetup(id_of(env), packages=packages, target=env)
    from zoo.envs.describe import describe_object

    setup = describe_object(env)
    return replace(setup, packages=tuple(dict.fromkeys([*packages, *setup.packages])))


def _is_importable(env: Any) -> bool:
    """Whether its name is the best record of it. A script's function is better recorded by what it makes."""
    if isinstance(env, type):
        return issubclass(env, gym.Env)
    if not inspect.isfunction(env) or env.__module__ == "__main__":
        return False
    return name_of(env).path == f"{env.__module__}.{env.__name__}"


def id_of(creator: Any) -> str:
    """`module:Name`. What no module holds is named as a script's is."""
    path, module = name_of(creator).path, module_of(creator)
    if path.startswith(f"{module}."):
        return f"{module}:{path.removeprefix(f'{module}.')}"
    return f"__main__:{path.rpartition('.')[2]}"


def missing_wrappers(wanted: Wrappers | None, present: Wrappers | None) -> Wrappers:
    """Those of `wanted` that have no wrapper of their class in `present`."""
    unmatched, missing = [class_name(name) for name, _ in present or ()], []
    for name, arguments in wanted or ():
        if class_name(name) in unmatched:
            unmatched.remove(class_name(name))
        else:
            missing.append((name, arguments))
    return missing


def with_own_wrappers(setup: EnvSetup) -> EnvSetup:
    """`setup` with what its target has built in added to the recipe, so that the record alone rebuilds the env."""
    if setup.described is None:
        return setup
    own = setup.described.recipe
    recipe = {**setup.recipe, **own}
    for key in own.keys() & {"env_wrapper", "vec_env_wrapper"}:
        recipe[key] = [*own[key], *missing_wrappers(setup.recipe.get(key), own[key])]
    return replace(setup, recipe=recipe, trust=setup.trust.plus(names_in(own)))


def setup_for(
    checkpoint: Checkpoint,
    *,
    env: Any = None,
    env_kwargs: Mapping[str, Any] | None = None,
    gym_packages: Sequence[str] = (),
    overrides: Recipe | None = None,
) -> EnvSetup:
    """The env that `checkpoint` was trained on, with the user's changes. Training passes its recipe `overrides`."""
    manifest = checkpoint.manifest
    if manifest is None:
        raise ZooError(f"Can't tell which algorithm wrote {checkpoint.path}. `zoo inspect` shows what it holds.")
    if not isinstance(env_kwargs, Mapping | None):
        raise ZooError(f"env_kwargs takes a dict, such as {{'size': 5}}, not {env_kwargs!r}.")
    env = None if isinstance(env, str) and not env else env
    if manifest.env_gaps and env is None and not env_kwargs:
        raise ZooError(f"{checkpoint.path} doesn't record all of its env. {' '.join(manifest.env_gaps)} {HOW_TO_PASS}")
    named = _source_env(checkpoint, manifest, env, gym_packages)

    recipe = {key: value for key, value in manifest.recipe.items() if key in ENV_KEYS}
    kwargs = {**(recipe.pop("env_kwargs", None) or {}), **manifest.env_kwargs}
    same_name = named.name == EnvSetup(manifest.env_id or "").name
    if named.described or (named.target is not None and not same_name):
        kwargs = {}  # they were for another constructor
    kwargs = {key: value for key, value in kwargs.items() if isinstance((env_kwargs or {}).get(key, {}), dict)}
    if kwargs.get("render_mode") not in (None, "rgb_array"):
        note(f"dropped the recorded env argument render_mode: {kwargs.pop('render_mode')}")
    # Code that the user vouches for gets its own arguments, as a trusted wrapper does.
    vouched = kwargs and (named.packages or named.target is not None) and not is_well_known(named.creator)
    stored = {"n_envs": checkpoint.data.get("n_envs"), **manifest.recipe}
    unused = ["n_envs"] if overrides is None else list(overrides)
    stored = {key: value for key, value in stored.items() if key not in unused}
    check_recorded(str(checkpoint.path), named.id, {} if vouched else kwargs, stored, checkpoint.trust)

    gaps = named.gaps
    if manifest.env_gaps and (named.target is None or isinstance(named.target, type)):
        note(f"check that {named.id} is the env that the agent was trained on. {' '.join(manifest.env_gaps)}")
        gaps = () if env_kwargs and not recipe.get("env_wrapper") else manifest.env_gaps
    kwargs = merge_recipes({**named.kwargs, **kwargs}, dict(env_kwargs or {}))
    setup = with_own_wrappers(replace(named, kwargs=kwargs, recipe=recipe, trust=checkpoint.trust, gaps=gaps))
    return setup if setup.target is not None else _with_unrecorded(setup, checkpoint, manifest)


def _source_env(checkpoint: Checkpoint, manifest: Manifest, env: Any, gym_packages: Sequence[str]) -> EnvSetup:
    """The user's `env`, or else the recorded one, with those of the recorded packages that are trusted."""
    module, _, name = (part.strip() for part in (manifest.env_id or "").rpartition(":"))
    if env is None and not name:
        raise ZooError(f"{checkpoint.path} doesn't record its env. {ask_for_env(checkpoint)}")
    if env is None and name.lower().startswith(_IMPORTS_ITS_ARGUMENT):
        raise ZooError(f"{name} imports whatever its arguments name. Pass the env itself with --env.")
    allowed = {*gym_packages, *checkpoint.trust.names, *([module] if manifest.env_id in checkpoint.trust.names else [])}
    needed = env_import(manifest.env_id)
    kwargs = {**(manifest.recipe.get("env_kwargs") or {}), **manifest.env_kwargs}
    allowed -= set(env_trust_names(None, kwargs, (), manifest.recipe))  # `--trust n_envs` is for no module of that name
    if env is None and needed and needed != module:
        packages = dict.fromkeys([*gym_packages, *(package for package in manifest.gym_packages if package in allowed)])
        return _recorded_class(checkpoint.trust.plus(gym_packages), module, name, tuple(packages))

    recorded = [package for package in dict.fromkeys([*manifest.gym_packages, module * (needed == module)]) if package]
    untrusted = [package for package in recorded if package not in {*allowed, *(p.module for p in PROVIDERS)}]
    flags = trust_flags(untrusted)
    if env is None and module in untrusted:
        raise ZooError(f"The source's env id {manifest.env_id} imports {module}. If you trust that, pass {flags}.")
    trusted = [package for package in recorded if package in allowed and isinstance(env, str | None)]
    try:
        import_packages(trusted, checkpoint.trust)
        named = named_setup(name if env is None else env, [*gym_packages, *trusted])
    except ZooError as error:
        if untrusted and isinstance(env, str | None):
            raise ZooError(
                f"{error} The source asks for {', '.join(untrusted)}: if you trust it, pass {flags}."
            ) from None
        if env is not None or provider_of(name):
            raise
        raise ZooError(f"{error} {ask_for_env(checkpoint)}") from None
    if untrusted and env is None:
        note(f"{', '.join(untrusted)}, named by the source, was not imported; {flags} would allow it")
    return named


def _recorded_class(trust: Trust, module: str, name: str, packages: tuple[str, ...]) -> EnvSetup:
    """A recorded `module:Name`. Trust in the module covers its envs, but not every function in it."""
    path = f"{module}.{name}"
    names = [trusted.replace(":", ".") for trusted in trust.names]
    homes = [trusted.removesuffix(f".{name}") for trusted in names if trusted.endswith(f".{name}")]
    source = module if module in (*homes, *names) else None
    if module == "__main__" and not (source and hasattr(sys.modules[module], name)):
        source = next((home for home in homes if home != module), None)  # a module may stand in for the script
        if source is None:
            raise ZooError(
                f"The source's env, {name}, was defined in the script that trained it. Pass it as env= in Python, or "
                f"put it in a module and pass {trust_flags([path])}."
            )
    if source is None:
        raise ZooError(
            f"The source's env is {module}:{name}, and nothing stored in it is run. If you have and trust that code, "
            f"pass {trust_flags([path])}."
        )
    import_packages([*packages, source], trust)
    found = resolve_in_module(source, name, prefer_registered=False)
    if isinstance(found, str):
        return EnvSetup(found, packages=tuple(dict.fromkeys([*packages, source])))
    is_env_class = isinstance(found, type) and issubclass(found, gym.Env)
    if not is_env_class and source not in homes:
        raise ZooError(f"The source's env is made by calling {path}. If you trust that, pass {trust_flags([path])}.")
    return EnvSetup(f"{module}:{name}", packages=packages, target=found)


def _with_unrecorded(setup: EnvSetup, checkpoint: Checkpoint, manifest: Manifest) -> EnvSetup:
    """Add what an old or a bare zip doesn't record, but its spaces show."""
    recipe, recorded = setup.recipe, (manifest.env_id or "").rpartition(":")[2]
    had_forces = recorded.startswith("Ant-") and str(checkpoint.observation_space) == "Box(111,)"
    if setup.id == "Ant-v4" != recorded and had_forces:
        note(f"Ant-v4 gets use_contact_forces to match {recorded}; the forces may differ, and the score with them")
        return replace(setup, kwargs={"use_contact_forces": True, **setup.kwargs})
    if setup.id.startswith("Blackjack") and not recipe.get("env_wrapper"):
        return replace(setup, recipe=recipe | {"env_wrapper": [(FLATTEN, {})]})  # as zoo 0.1 did, with no record
    is_bare = recipe.keys() <= {"normalize"} and "n_timesteps" not in manifest.recipe
    if is_bare and (frames := _frames_in_statistics(checkpoint, setup)) > 1:
        note(f"the agent and its statistics take {frames} of {setup.id}'s observations, so they are stacked first")
        return replace(setup, recipe=recipe | {"frame_stack": frames, "stack_before_normalize": True})
    return setup


def _frames_in_statistics(checkpoint: Checkpoint, setup: EnvSetup) -> int:
    """How many frames were stacked before normalising, which a bare zip shows only against its env."""
    space, statistics = checkpoint.observation_space, checkpoint.statistics
    if statistics is None or not isinstance(space, Space) or str(space) == SPACES.get(setup.id, [None])[0]:
        return 1
    from zoo.envs.make import bare_env

    with closing(bare_env(setup)) as env:
        own = env.observation_space
    parts = [(space.spaces.get(key), own[key]) for key in own] if isinstance(own, gym.spaces.Dict) else [(space, own)]
    counts = set()
    for ours, theirs in parts:
        if ours is None or not (ours.shape and isinstance(theirs, gym.spaces.Box) and theirs.shape):
            return 1
        count = ours.shape[-1] // theirs.shape[-1]
        stacked = np.repeat(theirs.low, count, axis=-1)
        counts.add(count if stacked.shape == ours.shape and np.allclose(stacked, ours.low) else 1)
    return counts.pop() if len(counts) == 1 else 1


def envs_that_fit(checkpoint: Checkpoint, *, installed: bool = True) -> list[str]:
    return matching_envs(str(checkpoint.observation_space), str(checkpoint.action_space), installed=installed)


def ask_for_env(checkpoint: Checkpoint) -> str:
    matches = envs_that_fit(checkpoint) or envs_that_fit(checkpoint, installed=False)
    if not matches:
        return "Pass --env; no well-known env has its spaces."
    return f"Its spaces match {', '.join(matches)}. Pass the right one, such as --env {matches[0]}."


def missing_statistics(checkpoint: Checkpoint) -> str:
    return (
        f"{checkpoint.path} was trained with VecNormalize, but its statistics are missing. "
        "Put the run's vecnormalize.pkl beside it, or name the file with --statistics FILE"
    )
