"""SOURCEs on the Hub: choose from a commit's list of files, then download only those that are needed."""

from dataclasses import dataclass, fields, replace
from pathlib import Path

from zoo.errors import ZooError, did_you_mean
from zoo.sources import layout
from zoo.sources.address import Address
from zoo.sources.choice import choose
from zoo.sources.companions import companions_of
from zoo.sources.layout import Beside
from zoo.sources.local import with_repo_point
from zoo.sources.snapshot import RepoPath, Snapshot, open_snapshot
from zoo.sources.source import Source

_MEMBERS = ("data", "parameters", "parameter_list", "_stable_baselines3_version", "system_info.txt")


@dataclass(frozen=True)
class Fetched:
    source: Source
    folder: Path  # the checkpoint's folder in the cache
    files: list[Path]  # everything that was needed


def fetch(name: str, address: Address, *, load_best: bool = False, for_training: bool = False) -> Fetched:
    """Download the checkpoint at an address, with its companions, all from one commit."""
    snapshot = open_snapshot(address.repo_id, address.revision)
    checkpoint, point = _select(snapshot, address, load_best)
    found = layout.beside(checkpoint) if checkpoint else None
    if found:
        card = found.card or layout.child(snapshot.root, "README.md")
        found = replace(found, card=card, replay_buffer=found.replay_buffer if for_training else None)
    if checkpoint and not for_training:
        point = None
    wanted = [point, *(_members(checkpoint) if checkpoint else ()), *(_files(found).values() if found else ())]
    paths = list(dict.fromkeys(entry.path for entry in wanted if entry))
    root = snapshot.download(paths)
    snapshot.remember()

    source = None
    if checkpoint and found:
        on_disk: Beside = replace(found, **{key: root / entry.path for key, entry in _files(found).items()})  # type: ignore[arg-type]
        path = root / checkpoint.path
        source = Source(name, path, companions_of(path, on_disk, [checkpoint.parent.name, snapshot.root.name]))
    if point:
        source = with_repo_point(name, source, root / point.path, for_training=for_training)
    assert source is not None
    folder = root / checkpoint.parent.path if checkpoint else root
    source = replace(source, repo_id=snapshot.repo_id, commit=snapshot.commit)
    return Fetched(source, folder, [root / path for path in paths])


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
    for entry in layout.entries(checkpoint):
        if entry.name.startswith("zoo"):
            members += layout.entries(entry) if entry.is_dir() else [entry]
        elif entry.name in _MEMBERS or entry.name.endswith((".pth", ".npy", ".npz")):
            members.append(entry)
    return [entry for entry in members if not entry.is_dir()]


def _files(found: Beside[RepoPath]) -> dict[str, RepoPath]:
    values = {each.name: getattr(found, each.name) for each in fields(found)}
    return {key: value for key, value in values.items() if isinstance(value, RepoPath) and not value.is_dir()}
