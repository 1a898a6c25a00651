"""The one place that replaces the methods of live objects, and knows what it has replaced.

Unlike a wrapper, a patch leaves an object's type and its place as they were. It lies in the object's own `__dict__`,
and stays out of any copy, pickle or SB3 zip that is made meanwhile.
"""

import copy
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import FunctionType
from typing import Any

_ABSENT = object()
_Patch = dict[str, tuple[Any, Any]]  # by name: what the object's `__dict__` had, and what replaces that


class _Patches:
    """The patches on one object, oldest first. It is stored as that object's `__getstate__`."""

    def __init__(self, target: Any) -> None:
        self._target, self.stack = target, list[_Patch]()

    def __call__(self) -> Any:
        attributes = vars(self._target)
        current, original = dict(attributes), unpatched_vars(self._target)
        attributes.clear()
        attributes.update(original)
        try:
            return copy.copy(self._target.__getstate__())
        finally:
            attributes.clear()
            attributes.update(current)

    def excluded_save_params(self) -> list[str]:
        """SB3 saves a model's `__dict__`, but for these names."""
        own = unpatched_vars(self._target).get("_excluded_save_params")
        excluded = own() if own else type(self._target)._excluded_save_params(self._target)
        return [*excluded, *(name for patch in self.stack for name in patch)]


def _patches(target: object) -> list[_Patch]:
    patches = vars(target).get("__getstate__")
    return patches.stack if isinstance(patches, _Patches) else []


def _undo(attributes: dict[str, Any], patch: _Patch) -> None:
    """Whatever the user has put in the place of a patch stays there."""
    for name, (original, replacement) in patch.items():
        if attributes.get(name, _ABSENT) is replacement:
            if original is _ABSENT:
                del attributes[name]
            else:
                attributes[name] = original


def _apply(target: object, replacements: dict[str, Any]) -> _Patch:
    attributes, stack = vars(target), _patches(target)
    if not stack:
        patches = _Patches(target)
        stack, replacements["__getstate__"] = patches.stack, patches
        if hasattr(type(target), "_excluded_save_params"):
            replacements["_excluded_save_params"] = patches.excluded_save_params
    stack.append({name: (attributes.get(name, _ABSENT), value) for name, value in replacements.items()})
    attributes.update(replacements)
    return stack[-1]


@contextmanager
def patched(target: object, **replacements: Any) -> Iterator[None]:
    """Give one object other methods or attributes for the length of the block."""
    patch = _apply(target, replacements)
    stack = _patches(target)
    try:
        yield
    finally:
        stack[:] = [other for other in stack if other is not patch]
        _undo(vars(target), patch)


def unpatched_vars(target: object) -> dict[str, Any]:
    """A copy of an object's `__dict__` as it is without our patches."""
    attributes = dict(vars(target))
    for patch in reversed(_patches(target)):
        _undo(attributes, patch)
    return attributes


def is_patch(target: object, name: str) -> bool:
    """Whether what the object has under this name is a patch of ours."""
    current = vars(target).get(name, _ABSENT)
    return any(name in patch and patch[name][1] is current for patch in _patches(target))


def late_bound(target: object, name: str, attributes: dict[str, Any]) -> Callable[..., Any]:
    """The method that an object with these attributes has. One from its class is looked up anew for each call."""

    def call(*args: Any, **kwargs: Any) -> Any:
        method = getattr(type(target), name)
        if type(method) is FunctionType:
            return method(target, *args, **kwargs)
        return (method.__get__(target) if hasattr(method, "__get__") else method)(*args, **kwargs)

    return attributes.get(name, call)


def set_until(undo: ExitStack, target: object, name: str, value: Any) -> None:
    """Set an attribute that the object already has, until `undo` closes. Unlike a patch, it shows in copies."""
    undo.callback(setattr, target, name, getattr(target, name))
    setattr(target, name, value)


def patch_for_life(target: object, **replacements: Any) -> None:
    """Patch an object that we have built ourselves."""
    _apply(target, replacements)
