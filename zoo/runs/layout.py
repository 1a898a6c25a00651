"""Which file in a folder is the agent, and which files belong to it.

Everything here goes by names alone, so the same rules serve a folder on disk and a Hub repo not yet downloaded.
"""

import re
from dataclasses import dataclass
from typing import Generic

from zoo.runs.listing import E, Entry, child, files, folders, is_folder

BEST_MODEL = "best_model.zip"
EVALUATIONS = "evaluations.npz"
PROGRESS = "progress.csv"
MONITOR = "monitor.csv"  # the end of each env's episode log, as in 0.monitor.csv
CONFIG = "config.yml"
ARGS = "args.yml"
ENV_KWARGS = "env_kwargs.yml"
STATISTICS = "vecnormalize.pkl"
BUFFER = "replay_buffer.pkl"
RESUME_FOLDER = "resume"
REPO_POINT = f"{RESUME_FOLDER}/point.zip"
METRICS_ZIP = "train_eval_metrics.zip"
SEARCH_DEPTH = 6

_ZIP = re.compile(r"(\.zip)+$", re.IGNORECASE)
_PERIODIC = re.compile(r"(?P<prefix>.*)_(?P<steps>\d+)_steps")


@dataclass(frozen=True)
class SidecarFiles(Generic[E]):
    """The files that go with one checkpoint."""

    config: E | None
    args: E | None
    env_kwargs: E | None
    statistics: E | None
    replay_buffer: E | None
    card: E | None
    own_statistics: bool  # False when they may have been saved with another checkpoint in the folder
    alone: bool  # no unrelated agent shares the folder


def stem(entry: Entry) -> str:
    """The name without its `.zip`, or the `.zip.zip` that a second save gives."""
    return _ZIP.sub("", entry.name)


def periodic_steps(entry: Entry) -> int | None:
    """The N of a CheckpointCallback's `<prefix>_N_steps.zip`."""
    match = _PERIODIC.fullmatch(stem(entry))
    return int(match["steps"]) if match else None


def is_best(entry: Entry) -> bool:
    return f"{stem(entry).lower()}.zip" == BEST_MODEL


def is_snapshot(entry: Entry) -> bool:
    """Whether a checkpoint was saved on the way, and not at the end of its run."""
    return is_best(entry) or periodic_steps(entry) is not None


def zips(folder: E) -> list[E]:
    """The zips in a folder that may be agents."""
    return [entry for entry in files(folder, ".zip") if entry.name.lower() != METRICS_ZIP]


def is_unzipped(folder: E) -> bool:
    """Whether a folder holds the members of a checkpoint."""
    data = child(folder, "data")
    weights = child(folder, "policy.pth", "parameters", "_stable_baselines3_version")
    return data is not None and not is_folder(data) and (weights is not None or not zips(folder))


def settings_folder(folder: E) -> E | None:
    """RL Zoo's `<env>/` in a run folder, which holds config.yml, args.yml and the statistics."""
    found = [entry for entry in folders(folder) if child(entry, CONFIG, ARGS) and not zips(entry)]
    found = [entry for entry in found if child(entry, ARGS) or folder.name.startswith(entry.name)]
    return found[0] if len(found) == 1 else None


def resume_points(folder: E) -> list[E]:
    """A run folder's resume points, newest first."""
    points = child(folder, RESUME_FOLDER)
    numbered = [entry for entry in zips(points) if stem(entry).isdecimal()] if points else []
    return sorted(numbered, key=lambda entry: int(stem(entry)), reverse=True)


def repo_point(folder: E) -> E | None:
    """The resume point of a repo, or of a pulled copy."""
    return child(child(folder, RESUME_FOLDER), "point.zip")


def finals(folder: E) -> list[E]:
    """The zips in a folder that are no snapshot: in a run folder, only `<env>.zip`."""
    found = [entry for entry in zips(folder) if not is_snapshot(entry)]
    settings = settings_folder(folder) if len(found) > 1 else None
    if settings and re.fullmatch(rf"{re.escape(settings.name)}_.*", folder.name):
        return [entry for entry in found if stem(entry) == settings.name] or found
    return found


