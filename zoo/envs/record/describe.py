"""From a live env to the record that builds it again. What can't be recorded is said, never guessed."""

import pickle
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from types import MethodType
from typing import Any

import gymnasium as gym
from stable_baselines3.common import atari_wrappers as atari
from stable_baselines3.common import vec_env as vec
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecEnv

from zoo.envs.families.atari import take_wrapper_arguments
from zoo.envs.ids import id_of, is_well_known, module_of
from zoo.envs.layers import env_layers, on_each_env, on_each_vector_env, vec_layers
from zoo.envs.record.arguments import adds_wrappers, constructor_arguments, recipe_value, recorded_name
from zoo.envs.spec import EnvSpec, Wrappers
from zoo.envs.vec.gym_vector import GymVecEnv
from zoo.notes import note
from zoo.patching import unpatched_vars
from zoo.recipes.env_settings import UNKNOWN
from zoo.recipes.values import Recipe

_CHECKERS = (gym.wrappers.PassiveEnvChecker, gym.wrappers.OrderEnforcing)
# These change nothing that the agent sees.
_PASSIVE_WRAPPERS = (
    *_CHECKERS,
    Monitor,
    gym.wrappers.RecordEpisodeStatistics,
    gym.wrappers.RecordVideo,
    gym.wrappers.HumanRendering,
    gym.wrappers.RenderCollection,
    vec.VecMonitor,
    vec.VecCheckNan,
    vec.VecVideoRecorder,
)
_FOR_ONE_ENV: dict[type, type] = {
    gym.wrappers.vector.NormalizeObservation: gym.wrappers.NormalizeObservation,
    gym.wrappers.vector.NormalizeReward: gym.wrappers.NormalizeReward,
}
_CLOSED = "The env's worker processes had been closed"
_NORMALIZE_SETTINGS = ("norm_obs", "norm_reward", "clip_obs", "clip_reward", "gamma", "epsilon", "norm_obs_keys")


def describe_single(env: gym.Env) -> EnvSpec:
    """Read a live Gymnasium env."""
    unwrapped, registration = env.unwrapped, env.unwrapped.spec
    made_by_gym, added = split_layers(env)
    wrappers, gaps = _describe_wrappers(added)
    replaced = [
        f"{type(layer).__name__}.{name}"
        for layer in env_layers(env)
        for name in ("reset", "step")
        if name in unpatched_vars(layer)
        and unpatched_vars(layer)[name] != MethodType(getattr(type(layer), name), layer)
    ]
    gaps += [f"These methods were replaced, which can't be recorded: {', '.join(replaced)}."] if replaced else []
    recipe: Recipe = {"env_wrapper": wrappers} if wrappers else {}
    keywords = [key for layer in env_layers(env) if isinstance(layer, Monitor) for key in layer.info_keywords]
    if keywords:
        recipe["monitor_kwargs"] = {"info_keywords": keywords}
    if registration is None or registration.id not in gym.registry:
        spec = _describe_class(unwrapped)
    else:
        limits = [layer._max_episode_steps for layer in made_by_gym if isinstance(layer, gym.wrappers.TimeLimit)]
        draws = any(isinstance(layer, gym.wrappers.AddRenderObservation) for layer in added)
        spec = _describe_registration(registration, ignored=() if draws else ("render_mode",))
        usual = gym.registry[registration.id].max_episode_steps
        if (limits[-1] if limits else None) != usual and (usual or isinstance(made_by_gym[-1], gym.wrappers.TimeLimit)):
            spec.kwargs["max_episode_steps"] = limits[-1] if limits else -1
    return replace(spec, recipe=recipe, gaps=(*spec.gaps, *gaps))


def describe_env(venv: VecEnv, describe: Callable[[gym.Env], EnvSpec] = describe_single) -> EnvSpec:
    """Read a live VecEnv, without stepping or resetting it. The result builds another like it, but for its `gaps`."""
    base, *wrappers = reversed(vec_layers(venv))
    first, *others = on_each_env(base, describe) or _describe_vectorised(base, describe)
    gaps = list(first.gaps)
    if any(other != first for other in others):
        gaps.append("The envs differ from each other, and only the first is recorded.")
    drawn = {
        path: value
        for path, value in first.drawn.items()
        if all(pickle.dumps(other.drawn.get(path)) == pickle.dumps(value) for other in others)
    }
    return replace(first, recipe=first.recipe | _vec_recipe(wrappers, gaps), gaps=tuple(gaps), drawn=drawn)


