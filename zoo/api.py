"""`train` and `resume` as the public sees them: prepare a run, carry it out, and publish it on request."""

import os
import shlex
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from zoo.errors import FailureError, ZooError
from zoo.notes import recording, say
from zoo.recipes.names import is_allowed
from zoo.recipes.parse import names_in
from zoo.training.continuation import prepare_continuation
from zoo.training.fresh import prepare_fresh
from zoo.training.loop import carry_out
from zoo.training.options import Options
from zoo.training.run import Run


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
    what = {name: value for name, value in locals().items() if name != "options"}
    return Path(execute(prepare_fresh, what, **options)["run"])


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
    what = {name: value for name, value in locals().items() if name != "options"}
    return Path(execute(prepare_continuation, what, **options)["run"])


def execute(
    prepare: Callable[..., Run],
    what: Mapping[str, Any],
    *,
    push_to: str | None = None,
    private: bool = False,
    **options: Any,
) -> dict[str, Any]:
    """Prepare a run from `what`, train it, and return what `--json` prints."""
    if private and not push_to:
        raise ZooError("--private is about the repo of --push-to. Pass that too, or leave --private out.")
    with recording():
        with ExitStack() as stack:
            run = prepare(stack, Options.from_keywords(options), **what)
            needs = _trust_flags(run)
            device = ["--device", run.options.device] * (run.options.device != "auto")
            run.resume_flags = (*needs, *device, *(["--push-to", push_to] if push_to else []), *["--private"] * private)
            if not push_to:
                return carry_out(run)

            from zoo.publishing.uploader import Uploader

            uploader = stack.enter_context(closing(Uploader(push_to, private)))
            uploader.check(run.manifest)
            result = carry_out(run, uploader.offer)
        return result | {"push": _publish(run, result["run"], push_to, private, needs)}


def _trust_flags(run: Run) -> list[str]:
    """The user's own code has to be named again to any later command, since the run folder may travel."""
    names = [name for name in names_in(run.manifest.recipe) if not is_allowed(name)]
    return [word for name in (*run.setup.packages, *names) for word in ("--trust", name)]


def _publish(run: Run, folder: str, repo_id: str, private: bool, flags: list[str]) -> dict[str, Any] | None:
    from zoo.publishing.push import push

    try:
        return push(folder, repo_id, private=private, gym_packages=run.setup.packages, trust=run.setup.trust.names)
    except ZooError as error:
        command = shlex.join(["zoo", "push", folder, repo_id, *flags, *["--private"] * private])
        message = f"The run is finished and saved in {folder}, but not pushed. {error} To push it, run: {command}"
        if not isinstance(error, FailureError):
            raise ZooError(message) from error
        say(f"note: {message}")
        return None