def latest_snapshots(folder: E) -> list[E]:
    """The newest periodic checkpoint of each prefix, or else best_model.zip."""
    newest = {}
    for entry in sorted(zips(folder), key=lambda entry: periodic_steps(entry) or 0):
        if match := _PERIODIC.fullmatch(stem(entry)):
            newest[match["prefix"]] = entry
    return list(newest.values()) or [entry for entry in zips(folder) if is_best(entry)]


def subfolders(folder: E) -> list[E]:
    """The folders that may hold other agents: neither resume points nor the unzipped copy of a zip."""
    skipped = {stem(entry) for entry in zips(folder)}
    points = child(folder, RESUME_FOLDER) if resume_points(folder) or repo_point(folder) else None
    found = (entry for entry in folders(folder) if entry != points)
    return [entry for entry in found if not (entry.name in skipped and is_unzipped(entry))]


def candidates(folder: E, *, best: bool = False, depth: int = SEARCH_DEPTH) -> list[E]:
    """The checkpoints that a folder may mean: its own, or failing that, those of the folders below it."""
    if best:
        own = [entry for entry in zips(folder) if is_best(entry)]
    else:
        own = [folder] if is_unzipped(folder) else finals(folder) or latest_snapshots(folder)
    if own or depth == 0:
        return own
    below = [found for entry in subfolders(folder) for found in candidates(entry, best=best, depth=depth - 1)]
    # Plain SB3 scripts give each callback a folder: final/model.zip, best/best_model.zip, checkpoints/...
    ended = [entry for entry in below if not is_snapshot(entry)]
    one_run = len(ended) == 1 and not any(settings_folder(entry.parent) for entry in below)
    return ended if one_run else below


def beside(checkpoint: E) -> SidecarFiles[E]:
    """Find a checkpoint's companions in RL Zoo's, huggingface_sb3's or CheckpointCallback's layout."""
    folder, name = checkpoint.parent, stem(checkpoint)
    others = [entry for entry in finals(folder) if stem(entry) != name]
    alone = not others or (is_snapshot(checkpoint) and len(others) == 1)
    named = child(folder, name)  # `<env>/` beside `<env>.zip`, or the unzipped checkpoint itself
    if named and not child(named, CONFIG, ARGS, STATISTICS, "vec_normalize.pkl"):
        named = None
    settings = named or settings_folder(folder)
    if settings and not named and not is_snapshot(checkpoint) and not folder.name.startswith(settings.name):
        settings = None  # they are another zip's

    def shared(*names: str) -> E | None:
        return child(settings, *names) or child(folder, *names)

    statistics = _named_for(checkpoint, "vecnormalize", "vecnorm", "vecnormalizestats")
    buffer = _named_for(checkpoint, "replaybuffer", "buffer")
    last = not is_snapshot(checkpoint) and (alone or named is not None)
    best_alone = is_best(checkpoint) and len(zips(folder)) == 1 and settings is None
    return SidecarFiles(
        config=shared(CONFIG),
        args=shared(ARGS),
        env_kwargs=shared(ENV_KWARGS),
        statistics=statistics or shared(STATISTICS, "vec_normalize.pkl"),
        replay_buffer=buffer or (child(folder, BUFFER) if last else None),
        card=child(folder, "README.md"),
        own_statistics=statistics is not None or last or best_alone,
        alone=alone,
    )


def _named_for(checkpoint: E, *kinds: str) -> E | None:
    """A pickle that carries the checkpoint's name, such as `m_vecnormalize.pkl` or `m_vecnormalize_500_steps.pkl`."""
    name = stem(checkpoint)
    wanted = [text for kind in kinds for text in (f"{name}{kind}", f"{kind}{name}")]
    if match := _PERIODIC.fullmatch(name):
        wanted += [f"{prefix}{kind}{match['steps']}steps" for kind in kinds for prefix in (match["prefix"], "")]
    pickles = {_bare(entry.name[:-4]): entry for entry in files(checkpoint.parent, ".pkl")}
    return next((pickles[_bare(text)] for text in wanted if _bare(text) in pickles), None)


def _bare(name: str) -> str:
    return re.sub(r"[-_. ]", "", name.lower())
