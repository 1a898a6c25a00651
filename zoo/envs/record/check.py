"""Checking a record against the live env, by making a second env from it and comparing the two.

The second is never reset or stepped, and is made once for each record.
"""

import copy
import io
import random
import socket
import subprocess
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from dataclasses import replace
from functools import cached_property, lru_cache
from multiprocessing.process import BaseProcess
from operator import setitem
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium.envs.classic_control.cartpole import CartPoleVectorEnv
from stable_baselines3.common.vec_env import VecEnv

from zoo.cores import safe_children
from zoo.envs.families.table import families_of
from zoo.envs.ids import is_well_known
from zoo.envs.layers import base_of, env_layers
from zoo.envs.record.attributes import as_data, differences, held_objects, is_known, parts_of
from zoo.envs.record.describe import describe_env, describe_single, is_passive
from zoo.envs.record.usage import Usage, usage_of
from zoo.envs.spec import EnvSpec
from zoo.envs.vec.gym_vector import GymVecEnv, as_vec_env
from zoo.notes import note
from zoo.recipes.env_settings import ATTRIBUTES, env_trust_names
from zoo.recipes.trust import NO_TRUST

_RESOURCES = (io.IOBase, socket.socket, subprocess.Popen, threading.Thread, BaseProcess)
_MAX_TEXT = 8_000  # of all attributes together, which may be stored as one expression


def record_env(venv: VecEnv) -> EnvSpec:
    """What builds `venv` again, with the attributes that were set on it. Any other difference is among the `gaps`."""
    spec, base = describe_env(venv, _checked), base_of(venv)
    if isinstance(base, GymVecEnv) and type(env := base.vector_env.unwrapped) is CartPoleVectorEnv and env.spec:
        return _with_cart_pole_attributes(spec, env)
    return _with_attributes(spec, spec.drawn)


def _with_cart_pole_attributes(spec: EnvSpec, env: CartPoleVectorEnv) -> EnvSpec:
    """`gym.make_vec` gives CartPole a simulator of its own, whose settings have the names of the single env's."""
    single = gym.make(spec.id, **spec.kwargs)
    usual = {name: value for name, value in parts_of(single.unwrapped).items() if isinstance(value, float | str)}
    changed = {name: vars(env)[name] for name in usual if name in vars(env) and np.any(vars(env)[name] != usual[name])}
    if single.spec and env.max_episode_steps != single.spec.max_episode_steps:
        spec = replace(spec, kwargs={**spec.kwargs, "max_episode_steps": env.max_episode_steps})
    return _with_attributes(spec, changed)


def record_any(env: gym.Env | VecEnv | gym.vector.VectorEnv) -> EnvSpec:
    if not isinstance(env, gym.Env):
        return record_env(as_vec_env(env))
    spec = _checked(env)
    return _with_attributes(spec, spec.drawn)


def _checked(env: gym.Env) -> EnvSpec:
    spec = describe_single(env)
    if spec.gaps and describe_single(env.unwrapped).gaps:
        return spec
    layers = _active_layers(env)
    wrappers = [] if spec.gaps else spec.recipe.get("env_wrapper", [])
    classes = tuple(map(type, layers))
    cached = _fresh_envs(classes, repr((spec.id, spec.kwargs, wrappers, id(gym.registry.get(spec.id)))))
    argument = next((family.settings for family in families_of(env) if family.settings), None)
    try:
        if not cached:
            cached.append(_Fresh(replace(spec, recipe={"env_wrapper": wrappers}), layers))
        fresh = cached[0]
        if not fresh.layers:
            return spec
        found = {} if argument else _differences(layers, fresh.layers, fresh.usage)
        varying = fresh.varying if found else ()
    except Exception as error:  # whatever the env's own code raises
        gap = f"Checking the record against a second {spec.name} failed with {type(error).__name__}."
        return replace(spec, gaps=(*spec.gaps, gap))
    if argument:
        return _with_settings(spec, argument, vars(layers[0])[argument], vars(fresh.layers[0])[argument])
    drawn = {path: value for path, value in found.items() if path in varying and _is_part_of_task(path, value)}
    spec = _with_attributes(spec, {path: value for path, value in found.items() if path not in varying})
    return replace(spec, drawn=drawn)


def _active_layers(env: gym.Env) -> list[Any]:
    """A time limit is read from the live env as it is, so it needs no check."""
    return [layer for layer in env_layers(env) if not is_passive(layer) and type(layer) is not gym.wrappers.TimeLimit]


