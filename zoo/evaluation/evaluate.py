"""Scoring, recording or watching a checkpoint on the env that it was trained on."""

import os
from collections.abc import Collection, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from zoo.agents.build import check_device
from zoo.agents.load import load_model
from zoo.checkpoint.read import Checkpoint
from zoo.envs.build import build_env
from zoo.envs.setup import EnvSetup, missing_statistics, setup_for
from zoo.envs.spaces import check_fit
from zoo.errors import ZooError
from zoo.evaluation.scores import MAX_ENVS, score
from zoo.evaluation.video import RenderError, check_video_name, has_display, prepare_drawing, record_video
from zoo.files import refuse_overwrite
from zoo.notes import note, recording
from zoo.recipes.trust import Trust
from zoo.sources.resolve import resolve


@dataclass(frozen=True)
class EvalRequest:
    """The episodes to play, and whether to film or show them."""

    episodes: int = 10
    seed: int = 0
    deterministic: bool = True
    device: str = "auto"
    video: Path | None = None
    render: bool = False

    def __post_init__(self) -> None:
        if self.episodes < 1 or self.seed < 0:
            raise ZooError("--episodes must be 1 or more, and --seed 0 or more.")
        check_device(self.device)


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
    request = EvalRequest(episodes, seed, deterministic, device, None if video is None else Path(video), render)
    if request.video:
        check_video_name(request.video)
        refuse_overwrite(request.video, force)
    with recording():
        checkpoint = resolve(source, load_best=load_best).read(Trust.of(trust))
        setup = setup_for(checkpoint, env=env, env_kwargs=env_kwargs, gym_packages=gym_packages)
        return evaluate_checkpoint(checkpoint, setup, request)


def evaluate_checkpoint(checkpoint: Checkpoint, setup: EnvSetup, request: EvalRequest) -> dict[str, Any]:
    model = load_model(checkpoint, device=request.device)
    if checkpoint.lacks_statistics:  # only a note: VecNormalize may have been for the rewards alone
        note(f"{missing_statistics(checkpoint)}, or expect a poor score.")
    if request.render and not has_display():
        raise RenderError("--render needs a display, and this machine has none. Use --video FILE instead.")
    if request.video:
        prepare_drawing(setup.id)

    episodes, seed, deterministic = request.episodes, request.seed, request.deterministic
    n_envs, mode = (1, "human") if request.render else (min(episodes, MAX_ENVS), None)
    with closing(build_env(setup, n_envs=n_envs, statistics=checkpoint.statistics, render_mode=mode)) as venv:
        check_fit(model, venv, setup.id)
        if request.video:
            with closing(build_env(setup, statistics=checkpoint.statistics, render_mode="rgb_array")) as stage:
                record_video(model, stage, request.video, episodes=episodes, seed=seed, deterministic=deterministic)
        scores = score(model, venv, episodes, seed, deterministic)
    return {"env": setup.id, **scores.summary(), "deterministic": deterministic, "seed": seed}