def split_layers(env: gym.Env) -> tuple[list[Any], list[Any]]:
    """The layers that the env's id or class gives, and the wrappers that were added to those."""
    layers, registration = env_layers(env), env.unwrapped.spec
    count = 1
    if registration is not None and registration.id in gym.registry:
        count = max((rank + 1 for rank, layer in enumerate(layers) if isinstance(layer, _CHECKERS)), default=1)
        count += any(isinstance(layer, gym.wrappers.TimeLimit) for layer in layers[count : count + 1])
        for wrapper in gym.registry[registration.id].additional_wrappers:
            count += any(type(layer).__name__ == wrapper.name for layer in layers[count : count + 1])
    return layers[:count], layers[count:]


def _describe_class(env: object) -> EnvSpec:
    kind = type(env)
    arguments = constructor_arguments(env, wrapper=False)
    return EnvSpec(id_of(kind), _known(arguments), gaps=tuple(_gaps(kind.__name__, arguments)), target=kind)


def _describe_registration(registration: gym.envs.registration.EnvSpec, ignored: tuple[str, ...]) -> EnvSpec:
    registered = gym.registry[registration.id]
    usual = {"max_episode_steps": registered.max_episode_steps, **registered.kwargs}  # `gym.make_vec` passes that on
    given = {key: value for key, value in registration.kwargs.items() if key not in ignored}
    # Compared as text, since a registered argument may be an array or an object, and the spec holds a copy of it.
    changed = {key: value for key, value in given.items() if key not in usual or _text(value) != _text(usual[key])}
    arguments = {key: recipe_value(value) for key, value in changed.items()}
    module = module_of(registration.entry_point)
    packages = () if is_well_known(registration.entry_point) or module in ("", "__main__", "functools") else (module,)
    return EnvSpec(registration.id, _known(arguments), packages, gaps=tuple(_gaps(registration.id, arguments)))


def _text(value: object) -> str:
    return type(value).__name__ if type(value).__repr__ is object.__repr__ else repr(value)


def _describe_vectorised(base: VecEnv, describe: Callable[[gym.Env], EnvSpec]) -> list[EnvSpec]:
    """A VecEnv that holds no Gymnasium envs of its own: an adapter, or a simulator of many envs at once."""
    unwrapped, gaps = base.vector_env if isinstance(base, GymVecEnv) else base, []
    outer: Wrappers = []
    while isinstance(unwrapped, gym.vector.VectorWrapper):
        if single := _FOR_ONE_ENV.get(type(unwrapped)):
            outer.insert(0, (recorded_name(single), constructor_arguments(unwrapped, wrapper=True)))
        elif not isinstance(unwrapped, gym.wrappers.vector.RecordEpisodeStatistics):
            gaps.append(f"The vector wrapper {type(unwrapped).__name__} can't be recorded.")
        unwrapped = unwrapped.env
    registration = getattr(unwrapped, "spec", None)
    if isinstance(unwrapped, gym.vector.AsyncVectorEnv) and unwrapped.closed:
        with closing(unwrapped.env_fns[0]()) as env:
            specs = [describe(env)]
            if any(isinstance(layer, gym.wrappers.NormalizeObservation) for layer in env_layers(env)):
                gaps.append(f"{_CLOSED}, and NormalizeObservation's statistics ended with them.")
                note(gaps[-1])  # naming the env doesn't bring them back
    elif isinstance(unwrapped, vec.SubprocVecEnv):  # an open one has described its envs
        specs = [EnvSpec(id_of(type(unwrapped)))]
        gaps.append(f"{_CLOSED}, so their envs could not be recorded.")
        note(gaps[-1])
    elif isinstance(unwrapped, gym.vector.SyncVectorEnv | gym.vector.AsyncVectorEnv):
        specs = on_each_vector_env(unwrapped, describe)
    elif isinstance(registration, gym.envs.registration.EnvSpec) and registration.id in gym.registry:
        specs = [
            _describe_registration(registration, ("render_mode", "num_envs", "vectorization_mode", "vector_kwargs"))
        ]
    else:
        specs = [_describe_class(unwrapped)]
    if outer:
        wrappers = [{"env_wrapper": [*spec.recipe.get("env_wrapper", ()), *outer]} for spec in specs]
        specs = [replace(spec, recipe=spec.recipe | added) for spec, added in zip(specs, wrappers, strict=True)]
    return [replace(spec, gaps=(*spec.gaps, *gaps)) for spec in specs]


