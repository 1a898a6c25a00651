"""MuJoCo's simulators: drawing them, and standing in for retired versions."""

import functools
import operator
import os
import subprocess
import sys
from contextlib import ExitStack
from typing import Any

import numpy as np

from zoo.envs.families.family import Family
from zoo.errors import RenderError
from zoo.notes import note
from zoo.patching import set_until

_PROBE = """
import mujoco
context = mujoco.GLContext(8, 8)
context.make_current()
mujoco.MjrContext(mujoco.MjModel.from_xml_string("<mujoco/>"), 50).free()
context.free()
"""


def successor_kwargs(retired: str, successor: str, observations: str) -> dict[str, Any]:
    """The arguments with which an env gives the observations that an agent had from a retired version."""
    if successor == "Ant-v4" != retired and retired.startswith("Ant-") and observations == "Box(111,)":
        note(f"Ant-v4 gets use_contact_forces to match {retired}; the forces may differ, and the score with them")
        return {"use_contact_forces": True}
    return {}


def has_display() -> bool:
    return sys.platform != "linux" or bool(os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY"))


def _choose_gl() -> None:
    if sys.platform != "linux":
        return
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


def _use_tracking_camera(simulator: Any, undo: ExitStack) -> None:
    """Draw with the model's `track` camera, unless one was chosen. Gymnasium 1.4's own lets a walker out of sight."""
    if getattr(simulator, "camera_name", "") is None and simulator.camera_id is None:
        chosen = simulator.spec and "default_camera_config" in simulator.spec.kwargs
        names = [simulator.model.camera(index).name for index in range(simulator.model.ncam)]
        if "track" in names and not chosen:
            set_until(undo, simulator.mujoco_renderer, "camera_id", names.index("track"))


FAMILY = Family("mujoco|gymnasium_robotics", before_drawing=_choose_gl, around_render=_use_tracking_camera)


_DATA_FIELDS = """time qpos qvel act qacc qacc_warmstart ctrl qfrc_applied xfrc_applied eq_active mocap_pos mocap_quat
    userdata sensordata xpos xquat xmat xipos ximat xanchor xaxis geom_xpos geom_xmat site_xpos site_xmat subtree_com
    cdof cinert cvel cfrc_ext qfrc_actuator"""


def has_fields(kind: type) -> bool:
    return kind.__name__ in ("MjModel", "MjData") and kind.__module__.startswith("mujoco.")


def read_fields(struct: Any) -> dict[str, np.ndarray]:
    """All that a script can set in a model. Of the data, MuJoCo's state, and what envs read of it before they step."""
    if type(struct).__name__ == "MjData":
        return {name: np.asarray(getattr(struct, name)) for name in _DATA_FIELDS.split()}
    options = {f"opt.{name}": np.asarray(getattr(struct.opt, name)) for name in _fields(struct.opt.__class__)}
    arrays = {name: getattr(struct, name) for name in _fields(struct.__class__)}
    return {name: array for name, array in arrays.items() if isinstance(array, np.ndarray) and array.size} | options


def changed_settings(live: Any, new: Any) -> dict[str, np.ndarray]:
    """The fields in which a model differs from a new one. The data has no settings, since a reset clears it."""
    if type(live).__name__ != "MjModel":
        return {}
    fields = {name: np.asarray(read(live)) for name, read, _ in _settings(new)}
    return {name: fields[name] for name, _, content in _settings(new) if fields[name].tobytes() != content}


@functools.lru_cache(8)
def _settings(model: Any) -> list[tuple[str, operator.attrgetter, bytes]]:
    assets = ("mesh_", "tex_", "bvh_", "skin_", "name_")  # large, and fixed when the model is compiled
    fields = read_fields(model).items()
    return [(name, operator.attrgetter(name), array.tobytes()) for name, array in fields if not name.startswith(assets)]


@functools.cache
def _fields(kind: type) -> list[str]:
    return [name for name, value in vars(kind).items() if isinstance(value, property) and not name.startswith("_")]


def write_field(struct: Any, name: str, value: np.ndarray) -> None:
    if name.startswith("opt."):
        struct, name = struct.opt, name.removeprefix("opt.")
    if name not in _fields(struct.__class__):
        raise KeyError(name)
    if value.ndim:
        getattr(struct, name)[...] = value
    else:
        setattr(struct, name, value.item())
