"""What the card, its code and the repo all need to know about a checkpoint."""

from zoo.checkpoint.manifest import Manifest
from zoo.checkpoint.read import Checkpoint
from zoo.errors import ZooError


def manifest_of(checkpoint: Checkpoint) -> Manifest:
    if checkpoint.manifest is None:
        raise ZooError(f"Can't tell which algorithm wrote {checkpoint.path}. `zoo inspect` shows what it holds.")
    return checkpoint.manifest


def uses_her(checkpoint: Checkpoint) -> bool:
    return str(checkpoint.hyperparameters.get("replay_buffer_class")).endswith("HerReplayBuffer")
