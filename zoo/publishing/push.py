"""Score an agent, put its repo together, and send that to the Hub in one commit."""

import math
import os
import tempfile
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from huggingface_hub import constants

from zoo.checkpoint.manifest import Manifest
from zoo.checkpoint.read import Checkpoint, manifest_of
from zoo.errors import RenderError, ZooError
from zoo.evaluation.evaluate import record_player, score_of
from zoo.evaluation.player import EvalRequest, Player, find_player, isolated_evaluation, stored_player
from zoo.files import user_path
from zoo.notes import note, say
from zoo.publishing import names, repo
from zoo.publishing.card import Card, make_card
from zoo.recipes.parse import ENV_KEYS, parse_recipe
from zoo.run_folder.layout import REPO_POINT
from zoo.sources.client import call, require_token
from zoo.sources.pull import copy_into
from zoo.sources.resolve import resolve


@dataclass(frozen=True)
class _Destination:
    repo_id: str
    lineage: Manifest  # decides what the agent may replace
    private: bool
    force: bool

    def check_target(self) -> repo.RepoState:
        return repo.check_target(self.repo_id, self.lineage, private=self.private, force=self.force)


def push(
    source: Any,
    repo_id: str,
    *,
    private: bool = False,
    dry_run: str | os.PathLike[str] | None = None,
    resumable: bool = False,
    episodes: int = 10,
    seed: int = 0,
    deterministic: bool = True,
    video: bool = True,
    commit_message: str | None = None,
    env: Any = None,
    env_kwargs: Mapping[str, Any] | None = None,
    gym_packages: Sequence[str] = (),
    hyperparams: Mapping[str, Any] | None = None,
    trust: Collection[str] = (),
    device: str = "auto",
    load_best: bool = False,
    statistics: str | os.PathLike[str] | None = None,
    force: bool = False,
) -> dict[str, Any]:
    """Score an agent, record a video, and publish it with a card in one commit.

    The agent may replace an earlier push of the same algorithm and env, or the agent that it was trained from.

    :param source: A zip, a run folder, a Hub repo, a shipped agent, a live SB3 model or an Agent.
    :param repo_id: `owner/repo`. The repo is created if need be.
    :param private: Create the repo as private, and refuse one that is public.
    :param dry_run: A folder to write the repo to, instead of the Hub.
    :param resumable: Add a run's resume point, so that a resume from the repo is exact.
    :param episodes: How many episodes to score.
    :param seed: The seed of those episodes.
    :param deterministic: Take the likeliest actions instead of sampling them.
    :param video: Record `replay.mp4`, where the env can be drawn.
    :param commit_message: By default it names the algorithm and the env.
    :param env: An id, `module:Class`, a class, a factory, an env or a VecEnv. By default, the agent's own.
    :param env_kwargs: Arguments for the env, on top of the recorded ones.
    :param gym_packages: Modules that register envs.
    :param hyperparams: Values that a SOURCE lacks, such as a schedule that can't be recovered.
    :param trust: The dotted names of your own code that a SOURCE may use.
    :param device: Where a SOURCE's networks run. A live model stays where it is.
    :param load_best: Take a run's best model instead of its last.
    :param statistics: The VecNormalize file to use, where several could be the agent's.
    :param force: Replace other work, and publish an agent whose statistics are lost.
    :return: What `evaluate` returns, with `repo`, `files`, and `url` and `commit` or else `folder`.
    """
    repo_id = names.target_repo(repo_id)
    request = EvalRequest(
        env, env_kwargs, gym_packages, trust, device, load_best, episodes, seed, deterministic, statistics
    )
    if not isinstance(video, bool) or not isinstance(commit_message, str | None):
        raise ZooError("video is True or False, and commit_message is text.")
    if (resumable or hyperparams) and not isinstance(source, str | os.PathLike):
        raise ZooError("resumable and hyperparams are for a SOURCE, such as the folder that zoo.learn returned.")
    if resumable and (load_best or hyperparams or env_kwargs):
        raise ZooError(
            "--resumable publishes a run as it stands. Leave out --load-best, --hyperparams and --env-kwargs."
        )
    if dry_run is None:
        require_token(repo_id)
    elif not isinstance(dry_run, str | os.PathLike) or not os.fspath(dry_run):
        raise ZooError("--dry-run takes the folder to write the repo to.")
    with isolated_evaluation(request), tempfile.TemporaryDirectory(prefix="zoo-push-") as scratch:
        folder = Path(scratch)
        if resumable:
            player = stored_player(resolve(source, for_training=True, statistics=statistics), request)
        else:
            player = find_player(source, request)
        from zoo.publishing import contents  # torch takes seconds to import, so refusals come first

        origin = player.source
        state = contents.resume_state(origin, player.checkpoint) if resumable and origin and player.checkpoint else {}
        overrides = parse_recipe(hyperparams, "--hyperparams") if hyperparams else None
        if player.missing_statistics and not force:
            raise ZooError(f"{player.missing_statistics}, or pass --force to publish the agent without them.")
        agent = contents.write_agent(player, folder, overrides=overrides)
        # An agent that goes back to the repo it came from may replace itself there, as its descendants may.
        parents = ({"repo": origin and origin.repo_id}, *manifest_of(agent).parents)
        to = _Destination(repo_id, replace(manifest_of(agent), parents=parents), private, force)
        had_no_agent = (
            dry_run is None and not call(to.check_target, repo_id).agents
        )  # refuse before the scoring, which takes long

        score = _score(_as_published(player, agent), request, folder / names.VIDEO if video else None)
        contents.write_descriptions(agent, score, folder)
        contents.write_history(origin, folder)
        files = {**{path.name: path for path in sorted(folder.iterdir())}, **state}
        card = make_card(repo_id, agent, score, files)
        files[names.CARD] = folder / names.CARD

        result = {"repo": repo_id, "url": None, "commit": None, "folder": None, "files": sorted(files), **score}
        if dry_run is not None:
            files[names.CARD].write_text(card.text(), encoding="utf-8", newline="\n")
            copy_into(files, user_path(dry_run), stale=names.AGENT_FILES, ours={}, force=force)
            return {**result, "folder": os.fspath(dry_run)}
        message = (commit_message or "").strip() or f"Upload {to.lineage.algorithm} agent for {to.lineage.env_id}"
        return {
            **result,
            "url": f"{constants.ENDPOINT}/{repo_id}",
            "commit": _upload(to, files, card, message, had_no_agent),
        }


