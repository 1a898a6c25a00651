"""A run's side of `--track`: what is sent, and which tracked run a resumed one continues.

That is recorded in the user's state folder, so a stranger's run folder can't have anything sent anywhere.
"""

import json
import queue
import subprocess
import sys
import tempfile
import threading
from contextlib import suppress
from numbers import Real
from pathlib import Path
from typing import Any

from platformdirs import user_state_path
from stable_baselines3.common.logger import KVWriter

from zoo.cores import safe_children
from zoo.errors import ZooError
from zoo.files import rename, write_text
from zoo.notes import note
from zoo.privacy import Redactor, credentials_in
from zoo.recipes.serialize import plain, serialize_recipe
from zoo.training.run import Run

CLOSE_SECONDS = 60.0  # that a tracker gets to take the rest, once the run has ended
_LAST = ("agent", "end")


class Tracker(KVWriter):
    """An output of the model's logger that never waits and never fails."""

    def __init__(self, record: Path, name: str) -> None:
        self._name, self._lines = name, queue.SimpleQueue[str | None]()
        self._last: dict[str, tuple[str, int]] = {}  # the agent and the end, which wait in case another round follows
        command = [sys.executable, "-m", "zoo.run_folder.trackers", str(record)]
        with safe_children():  # in a session of its own, it outlives a Ctrl-C and sends what is left
            self._process = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=2, text=True, start_new_session=True
            )
        threading.Thread(target=self._feed, name="zoo-tracker", daemon=True).start()

    def send(self, kind: str, value: Any, step: int) -> None:
        if kind in _LAST:
            self._last[kind] = value, int(step)
        else:
            self._last.clear()
            self._lines.put(json.dumps([kind, value, int(step)]))

    def write(self, key_values: dict[str, Any], key_excluded: dict[str, tuple[str, ...]], step: int = 0) -> None:
        values = {
            key: value.item() if getattr(value, "shape", None) == () else value for key, value in key_values.items()
        }
        self.send("metrics", {key: float(value) for key, value in values.items() if isinstance(value, Real)}, step)

    def close(self) -> None:
        with tempfile.TemporaryDirectory(prefix="zoo-tracked-") as scratch:
            for kind in filter(self._last.__contains__, _LAST):
                value, step = self._last[kind]
                try:
                    value = _public_copy(Path(value), Path(scratch)) if kind == "agent" else value
                except (ZooError, OSError) as error:
                    note(f"{self._name} does not get the agent. {error}")
                else:
                    self._lines.put(json.dumps([kind, value, step]))
            self._lines.put(None)
            try:
                self._process.wait(CLOSE_SECONDS)
            except subprocess.TimeoutExpired:
                self._process.kill()
                note(f"{self._name} has not answered, so it lacks some of the run. The run's own folder has everything")

    def _feed(self) -> None:
        assert self._process.stdin is not None
        with suppress(OSError), self._process.stdin as pipe:
            for line in iter(self._lines.get, None):
                print(line, file=pipe, flush=True)


def _public_copy(agent: Path, scratch: Path) -> str:
    from zoo.publishing.gate import cleared  # which needs the Hub's client

    public = cleared({agent.name: agent}, scratch)[agent.name]
    if public == agent:
        return str(agent)
    rename(public, scratch / agent.name)
    return str(scratch / agent.name)


def open_tracker(run: Run, folder: Path) -> Tracker | None:
    """The tracker that was asked for, or else the one that this run had before it stopped."""
    options, manifest = run.options, run.manifest
    earlier = _recorded(run.id, folder) if run.in_place else _recorded(*run.extends) if run.extends else {}
    tracker = options.track or earlier.get("tracker")
    if not tracker:
        return None
    if earlier.get("tracker") != tracker or (not run.in_place and earlier.get("extended")):
        earlier = {}
    if earlier and run.extends:  # a second run from the same end would be another line, so it gets its own
        write_text(_record(run.extends[0]), json.dumps(earlier | {"extended": True}))
    name = options.name or "-".join(
        str(part) for part in (run.spec.name, manifest.algorithm, manifest.seed) if part is not None
    )
    asked = {"project": options.track_project, "entity": options.track_entity, "group": options.track_group}
    about = {"algorithm": manifest.algorithm, "env": manifest.env_id, "seed": manifest.seed}
    record = {
        **{"id": run.id, "name": name, "project": "sb3", "entity": None, "group": None, "tags": [], "sent": {}},
        **earlier,
        **{key: value for key, value in (asked | {"tags": list(options.track_tags or ())}).items() if value},
        "tracker": tracker,
        "folder": str(folder.resolve()),
        "resumed_after": earlier.get("sent", {}),
        "config": about | {"env_kwargs": plain(manifest.env_kwargs)} | serialize_recipe(manifest.recipe, brief=True),
    }
    record["config"] = json.loads(
        Redactor(credentials_in(record["config"])).without_secrets(json.dumps(record["config"]))
    )
    try:
        write_text(_record(run.id), json.dumps(record))
        return Tracker(_record(run.id), tracker)
    except OSError as error:
        note(f"the run is not tracked: {error}")
        return None


def _record(run_id: str) -> Path:
    return user_state_path("zoo", appauthor=False) / "tracked" / f"{run_id}.json"


def _recorded(run_id: str, folder: Path) -> dict[str, Any]:
    with suppress(OSError, ValueError):
        if (record := json.loads(_record(run_id).read_bytes()))["folder"] == str(folder.resolve()):
            return record
    return {}
