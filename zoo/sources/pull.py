"""Copying a repo's files into a folder of the user's, without losing anything that is there."""

import os
import shutil
from collections.abc import Collection, Mapping
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from zoo.errors import ZooError
from zoo.files import atomic, refuse_links, sha256_of
from zoo.notes import note, printable, recording
from zoo.run_folder import peek
from zoo.run_folder.layout import ARGS, BUFFER, CONFIG, ENV_KWARGS, REPO_POINT, STATISTICS_NAMES
from zoo.sources.address import checked_revision, parse_address
from zoo.sources.remote import fetch
from zoo.sources.source import Origin, read_origin, write_origin

COMPANION_NAMES = (CONFIG, ARGS, ENV_KWARGS, *STATISTICS_NAMES, BUFFER, REPO_POINT)
"""The files that would be taken for a new agent's if an earlier one left them behind."""


def copy_into(
    files: Mapping[str, Path], folder: Path, *, stale: Collection[str], ours: Mapping[str, str], force: bool
) -> None:
    """Copy `files` into `folder` and remove the `stale` ones. Nothing changes until every copy is complete.

    Without `force`, a file may only go if it still has the digest that `ours` gives for it.
    """
    if folder.exists() and not folder.is_dir():
        raise ZooError(f"{folder} is a file. Give the name of a folder to write.")
    if blocked := [name for name in files if (folder / name).is_dir()]:
        raise ZooError(f"{folder / blocked[0]} is a folder, where a file must go. Choose another place.")
    held = {name: sha256_of(folder / name) for name in {*files, *stale} if (folder / name).is_file()}
    changed = [name for name in files if name not in held or held[name] != sha256_of(files[name])]
    removed = [name for name in held if name not in files]
    lost = sorted(name for name in (*changed, *removed) if name in held and held[name] != ours.get(name))
    if lost and not force:
        raise ZooError(
            f"{folder} already holds {printable(', '.join(lost))}. Choose another folder, or pass --force to replace."
        )
    refuse_links(folder, [(folder / name).parent for name in (*changed, *removed)])
    if not folder.exists():
        with atomic(folder) as partial:
            for name, path in files.items():
                (partial / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(path, partial / name)
        return
    with ExitStack() as pending:
        for name in changed:
            shutil.copyfile(files[name], pending.enter_context(atomic(folder / name)))
    for name in removed:
        (folder / name).unlink()
    if removed:
        note(f"Removed {', '.join(sorted(removed))} from {folder}, where they belonged to the earlier agent.")


def pull(
    repo_id: str,
    out: str | os.PathLike[str] | None = None,
    *,
    revision: str | None = None,
    statistics: str | os.PathLike[str] | None = None,
    force: bool = False,
) -> Path:
    """Download one commit's checkpoint, companions, card and resume point, and return the folder, itself a SOURCE.

    An earlier pull of the same repo there is brought up to date.

    :param repo_id: `owner/repo`, `hf://owner/repo[@revision][/file]` or the URL of a repo or of a file in it.
    :param out: The folder to write. By default the repo's name, in the current folder.
    :param revision: A branch, a tag or a commit hash.
    :param statistics: The repo's VecNormalize file to take, where several could be the agent's.
    :param force: Replace files that were edited, or that no pull wrote.
    """
    if not (
        isinstance(repo_id, str) and isinstance(revision, str | None) and isinstance(out, str | os.PathLike | None)
    ):
        raise ZooError("pull takes repo_id and revision as text, such as 'owner/repo' and 'v2', and a folder as out.")
    address = parse_address(repo_id)
    if revision is not None:
        if address.revision not in (None, revision):
            raise ZooError(f"{repo_id} names another revision than {revision}. Give only one.")
        address = replace(address, revision=checked_revision(revision))
    folder = Path(address.repo_id.partition("/")[2] if out is None else out).expanduser()
    with recording():
        fetched = fetch(repo_id, address, with_state=True)
        fetched.source.read()  # a zip of something else fails here, before anything is written
        files = fetched.files(statistics)
        earlier = read_origin(folder)
        before = earlier.files if earlier else {}
        same_repo = earlier is not None and earlier.repo_id == address.repo_id
        copy_into(files, folder, stale={*before, *COMPANION_NAMES}, ours=before if same_repo else {}, force=force)
    digests = {name: sha256_of(path) for name, path in files.items()}
    zips = [peek.fingerprint(path) for path in files.values() if peek.members(path)]
    write_origin(folder, Origin(address.repo_id, fetched.commit, digests, zips))
    return folder
