"""From what the user asked for to jobs, with each recipe settled once so that all its runs share it."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from zoo.envs.setup import named_setup
from zoo.errors import ZooError
from zoo.recipes.lookup import file_recipe
from zoo.recipes.names import is_allowed
from zoo.recipes.parse import names_in, parse_recipe
from zoo.recipes.serialize import serialize_recipe
from zoo.recipes.values import Recipe
from zoo.sweeps.jobs import Job
from zoo.training.options import Options, Request
from zoo.training.prepare.fresh import prepare_fresh

ONLY_AT_THE_END = 10**15  # an eval_freq that no run reaches


@dataclass(frozen=True)
class Settings:
    """What all runs of a sweep or study have in common. The names are those of `zoo train`'s flags."""

    n_timesteps: int | None = None
    hyperparams: Mapping[str, Any] | None = None
    conf_file: Path | None = None
    preset: str | None = None
    env_kwargs: Mapping[str, Any] | None = None
    gym_packages: tuple[str, ...] = ()
    trust: tuple[str, ...] = ()
    options: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        Options(**self.options)

    @property
    def threads(self) -> int:
        return self.options.get("num_threads") or 1

    def asked(self, env: str) -> dict[str, Any]:
        """All that the user said which bears on the results, as plain data."""
        return {
            **serialize_recipe(self._own_recipe(env)),
            "--preset": self.preset and self.preset.lower(),
            "--conf-file": "given" if self.conf_file else None,
            "--env-kwargs": serialize_recipe(dict(self.env_kwargs or {})),
            **{f"--{key.replace('_', '-')}": value for key, value in self.options.items() if key != "save_freq"},
        }

    def settle(self, algorithm: str, env: str) -> dict[str, Any]:
        """Build the agent once, to find mistakes before any worker starts. Return its whole recipe and env kwargs."""
        names = ("n_timesteps", "hyperparams", "conf_file", "preset", "env_kwargs", "gym_packages", "trust")
        options = Options(**{**self.options, "device": "cpu"})  # the workers may have a GPU that this machine lacks
        request = Request(algorithm, env, seed=0, **{name: getattr(self, name) for name in names})
        with ExitStack() as stack:
            run = prepare_fresh(stack, request, options)
        return {
            "recipe": serialize_recipe(run.manifest.recipe),
            "env_kwargs": serialize_recipe(run.manifest.env_kwargs),
        }

    def job(self, name: str, algorithm: str, env: str, seed: int, settled: Mapping[str, Any]) -> Job:
        """A job that trains the `settled` recipe in full."""
        recipe = settled["recipe"]
        # A stored recipe is data: it may import only what is allowed anyway, or what this command names again.
        named = {*self.trust, *names_in(self._own_recipe(env))}
        for path in names_in(parse_recipe(recipe, name)):
            if path not in named and not is_allowed(path):
                raise ZooError(f"The recipe of {name} uses {path}. If you trust that, pass --trust {path}.")
        options = dict(self.options)
        if options.get("eval_freq") is not None and options["eval_freq"] <= 0:
            options["eval_freq"] = ONLY_AT_THE_END  # a run's score is its last evaluation
        kwargs = {**settled["env_kwargs"], **(self.env_kwargs or {})}
        return Job(
            name, algorithm, env, seed, recipe, recipe["n_timesteps"], kwargs, self.gym_packages, tuple(named), options
        )

    def _own_recipe(self, env: str) -> Recipe:
        recipe = file_recipe(self.conf_file, env, self.preset) if self.conf_file else {}
        recipe |= parse_recipe(self.hyperparams or {}, "--hyperparams")
        return recipe if self.n_timesteps in (None, -1) else recipe | {"n_timesteps": self.n_timesteps}


def resolve_envs(envs: Sequence[str], settings: Settings) -> tuple[list[str], Settings]:
    """The envs' registered ids, and `settings` with the modules that ids such as `module:Env` name."""
    setups = [named_setup(env, settings.gym_packages) for env in envs]
    packages = tuple(dict.fromkeys(package for setup in setups for package in setup.packages))
    return [setup.id for setup in setups], replace(settings, gym_packages=packages)
