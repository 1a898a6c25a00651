"""Recording an agent as an MP4 or a GIF."""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecEnv

from zoo.agents.randomness import own_randomness
from zoo.agents.threads import torch_threads
from zoo.errors import FailureError, ZooError
from zoo.evaluation.display import RenderError
from zoo.evaluation.scores import play
from zoo.files import atomic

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


def check_video_name(path: Path) -> None:
    if path.suffix.lower() not in _ENCODERS:
        raise ZooError(f"Can't write a video named {path}. End the name in .mp4 or .gif.")


def record_video(
    model: BaseAlgorithm, venv: VecEnv, path: Path, *, episodes: int, seed: int, deterministic: bool = True
) -> None:
    """Record whole episodes of one env that was built with the `rgb_array` render mode."""
    import imageio_ffmpeg

    fps: Any = venv.metadata.get("render_fps") or 25
    with own_randomness(seed), torch_threads(1), atomic(path) as partial:
        frames = _frames(venv, play(model, venv, seed, deterministic), episodes, ENOUGH_SECONDS * fps)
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
            raise FailureError(f"ffmpeg wrote nothing to {path}. Check that its folder is writable and has room.")


def _frames(venv: VecEnv, steps: Iterator[list[dict]], episodes: int, enough: float) -> Iterator[np.ndarray]:
    for count, (info,) in enumerate(itertools.islice(steps, MAX_FRAMES)):
        episodes -= "episode" in info
        if count and "episode" in info and (episodes <= 0 or count >= enough):
            return  # the env already shows the next episode
        try:
            frame = venv.get_images()[0]
        except Exception as error:  # whatever an env's own drawing code raises
            raise RenderError(f"The env failed to draw a frame: {error!r}. Leave the video out.") from error
        if np.ndim(frame) != 3:  # type: ignore[arg-type]
            raise RenderError("The env drew no frame. Give it an `rgb_array` render mode, or leave the video out.")
        yield np.ascontiguousarray(np.asarray(frame)[..., :3], dtype=np.uint8)
