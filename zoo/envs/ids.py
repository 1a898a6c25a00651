"""From an env id as people type it, or as an old checkpoint has it, to one that runs today."""

import contextlib
import functools
import importlib
import io
import sys
import warnings
from collections.abc import Iterable
from pathlib import Path

import gymnasium as gym

from zoo.errors import ZooError, did_you_mean
from zoo.notes import note
from zoo.recipes.known_envs import SPACES, Provider, provider_of
from zoo.recipes.lookup import split_version


def import_packages(packages: Iterable[str]) -> None:
    """Import modules that the user named or trusts. Like `python -m`, look in the current folder too."""
    for package in packages:
        if str(Path.cwd()) not in sys.path:
            sys.path.append(str(Path.cwd()))
        if not all(part.isidentifier() for part in package.split(".")):
            raise ZooError(f"{package!r} is not a module name. Give --gym-packages what you would `import`.")
        try:
            importlib.import_module(package)
        except ImportError as error:
            raise ZooError(f"Can't import {package}: {error}. Install it, or put its folder on PYTHONPATH.") from None


def register(env_id: str) -> None:
    """Import the well-known package that provides `env_id`, unless the id is registered already."""
    if not _versions(split_version(env_id)[0]) and (provider := provider_of(env_id)):
        _import_provider(provider, env_id)


def _import_provider(provider: Provider, env_id: str) -> None:
    try:
        with contextlib.redirect_stderr(io.StringIO()):  # gymnasium_robotics prints a notice about other envs
            importlib.import_module(provider.module)
    except ImportError as error:
        raise ZooError(f"{env_id} needs the package {provider.module} ({error}). Run {provider.install}.") from None


def resolve_env_id(text: str) -> str:
    """The registered id for `text`: the newest version that runs if it has none, the nearest successor if retired."""
    text = text.strip()
    register(text)
    name, wanted = split_version(text)
    versions = _versions(name)
    if not versions:
        raise ZooError(
            f"Unknown env {text!r}.{_suggestion(name)} For an env of your own, pass --gym-packages with the "
            "module that registers it."
        )
    if wanted is None and -1 in versions:
        return versions[-1]
    order = sorted(versions, reverse=True) if wanted is None else sorted(v for v in versions if v >= wanted)
    if not order:
        raise ZooError(f"There is no {text}. The newest version is {versions[max(versions)]}.")
    # With nothing to choose between, making the env for real gives the user its own error.
    version = order[0] if len(order) == 1 else next((v for v in order if _runs(versions[v])), order[0])
    if wanted is not None and version != wanted:
        note(f"{text} is retired; using its successor {versions[version]}")
    return versions[version]


def _versions(name: str) -> dict[int, str]:
    """The registered ids with this name by version, -1 standing for none."""
    found = [(split_version(env_id), env_id) for env_id in gym.registry]
    found = [entry for entry in found if entry[0][0].lower() == name.lower()]
    exact = [entry for entry in found if entry[0][0] == name]
    return {-1 if version is None else version: env_id for (_, version), env_id in exact or found}


@functools.cache
def _runs(env_id: str) -> bool:
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(io.StringIO()):
            gym.make(env_id, disable_env_checker=True).close()
    except (ImportError, gym.error.Error):
        return False
    except Exception:  # it may only lack --env-kwargs
        return True
    return True


def _suggestion(name: str) -> str:
    names = {split_version(env_id)[0] for env_id in (*gym.registry, *SPACES)}
    return did_you_mean(name, sorted(names))
