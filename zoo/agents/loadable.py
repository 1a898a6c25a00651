"""Whether a checkpoint can be loaded at all. It imports no torch, so a refusal comes at once."""

from typing import Any

from zoo.checkpoint.formats.inert import Unknown, leaves, names_needed
from zoo.checkpoint.formats.spaces import Space
from zoo.checkpoint.hyperparameters import stored_arguments
from zoo.checkpoint.read import Checkpoint
from zoo.checkpoint.upgrades.attributes import SCHEDULES, SPACES
from zoo.errors import ZooError
from zoo.recipes.algorithms import ALGORITHMS, Algorithm
from zoo.recipes.names import trust_flags
from zoo.recipes.values import Name, Recipe, merge_recipes


def loadable_algorithm(checkpoint: Checkpoint) -> Algorithm:
    path = checkpoint.path
    if checkpoint.library:
        raise ZooError(f"{path} was written by {checkpoint.library}, not by Stable-Baselines3. Load it with that.")
    if checkpoint.is_bare:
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


def inert_arguments(checkpoint: Checkpoint, overrides: Recipe, *, need_schedules: bool) -> dict[str, Any]:
    """The constructor's arguments, with the user's on top, once all the names in them are allowed or trusted."""
    algorithm = loadable_algorithm(checkpoint)
    arguments = merge_recipes(
        {"policy": checkpoint.data.get("policy_class"), **stored_arguments(algorithm.name, checkpoint.data)}, overrides
    )
    for key in SCHEDULES:
        if isinstance(name := arguments.get(key), Name) and not checkpoint.trust.import_path(name.path):
            arguments[key] = Unknown(f"it is the function {name}, which {trust_flags([name.path])} would import")
    unknown = {key: value for key in SCHEDULES if isinstance(value := arguments.get(key), Unknown)}
    checkpoint.trust.require(dict.fromkeys(names_needed(arguments)))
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
