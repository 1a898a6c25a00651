"""Choosing a checkpoint's normalisation statistics, by what its files' names say and what their content shows."""

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from zoo.checkpoint.companions import Claim
from zoo.checkpoint.evidence import Fit, explains, was_normalized, weigh
from zoo.checkpoint.formats.damage import reading
from zoo.checkpoint.formats.statistics import MEMBER, Statistics, read_statistics
from zoo.checkpoint.read import Checkpoint, read_checkpoint
from zoo.errors import ZooError, did_you_mean
from zoo.notes import note
from zoo.run_folder.layout import is_snapshot
from zoo.sources import peek
from zoo.sources.source import Source

NONE, AUTO = "none", "auto"
_NEEDED = {Claim.OTHERS: Fit.PROVEN, Claim.CONTESTED: Fit.PROVEN, Claim.WEAK: Fit.SAME_STEP}  # else Fit.POSSIBLE
_NOTED = 3


@dataclass(frozen=True)
class _Candidate:
    path: Path
    claim: Claim
    statistics: Statistics
    fit: Fit
    reason: str


def paired(source: Source, named: str | os.PathLike[str] | None = None) -> Source:
    """`source` with the statistics that the user names, or else with those that are singled out.

    Where none is, the files that could be the agent's remain as the companions' `candidates`.
    """
    if named is not None:
        return _with(source, _named(source, named))
    companions = source.companions
    if not companions.candidates or peek.holds(source.path, MEMBER):
        return _with(source, companions.statistics)
    try:
        checkpoint = _without_statistics(source)
    except ZooError:  # the reader will say why, unless it only needed them
        return _with(source, companions.statistics)
    with reading(source.path), np.errstate(all="ignore"):
        try:
            found = _candidates(checkpoint, companions.candidates)
        except ZooError:  # its own file is damaged, which the reader reports
            return _with(source, companions.statistics)
        best = _best(checkpoint, found)
        possible = [each for each in found if each.fit >= Fit.POSSIBLE and each.claim > Claim.OTHERS]
        needs_one = checkpoint.lacks_statistics or any(explains(checkpoint, each.statistics) for each in possible)
    if len(best) == 1:
        _say_which(checkpoint, best[0], found)
        return _with(source, best[0].path)
    if best or (possible and needs_one):
        return _with(source, None, best or possible)
    for each in [each for each in found if each.claim > Claim.OTHERS][:_NOTED]:
        reason = each.reason if each.fit < Fit.POSSIBLE else "nothing shows that it is this agent's"
        remedy = f" --statistics {_spelt(each.path)} would use it." if each.fit > Fit.IMPOSSIBLE else ""
        note(f"The normalisation file {each.path.name} is ignored for {source.path.name}, since {reason}.{remedy}")
    return _with(source, None)


