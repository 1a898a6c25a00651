"""Recording an agent as an MP4 or a GIF, on a machine without a display too."""

import functools
import itertools
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecEnv

from zoo.cores import safe_children
from zoo.errors import FailureError, ZooError
from zoo.evaluation.scores import acting, play
from zoo.files import atomic

_PROBE = """
import mujoco
context = mujoco.GLContext(8, 8)
context.make_current()
mujoco.MjrContext(mujoco.MjModel.from_xml_string("<mujoco/>"), 50).free()
context.free()
"""


class RenderError(ZooError):
    """The env can't be drawn here."""


def has_display() -> bool:
    return sys.platform != "linux" or bool(os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY"))


def check_drawable(env_id: str) -> None:
    """Stop if a registered env says that it draws no frames."""
    spec = gym.registry.get(env_id)
    entry_point = spec and spec.entry_point
    creator = gym.envs.registration.load_env_creator(entry_point) if isinstance(entry_point, str) else entry_point
    modes = getattr(creator, "metadata", None)
    if isinstance(modes, dict) and "rgb_array" not in modes.get("render_modes", ()):
        raise RenderError(f"{env_id} can't draw frames: it has no `rgb_array` render mode. Leave the video out.")


@contextmanager
def _drawing(venv: VecEnv) -> Iterator[None]:
    """Let `venv` draw without a display or sound, then put back what we and the libraries set in os.environ.

    SDL's video driver is left alone: it finds an offscreen one by itself, and highway-env draws nothing under `dummy`.
    """
    homes = " ".join(
        base.__module__ for env in getattr(venv.unwrapped, "envs", ()) for base in type(env.unwrapped).__mro__
    )
    if "highway_env" in homes and os.environ.get("SDL_VIDEODRIVER") == "dummy":
        raise RenderError(
            "Under SDL_VIDEODRIVER=dummy, highway-env's frames and pixel observations are black. Unset it."
        )
    before = dict(os.environ)
    try:
        os.environ.setdefault("SDL_AUDIODRIVER", "dummy")
        os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
        with safe_children():
            if sys.platform == "linux" and ("mujoco" in homes or "gymnasium_robotics" in homes):
                _choose_gl()
            yield
    finally:
        for name in os.environ.keys() - before.keys():
            del os.environ[name]
        os.environ.update(before)


def _choose_gl() -> None:
    chosen = os.environ.get("MUJOCO_GL")
    backends = [chosen] if chosen else ["glfw"] * has_display() + ["egl", "osmesa"]
    backend = next(filter(_gl_works, backends), None)
    if backend is None:
        raise RenderError(
            f"MuJoCo needs an OpenGL library to draw, and {' or '.join(backends)} doesn't work here. Install one, "
            "on Debian or Ubuntu with `apt install libegl1 libgl1-mesa-dri` or `apt install libosmesa6`"
            + (", or unset MUJOCO_GL." if chosen else ".")
        )
    os.environ["MUJOCO_GL"] = backend


@functools.cache
def _gl_works(backend: str) -> bool:
    # In a process of its own: a broken driver aborts, and PyOpenGL can choose its platform only once.
    try:
        probe = subprocess.run(
            [sys.executable, "-P", "-c", _PROBE],
            env={**os.environ, "MUJOCO_GL": backend},
            cwd=sys.prefix,  # where a search for a library finds nothing of a stranger's
            capture_output=True,
            timeout=60,
        )
    except subprocess.TimeoutExpired:
        return False
    return probe.returncode == 0


@contextmanager
def following(env: gym.Env | None) -> Iterator[None]:
    """Draw with a MuJoCo model's `track` camera, unless one was chosen. Gymnasium 1.4's own lets a walker out of sight.

    Hold it only around `render`, so that pixel observations stay as they were.
    """
    base: Any = env and env.unwrapped
    with ExitStack() as undo:
        if hasattr(base, "mujoco_renderer") and getattr(base, "camera_name", "") is None and base.camera_id is None:
            chosen = base.spec and "default_camera_config" in base.spec.kwargs
            names = [base.model.camera(index).name for index in range(base.model.ncam)]
            if "track" in names and not chosen:
                undo.callback(setattr, base.mujoco_renderer, "camera_id", base.mujoco_renderer.camera_id)
                base.mujoco_renderer.camera_id = names.index("track")
        yield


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
    """Record whole episodes of the first env in `venv`, which needs the `rgb_array` render mode."""
    import imageio_ffmpeg

    fps: Any = venv.metadata.get("render_fps") or 25
    with _drawing(venv), acting(model, seed), atomic(path) as partial:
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
    for count, (info, *_) in enumerate(itertools.islice(steps, MAX_FRAMES)):
        episodes -= "episode" in info
        if count and "episode" in info and (episodes <= 0 or count >= enough):
            return  # the env already shows the next episode
        try:
            with following(getattr(venv.unwrapped, "envs", [None])[0]):
                frame = venv.get_images()[0]
        except Exception as error:  # whatever an env's own drawing code raises
            raise RenderError(f"The env failed to draw a frame: {error!r}. Leave the video out.") from error
        if np.ndim(frame) != 3:  # type: ignore[arg-type]
            raise RenderError("The env drew no frame. Give it an `rgb_array` render mode, or leave the video out.")
        yield np.ascontiguousarray(np.asarray(frame)[..., :3], dtype=np.uint8)
