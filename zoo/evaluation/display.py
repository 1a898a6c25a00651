"""Making an env able to draw, on a machine without a display too."""

import functools
import os
import subprocess
import sys

import gymnasium as gym

from zoo.envs.ids import register
from zoo.errors import ZooError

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


def prepare_drawing(env_id: str, *, window: bool = False) -> None:
    """Check that `env_id` can be drawn, and choose MuJoCo's GL library if it needs one."""
    if window:
        if not has_display():
            raise RenderError("--render needs a display, and this machine has none. Use --video FILE instead.")
        return
    os.environ.setdefault("SDL_AUDIODRIVER", "dummy")
    if not has_display():
        os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
    os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
    register(env_id)
    entry_point = gym.spec(env_id).entry_point
    creator = gym.envs.registration.load_env_creator(entry_point) if isinstance(entry_point, str) else entry_point
    modes = getattr(creator, "metadata", None)
    if isinstance(modes, dict) and "rgb_array" not in modes.get("render_modes", ()):
        raise RenderError(f"{env_id} can't draw frames: it has no `rgb_array` render mode. Leave the video out.")
    homes = [base.__module__ for base in getattr(creator, "__mro__", [creator])]
    if sys.platform == "linux" and any("mujoco" in home or "gymnasium_robotics" in home for home in homes):
        _choose_gl()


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
            capture_output=True,
            timeout=60,
        )
    except subprocess.TimeoutExpired:
        return False
    return probe.returncode == 0
