"""Who takes part in a comparison, and the one env on which they all play."""

import math
import os
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from zoo.envs.from_user import named_spec
from zoo.envs.spec import EnvSpec
from zoo.errors import ZooError
from zoo.evaluation.compare_seeds import Method, holds_seeds, methods_in, on_env
from zoo.evaluation.player import (
    EvalRequest,
    Player,
    find_player,
    function_player,
    is_function,
    live_name,
    stored_player,
)
from zoo.notes import note, withheld
from zoo.pairing.choose import one_for_each
from zoo.recipes.env_settings import class_name, frames_skipped
from zoo.recipes.known_envs import SPACES, is_same_env, split_version
from zoo.recipes.serialize import plain
from zoo.recipes.values import Name
from zoo.run_folder import layout
from zoo.sources.local import find_sources, is_collection
from zoo.sources.resolve import find_folder, locate, resolve

RANDOM = "random"
LISTED_ERRORS = 10


@dataclass(frozen=True)
class Contender:
    name: str
    open: Callable[[], Player]  # on the env that all share. It raises the reason if it can't
    is_floor: bool = False  # the random policy
    method: Method | None = None  # the one that it is a run of


@dataclass(frozen=True)
class LineUp:
    spec: EnvSpec
    contenders: list[Contender]
    left_out: dict[str, str] = field(default_factory=dict)  # the reason for each such run in a folder of seeds


@dataclass(frozen=True)
class _Entrant:
    name: str
    open: Callable[[EvalRequest], Player]
    method: Method | None = None

    def tried(self, request: EvalRequest) -> Player | ZooError:
        try:
            return replace(self.open(request), name=self.name)
        except ZooError as error:
            return error.with_traceback(None)


def collection_in(sources: Sequence[object]) -> Path | None:
    """The folder of unrelated agents, if that is all that was given. None of those is a baseline for the others."""
    folder = find_folder(sources[0]) if len(sources) == 1 else None
    return folder if folder and is_collection(folder) else None


def line_up(sources: Sequence[object], statistics: object, random: bool, request: EvalRequest) -> LineUp:
    """The env and the contenders. Each keeps its own wrappers and statistics around that env."""
    folder = find_folder(sources[0]) if len(sources) == 1 else None
    left_out: dict[str, str] = {}
    if folder and not layout.is_unzipped(folder):
        paths = _agents_in(folder)
        if len(paths) + random < 2:
            raise ZooError(f"{folder} has only one checkpoint; --save-freq keeps more. Add another SOURCE or --random.")
        pairs = zip(paths, one_for_each(statistics, len(paths)), strict=True)
        entrants = [_Entrant(str(path), partial(_found_in_folder, path, named)) for path, named in pairs]
        host = _usual(entrants, request) if is_collection(folder) else _first(entrants, request)[0]
        contenders = [Contender(each.name, partial(_as_guest, each, host, host.name, request)) for each in entrants]
    elif len(sources) + random < 2:
        raise ZooError("compare needs two or more agents, a folder of them, or one agent and --random.")
    else:
        entrants, left_out = _named(sources, one_for_each(statistics, len(sources)), request)
        host, contenders = _opened_at_once(entrants, request, needed=2 - random)
    floor = Contender(RANDOM, partial(_random_player, host), is_floor=True)
    return LineUp(host.spec, contenders + [floor] * random, left_out)


def _agents_in(folder: Path) -> list[Path]:
    """For one run: its last checkpoint, which is the baseline, then its periodic ones in order, then its best."""
    found = find_sources(folder)
    if is_collection(folder):
        return found
    last = locate(folder)
    snapshots = {zip_ for zip_ in layout.zips(last.run_dir or last.path.parent) if layout.is_snapshot(zip_)}
    others = (snapshots | set(found if len(found) > 1 else ())) - {last.path}
    return [last.path, *sorted(others, key=lambda zip_: (layout.periodic_steps(zip_) or math.inf, zip_.name, zip_))]


def _found_in_folder(path: Path, statistics: str | None, request: EvalRequest) -> Player:
    is_run = path.is_dir() and not layout.is_unzipped(path)
    return find_player(path, replace(request, statistics=statistics, load_best=request.load_best and is_run))


