"""Sending a run to an experiment tracker: `python -m zoo.run_folder.trackers RECORD` reads its events from stdin.

It is a process of its own, so that no outage, crash or random draw of a tracker's client reaches the training.
"""

import json
import queue
import re
import sys
import threading
import time
from collections import deque
from contextlib import suppress
from pathlib import Path
from typing import Any

from zoo.files import write_text
from zoo.notes import note
from zoo.privacy import Redactor

STEP = "time/total_timesteps"
_FILES = ("video", "agent")
_LONGEST_PAUSE = 60.0  # seconds between attempts


class Wandb:
    def __init__(self, run: dict[str, Any]) -> None:
        import wandb

        self.wandb = wandb
        names = {key: run[key] for key in ("id", "name", "project", "entity", "group", "tags")}
        self.run = wandb.init(**names, resume="allow", settings=wandb.Settings(console="off", save_code=False))
        self.run.config.update(run["config"], allow_val_change=True)
        self.run.define_metric("*", step_metric=STEP)

    def metrics(self, values: dict[str, float], step: int) -> None:
        self.run.log(values | {STEP: step})

    def video(self, path: str, step: int) -> None:
        self.run.log({"video": self.wandb.Video(path, format="gif"), STEP: step})

    def agent(self, path: str, step: int) -> None:
        self.run.log_artifact(path, name=f"agent-{self.run.id}", type="model")

    def end(self, state: str, step: int) -> None:
        self.run.finish(exit_code=int(state == "failed"))


class Mlflow:
    def __init__(self, run: dict[str, Any]) -> None:
        import mlflow

        self.entities, self.client = mlflow.entities, mlflow.MlflowClient()
        found = self.client.get_experiment_by_name(run["project"])
        experiment = found.experiment_id if found else self.client.create_experiment(run["project"])
        earlier = self.client.search_runs([experiment], f"tags.zoo_id = '{run['id']}'")
        tags = {"zoo_id": run["id"], **{key: str(run[key]) for key in ("group", "tags") if run[key]}}
        current = earlier[0] if earlier else self.client.create_run(experiment, tags=tags, run_name=run["name"])
        self.id, self.names = current.info.run_id, dict[str, str]()
        self.client.update_run(self.id, "RUNNING")
        for key in run["config"].keys() - current.data.params.keys():  # a parameter can't change
            self.client.log_param(self.id, key, str(run["config"][key])[:500])

    def metrics(self, values: dict[str, float], step: int) -> None:
        now = int(time.time() * 1000)
        for key in sorted(values.keys() - self.names.keys(), key=lambda key: (_as_path(key) != key, key)):
            name = _as_path(key)
            while name in self.names.values():  # two names may be mended alike
                name += "_"
            self.names[key] = name
        metrics = [self.entities.Metric(self.names[key], value, now, step) for key, value in values.items()]
        self.client.log_batch(self.id, metrics)

    def video(self, path: str, step: int) -> None:
        self.client.log_artifact(self.id, path, "videos")

    def agent(self, path: str, step: int) -> None:
        self.client.log_artifact(self.id, path)

    def end(self, state: str, step: int) -> None:
        self.client.set_terminated(self.id, {"finished": "FINISHED", "failed": "FAILED"}.get(state, "KILLED"))


def _as_path(name: str) -> str:
    """MLflow takes a name only if it is a short relative path, in normal form."""
    parts = (part for part in re.sub(r"[^\w. /-]", "_", name).split("/") if part.strip("."))
    return "/".join(parts).lstrip(".")[:249].rstrip("/") or "_"


class Trackio:
    def __init__(self, run: dict[str, Any]) -> None:
        import trackio

        self.trackio = trackio
        name = f"{run['name']}-{run['id'][:6]}"  # trackio knows a run by its name
        trackio.init(run["project"], name, group=run["group"], config=run["config"], resume="allow")

    def metrics(self, values: dict[str, float], step: int) -> None:
        self.trackio.log(values, step=step)

    def video(self, path: str, step: int) -> None:
        self.trackio.log({"video": self.trackio.Video(path)}, step=step)

    def agent(self, path: str, step: int) -> None:
        self.trackio.log_artifact(path, type="model")

    def end(self, state: str, step: int) -> None:
        self.trackio.finish()


