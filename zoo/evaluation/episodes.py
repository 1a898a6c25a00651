"""Several agents on the same episodes, each episode with a seed of its own, on every usable core."""

import multiprocessing
import signal
import sys
import warnings
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool

from zoo.agents.global_state import fork_generators
from zoo.cores import usable_cores
from zoo.errors import FailureError
from zoo.evaluation.play import MAX_ENVS
from zoo.evaluation.player import EvalRequest, Player
from zoo.evaluation.scores import Scores, score

_CHUNK = 2 * MAX_ENVS  # episodes in one job. The jobs are the same on any number of cores, and so are the results

_inherited: list[Player] = []  # in a worker


def play_same_episodes(players: list[Player], request: EvalRequest) -> list[Scores]:
    """Episode `i` of every player starts from `reset(seed=request.seed + i)`."""
    for player in players:
        with player.playing():  # a mistake shows before any episode, and the workers inherit the models
            pass
    jobs = [(rank, chunk) for rank in range(len(players)) for chunk in _chunks(request)]
    if (workers := min(usable_cores(), len(jobs))) > 1 and all(map(_can_fork, players)):
        parts = _play_in_workers(players, jobs, request.deterministic, workers)
    else:
        parts = [_play(players[rank], chunk, request.deterministic) for rank, chunk in jobs]
    scores = [Scores() for _ in players]
    for (rank, _), part in zip(jobs, parts, strict=True):
        scores[rank].extend(part)
    return scores


def play_alone(player: Player, request: EvalRequest) -> Scores:
    """The same episodes as `play_same_episodes` gives it, in this process."""
    scores = Scores()
    for chunk in _chunks(request):
        scores.extend(_play(player, chunk, request.deterministic))
    return scores


def _chunks(request: EvalRequest) -> list[range]:
    seeds = range(request.seed, request.seed + request.episodes)
    return [seeds[start : start + _CHUNK] for start in range(0, len(seeds), _CHUNK)]


def _play(player: Player, seeds: range, deterministic: bool) -> Scores:
    """On new envs, so that even one that keeps something across its resets plays alike on any number of cores."""
    with fork_generators(seeds[0]), player.playing(min(len(seeds), MAX_ENVS) if deterministic else 1) as venv:
        return score(player.model, venv, len(seeds), seeds[0], deterministic)


def _can_fork(player: Player) -> bool:
    """CUDA and OpenGL don't outlive a fork, and an env that the user made may be tied to this process."""
    made_here = player.spec.target is None or callable(player.spec.target)
    can_have_children = sys.platform == "linux" and not multiprocessing.current_process().daemon
    return can_have_children and made_here and player.model.device.type == "cpu" and "OpenGL" not in sys.modules


def _play_in_workers(
    players: list[Player], jobs: list[tuple[int, range]], deterministic: bool, count: int
) -> list[Scores]:
    others = set(multiprocessing.active_children())
    pool = ProcessPoolExecutor(count, multiprocessing.get_context("fork"), _start_worker, (players,))
    try:
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # of forking beside threads
            futures = [pool.submit(_play_inherited, *job, deterministic) for job in jobs]
        return [future.result() for future in futures]
    except BaseException as error:
        for worker in set(multiprocessing.active_children()) - others:
            worker.kill()
        if isinstance(error, BrokenProcessPool):
            raise FailureError("A process that played episodes died. `zoo eval` on each SOURCE shows why.") from error
        raise
    finally:
        pool.shutdown(cancel_futures=True)


def _start_worker(players: list[Player]) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends its workers
    _inherited.extend(players)


def _play_inherited(rank: int, seeds: range, deterministic: bool) -> Scores:
    return _play(_inherited[rank], seeds, deterministic)