def _named(
    sources: Sequence[object], statistics: list[str | None], request: EvalRequest
) -> tuple[list[_Entrant], dict[str, str]]:
    """The entrants and the runs that are left out. A SOURCE that isn't found is a mistake, and stops the command."""
    names = [None if isinstance(source, str | os.PathLike) else live_name(source) for source in sources]
    given: list[_Entrant | list[Method]] = []
    left_out: dict[str, str] = {}
    for place, (source, name, named) in enumerate(zip(sources, names, statistics, strict=True), start=1):
        if (folder := find_folder(source)) and holds_seeds(folder):
            methods, unused = methods_in(folder, request.load_best)
            if not methods:
                causes = [f"  {run}: {why}" for run, why in list(unused.items())[:LISTED_ERRORS]]
                raise ZooError("\n".join([f"{folder} has no finished run. Finish them, or name one of them.", *causes]))
            given.append(methods)
            left_out |= unused
        elif isinstance(source, str | os.PathLike):
            found = resolve(source, load_best=request.load_best, statistics=named)
            given.append(_Entrant(found.name, partial(stored_player, found)))
        elif is_function(source):
            is_unique = [*names, RANDOM].count(name) == 1
            given.append(_Entrant(f"{name}{'' if is_unique else f' #{place}'}", partial(function_player, source)))
        else:
            given.append(_Entrant(f"{name} #{place}", partial(_open, source, named)))
    entrants = []
    for each, named in zip(_on_one_env(given, request), statistics, strict=True):
        if isinstance(each, _Entrant):
            entrants.append(each)
        else:
            entrants += [_Entrant(str(run), partial(_open, run, named), it) for it in each for run in it.runs]
    return entrants, left_out


def _on_one_env(given: list[_Entrant | list[Method]], request: EvalRequest) -> list[_Entrant | list[Method]]:
    """A folder with runs on several envs keeps those on the env that was asked for, or that most sources have."""

    def envs_of(each: _Entrant | list[Method]) -> list[str]:
        if isinstance(each, list):
            return list(dict.fromkeys(method.env_id for method in each if method.env_id))
        with withheld():
            return [player.spec.id] if isinstance(player := each.tried(request), Player) else []

    if all(len(envs_of(each)) < 2 for each in given if isinstance(each, list)):
        return given
    if request.env is None:
        envs = [env for each in given for env in envs_of(each)]
        env_id = max(envs, key=lambda env: sum(is_same_env(env, other) for other in envs))
    else:
        env_id = named_spec(request.env, request.gym_packages).id
    return [on_env(each, env_id) if isinstance(each, list) else each for each in given]


def _open(source: object, statistics: str | None, request: EvalRequest) -> Player:
    return find_player(source, replace(request, statistics=statistics))


def _opened_at_once(entrants: list[_Entrant], request: EvalRequest, needed: int) -> tuple[Player, list[Contender]]:
    """Stop before any episode if too few of them can be opened."""
    host, chosen = _first(entrants, request)
    guests = [
        _Entrant(each.name, partial(_as_guest, each, host, host.name if chosen else "the first")) for each in entrants
    ]
    opened = [host if place == chosen else guest.tried(request) for place, guest in enumerate(guests)]
    pairs = list(zip(entrants, opened, strict=True))
    ready = {each.method or id(each) for each, it in pairs if isinstance(it, Player)}
    if len(ready) < needed:
        raise next(it for each, it in pairs if isinstance(it, ZooError) and each.method not in ready)
    return host, [Contender(each.name, partial(_or_raise, it), method=each.method) for each, it in pairs]


def _or_raise(opened: Player | ZooError) -> Player:
    if isinstance(opened, ZooError):
        raise opened
    return opened


def _first(entrants: list[_Entrant], request: EvalRequest) -> tuple[Player, int]:
    """The first that has an env, and its place."""
    errors = []
    for place, entrant in enumerate(entrants):
        if isinstance(opened := entrant.tried(request), Player):
            return opened, place
        errors.append(opened)
    raise errors[0]


