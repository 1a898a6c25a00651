"""What it takes to build an env again, as plain data."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from zoo.checkpoint.formats.wrapper_statistics import WrapperStatistics
from zoo.recipes.env_settings import ATTRIBUTES, class_name
from zoo.recipes.known_envs import split_module
from zoo.recipes.parse import names_in
from zoo.recipes.trust import NO_TRUST, Trust
from zoo.recipes.values import Name, Recipe

FLATTEN = Name("gymnasium.wrappers.FlattenObservation")


HOW_TO_PASS = "Pass a function that makes it: env=make_env in Python, or --env your_module:make_env."


Wrappers = list[tuple[Name, dict[str, Any]]]


@dataclass(frozen=True)
class EnvSpec:
    """Unlike Gymnasium's class of this name, it covers vec wrappers, normalisation and envs that have no id."""

    id: str  # what is recorded: a registered id, or `module:Class`
    kwargs: dict[str, Any] = field(default_factory=dict)
    packages: tuple[str, ...] = ()  # only modules that the user named or trusts
    recipe: Recipe = field(default_factory=dict)  # its wrappers, frame stack and normalisation apply
    trust: Trust = NO_TRUST
    gaps: tuple[str, ...] = ()  # sentences that say what the other fields miss of a live env
    target: Any = field(default=None, compare=False, repr=False)  # a class, factory, env or VecEnv to build from
    described: "EnvSpec | None" = field(default=None, compare=False, repr=False)  # what `target` has built in
    drawn: dict[str, Any] = field(default_factory=dict, compare=False, repr=False)  # attributes that are made at random
    wrapper_statistics: tuple[WrapperStatistics, ...] = field(default=(), compare=False, repr=False)

    @property
    def name(self) -> str:
        """The id without its module. It may hold a `/`, as `ALE/Pong-v5` does."""
        return split_module(self.id)[1]

    @property
    def added_kwargs(self) -> dict[str, Any]:
        """The env arguments that the target doesn't have built in."""
        own = self.described.kwargs if self.described else {}
        return {key: value for key, value in self.kwargs.items() if key not in own or own[key] != value}


def without_attributes(kwargs: Mapping[str, Any], names: Collection[str] | None) -> dict[str, Any]:
    """Env arguments, less the recorded attributes that would undo the arguments of these names."""
    recorded = kwargs.get(ATTRIBUTES)
    if not isinstance(recorded, dict):
        return dict(kwargs)
    kept = {path: value for path, value in recorded.items() if path.removeprefix("_") not in (names or ())}
    return {key: value for key, value in {**kwargs, ATTRIBUTES: kept}.items() if key != ATTRIBUTES or kept}


def missing_wrappers(wanted: Wrappers | None, present: Wrappers | None) -> Wrappers:
    """Those of `wanted` that have no wrapper of their class in `present`."""
    unmatched, missing = [class_name(name) for name, _ in present or ()], []
    for name, arguments in wanted or ():
        if class_name(name) in unmatched:
            unmatched.remove(class_name(name))
        else:
            missing.append((name, arguments))
    return missing


def with_own_wrappers(spec: EnvSpec) -> EnvSpec:
    """`spec` with what its target has built in added to the recipe, so that the record alone rebuilds the env."""
    if spec.described is None:
        return spec
    own = spec.described.recipe
    recipe = {**spec.recipe, **own}
    for key in own.keys() & {"env_wrapper", "vec_env_wrapper"}:
        recipe[key] = [*own[key], *missing_wrappers(spec.recipe.get(key), own[key])]
    return replace(spec, recipe=recipe, trust=spec.trust.plus(names_in(own)))
