"""Whether an object runs the very SB3 code that `zoo` was checked against.

The fast engine stands in for some of SB3's methods, and the diagnostics read the variables of others. Either would go
wrong in silence under a subclass, a patch or another release, so `stock.json` keeps a digest of those methods for each
class. After reading what a new release changed, `python -m zoo.agents.stock` prints the file anew.
"""

import functools
import hashlib
import inspect
import json
import linecache
import pkgutil
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from zoo.patching import unpatched_vars

_METHODS = {
    "algorithms": "train collect_rollouts predict _sample_action _store_transition _on_step _step enforce_bounds",
    "policies": """__call__ forward forward_actor forward_critic q1_forward extract_features evaluate_actions _predict
        predict_values obs_to_tensor _get_action_dist_from_latent get_action_dist_params action_log_prob reset_noise
        set_training_mode scale_action unscale_action""",
    "distributions": """proba_distribution log_prob entropy sample get_actions actions_from_params log_prob_from_params
        get_std get_noise sample_weights apply_masking""",
    "buffers": """add get compute_returns_and_advantage _get_samples _get_real_samples _get_virtual_samples
        _sample_goals""",
    "normalization and optimizers": "step step_wait _normalize_obs normalize_reward _update_reward",
}
RELIED_ON = frozenset(" ".join(_METHODS.values()).split())
_LIBRARIES = ("stable_baselines3.", "sb3_contrib.")
_CHECKED = json.loads(Path(__file__).with_suffix(".json").read_text(encoding="utf-8"))


def is_sb3(kind: type) -> bool:
    return kind.__module__.startswith(_LIBRARIES)


@functools.cache
def _source(function: Any) -> str:
    """Torch's decorators are looked through, and no others."""
    if not inspect.isfunction(function):
        return ""
    code = inspect.unwrap(function, stop=lambda outer: not outer.__globals__["__name__"].startswith("torch.")).__code__
    return "".join(inspect.getblock(linecache.getlines(code.co_filename)[code.co_firstlineno - 1 :]))


def _digest(kind: type) -> str:
    sources = [(name, _source(vars(kind)[name])) for name in sorted(RELIED_ON & vars(kind).keys())]
    return hashlib.sha256(repr(sources).encode()).hexdigest()[:12]


def _name(kind: type) -> str:
    return f"{kind.__module__}:{kind.__name__}"


def is_listed(kind: type) -> bool:
    return _name(kind) in _CHECKED["classes"]


def is_checked(kind: type) -> bool:
    """Whether this is one of SB3's classes, with the methods that it had when it was checked."""
    return _CHECKED["classes"].get(_name(kind)) == _digest(kind)


def changed_in_sb3(kind: type) -> Iterator[str]:
    """A clause for each of SB3's classes, among `kind` and its bases, that is not as it was checked."""
    for base in kind.__mro__:
        if is_sb3(base) and RELIED_ON & vars(base).keys() and not is_checked(base):
            yield f"this {base.__name__} is not the one of SB3 {_CHECKED['version']}, which the engine knows"


def own_methods(thing: object, known: type = object, allowed: Collection[str] = ()) -> Iterator[str]:
    """A clause for each method relied on that `thing` has from neither SB3, torch, nor the class `known`."""
    names, inherited = [name for name in vars(thing).keys() & RELIED_ON if _is_foreign(thing, name)], set[str]()
    for base in type(thing).__mro__:
        if is_sb3(base) or base.__module__.startswith("torch.") or base in known.__mro__:
            inherited |= RELIED_ON & vars(base).keys()
        else:
            names += vars(base)
    yield from (f"{type(thing).__name__} has its own {n}()" for n in names if n in inherited and n not in allowed)


def _is_foreign(thing: object, name: str) -> bool:
    """Whether an attribute of the object itself is other than a patch of ours, or its class's own method."""
    original = unpatched_vars(thing)
    return name in original and getattr(original[name], "__func__", None) is not getattr(type(thing), name, True)


if __name__ == "__main__":
    from stable_baselines3 import __version__

    bases = {base for name in _CHECKED["classes"] for base in pkgutil.resolve_name(name).__mro__ if is_sb3(base)}
    digests = {_name(base): _digest(base) for base in bases}
    print(json.dumps({"version": __version__, "classes": dict(sorted(digests.items()))}, indent=1))