def _usual(entrants: list[_Entrant], request: EvalRequest) -> Player:
    """An agent of the env that most of them play: without arguments if any has none, or else with the commonest."""
    setups: dict[int, tuple[str, bool, str]] = {}
    for place, entrant in enumerate(entrants):
        with withheld(), suppress(Exception):  # its row will say what is wrong
            player = entrant.open(request)
            spec, limit = player.spec, _wrapper_limit(player.spec)
            is_at_home = not player.trained_on or is_same_env(player.trained_on, spec.id)
            is_plain = not limit and spec.kwargs.keys() <= {"render_mode", *(request.env_kwargs or ())}
            if (is_at_home or is_plain) and not _has_other_actions(player):
                setups[place] = split_version(spec.id)[0], is_plain, repr((spec.id, plain(spec.kwargs), limit))
    of_env, of_setup = Counter(env for env, _, _ in setups.values()), Counter(setups.values())
    places = sorted(setups, key=lambda at: (-of_env[setups[at][0]], not setups[at][1], -of_setup[setups[at]]))
    host = _first([entrants[place] for place in places] or entrants, request)[0]
    if len(of_env) > 1:
        note(f"the agents play {len(of_env)} envs, and are compared on the commonest, {host.spec.id}; --env chooses")
    return host


def _has_other_actions(player: Player) -> bool:
    """Whether it plainly can't play its env, as far as that is known without building the env."""
    if (
        not player.checkpoint
        or player.spec.id not in SPACES
        or player.spec.kwargs
        or player.spec.recipe.get("env_wrapper")
    ):
        return False
    return str(player.checkpoint.action_space) != SPACES[player.spec.id][1]


def _as_guest(entrant: _Entrant, host: Player, whose: str, request: EvalRequest) -> Player:
    """The entrant on the env, arguments and time limit of `host`, which notes call `whose`."""
    env = next(env for env in (request.env, host.spec.target, host.spec.id) if env is not None)
    shared = replace(request, env=env, gym_packages=(*request.gym_packages, *host.spec.packages))
    player = _or_raise(entrant.tried(shared))
    if request.env is None and player.trained_on and not is_same_env(player.trained_on, host.spec.id):
        raise ZooError(
            f"{host.name} plays {host.spec.id} and {player.name} plays {player.trained_on}. "
            "Pass --env to compare them on one env."
        )
    if player.spec.kwargs != host.spec.kwargs and not player.function:
        own, used = (plain(each.spec.kwargs) for each in (player, host))
        note(f"{player.name} has the env arguments {own}, and plays with those of {whose}: {used}")
    return _with_time_limit(replace(player, spec=replace(player.spec, kwargs=host.spec.kwargs)), host)


def _random_player(host: Player) -> Player:
    """It gets the host's wrappers too, which may decide what an action is."""
    from zoo.evaluation.function_model import RandomModel

    return Player(RANDOM, host.spec, None, None, live=RandomModel(RANDOM, host.spec))


def _with_time_limit(player: Player, host: Player) -> Player:
    """The arguments give both the same limit, but a TimeLimit among either's wrappers would cut only its episodes."""
    if (limit := _wrapper_limit(host.spec)) == _wrapper_limit(player.spec):
        return player
    if not player.function:
        note(f"{player.name} has another time limit among its wrappers than {host.name}, and plays with that one's")
    others = [entry for entry in player.spec.recipe.get("env_wrapper") or () if class_name(entry[0]) != "TimeLimit"]
    wrappers = [(Name("gymnasium.wrappers.TimeLimit"), {"max_episode_steps": limit})] * bool(limit) + others
    return replace(player, spec=replace(player.spec, recipe={**player.spec.recipe, "env_wrapper": wrappers}))


def _wrapper_limit(spec: EnvSpec) -> int | None:
    """In the env's own steps, of which a wrapper may take several for one action."""
    wrappers = spec.recipe.get("env_wrapper") or []
    limits = [
        int(steps * frames_skipped({"env_wrapper": wrappers[:rank]}))
        for rank, (name, arguments) in enumerate(wrappers)
        if class_name(name) == "TimeLimit" and isinstance(steps := arguments.get("max_episode_steps"), int)
    ]
    return min(limits, default=None)
