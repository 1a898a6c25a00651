"""What it takes to build an agent's env again, and how much of that a checkpoint may decide."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from zoo.checkpoint.read import Checkpoint
from zoo.envs.ids import import_packages, resolve_env_id
from zoo.errors import ZooError
from zoo.notes import note
from zoo.recipes.known_envs import PROVIDERS, matching_envs, provider_of
from zoo.recipes.names import trust_flags
from zoo.recipes.parse import ENV_KEYS
from zoo.recipes.trust import NO_TRUST, Trust
from zoo.recipes.values import Recipe

_IMPORTS_ITS_ARGUMENT = ("gymv21environment", "gymv26environment")


@dataclass(frozen=True)
class EnvSetup:
    id: str
    kwargs: dict[str, Any] = field(default_factory=dict)
    packages: tuple[str, ...] = ()  # only modules that the user named or trusts
    recipe: Recipe = field(default_factory=dict)  # its wrappers, frame stack and normalisation apply
    trust: Trust = NO_TRUST


def named_setup(env: str, gym_packages: Sequence[str] = ()) -> EnvSetup:
    """The env that the user typed, which may be `module:Env`."""
    module, _, name = env.rpartition(":")
    packages = tuple(dict.fromkeys([*gym_packages, *filter(None, [module])]))
    import_packages(packages)
    return EnvSetup(resolve_env_id(name), packages=packages)


def setup_for(
    checkpoint: Checkpoint,
    *,
    env: str | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    gym_packages: Sequence[str] = (),
) -> EnvSetup:
    """The env that `checkpoint` was trained on, with the user's changes."""
    manifest, trust = checkpoint.manifest, checkpoint.trust.names
    if manifest is None:
        raise ZooError(f"Can't tell which algorithm wrote {checkpoint.path}. `zoo inspect` shows what it holds.")
    module, _, recorded_id = (part.strip() for part in (manifest.env_id or "").rpartition(":"))
    if not (env or recorded_id):
        raise ZooError(f"{checkpoint.path} doesn't record its env. {ask_for_env(checkpoint)}")
    if not env and recorded_id.lower().startswith(_IMPORTS_ITS_ARGUMENT):
        raise ZooError(f"{recorded_id} imports whatever its arguments name. Pass the env itself with --env.")

    allowed = {*gym_packages, *trust, *([module] if manifest.env_id in trust else [])}
    recorded = [name for name in dict.fromkeys([*manifest.gym_packages, module]) if name]
    untrusted = [name for name in recorded if name not in allowed and name not in (p.module for p in PROVIDERS)]
    flags = trust_flags(untrusted)
    if not env and module in untrusted:
        raise ZooError(f"The source's env id {manifest.env_id} imports {module}. If you trust that, pass {flags}.")
    try:
        named = named_setup(env or recorded_id, [*gym_packages, *(name for name in recorded if name in allowed)])
    except ZooError as error:
        if untrusted:
            raise ZooError(
                f"{error} The source asks for {', '.join(untrusted)}: if you trust it, pass {flags}."
            ) from None
        if env or provider_of(recorded_id):
            raise
        raise ZooError(f"{error} {ask_for_env(checkpoint)}") from None
    if untrusted and not env:
        note(f"{', '.join(untrusted)}, named by the source, was not imported; {flags} would allow it")

    recipe = {key: value for key, value in manifest.recipe.items() if key in ENV_KEYS}
    kwargs = {**(recipe.pop("env_kwargs", None) or {}), **manifest.env_kwargs}
    if kwargs.get("render_mode") == "human":
        note("dropped the recorded env argument render_mode: human")
        del kwargs["render_mode"]
    if (
        named.id == "Ant-v4" != recorded_id
        and recorded_id.startswith("Ant-")
        and str(checkpoint.observation_space) == "Box(111,)"
    ):
        kwargs["use_contact_forces"] = True
        note(f"Ant-v4 gets use_contact_forces to match {recorded_id}; the forces may differ, and the score with them")
    return EnvSetup(named.id, {**kwargs, **(env_kwargs or {})}, named.packages, recipe, checkpoint.trust)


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
        "Put the run's vecnormalize.pkl beside it"
    )
