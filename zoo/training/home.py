"""The repo of `push_to` as a run's home: a script whose folder is empty, or behind, takes its run from there."""

from dataclasses import replace
from pathlib import Path

from stable_baselines3.common.base_class import BaseAlgorithm

from zoo.agents.describe import trust_of
from zoo.checkpoint.manifest import Manifest
from zoo.errors import ZooError
from zoo.files import atomic, delete, refuse_links
from zoo.notes import note, say
from zoo.publishing import repo
from zoo.publishing.names import target_repo
from zoo.publishing.progress import Claim, Progress, progress_in, progress_of
from zoo.publishing.run_files import unpack_history
from zoo.recipes.known_envs import split_module
from zoo.recipes.trust import Trust
from zoo.run_folder import layout, peek
from zoo.run_folder.folder import RunFolder, locked, make_numbered_folder, read_status, write_companions, write_status
from zoo.sources.address import is_safe_path
from zoo.sources.client import NoRepoError, NoRevisionError, OutageError, require_token
from zoo.sources.local import newest_intact
from zoo.sources.own_runs import remember_trust
from zoo.sources.snapshot import fetch_snapshot
from zoo.state.capture import read_point
from zoo.state.packing import PREFIX, blamed_on, copy_members
from zoo.state.public import copy_without_text
from zoo.training.description import describe_live
from zoo.training.options import Options


def bring_run(model: BaseAlgorithm, options: Options) -> Options:
    """Put the repo's run in the folder, if it is this model's and the folder has less of it. Return where it is."""
    repo_id = target_repo(options.push_to or "")
    require_token(repo_id)
    manifest, description = describe_live(model)
    folder = Path(options.folder) if options.folder else None
    has_run = bool(folder and layout.resume_points(folder))
    try:
        snapshot = fetch_snapshot(repo_id, retry=not has_run)
        theirs = progress_in(snapshot)
    except (NoRepoError, NoRevisionError):
        return options
    except OutageError as outage:
        if not has_run:
            note(
                f"{outage} So this run starts anew, though {repo_id} may hold more of it. The repo's run stays until "
                "this one gets further; to go on from it, run this again with an empty folder once the Hub answers"
            )
        return options
    if not (theirs and Claim(model=description).is_same_run(theirs) and _lacks(folder, theirs, repo_id)):
        return options
    repo.require_ownership(repo_id)  # a point can set anything in the script's objects
    downloaded = snapshot.download([name for name in snapshot.sizes if layout.is_run_file(name)])
    if not peek.is_intact(downloaded / layout.REPO_POINT):
        raise ZooError(f"The resume point in {repo_id} is damaged. To start again, pass another repo or force=True.")
    name = layout.env_file_name(split_module(manifest.env_id or "env")[1])
    with blamed_on(downloaded / layout.REPO_POINT):
        if is_safe_path(
            saved := layout.env_file_name(read_point(downloaded / layout.REPO_POINT)["run"].get("name") or "")
        ):
            name = saved
    folder = folder or make_numbered_folder(Path(options.log_folder) / manifest.algorithm, name)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with locked(folder):
            _write(downloaded, RunFolder(folder, name), manifest, trust_of(model, manifest), options)
    except OSError as error:
        raise ZooError(f"Can't use {folder} as a run's folder: {error.strerror}. Pass another.") from None
    if theirs.is_published:
        write_status(folder, read_status(folder) | {"pushed_to": options.push_to})
    say(f"Took the run at step {theirs.steps:,} from {repo_id} into {folder}.")
    return replace(options, folder=folder)


def _lacks(folder: Path | None, theirs: Progress, repo_id: str) -> bool:
    """A run that began apart from the repo's is the user's work, and stays."""
    if folder is None or not (points := layout.resume_points(folder)):
        return folder is None or read_status(folder).get("state") != "finished"
    point = newest_intact(points, with_state=True)
    ours = progress_of(point) if point else None
    if ours and ours.run != theirs.run and ours.steps < theirs.steps:
        note(
            f"{folder} began apart from the run in {repo_id}, which is further. To go on with that, pass another folder"
        )
    return ours is None or (ours.run == theirs.run and ours.position < theirs.position)


def _write(downloaded: Path, folder: RunFolder, manifest: Manifest, trust: Trust, options: Options) -> None:
    """The point comes last, so that a start that is killed before it brings everything again."""
    point, path = downloaded / layout.REPO_POINT, folder.path
    progress = progress_of(point)
    if not (read_status(path).get("state") or layout.resume_points(path)):
        logs = [path / member.filename for member in peek.members(downloaded / layout.REPO_LOGS)]
        best = [folder.best] * (downloaded / layout.REPO_BEST).is_file()
        for file in filter(Path.exists, (folder.final, folder.settings / layout.CONFIG, *best, *logs)):
            raise ZooError(f"{path} holds {file.name}, which the repo's run would replace. Pass another folder.")
    refuse_links(path, [*folder.subfolders, path / layout.OWN_LOGS, path / layout.ROUNDS])
    counts = {"name": options.name, "num_timesteps": progress.steps}
    write_status(path, {"state": "stopped", **counts})
    unpack_history(downloaded, path)
    write_companions(folder.settings, manifest, options.lasting())
    if progress.is_finished:
        with atomic(folder.final) as partial:
            copy_members(point, partial, lambda name: not name.startswith(PREFIX))
            remember_trust(partial, trust)
    else:
        delete(folder.final)
    with atomic(folder.point(progress.steps)) as partial:
        copy_without_text(point, partial)
        remember_trust(partial, trust)
    if progress.is_finished:
        write_status(path, {"state": "finished", **counts, "total_timesteps": progress.steps})
