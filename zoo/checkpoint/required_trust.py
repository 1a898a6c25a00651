"""The names that a checkpoint would have imported, by what is done with it."""

from dataclasses import replace

from zoo.checkpoint.formats.inert import names_needed
from zoo.checkpoint.hyperparameters import stored_arguments
from zoo.checkpoint.read import Checkpoint
from zoo.recipes.env_settings import env_import
from zoo.recipes.known_envs import PROVIDERS
from zoo.recipes.parse import ENV_KEYS, names_in
from zoo.recipes.trust import NO_TRUST
from zoo.recipes.values import SCHEDULE_KEYS, Name, Recipe, merge_recipes


def missing_trust(
    checkpoint: Checkpoint, *, env: bool, wrappers: bool, training: bool, overrides: Recipe | None = None
) -> list[str]:
    """The names that are neither allowed nor trusted: the model's, and those of its env, wrappers and training."""
    data, manifest, trust = checkpoint.data, checkpoint.manifest, checkpoint.trust
    arguments = stored_arguments(checkpoint.algorithm, data) if checkpoint.algorithm else data.get("policy_kwargs")
    around = [*(ENV_KEYS if wrappers else ()), *(["callback"] if training else ())]
    recorded = {key: value for key, value in manifest.recipe.items() if key in around} if manifest else {}
    used = {"policy": data.get("policy_class"), **(arguments if isinstance(arguments, dict) else {}), **recorded}
    used = merge_recipes(used, overrides or {})
    names = list(names_needed({key: value for key, value in used.items() if training or key not in SCHEDULE_KEYS}))
    missing = [name for name in names if trust.import_path(name) is None]
    if env and manifest:
        missing += [name for name in names_in(manifest.env_kwargs) if trust.import_path(name) is None]
        known = ["", *trust.names, *(provider.module for provider in PROVIDERS)]
        missing += [package for package in manifest.gym_packages if package not in known]
        if (needed := env_import(manifest.env_id)) and not trust.covers_env(str(manifest.env_id), needed):
            missing.append(needed)
    return list(dict.fromkeys(missing))


def own_schedules(checkpoint: Checkpoint) -> Recipe:
    """The trusted functions that its recipe named. The zip has a table of each, for those who lack the function."""
    recipe = checkpoint.manifest.recipe if checkpoint.manifest else {}
    named = {key: name for key in SCHEDULE_KEYS if isinstance(name := recipe.get(key), Name)}
    return {key: name for key, name in named.items() if name.path in checkpoint.trust.names}


def untrusted_names(checkpoint: Checkpoint, *, training: bool = True) -> list[str]:
    """The names outside the allow-list that loading, scoring or, with `training`, resuming would have to import."""
    return missing_trust(replace(checkpoint, trust=NO_TRUST), env=True, wrappers=True, training=training)
