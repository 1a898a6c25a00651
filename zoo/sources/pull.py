"""Copy an agent from the Hub into a folder."""

import os
from dataclasses import replace
from pathlib import Path

from zoo.errors import ZooError
from zoo.notes import recording
from zoo.sources import peek
from zoo.sources.address import checked_revision, parse_address
from zoo.sources.origin import Origin, read_origin, write_origin
from zoo.sources.place import COMPANION_NAMES, digest, place
from zoo.sources.remote import fetch


def pull(
    repo_id: str, out: str | os.PathLike[str] | None = None, *, revision: str | None = None, force: bool = False
) -> Path:
    """Download one commit's checkpoint, companions, card and resume point, and return the folder, itself a SOURCE.

    `out` defaults to the repo's name in the current folder. An earlier pull of the same repo there is brought up
    to date; any other file is only replaced with `force`.
    """
    address = parse_address(repo_id)
    if revision is not None:
        if address.revision not in (None, revision):
            raise ZooError(f"{repo_id} names another revision than {revision}. Give only one.")
        address = replace(address, revision=checked_revision(revision))
    folder = Path(address.repo_id.partition("/")[2] if out is None else out).expanduser()
    with recording():
        fetched = fetch(repo_id, address, with_state=True)
        fetched.source.read()  # a zip of something else fails here, before anything is written
        files = fetched.files
        earlier = read_origin(folder)
        before = earlier.files if earlier else {}
        same_repo = earlier is not None and earlier.repo_id == address.repo_id
        place(files, folder, stale={*before, *COMPANION_NAMES}, ours=before if same_repo else {}, force=force)
    digests = {name: digest(path) for name, path in files.items()}
    zips = [peek.fingerprint(path) for path in files.values() if peek.members(path)]
    write_origin(folder, Origin(address.repo_id, fetched.commit, digests, zips))
    return folder
