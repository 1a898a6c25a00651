"""Score an agent, put its repo together, and send that to the Hub in one commit."""

import math
import os
import tempfile
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from huggingface_hub import constants

from zoo.checkpoint.manifest import Manifest
from zoo.checkpoint.read import Checkpoint
from zoo.envs.setup import missing_statistics, setup_for
from zoo.errors import ZooError
from zoo.evaluation.evaluate import EvalRequest, evaluate_checkpoint
from zoo.evaluation.video import RenderError
from zoo.notes import note, recording, say
from zoo.publishing import contents, names, repo
from zoo.publishing.card import Card, make_card
from zoo.publishing.names import manifest_of
from zoo.recipes.known_envs import PROVIDERS
from zoo.recipes.parse import parse_recipe
from zoo.recipes.trust import Trust
from zoo.runs.layout import REPO_POINT
from zoo.sources.client import call, require_token
from zoo.sources.pull import place
from zoo.sources.resolve import resolve


def push(
    source: str | os.PathLike[str],
    repo_id: str,
    *,
    private: bool = False,
    dry_run: str | os.PathLike[str] | None = None,
    resumable: bool = False,
    episodes: int = 10,
    seed: int = 0,
    env: str | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    gym_packages: Sequence[str] = (),
    hyperparams: Mapping[str, Any] | None = None,
    trust: Collection[str] = (),
    device: str = "auto",
    load_best: bool = False,
    force: bool = False,
    video: bool = True,
) -> dict[str, Any]:
    """Publish an agent, or with `dry_run` write its repo to that folder. Returns its score, files and place.

    The agent may replace an earlier push of the same algorithm and env, or the agent that it was trained from.
    Replacing anything else takes `force`.
    """
    repo_id = names.target_repo(repo_id)
    if resumable and (load_best or hyperparams or env_kwargs):
        raise ZooError(
            "--resumable publishes a run as it stands. Leave out --load-best, --hyperparams and --env-kwargs."
        )
    if dry_run is None:
        require_token(repo_id)
    elif not isinstance(dry_run, str | os.PathLike) or not os.fspath(dry_run):
        raise ZooError("--dry-run takes the folder to write the repo to.")
    with recording(), tempfile.TemporaryDirectory(prefix="zoo-push-") as scratch:
        folder = Path(scratch)
        resolved = resolve(source, load_best=load_best, for_training=resumable)
        checkpoint = resolved.read(Trust.of(trust))
        state = contents.resume_state(resolved, checkpoint) if resumable else {}
        setup = setup_for(checkpoint, env=env, env_kwargs=env_kwargs, gym_packages=gym_packages)
        if checkpoint.lacks_statistics and not force:
            raise ZooError(f"{missing_statistics(checkpoint)}, or pass --force to publish the agent without them.")
        overrides = parse_recipe(hyperparams, "--hyperparams") if hyperparams else None
        agent = contents.write_agent(checkpoint, setup, folder, overrides=overrides)
        # An agent that goes back to the repo it came from may replace itself there, as its descendants may.
        lineage = replace(manifest_of(agent), parents=({"repo": resolved.repo_id}, *manifest_of(agent).parents))
        if dry_run is None:  # refuse before the evaluation, which can take long
            vacant = not call(lambda: repo.survey(repo_id, lineage, private=private, force=force), repo_id).agents

        known = {provider.module for provider in PROVIDERS}
        agent = replace(agent, trust=checkpoint.trust.plus(name for name in setup.packages if name not in known))
        score = _score(agent, EvalRequest(episodes, seed, device=device, video=folder / names.VIDEO if video else None))
        contents.write_descriptions(agent, score, folder)
        contents.write_history(resolved, folder)
        files = {**{path.name: path for path in sorted(folder.iterdir())}, **state}
        card = make_card(repo_id, agent, score, files)
        files[names.CARD] = folder / names.CARD

        result = {"repo": repo_id, "url": None, "commit": None, "folder": None, "files": sorted(files), **score}
        if dry_run is not None:
            files[names.CARD].write_text(card.text(), encoding="utf-8", newline="\n")
            place(files, Path(dry_run).expanduser(), stale=names.AGENT_FILES, ours={}, force=force)
            return {**result, "folder": os.fspath(dry_run)}
        commit = _upload(repo_id, lineage, files, card, private=private, force=force, vacant=vacant)
        return {**result, "url": f"{constants.ENDPOINT}/{repo_id}", "commit": commit}


def _score(agent: Checkpoint, request: EvalRequest) -> dict[str, Any]:
    setup = setup_for(agent)
    try:
        score = evaluate_checkpoint(agent, setup, request)
    except RenderError as error:
        note(f"The repo gets no video. {error}")
        score = evaluate_checkpoint(agent, setup, replace(request, video=None))
    if not (math.isfinite(score["mean_reward"]) and math.isfinite(score["std_reward"])):
        raise ZooError("The agent's score is not a finite number, so it is not published. `zoo inspect` may show why.")
    return score


def _upload(
    repo_id: str, manifest: Manifest, files: dict[str, Path], card: Card, *, private: bool, force: bool, vacant: bool
) -> str:
    def attempt() -> str:
        # Each attempt looks again: the repo may have moved on, even by our own commit whose answer was lost.
        occupant = repo.survey(repo_id, manifest, private=private, force=force)
        if occupant.commit is None:
            repo.create(repo_id, private)
            occupant = repo.survey(repo_id, manifest, private=private, force=force)
        if vacant and not force and not all(repo.holds(repo_id, name, files.get(name)) for name in occupant.agents):
            raise ZooError(
                f"Another agent was pushed to {repo_id} meanwhile, and this one would replace it. "
                "Choose another repo, or push again to replace it."
            )
        text = card.text(occupant.card, keep_foreign=not occupant.agents)
        files[names.CARD].write_text(text, encoding="utf-8", newline="\n")
        removed = [path for path in occupant.files if path not in files]
        message = f"Upload {manifest.algorithm} agent for {manifest.env_id}"
        commit = repo.commit(repo_id, occupant.commit, files, removed, message)
        if commit != occupant.commit:
            _report(repo_id, occupant, removed)
        return commit

    say(f"Uploading {sum(path.stat().st_size for path in files.values() if path.exists()) / 1e6:,.1f} MB to {repo_id}")
    return call(attempt, repo_id, writing=True)


def _report(repo_id: str, occupant: repo.Occupant, removed: list[str]) -> None:
    history = f"hf://{repo_id}@{occupant.commit}"
    if occupant.agents:
        note(f"The new agent and its card replace {repo.listing(occupant.agents)}, which stays at {history}.")
    if removed and (occupant.agents or removed != [REPO_POINT]):
        note(f"Removed {repo.listing(removed)}, left by what the repo held before.")
    elif removed:
        note(f"Removed the repo's resume point, which stays at {history}.")
    if occupant.others:
        note(f"{repo_id} also holds {repo.listing(occupant.others)}, so a SOURCE has to name the zip that it means.")
