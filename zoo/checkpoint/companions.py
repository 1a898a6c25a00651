"""The files beside a checkpoint, and the manifest that they add up to when the zip has none."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from zoo.checkpoint.formats.damage import reading, refuse_placeholder
from zoo.checkpoint.formats.inert import Unknown
from zoo.checkpoint.manifest import Manifest
from zoo.errors import ZooError
from zoo.recipes.parse import RUN_KEYS, parse_recipe, parse_value
from zoo.recipes.values import SCHEDULE_KEYS, Name, Recipe, Schedule, is_number
from zoo.recipes.yaml_files import read_yaml

_DEFAULTED = ("learning_rate", "clip_range")
_DEFAULT_BUFFER_SIZE = 1_000_000


@dataclass(frozen=True)
class Companions:
    config: Path | None = None
    args: Path | None = None
    env_kwargs: Path | None = None
    statistics: Path | None = None
    replay_buffer: Path | None = None
    env_id: str | None = None  # a hint from the card, or from the folder's or the file's name
    ambiguous_statistics: tuple[Path, ...] = ()  # files that could each be its statistics, when none is chosen


def read_settings(path: Path | None, *, keep_case: bool = False) -> dict[str, Any]:
    """One of RL Zoo's YAML files, its values still untyped."""
    if path is None:
        return {}
    with reading(path), path.open("rb") as file:
        if (head := file.read(4096)).strip():
            refuse_placeholder(head, path)
    settings = read_yaml(path) or {}
    if not isinstance(settings, dict):
        raise ZooError(f"{path} should hold `key: value` lines. Correct or remove that file.")
    return settings if keep_case else {str(key).strip().lower(): value for key, value in settings.items()}


def restore_from_config(data: dict[str, Any], config: dict[str, Any]) -> Iterator[str]:
    """Replace what a zip has lost. RL Zoo loads with rates of 0 and a buffer of 1 to score, and uploads that model."""
    for key in SCHEDULE_KEYS:
        stored, schedule = data.get(key), _configured_schedule(config, key)
        is_zero = is_number(stored) and stored == 0 and key in _DEFAULTED
        if schedule and (is_zero or isinstance(stored, Unknown | Name)):
            data[key] = schedule
            lost = "is 0 in" if is_zero else "can't be read from"
            yield f"{key} {lost} the zip, and is taken from config.yml: {schedule}"
        elif is_zero and "n_timesteps" in config and key not in config:
            del data[key]
            yield f"{key} is 0 in the zip, and config.yml leaves it at the algorithm's default"
    if data.get("buffer_size") == 1 and "n_timesteps" in config:
        size = parse_value("buffer_size", config.get("buffer_size", _DEFAULT_BUFFER_SIZE))
        if size != 1:
            data["buffer_size"] = size
            yield f"buffer_size is 1 in the zip, and config.yml makes it {size}"


def _configured_schedule(config: dict[str, Any], key: str) -> float | Schedule | None:
    try:
        value = parse_value(key, config.get(key))
    except ZooError:
        return None
    return float(value) if is_number(value) else value if isinstance(value, Schedule) else None


def assemble_manifest(
    algorithm: str, companions: Companions, config: dict[str, Any], stored: Recipe, seed: Any
) -> Manifest:
    """The zip knows best how its model was built, so config.yml only adds what lies outside the model."""
    args = read_settings(companions.args)
    outside = {key: value for key, value in config.items() if key in RUN_KEYS and not key.startswith("noise_")}
    recipe = {**parse_recipe(outside, str(companions.config)), **stored}
    env_kwargs: dict[str, Any] = {}
    for origin, given in (
        (companions.config, recipe.pop("env_kwargs", None)),
        (companions.args, args.get("env_kwargs")),
        (companions.env_kwargs, read_settings(companions.env_kwargs, keep_case=True)),
    ):
        with reading(origin):
            env_kwargs |= parse_recipe({"env_kwargs": given}, str(origin))["env_kwargs"] or {}
    packages = args.get("gym_packages") or []
    seed = args.get("seed") if seed is None else seed
    return Manifest(
        algorithm,
        env_id=args["env"].strip() if isinstance(args.get("env"), str) else companions.env_id,
        env_kwargs=env_kwargs,
        gym_packages=tuple(map(str, packages if isinstance(packages, list | tuple) else [packages])),
        recipe=recipe,
        seed=seed if type(seed) is int and seed >= 0 else None,
    )
