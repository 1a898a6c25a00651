"""Whether a checkpoint can be loaded at all. It imports no torch, so a refusal comes at once."""

from typing import Any

from zoo.checkpoint.formats.inert import Unknown, names_needed
from zoo.checkpoint.formats.spaces import Space
from zoo.checkpoint.hyperparameters import stored_arguments
from zoo.checkpoint.read import Checkpoint
from zoo.checkpoint.required_trust import missing_trust, own_schedules
from zoo.checkpoint.upgrades.attributes import SPACES
from zoo.errors import ZooError
from zoo.recipes.algorithms import ALGORITHMS, Algorithm
from zoo.recipes.allow_list import is_allowed, role_of, trust_flags
from zoo.recipes.known_envs import provider_of, split_version
from zoo.recipes.parse import CLASS_LISTS
from zoo.recipes.values import SCHEDULE_KEYS, Name, Recipe, is_number, leaves, merge_recipes

LIMITS = {
    **dict.fromkeys(("batch_size", "n_steps", "gradient_steps"), 2**20),
    **dict.fromkeys(("n_epochs", "n_delta"), 10_000),
    "buffer_size": 10**8,
}
_MAX_RETURN_STEPS = 1_000  # off-policy, n_steps multiplies every batch


def loadable_algorithm(checkpoint: Checkpoint) -> Algorithm:
    path = checkpoint.path
    if checkpoint.library:
        raise ZooError(f"{path} was written by {checkpoint.library}, not by Stable-Baselines3. Load it with that.")
    if checkpoint.is_data_only:
        raise ZooError(f"{path} is a checkpoint's metadata, without its weights. Give the zip that it came from.")
    if not checkpoint.weights:
        raise ZooError(f"{path} has no policy.pth, so no weights. Get the whole zip that SB3 wrote.")
    if checkpoint.algorithm is None:
        raise ZooError(f"{path} is from an algorithm that is in neither SB3 nor sb3-contrib. Load it with its class.")
    for key in SPACES:
        if not isinstance(space := checkpoint.data.get(key), Space):
            reason = space.reason if isinstance(space, Unknown) else "it is missing"
            raise ZooError(f"Can't read the {key} of {path}: {reason}. Download or save it again.")
    return ALGORITHMS[checkpoint.algorithm]


def require_trust(
    checkpoint: Checkpoint,
    *,
    env: bool = False,
    wrappers: bool = False,
    training: bool = False,
    overrides: Recipe | None = None,
) -> None:
    """Stop with one error that lists every name that the command would need, before torch is imported.

    `env` is for a command that makes the recorded env, and `wrappers` for one that wraps it or another env.
    """
    loadable_algorithm(checkpoint)
    missing = missing_trust(checkpoint, env=env, wrappers=env or wrappers, training=training, overrides=overrides)
    manifest = checkpoint.manifest
    if manifest and (packages := set(missing) & set(manifest.gym_packages)) and _is_known(manifest.env_id or ""):
        missing = [name for name in missing if name not in packages]
    checkpoint.trust.require(missing)
    _refuse_misuse(checkpoint)
    if training:
        _refuse_huge(checkpoint, overrides or {})


def _refuse_huge(checkpoint: Checkpoint, overrides: Recipe) -> None:
    """Networks are bounded by the stored weights, but what training allocates is not."""
    limits = LIMITS | ({"n_steps": _MAX_RETURN_STEPS} if loadable_algorithm(checkpoint).off_policy else {})
    for key, limit in limits.items():
        for holder in ("", "replay_buffer_kwargs"):
            stored, given = (values.get(holder) if holder else values for values in (checkpoint.data, overrides))
            overridden = isinstance(given, dict) and key in given
            value = stored.get(key) if isinstance(stored, dict) and not overridden else None
            if is_number(value) and value > limit:
                name = f"{holder}.{key}" if holder else key
                raise ZooError(
                    f"{checkpoint.path} records {name}: {value:,}, over the limit of {limit:,} for a source. "
                    f"To train with that or another value, pass --hyperparams {name}:VALUE."
                )


def _refuse_misuse(checkpoint: Checkpoint) -> None:
    """An allowed class in another's place, such as a buffer given as a wrapper, would escape the limits on its own."""
    recipe = checkpoint.manifest.recipe if checkpoint.manifest else {}
    arguments = [checkpoint.data.get("policy_class"), stored_arguments(str(checkpoint.algorithm), checkpoint.data)]
    used = [("model", path) for path in names_needed([arguments, checkpoint.data.get("action_noise")])]
    used += [(key, name.path) for key in CLASS_LISTS for name, _ in recipe.get(key) or ()]
    for role, path in used:
        if is_allowed(path) and role_of(path) != role and path not in checkpoint.trust.names:
            raise ZooError(
                f"{checkpoint.path} uses {path} in its {role}, which is not what that class is for. "
                f"If you trust it, pass {trust_flags([path])}."
            )


def _is_known(env_id: str) -> bool:
    """Whether the env can be made without the modules that were imported when it was trained."""
    import gymnasium  # only for the few checkpoints that name modules

    registered = {split_version(known)[0].lower() for known in gymnasium.registry}
    return bool(provider_of(env_id)) or split_version(env_id)[0].lower() in registered


def inert_arguments(checkpoint: Checkpoint, overrides: Recipe, *, need_schedules: bool) -> dict[str, Any]:
    """The constructor's arguments, with the user's on top, once all the names in them are allowed or trusted."""
    algorithm = loadable_algorithm(checkpoint)
    stored = {"policy": checkpoint.data.get("policy_class"), **stored_arguments(algorithm.name, checkpoint.data)}
    arguments = merge_recipes(stored | (own_schedules(checkpoint) if need_schedules else {}), overrides)
    for key in SCHEDULE_KEYS:
        if isinstance(name := arguments.get(key), Name) and not checkpoint.trust.import_path(name.path):
            arguments[key] = Unknown(f"it is the function {name}, which {trust_flags([name.path])} would import")
    unknown = {key: value for key in SCHEDULE_KEYS if isinstance(value := arguments.get(key), Unknown)}
    checkpoint.trust.require(dict.fromkeys(names_needed(arguments)))
    _refuse_misuse(checkpoint)
    if unknown and need_schedules:
        reasons = "; ".join(f"{key} ({value.reason})" for key, value in unknown.items())
        raise ZooError(
            f"Can't recover {reasons}, and schedules are never guessed. Pass --hyperparams "
            f"{' '.join(f'{key}:VALUE' for key in unknown)}, with a number or a schedule such as lin_0.0003."
        )
    for key, value in arguments.items():
        if key not in unknown and (lost := next((v for v in leaves(value) if isinstance(v, Unknown)), None)):
            raise ZooError(f"Can't read {key} in {checkpoint.path}: {lost.reason}. Download or save it again.")
    if arguments["policy"] is None:
        raise ZooError(f"{checkpoint.path} doesn't name its policy's class. Download or save it again.")
    return arguments
