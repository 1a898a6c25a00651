"""From the files found beside a checkpoint to the companions that the reader is given."""

from collections.abc import Iterable
from pathlib import Path

from zoo.checkpoint.formats.statistics import MEMBER as STATISTICS_MEMBER
from zoo.checkpoint.manifest import MEMBER
from zoo.checkpoint.read import Companions, read_checkpoint
from zoo.notes import note
from zoo.runs.layout import SidecarFiles, is_snapshot, stem
from zoo.sources import peek
from zoo.sources.hints import env_in_card, env_in_name


def companions_of(checkpoint: Path, found: SidecarFiles[Path], names: Iterable[str]) -> Companions:
    """Keep the files that really are the checkpoint's. `names` are those of its folder or repo, for the env id."""
    whole = peek.holds(checkpoint, MEMBER)
    config, args, statistics = found.config, found.args, found.statistics
    if not (config and args):  # one alone may belong to any other program
        config = config if config and _mentions(config, "n_timesteps") else None
        args = args if args and _mentions(args, "algo", "env") else None
    if statistics and not found.own_statistics:
        if whole:
            statistics = None
        elif is_snapshot(checkpoint):
            note(f"{checkpoint.name} has no normalisation statistics of its own, so the run's final ones are used.")
        else:
            note(f"{checkpoint.name} uses {statistics.name}, which may belong to another checkpoint in its folder.")
    elif statistics and whole and not _was_normalised(checkpoint):
        note(f"{statistics.name} is ignored, since {checkpoint.name} was trained without normalisation.")
        statistics = None
    return Companions(
        config=config,
        args=args,
        env_kwargs=found.env_kwargs,
        statistics=statistics,
        replay_buffer=found.replay_buffer,
        env_id=_env_hint(checkpoint, found, names, quiet=whole or args is not None),
    )


def _env_hint(checkpoint: Path, found: SidecarFiles[Path], names: Iterable[str], quiet: bool) -> str | None:
    # One card can't speak for several agents, so there a zip's own name comes first.
    if found.card and (found.alone or not env_in_name(stem(checkpoint))) and (env_id := env_in_card(found.card)):
        return env_id
    for name in (stem(checkpoint), *names):
        if env_id := env_in_name(name):
            if not quiet:
                note(f"{checkpoint.name} records no env, so {env_id} is taken from the name {name}.")
            return env_id
    return None


def _was_normalised(checkpoint: Path) -> bool:
    if peek.holds(checkpoint, STATISTICS_MEMBER):
        return True
    manifest = read_checkpoint(checkpoint).manifest
    return bool(manifest and manifest.recipe.get("normalize"))


def _mentions(path: Path, *words: str) -> bool:
    return all(word in peek.opening(path) for word in words)
