"""SOURCEs on the Hub: choose from a commit's list of files, then download only those that are needed."""

from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

from zoo.errors import ZooError, did_you_mean
from zoo.runs import layout
from zoo.runs.layout import SidecarFiles
from zoo.runs.listing import child, entries
from zoo.sources.address import Address
from zoo.sources.companions import companions_of
from zoo.sources.local import choose, with_repo_point
from zoo.sources.snapshot import RepoPath, Snapshot, open_snapshot
from zoo.sources.source import Source

_MEMBERS = ("data", "parameters", "parameter_list", "_stable_baselines3_version", "system_info.txt")


@dataclass(frozen=True)
class Fetched:
    source: Source
    commit: str
    files: dict[str, Path]  # all that was needed, by its name seen from the checkpoint's folder


def fetch(
    name: str, address: Address, *, load_best: bool = False, with_state: bool = False, for_training: bool = False
) -> Fetched:
    """Download the checkpoint at an address and its companions, all from one commit.

    The replay buffer and the resume point come too `with_state`.
    """
    snapshot = open_snapshot(address.repo_id, address.revision)
    checkpoint, point = _select(snapshot, address, load_best)
    point = point if with_state or not checkpoint else None
    wanted = {layout.REPO_POINT: point} if point else {}
    if checkpoint:
        found = layout.beside(checkpoint)
        card = found.card or child(snapshot.root, "README.md")
        found = replace(found, card=card, replay_buffer=found.replay_buffer if with_state else None)
        for entry in (*_members(checkpoint), *_files(found).values()):
            wanted[entry.path.removeprefix(f"{checkpoint.parent.path}/")] = entry
    root = snapshot.download([entry.path for entry in wanted.values()])
    snapshot.remember()

    if checkpoint:
        paths: dict[str, Any] = {key: root / entry.path for key, entry in _files(found).items()}
        names = [checkpoint.parent.name, snapshot.root.name]
        path = root / checkpoint.path
        source = Source(name, path, companions_of(path, replace(found, **paths), names))  # type: ignore[arg-type]
    if point:
        source = with_repo_point(name, source if checkpoint else None, root / point.path, for_training=for_training)
    source = replace(source, repo_id=snapshot.repo_id, commit=snapshot.commit)
    return Fetched(source, snapshot.commit, {name: root / entry.path for name, entry in wanted.items()})


def _select(snapshot: Snapshot, address: Address, load_best: bool) -> tuple[RepoPath | None, RepoPath | None]:
    """The checkpoint that an address means, and the resume point that goes with it. At least one is there."""
    place = _locate(snapshot, address)
    if not place.is_dir():
        if place == layout.repo_point(place.parent.parent):
            return None, place
        if not load_best:
            return place, None
        place = place.parent
    found = layout.candidates(place, best=load_best)
    point = None if load_best else layout.repo_point(place) or next(iter(layout.resume_points(place)), None)
    if point and not found:
        return None, point
    where = str(address) if address.file or address.revision else address.repo_id
    return choose(found, where, lambda entry: str(replace(address, file=entry.path)), best=load_best), point


def _locate(snapshot: Snapshot, address: Address) -> RepoPath:
    file = address.file or ""
    for path in (f"{file}.zip", file, f"{file}.zip.zip"):
        if path in snapshot.sizes:
            return RepoPath(snapshot, path)
    if file in snapshot.folders:
        return RepoPath(snapshot, file)
    raise ZooError(
        f"{address.repo_id} has no file {file}.{did_you_mean(file, snapshot.sizes)} "
        "Leave the file out to have the checkpoint found."
    )


def _members(checkpoint: RepoPath) -> list[RepoPath]:
    """A zip itself, or what an unzipped checkpoint is made of."""
    if not checkpoint.is_dir():
        return [checkpoint]
    members = []
    for entry in entries(checkpoint):
        if entry.name.startswith("zoo"):
            members += entries(entry) if entry.is_dir() else [entry]
        elif entry.name in _MEMBERS or entry.name.endswith((".pth", ".npy", ".npz")):
            members.append(entry)
    return [entry for entry in members if not entry.is_dir()]


def _files(found: SidecarFiles[RepoPath]) -> dict[str, RepoPath]:
    values = {each.name: getattr(found, each.name) for each in fields(found)}
    return {key: value for key, value in values.items() if isinstance(value, RepoPath) and not value.is_dir()}
