"""Scoring, recording or watching a checkpoint on the env that it was trained on."""

import os
from collections.abc import Collection, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from zoo.agents.build import check_device
from zoo.agents.load import load_model
from zoo.checkpoint.read import Checkpoint
from zoo.envs.build import build_env
from zoo.envs.setup import missing_statistics, setup_for
from zoo.envs.spaces import check_fit
from zoo.errors import ZooError
from zoo.evaluation.scores import MAX_ENVS, score
from zoo.evaluation.video import check_video_name, prepare_drawing, record_video
from zoo.files import refuse_overwrite
from zoo.notes import note, recording
from zoo.recipes.trust import Trust
from zoo.sources.resolve import resolve


def evaluate(
    source: str | os.PathLike[str],
    *,
    env: str | None = None,
    episodes: int = 10,
    seed: int = 0,
    deterministic: bool = True,
    video: str | os.PathLike[str] | None = None,
    render: bool = False,
    env_kwargs: Mapping[str, Any] | None = None,
    gym_packages: Sequence[str] = (),
    trust: Collection[str] = (),
    device: str = "auto",
    load_best: bool = False,
    force: bool = False,
) -> dict[str, Any]:
    """Score an agent, and return what `zoo eval --json` prints. Rewards are the env's own, never normalised."""
    if video is not None:
        check_video_name(Path(video))
        refuse_overwrite(Path(video), force)
    with recording():
        return evaluate_checkpoint(
            resolve(source, load_best=load_best).read(Trust.of(trust)),
            env=env,
            env_kwargs=env_kwargs,
            gym_packages=gym_packages,
            episodes=episodes,
            seed=seed,
            deterministic=deterministic,
            video=None if video is None else Path(video),
            render=render,
            device=device,
        )


def evaluate_checkpoint(
    checkpoint: Checkpoint,
    *,
    env: str | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    gym_packages: Sequence[str] = (),
    episodes: int = 10,
    seed: int = 0,
    deterministic: bool = True,
    video: Path | None = None,
    render: bool = False,
    device: str = "auto",
) -> dict[str, Any]:
    if episodes < 1 or seed < 0:
        raise ZooError("--episodes must be 1 or more, and --seed 0 or more.")
    check_device(device)
    model = load_model(checkpoint, device=device)
    setup = setup_for(checkpoint, env=env, env_kwargs=env_kwargs, gym_packages=gym_packages)
    if checkpoint.lacks_statistics:  # only a note: VecNormalize may have been for the rewards alone
        note(f"{missing_statistics(checkpoint)}, or expect a poor score.")
    if render:
        prepare_drawing(setup.id, window=True)
    if video:
        prepare_drawing(setup.id)

    n_envs, mode = (1, "human") if render else (min(episodes, MAX_ENVS), None)
    with closing(build_env(setup, n_envs=n_envs, statistics=checkpoint.statistics, render_mode=mode)) as venv:
        check_fit(model, venv, setup.id)
        if video:
            with closing(build_env(setup, statistics=checkpoint.statistics, render_mode="rgb_array")) as stage:
                record_video(model, stage, video, episodes=episodes, seed=seed, deterministic=deterministic)
        scores = score(model, venv, episodes, seed, deterministic)
    return {"env": setup.id, **scores.summary(), "deterministic": deterministic, "seed": seed}
