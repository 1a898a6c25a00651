"""From the files found beside a checkpoint to the companions that the reader is given."""

from collections.abc import Iterable
from pathlib import Path

from zoo.checkpoint.companions import Companions
from zoo.checkpoint.manifest import MEMBER
from zoo.notes import note
from zoo.pairing.by_name import CompanionFiles
from zoo.run_folder import peek
from zoo.run_folder.layout import stem
from zoo.sources.hints import env_in_card, env_in_name


def companions_of(checkpoint: Path, found: CompanionFiles[Path], names: Iterable[str]) -> Companions:
    """Keep the settings that really are the checkpoint's. `names` are those of its folder or repo, for the env id."""
    whole = peek.has_member(checkpoint, MEMBER)
    config, args = found.config, found.args
    if not (config and args):  # one alone may belong to any other program
        config = config if config and _mentions(config, "n_timesteps") else None
        args = args if args and _mentions(args, "algo", "env") else None
    return Companions(
        config=config,
        args=args,
        env_kwargs=found.env_kwargs,
        statistics=found.own_statistics,
        replay_buffer=found.replay_buffer,
        env_id=_env_hint(checkpoint, found, names, quiet=whole or args is not None),
    )


def _env_hint(checkpoint: Path, found: CompanionFiles[Path], names: Iterable[str], quiet: bool) -> str | None:
    # One card can't speak for several agents, so there a zip's own name comes first.
    if found.card and (found.alone or not env_in_name(stem(checkpoint))) and (env_id := env_in_card(found.card)):
        return env_id
    own, split = stem(checkpoint), f"{checkpoint.parent.name}/{stem(checkpoint)}"
    if (whole := env_in_name(split)) and "/" in whole and whole in split:  # `save("ALE/Pong-v5")` makes a folder
        own = split
    for name in (own, *names):
        if env_id := env_in_name(name):
            if not quiet:
                note(f"{checkpoint.name} records no env, so {env_id} is taken from the name {name}.")
            return env_id
    return None


def _mentions(path: Path, *words: str) -> bool:
    return all(word in peek.text_head(path) for word in words)