def _describe_wrappers(layers: list[Any]) -> tuple[Wrappers, list[str]]:
    wrappers: Wrappers = []
    gaps: list[str] = []
    layers = [layer for layer in layers if not is_passive(layer)]
    while layers:
        layer = layers.pop()
        kind = type(layer)
        if kind is atari.AtariWrapper:
            arguments = take_wrapper_arguments(layers)
        else:
            arguments = constructor_arguments(layer, wrapper=True)
        gaps += _gaps(f"the wrapper {kind.__name__}", arguments)
        if adds_wrappers(layer):
            gaps.append(f"The wrapper {kind.__name__} adds wrappers of its own, which can't be told from the others.")
        wrappers.insert(0, (recorded_name(kind), arguments))
    return wrappers, gaps


def is_passive(layer: gym.Env | VecEnv) -> bool:
    return type(layer) in _PASSIVE_WRAPPERS or getattr(type(layer), "added_by_zoo", False)


def _vec_recipe(wrappers: list[Any], gaps: list[str]) -> Recipe:
    """A recipe puts its vec wrappers first, then normalisation and the frame stack in either order."""
    recipe: Recipe = {}
    wrappers = [wrapper for wrapper in wrappers if not is_passive(wrapper)]
    if wrappers and type(wrappers[-1]) is vec.VecTransposeImage and not wrappers[-1].skip:
        wrappers.pop()  # SB3 adds it where it is needed
    for rank, wrapper in enumerate(wrappers):
        last = all(isinstance(later, vec.VecNormalize) for later in wrappers[rank + 1 :])
        if isinstance(wrapper, vec.VecNormalize) and "normalize" not in recipe:
            settings = {key: recipe_value(getattr(wrapper, key)) for key in _NORMALIZE_SETTINGS}
            recipe["normalize"] = {key: value for key, value in settings.items() if value is not None}
            recipe |= {"stack_before_normalize": True} if "frame_stack" in recipe else {}
            if type(wrapper) is not vec.VecNormalize:
                gaps.append(f"{type(wrapper).__name__} is recorded as a plain VecNormalize.")
            continue
        if type(wrapper) is vec.VecFrameStack:
            arguments = _stack_arguments(wrapper)
            if last and "channels_order" not in arguments:
                recipe["frame_stack"] = arguments["n_stack"]
                continue
            described: Wrappers = [(recorded_name(type(wrapper)), arguments)]
        else:
            described, unknown = _describe_wrappers([wrapper])
            gaps += unknown
        recipe.setdefault("vec_env_wrapper", []).extend(described)
        if "normalize" in recipe:
            gaps.append(f"{type(wrapper).__name__} comes after VecNormalize, and a recipe can only put it before.")
    return recipe


def _stack_arguments(stack: vec.VecFrameStack) -> dict[str, Any]:
    whole: Any = stack.stacked_obs
    parts = getattr(whole, "sub_stacked_observations", {None: whole})
    if all(part.channels_first == part.compute_stacking(1, part.observation_space)[0] for part in parts.values()):
        return {"n_stack": whole.n_stack}
    orders = {key: "first" if part.channels_first else "last" for key, part in parts.items()}
    return {"n_stack": whole.n_stack, "channels_order": orders.get(None, orders)}


def _known(arguments: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in arguments.items() if value != UNKNOWN}


def _gaps(what: str, arguments: dict[str, Any]) -> list[str]:
    unknown = [key for key, value in arguments.items() if value == UNKNOWN]
    return [f"These arguments of {what} could not be recorded: {', '.join(unknown)}."] if unknown else []