def _as_published(player: Player, agent: Checkpoint) -> Player:
    """A SOURCE is scored from the zip that goes up. A live model may hold classes that no zip can name."""
    if player.live is not None:
        return player
    recipe = {key: value for key, value in manifest_of(agent).recipe.items() if key in ENV_KEYS}
    return replace(player, checkpoint=agent, spec=replace(player.spec, recipe=recipe, trust=agent.trust))


def _score(player: Player, request: EvalRequest, video: Path | None) -> dict[str, Any]:

    try:
        if video:
            record_player(player, request, video)
    except RenderError as error:
        note(f"The repo gets no video. {error}")
    score = score_of(player, request)
    if not (math.isfinite(score["mean_reward"]) and math.isfinite(score["std_reward"])):
        raise ZooError("The agent's score is not a finite number, so it is not published. `zoo inspect` may show why.")
    return score


def _upload(to: _Destination, files: dict[str, Path], card: Card, message: str, had_no_agent: bool) -> str:
    repo_id = to.repo_id

    def attempt() -> str:
        # Each attempt looks again: the repo may have moved on, even by our own commit whose answer was lost.
        if (current := to.check_target()).commit is None:
            repo.create(repo_id, to.private)
            current = to.check_target()  # a commit without a parent would land on top of anyone's
        if (
            had_no_agent
            and not to.force
            and not all(repo.has_same_file(repo_id, n, files.get(n)) for n in current.agents)
        ):
            raise ZooError(
                f"Another agent was pushed to {repo_id} meanwhile, and this one would replace it. "
                "Choose another repo, or push again to replace it."
            )
        text = card.text(current.card, keep_foreign=not current.agents)
        files[names.CARD].write_text(text, encoding="utf-8", newline="\n")
        removed = [path for path in current.files if path not in files]
        commit = repo.commit(repo_id, current.commit, files, removed, message)
        if commit != current.commit:
            _report(repo_id, current, removed)
        return commit

    say(f"Uploading {sum(path.stat().st_size for path in files.values() if path.exists()) / 1e6:,.1f} MB to {repo_id}")
    return call(attempt, repo_id, writing=True)


def _report(repo_id: str, current: repo.RepoState, removed: list[str]) -> None:
    history = f"hf://{repo_id}@{current.commit}"
    if current.agents:
        note(f"The new agent and its card replace {repo.listing(current.agents)}, which stays at {history}.")
    if removed and (current.agents or removed != [REPO_POINT]):
        note(f"Removed {repo.listing(removed)}, left by what the repo held before.")
    elif removed:
        note(f"Removed the repo's resume point, which stays at {history}.")
    if current.others:
        note(f"{repo_id} also holds {repo.listing(current.others)}, so a SOURCE has to name the zip that it means.")
