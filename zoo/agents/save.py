"""Write a model as a whole checkpoint: SB3's own zip, plus its manifest and statistics."""

import pickle
import zipfile
from pathlib import Path
from typing import Any

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.buffers import NStepReplayBuffer

from zoo.checkpoint import manifest as manifests
from zoo.checkpoint.formats import statistics as stored_statistics
from zoo.checkpoint.formats.statistics import Statistics
from zoo.checkpoint.manifest import Manifest
from zoo.envs.statistics import detached, statistics_of
from zoo.files import atomic
from zoo.recipes.trust import NO_TRUST, Trust


def save_model(
    model: BaseAlgorithm, path: Path, manifest: Manifest, statistics: Statistics | None = None, trust: Trust = NO_TRUST
) -> None:
    """Write `path` atomically. The statistics default to those of the model's own env."""
    if statistics is None and (vec_normalize := model.get_vec_normalize_env()) is not None:
        statistics = statistics_of(vec_normalize)
    with atomic(path) as partial:
        with partial.open("wb") as file:
            model.save(file, exclude=_left_out(model))
        with zipfile.ZipFile(partial, "a") as archive:
            archive.writestr(manifests.MEMBER, manifests.dump_manifest(manifest))
            if statistics is not None:
                wrapper = detached(statistics, model.observation_space, model.action_space)
                archive.writestr(stored_statistics.MEMBER, pickle.dumps(wrapper))


def _left_out(model: Any) -> list[str]:
    names = ["tensorboard_log"]  # whoever loads the zip should not write logs into this machine's folders
    chosen_by_sb3 = getattr(model, "replay_buffer_class", None) is NStepReplayBuffer and model.n_steps > 1
    if chosen_by_sb3 and model.replay_buffer_kwargs.keys() == {"n_steps", "gamma"}:
        names += ["replay_buffer_class", "replay_buffer_kwargs"]  # SB3 would load them with a false warning
    return names
