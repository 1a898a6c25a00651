"""What the tests of sweeps, studies and clusters share."""

from pathlib import Path

from stable_baselines3.common.save_util import load_from_zip_file

TINY = ["n_envs:2", "n_steps:32", "batch_size:64", "n_epochs:1", "normalize:true"]
QUICK = ["--engine", "sb3", "--eval-episodes", "2"]


def weights(run):
    """The final weights of a CartPole run, as bytes."""
    _, parameters, _ = load_from_zip_file(Path(run) / "CartPole-v1.zip", load_data=False)
    return {name: tensor.numpy().tobytes() for name, tensor in parameters["policy"].items()}


def written(folder):
    """When each of the folder's runs last wrote a checkpoint."""
    return {path: path.stat().st_mtime_ns for path in Path(folder).rglob("*.zip")}