def _differences(live: list[Any], fresh: list[Any], usage: Usage) -> dict[str, Any]:
    found = differences(live[0], fresh[0], usage)
    for layer, other in zip(live[1:], fresh[1:], strict=False):
        is_stock = type(layer).__module__.startswith(("gymnasium.", "stable_baselines3."))  # its arrays are buffers
        for path, value in differences(layer, other, usage).items() if type(layer) is type(other) else ():
            if not (is_stock and isinstance(value, np.ndarray | dict)):
                found[f"{type(layer).__name__}:{path}"] = value
    return found


def _is_part_of_task(path: str, value: Any) -> bool:
    """Of what comes out differently in each new env, a random maze is. A handle, a folder or a timestamp is not."""
    if isinstance(value, np.ndarray):
        return True
    data = as_data(value)
    is_plain = path.isidentifier() and not isinstance(data, str)
    return is_plain and not env_trust_names(None, {path: data}, (), {})


def _with_attributes(spec: EnvSpec, found: dict[str, Any]) -> EnvSpec:
    kept: dict[str, Any] = dict(spec.kwargs.get(ATTRIBUTES, {}))
    for path, value in found.items():
        if is_known(data := as_data(value)) and len(repr({**kept, path: data})) < _MAX_TEXT:
            kept[path] = data
    lost = ", ".join(path for path in found if path not in kept)
    gaps = [f"These attributes of {spec.name} differ from a new one's, and could not be recorded: {lost}."] * bool(lost)
    return replace(spec, kwargs=spec.kwargs | ({ATTRIBUTES: kept} if kept else {}), gaps=(*spec.gaps, *gaps))


def _with_settings(spec: EnvSpec, argument: str, live: dict[str, Any], fresh: dict[str, Any]) -> EnvSpec:
    """For a simulator that builds all else anew from one dict of settings, which is also its argument."""
    changed = {key: as_data(value) for key, value in live.items() if repr(value) != repr(fresh.get(key))}
    changed = {key: value for key, value in changed.items() if "render" not in key}
    if lost := [key for key, value in changed.items() if not is_known(value) or repr(value) != repr(live[key])]:
        gap = f"These entries of {spec.name}'s {argument} could not be recorded: {', '.join(lost)}."
        return replace(spec, gaps=(*spec.gaps, gap))
    settings = {**(spec.kwargs.get(argument) or {}), **changed}
    return replace(spec, kwargs={**spec.kwargs, argument: settings}) if changed else spec


class _Fresh:
    """New envs from one record. None is closed, since an env's `close` may shut down a library for all its users."""

    def __init__(self, spec: EnvSpec, live: list[Any]) -> None:
        held = held_objects(live)
        self.spec, self.usage = spec, usage_of(tuple(dict.fromkeys(map(type, held))))
        self.layers: list[Any] = []
        has_effects = self.usage.constructor_has_effects or any(isinstance(each, _RESOURCES) for each in held)
        if has_effects and not is_well_known(type(live[0])):
            note(
                f"{spec.name} opens a file, a window or a connection, so no second one is made to compare it with, "
                "and attributes that were set on it afterwards are not recorded"
            )
        else:
            with _without_trace(self.usage):
                self.layers = self._make()

    @cached_property
    def varying(self) -> set[str]:
        """The paths that differ even between two new envs."""
        with _without_trace(self.usage):
            return set(_differences(self._make(), self._make(), self.usage))

    def _make(self) -> list[Any]:
        spec = self.spec
        kwargs = copy.deepcopy(spec.kwargs)
        env = spec.target(**kwargs) if spec.target else gym.make(spec.id, disable_env_checker=True, **kwargs)
        for name, arguments in NO_TRUST.resolve_names(spec.recipe["env_wrapper"]):
            env = name(env, **arguments)
        return _active_layers(env)


@lru_cache(8)
def _fresh_envs(_classes: tuple[type, ...], _record: str) -> list[_Fresh]:
    """The place where a record's `_Fresh` is kept."""
    return []


@contextmanager
def _without_trace(usage: Usage) -> Iterator[None]:
    """Put back the generators, and the globals and class attributes in which constructors count or list their envs."""
    with ExitStack() as undo, torch.random.fork_rng(devices=[]), safe_children():
        undo.enter_context(warnings.catch_warnings(action="ignore"))
        undo.enter_context(redirect_stdout(io.StringIO()))
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        for owner, name in usage.shared:
            value = (owner if isinstance(owner, dict) else vars(owner)).get(name)
            if type(value) in (int, float):
                undo.callback(setitem if isinstance(owner, dict) else setattr, owner, name, value)  # type: ignore[arg-type]
            elif type(value) is list:
                undo.callback(value.__setitem__, slice(None), value.copy())
            elif isinstance(value, np.random.Generator):
                undo.callback(setattr, value.bit_generator, "state", value.bit_generator.state)
        yield
