"""`train` and `resume` as the public sees them: each prepares a run, and hands it to `learn_run`."""

import os
from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from zoo.notes import recording
from zoo.training.callback import OnPoint
from zoo.training.learn import learn_run
from zoo.training.options import Options, Request
from zoo.training.prepare.continuation import prepare_continuation
from zoo.training.prepare.fresh import prepare_fresh


def train(
    algo: str | None = None,
    env: str | None = None,
    *,
    n_timesteps: int | None = None,
    seed: int | None = None,
    hyperparams: Mapping[str, Any] | None = None,
    conf_file: str | os.PathLike[str] | None = None,
    preset: str | None = None,
    like: str | os.PathLike[str] | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    gym_packages: Sequence[str] = (),
    trust: Collection[str] = (),
    **options: Any,
) -> Path:
    """Train an agent, and return its run folder.

    `options` are the command's other flags: `log_folder`, `device`, `engine`, `num_threads`, `vec_env`,
    `eval_freq`, `eval_episodes`, `save_freq`, `video_freq`, `save_replay_buffer`, `tensorboard_log`,
    `push_to`, `private` and `progress`.
    """
    request = Request(
        algo, env, None, n_timesteps, seed, hyperparams, conf_file, preset, like, env_kwargs, gym_packages, trust
    )
    return Path(execute(request, Options.from_keywords(options))["run"])


def resume(
    source: str | os.PathLike[str],
    n_timesteps: int | None = None,
    *,
    seed: int | None = None,
    hyperparams: Mapping[str, Any] | None = None,
    env: str | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    gym_packages: Sequence[str] = (),
    trust: Collection[str] = (),
    load_best: bool = False,
    **options: Any,
) -> Path:
    """Finish a run's planned steps, or train `n_timesteps` more, and return the run folder.

    `options` are those of `zoo.train.train`.
    """
    request = Request(
        env=env,
        source=source,
        n_timesteps=n_timesteps,
        seed=seed,
        hyperparams=hyperparams,
        env_kwargs=env_kwargs,
        gym_packages=gym_packages,
        trust=trust,
        load_best=load_best,
    )
    return Path(execute(request, Options.from_keywords(options))["run"])


def execute(request: Request, options: Options, on_point: OnPoint | None = None) -> dict[str, Any]:
    """Prepare a run, train it, and return what `--json` prints."""
    with recording(), ExitStack() as stack:
        if request.source is None:
            return learn_run(prepare_fresh(stack, request, options), on_point)
        return learn_run(prepare_continuation(stack, request.source, request, options), on_point)