Tracker = Wandb | Mlflow | Trackio
_CLIENTS: dict[str, type[Tracker]] = {"wandb": Wandb, "mlflow": Mlflow, "trackio": Trackio}
TRACKERS = tuple(_CLIENTS)


def _read_events(events: "queue.SimpleQueue[list[Any]]") -> None:
    for line in sys.stdin:
        with suppress(ValueError):  # the last line of a run that was killed
            events.put(json.loads(line))
    events.put(["end", "stopped", 0])


def forward(record: Path) -> None:
    """Each event is a method's name and its two arguments. What can't be sent waits, until the run ends."""
    run = json.loads(record.read_bytes())
    events: queue.SimpleQueue[list[Any]] = queue.SimpleQueue()
    threading.Thread(target=_read_events, args=(events,), daemon=True).start()
    waiting: deque[list[Any]] = deque()
    refused: list[list[Any]] = []
    tracker, pause, attempt_at, is_over = None, 0.0, 0.0, False
    while not is_over:
        with suppress(queue.Empty):
            waiting.append(events.get(timeout=1))
        is_over = bool(waiting) and waiting[-1][0] == "end"
        if not events.empty() and not is_over:
            continue
        if time.monotonic() < attempt_at and not is_over:
            continue
        try:
            tracker = tracker or _CLIENTS[run["tracker"]](run)
            while waiting:
                if waiting[0][0] == "end":
                    _send_files_again(tracker, refused, run, record)
                try:
                    _send(tracker, waiting[0], run, record)
                except Exception:
                    if waiting[0][0] not in _FILES:
                        raise
                    refused.append(waiting[0])  # files may go to another server, and must not hold the rest up
                waiting.popleft()
            pause = 0.0
        except Exception as error:  # each client has errors of its own
            if is_over or not pause:
                outcome = "The run's own folder has everything." if is_over else "Training goes on, and so do attempts."
                note(f"{run['tracker']} can't be reached or refuses the run ({_reason(error)}). {outcome}")
            pause = min(2 * pause + 1, _LONGEST_PAUSE)
            attempt_at = time.monotonic() + pause


def _send_files_again(tracker: Tracker, events: list[list[Any]], run: dict[str, Any], record: Path) -> None:
    for event in events:
        try:
            _send(tracker, event, run, record)
        except Exception as error:
            note(f"{run['tracker']} did not take {event[1]} ({_reason(error)})")


def _send(tracker: Tracker, event: list[Any], run: dict[str, Any], record: Path) -> None:
    kind, value, step = event
    if kind != "end" and step <= run["resumed_after"].get(kind, -1):
        return  # the run is doing again what it did between its resume point and its death
    if kind in _FILES and not Path(value).is_file():
        return
    if kind == "metrics":
        _send_row(tracker, value, step, run)
    else:
        getattr(tracker, kind)(value, step)
    run["sent"][kind] = step
    write_text(record, json.dumps(run))


def _send_row(tracker: Tracker, values: dict[str, float], step: int, run: dict[str, Any]) -> None:
    """A value that the tracker refuses is dropped alone. That it takes the step tells a refusal from an outage."""
    refused: list[str] = run.setdefault("refused", [])
    singles = [key for key in values if key in refused]
    try:
        tracker.metrics({key: value for key, value in values.items() if key not in refused}, step)
    except Exception:
        tracker.metrics({STEP: step}, step)
        singles = [key for key in values if key != STEP]
    for key in singles:
        try:
            tracker.metrics({key: values[key]}, step)
        except Exception as error:
            if key not in refused:
                tracker.metrics({STEP: step}, step)
                refused.append(key)
                note(f"{run['tracker']} refuses {key} ({_reason(error)}). The run's own folder has it.")


def _reason(error: Exception) -> str:
    """A client's message may hold a key, or an address's password."""
    return " ".join([f"{type(error).__name__}:", *Redactor().without_secrets(str(error)).split()])[:300].rstrip(":.")


if __name__ == "__main__":
    forward(Path(sys.argv[1]))
