"""Recording an agent as an MP4 or a GIF, on a machine without a display too."""

import itertools
import os
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecEnv

from zoo.cores import safe_children
from zoo.envs.families.table import families_of, video_view
from zoo.envs.ids import env_creator
from zoo.envs.layers import local_envs
from zoo.errors import FailureError, RenderError
from zoo.evaluation.play import play_episodes, predicting
from zoo.files import atomic


def check_drawable(env_id: str) -> None:
    """Stop if a registered env says that it draws no frames."""
    modes = getattr(env_creator(env_id), "metadata", None)
    if isinstance(modes, dict) and "rgb_array" not in modes.get("render_modes", ()):
        raise RenderError(
            f"{env_id} can't draw frames: it has no `rgb_array` render mode. Add one, or do without a video."
        )


@contextmanager
def _drawing(venv: VecEnv) -> Iterator[None]:
    """Let `venv` draw without a display or sound, then put back what we and the libraries set in os.environ.

    SDL's video driver is left alone: it finds an offscreen one by itself, and highway-env draws nothing under `dummy`.
    """
    before = dict(os.environ)
    try:
        os.environ.setdefault("SDL_AUDIODRIVER", "dummy")
        os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
        with safe_children():
            for family in {family for env in local_envs(venv) for family in families_of(env)}:
                family.before_drawing()
            yield
    finally:
        for name in os.environ.keys() - before.keys():
            del os.environ[name]
        os.environ.update(before)


ENOUGH_SECONDS = 6  # no further episode starts after this much video
MAX_FRAMES = 1000
_ENCODERS = {
    # Most players take only even sizes.
    ".mp4": {"codec": "libx264", "pix_fmt_out": "yuv420p", "output_params": ["-vf", "pad=ceil(iw/2)*2:ceil(ih/2)*2"]},
    ".gif": {
        "codec": "gif",
        "pix_fmt_out": "pal8",
        "output_params": [
            "-vf",
            "fps=25,scale='min(400,iw)':-1:flags=lanczos,split[a][b];[a]palettegen=128[p];[b][p]paletteuse=dither=none",
        ],
    },
}


def record_video(
    model: BaseAlgorithm, venv: VecEnv, path: Path, *, episodes: int, seed: int, deterministic: bool = True
) -> None:
    """Record the first of the episodes that `score` plays. `venv` needs the `rgb_array` render mode."""
    import imageio_ffmpeg

    fps: Any = venv.metadata.get("render_fps") or 25
    frames = _frames(model, venv, range(seed, seed + episodes), deterministic, ENOUGH_SECONDS * fps)
    with _drawing(venv), closing(frames), atomic(path) as partial:
        first = next(frames)
        size = first.shape[1], first.shape[0]
        encoder = _ENCODERS[path.suffix.lower()]
        writer = imageio_ffmpeg.write_frames(
            str(partial.absolute()), size, fps=fps, macro_block_size=1, ffmpeg_log_level="error", **encoder
        )
        writer.send(None)
        try:
            for frame in itertools.chain([first], frames):
                writer.send(frame)
        finally:
            writer.close()
        if not partial.exists() or not partial.stat().st_size:
            raise FailureError(f"ffmpeg wrote nothing to {path.name}. Check that its folder is writable and has room.")


def _frames(
    model: BaseAlgorithm, venv: VecEnv, seeds: range, deterministic: bool, enough: float
) -> Generator[np.ndarray]:
    count = 0
    for seed in seeds:
        with predicting(model, seed), closing(play_episodes(model, venv, [seed], deterministic)) as steps:
            for ended in steps:
                if not (ended and count):  # a VecEnv may already show the next episode
                    count += 1
                    yield _frame(venv)
                if count == MAX_FRAMES:
                    return
        if count >= enough:
            return


def _frame(venv: VecEnv) -> np.ndarray:
    try:
        with video_view(envs[0]) if (envs := local_envs(venv)) else nullcontext():
            frame = venv.get_images()[0]
    except Exception as error:  # whatever an env's own drawing code raises
        raise RenderError(
            f"The env failed to draw a frame: {error!r}. Mend its `render`, or do without a video."
        ) from error
    if np.ndim(frame) != 3:  # type: ignore[arg-type]
        raise RenderError("The env drew no frame. Give it an `rgb_array` render mode, or do without a video.")
    return np.ascontiguousarray(np.asarray(frame)[..., :3], dtype=np.uint8)
