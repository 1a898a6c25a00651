"""A run as its repo holds it, in `resume/`: its newest point, its finished rounds, its logs and its best model."""

import hashlib
import io
import re
import shutil
import zipfile
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import IO

from zoo.errors import ZooError
from zoo.files import atomic
from zoo.publishing.progress import dump_progress, progress_of
from zoo.run_folder import layout
from zoo.run_folder.layout import REPO_BEST, REPO_LOGS, REPO_POINT, REPO_PROGRESS, ROUNDS, round_file
from zoo.run_folder.logs import MAX_BYTES
from zoo.state.capture import read_point
from zoo.state.packing import blamed_on
from zoo.state.public import copy_without_text

_BUNDLE = re.compile(rf"{ROUNDS}/(?P<first>\d{{6,9}})-(?P<last>\d{{6,9}})-(?P<stamp>\w+)\.zip")
_LOG = re.compile(rf"({layout.OWN_LOGS}/)?(([\w-]+\.)*monitor\.csv|progress\.csv|evaluations\.npz)", re.ASCII)
_ROUND = re.compile(r"\d{6,9}\.zip")


class RunFiles:
    """The files to upload for one resume point of the run in `folder`. They are written to `scratch`."""

    def __init__(self, point: Path | IO[bytes], folder: Path, scratch: Path, *, is_published: bool = False) -> None:
        self._folder, self._scratch = folder, scratch
        (scratch / ROUNDS).mkdir(parents=True)
        copy_without_text(point, scratch / REPO_POINT)
        progress = progress_of(scratch / REPO_POINT, round_file(folder, 0))
        self.progress = replace(
            progress,
            is_published=is_published,
            has_next_round=progress.is_finished and round_file(folder, progress.round).is_file() and not is_published,
        )
        with zipfile.ZipFile(scratch / REPO_LOGS, "w", zipfile.ZIP_DEFLATED) as archive:
            for path in filter(_is_plain_file, layout.log_files(folder)):
                archive.writestr(
                    zipfile.ZipInfo(path.relative_to(folder).as_posix()), path.read_bytes(), zipfile.ZIP_DEFLATED
                )
        if _is_plain_file(best := folder / layout.BEST_MODEL):
            shutil.copyfile(best, scratch / REPO_BEST)

    def changes(self, held: Collection[str]) -> tuple[dict[str, Path], list[str]]:
        """What to add to a repo that holds the files `held`, and what to remove. No round is sent twice."""
        (self._scratch / REPO_PROGRESS).write_text(dump_progress(self.progress), encoding="utf-8")
        names = [name for name in layout.REPO_RUN_FILES if (self._scratch / name).exists()]
        kept = self._bundles_to_keep(held)
        first = int(kept[-1]["last"]) + 1 if kept else 0
        if first < self.progress.round:
            names.append(self._bundle(range(first, self.progress.round)))
        staying = {*names, *(bundle[0] for bundle in kept)}
        removed = [name for name in held if layout.is_run_file(name) and name not in staying]
        return {name: self._scratch / name for name in names}, removed

    def _bundles_to_keep(self, held: Collection[str]) -> list[re.Match[str]]:
        """Another machine may have trained the same rounds. Up to one that is our own, all are."""
        bundles: list[re.Match[str]] = []
        for bundle in filter(None, map(_BUNDLE.fullmatch, sorted(held))):
            if int(bundle["first"]) == (int(bundles[-1]["last"]) + 1 if bundles else 0):
                bundles.append(bundle)
        while bundles and not (
            (last := int(bundles[-1]["last"])) < self.progress.round
            and bundles[-1]["stamp"] == _stamp(round_file(self._folder, last))
        ):
            bundles.pop()
        return bundles

    def _bundle(self, rounds: range) -> str:
        paths = [round_file(self._folder, index) for index in rounds]
        for path in paths:
            if not _is_plain_file(path):
                raise ZooError(f"{path} is missing, so the run can't be restored from a repo. Start it anew.")
        name = f"{ROUNDS}/{rounds[0]:06d}-{rounds[-1]:06d}-{_stamp(paths[-1])}.zip"
        with zipfile.ZipFile(self._scratch / name, "w") as archive:
            for path in paths:
                copy_without_text(path, content := io.BytesIO())
                archive.writestr(zipfile.ZipInfo(path.name), content.getvalue())
        return name


def _is_plain_file(path: Path) -> bool:
    """A link in someone else's folder could point at any file of ours."""
    return path.is_file() and not path.is_symlink()


def _stamp(finished_round: Path) -> str:
    """It tells one training of a round from any other, by the time that the run had taken."""
    if not finished_round.is_file():
        return ""
    point = read_point(finished_round)
    about = point["run"]["id"], point["run"]["steps"], point["logs"]["offsets"].get("seconds")
    return hashlib.sha256(repr(about).encode()).hexdigest()[:8]


def unpack_history(repo: Path, folder: Path) -> None:
    """Write the logs, the best model and the finished rounds of a downloaded repo into a run's folder.

    Only members with the names that a run gives them are taken. A round that the folder has already stays.
    """
    if (repo / REPO_LOGS).is_file():
        with blamed_on(repo / REPO_LOGS), zipfile.ZipFile(repo / REPO_LOGS) as archive:
            for member in _members(archive, _LOG, MAX_BYTES):
                with atomic(folder / member.filename, within=folder) as partial:
                    partial.write_bytes(archive.read(member))
    if (repo / REPO_BEST).is_file():
        with atomic(folder / layout.BEST_MODEL) as partial:
            shutil.copyfile(repo / REPO_BEST, partial)
    for bundle in sorted((repo / ROUNDS).glob("*-*-*.zip")):
        with blamed_on(bundle), zipfile.ZipFile(bundle) as archive:
            members = _members(archive, _ROUND, bundle.stat().st_size)
            is_ours = members and bundle.stem.endswith(f"-{_stamp(folder / ROUNDS / members[-1].filename)}")
            for member in () if is_ours else members:
                with atomic(folder / ROUNDS / member.filename, within=folder) as partial:
                    copy_without_text(io.BytesIO(archive.read(member)), partial)


def _members(archive: zipfile.ZipFile, names: re.Pattern[str], most_bytes: int) -> list[zipfile.ZipInfo]:
    members = [member for member in archive.infolist() if names.fullmatch(member.filename)]
    if sum(member.file_size for member in members) > max(most_bytes, 20 * sum(each.compress_size for each in members)):
        raise ValueError("it unpacks to more than a run could have written")
    return members