def one_for_each(named: object, count: int) -> list[Any]:
    """`--statistics` for several SOURCEs: one file for all, or one for each, where `auto` and None leave it open."""
    files = list(named) if isinstance(named, list | tuple) else [named]
    if len(files) not in (1, count):
        raise ZooError(
            f"There are {count} agents and {len(files)} --statistics. Give one for all, or one for each in their "
            f"order, with `{AUTO}` for an agent that needs none named."
        )
    return [None if file == AUTO else file for file in files] * (count // len(files))


def _with(source: Source, statistics: Path | None, undecided: list[_Candidate] | None = None) -> Source:
    candidates = {Path(_spelt(each.path)): each.claim for each in undecided or ()}
    return replace(source, companions=replace(source.companions, statistics=statistics, candidates=candidates))


def _without_statistics(source: Source) -> Checkpoint:
    return read_checkpoint(source.path, replace(source.companions, statistics=None, candidates={}))


def _weigh(checkpoint: Checkpoint, statistics: Statistics) -> tuple[Fit, str]:
    if checkpoint.manifest and checkpoint.manifest.recipe.get("normalize"):
        return weigh(checkpoint, statistics, True)
    return weigh(checkpoint, statistics, False if checkpoint.is_whole else was_normalized(checkpoint))


def _candidates(checkpoint: Checkpoint, claims: dict[Path, Claim]) -> list[_Candidate]:
    """Those of the files that hold statistics, by falling claim."""
    found = []
    for path, claim in sorted(claims.items(), key=lambda pair: -pair[1]):
        expected = claim is Claim.OWN or (claim >= Claim.SHARED and "norm" in path.name.lower())
        if not (expected or peek.may_hold_statistics(path)):
            continue
        try:
            statistics = read_statistics(path)
        except ZooError as error:
            if claim is Claim.OWN:
                raise
            if expected:
                note(str(error))
        else:
            found.append(_Candidate(path, claim, statistics, *_weigh(checkpoint, statistics)))
    return found


def _best(checkpoint: Checkpoint, found: list[_Candidate]) -> list[_Candidate]:
    """The candidates that share the first place."""
    steps, data = checkpoint.num_timesteps or 0, checkpoint.data

    def rank(each: _Candidate) -> tuple[object, ...]:
        agrees = (each.statistics.gamma == data.get("gamma")) + (each.statistics.n_envs == data.get("n_envs"))
        return each.fit is Fit.PROVEN, each.claim is Claim.OWN, each.fit, max(each.claim, Claim.SHARED), agrees

    usable = [each for each in found if each.fit >= _NEEDED.get(each.claim, Fit.POSSIBLE)]
    first = max(map(rank, usable), default=None)
    best: list[_Candidate] = []
    for each in usable:
        if rank(each) == first and not any(each.statistics.same_as(other.statistics) for other in best):
            best.append(each)
    if best and sum(each.claim is not Claim.SIBLING for each in best) <= 1:  # they are moments of one run
        return [min(best, key=lambda each: abs(each.statistics.steps - steps))]
    return best


def _say_which(checkpoint: Checkpoint, chosen: _Candidate, found: list[_Candidate]) -> None:
    if chosen.claim is Claim.OWN and (chosen.fit > Fit.POSSIBLE or checkpoint.lacks_statistics):
        return  # the file is where it belongs, and more than its name speaks for it
    name, path = checkpoint.path.name, _spelt(chosen.path)
    passed_over = "".join(f", not {each.path.name}" for each in found if chosen.claim < each.claim == Claim.OWN)
    if chosen.fit is Fit.POSSIBLE and is_snapshot(checkpoint.path) and chosen.claim < Claim.SIMILAR:
        note(f"{name} has no normalisation statistics of its own, so its run's {path} is used: {chosen.reason}.")
    else:
        note(f"{name} takes its normalisation statistics from {path}{passed_over}: {chosen.reason}.")


def _named(source: Source, named: str | os.PathLike[str]) -> Path | None:
    """The file that `--statistics` means, once it is known that it can be the agent's."""
    if not isinstance(named, str | os.PathLike) or not (text := os.fspath(named)).strip() or "\0" in text:
        raise ZooError(f"statistics takes the path of a file that VecNormalize saved, not {named!r}.")
    path = None if named == NONE else _find(text, list(source.companions.candidates))
    statistics = path and read_statistics(path)
    try:
        checkpoint = _without_statistics(source)
    except ZooError:
        return path
    if checkpoint.statistics and not (statistics and checkpoint.statistics.same_as(statistics)):
        raise ZooError(f"{source.path} holds the statistics that it was trained with. Leave out --statistics.")
    if statistics and not checkpoint.statistics:
        with reading(source.path), np.errstate(all="ignore"):
            fit, reason = _weigh(checkpoint, statistics)
        if fit is Fit.IMPOSSIBLE:
            raise ZooError(f"{text} can't belong to {source.path.name}: {reason}. Correct or leave out --statistics.")
        if fit is Fit.UNLIKELY:
            note(f"{text} is used as asked, although {reason}.")
    return path


def _find(text: str, candidates: list[Path]) -> Path:
    """A path on this machine, or else the name of a file that was found with the checkpoint, as in a repo."""
    if os.path.exists(path := os.path.expanduser(text)):  # noqa: PTH110, PTH111 (these never raise)
        return Path(path)
    if found := [each for each in candidates if each.as_posix().endswith(f"/{text}")]:
        return min(found, key=lambda each: len(each.parts))
    near = did_you_mean(Path(text).name, [each.name for each in candidates])
    raise ZooError(f"There is no file {text}.{near} Give --statistics a file that VecNormalize saved.")


def _spelt(path: Path) -> str:
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)
