"""Recover a stored schedule as data. A function is read by algebra on its instructions, and never run or sampled.

The argument is the unknown `p`, the remaining progress, and every value is kept as `a + b * p` in exact fractions.
Whatever leaves that form makes the schedule `Unknown`.
"""

from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np

from zoo.checkpoint.formats.bytecode import read_code
from zoo.checkpoint.formats.inert import Function, Instance, Unknown
from zoo.recipes.schedules import MAX_POINTS, checked_curve, parse_schedule
from zoo.recipes.values import Curve, Linear, Name, Schedule, is_number

_SB3 = "stable_baselines3.common.utils"
_INTERP = Name("numpy.interp")
_RL_ZOO_LINEAR = ("rl_zoo3.utils.SimpleLinearSchedule", "utils.utils.SimpleLinearSchedule")


@dataclass(frozen=True)
class _Line:
    a: Fraction
    b: Fraction = Fraction(0)

    def __post_init__(self) -> None:
        if max(part.bit_length() for value in (self.a, self.b) for part in value.as_integer_ratio()) > 8192:
            raise ValueError("too large")

    def __sub__(self, other: "_Line") -> "_Line":
        return _Line(self.a - other.a, self.b - other.b)

    def at(self, progress: Fraction | int) -> Fraction:
        return self.a + self.b * progress


@dataclass(frozen=True)
class _Callable:
    """A schedule that another one may call."""

    result: _Line | Linear


_P = _Line(Fraction(0), Fraction(1))


def read_schedule(stored: Any) -> float | Schedule | Name | Unknown:
    """A `Name` is a function that was pickled by reference, which `--trust` can supply."""
    while isinstance(stored, Instance) and stored.path == f"{_SB3}.FloatSchedule" and isinstance(stored.state, dict):
        stored = stored.state.get("value_schedule")
    if isinstance(stored, Unknown | Name | Schedule):
        return stored
    try:
        if isinstance(stored, Instance) and stored.path == "functools.partial" and stored.state[0] == _INTERP:
            return read_curve(*stored.state[1:])
        result = _constant(stored) if is_number(stored) else _result(stored)
        if isinstance(result, Linear):
            return result
        return Linear(float(result.at(1)), float(result.a)) if result.b else float(result.a)
    except (ArithmeticError, AttributeError, LookupError, StopIteration, TypeError, ValueError):
        if isinstance(stored, Function):
            return Unknown(f"the stored function {stored.name} is not provably constant or linear")
        return Unknown(f"it is a {stored.path}" if isinstance(stored, Instance) else "it is not a schedule")


def read_curve(args: tuple[Any, ...], knots: dict[str, Any], attributes: dict[str, Any] | None) -> Curve:
    """From the parts of a `partial(numpy.interp, xp=..., fp=...)`. Its label counts only if the values bear it out."""
    progress, values = (np.asarray(knots[key], dtype=float) for key in ("xp", "fp"))
    if args or len(knots) != 2 or progress.ndim != 1 or not 1 < len(progress) < MAX_POINTS:
        raise ValueError("not a table")
    if (label := (attributes or {}).get("schedule")) and isinstance(curve := parse_schedule(label), Curve):
        pairs = ((curve.knots["xp"], progress), (curve.knots["fp"], values))
        if all(
            ours.shape == theirs.shape and np.allclose(ours, theirs, rtol=1e-9, atol=1e-18) for ours, theirs in pairs
        ):
            return curve
    points = checked_curve("table", [*zip((1 - progress).tolist(), values.tolist(), strict=True)][::-1]).points
    start = (0.0, float(np.interp(1.0, progress, values)))
    later = [point for point in points if point[0] > 0] or [(1.0, start[1])]
    return Curve("table", (start, *later))


def _constant(value: object) -> _Line:
    if not is_number(value):
        raise TypeError("not a number")
    return _Line(Fraction(value))


def _result(stored: Any) -> _Line | Linear:
    """What calling `stored` with `p` gives."""
    if isinstance(stored, Function):
        return _evaluate(stored, (), {})
    state = stored.state
    if stored.path == f"{_SB3}.FloatSchedule":
        return _result(state["value_schedule"])
    if stored.path == f"{_SB3}.ConstantSchedule":
        return _constant(state["val"])
    if stored.path == f"{_SB3}.LinearSchedule" and state["end_fraction"] > 0:
        return Linear(*(float(_constant(state[key]).a) for key in ("start", "end", "end_fraction")))
    if stored.path in _RL_ZOO_LINEAR:
        return _Line(Fraction(0), _constant(state["initial_value"]).a)
    if stored.path == "functools.partial":
        return _evaluate(state[0], state[1], state[2] or {})
    raise ValueError("not a known class")


def _evaluate(function: Function, args: tuple[Any, ...], keywords: dict[str, Any]) -> _Line | Linear:
    code = read_code(function.code)
    defaults = dict(zip(reversed(code.parameters), reversed(function.defaults), strict=False))
    given = dict(zip(code.parameters[: len(args) + 1], (*args, _P), strict=True))
    scope = {**dict(zip(code.free, function.closure, strict=True)), **defaults, **keywords, **given}
    scope = {name: _symbol(value) for name, value in scope.items()}
    outer = {"float": "float", "max": "max", "min": "min"} | {k: _symbol(v) for k, v in function.globals.items()}
    stack: list[Any] = []
    branch: tuple[_Line, dict[str, Any]] | None = None  # a condition that holds above 0, and the scope at that point
    taken = None
    for action, argument in code.instructions:
        match action:
            case "constant":
                stack.append(_constant(argument))
            case "local" | "global":
                stack.append((scope if action == "local" else outer)[argument])
            case "store":
                scope[argument] = stack.pop()
            case "negate":
                stack.append(_constant(0) - stack.pop())
            case "call":
                target, *arguments = [stack.pop() for _ in range(argument + 1)][::-1]
                stack.append(_call(target, arguments))
            case "compare":
                right = stack.pop()
                stack.append(("above zero", stack.pop() - right))
            case "jump unless" if branch is None:
                _, condition = stack.pop()
                branch = condition, dict(scope)
            case "return" if len(stack) == 1 and isinstance(stack[0], _Line | Linear):
                if branch is None:
                    return stack[0]
                if taken is not None:
                    return _joined(branch[0], taken, stack[0])
                taken, scope = stack.pop(), branch[1]
            case _:
                right = stack.pop()
                stack.append(_arithmetic(action, stack.pop(), right))
    raise ValueError("no result")


def _symbol(value: Any) -> Any:
    """A closure's value as a term. One that is not understood is harmless until it is used."""
    try:
        if isinstance(value, _Line):
            return value
        return _constant(value) if is_number(value) else _Callable(_result(value))
    except (ArithmeticError, AttributeError, LookupError, StopIteration, TypeError, ValueError):
        return None


def _arithmetic(operator: str, left: Any, right: Any) -> _Line:
    match operator:
        case "+":
            return _Line(left.a + right.a, left.b + right.b)
        case "-":
            return left - right
        case "*" if not (left.b and right.b):
            return _Line(left.a * right.a, left.a * right.b + left.b * right.a)
        case "/" if not right.b:
            return _Line(left.a / right.a, left.b / right.a)
        case "**" if not (left.b or right.b):
            return _constant(float(left.a) ** float(right.a))
    raise ValueError("not linear")


def _call(target: Any, arguments: list[Any]) -> _Line | Linear:
    match target, arguments:
        case "float", [_Line() | Linear() as value]:
            return value
        case _Callable(result), [argument] if argument == _P:
            return result
        case "max", [_Line() as first, _Line() as second]:
            return _joined(first - second, first, second)
        case "min", [_Line() as first, _Line() as second]:
            return _joined(second - first, first, second)
    raise ValueError("not a known call")


def _joined(condition: _Line, then: Any, otherwise: Any) -> _Line | Linear:
    """`then` where `condition` is above 0, else `otherwise`: a schedule if it is one line that levels off."""
    if not condition.b:
        raise ValueError("it doesn't depend on the progress")
    knee = -condition.a / condition.b
    early, late = (then, otherwise) if condition.b > 0 else (otherwise, then)
    if early.at(knee) != late.at(knee):
        raise ValueError("it jumps")
    if knee <= 0 or knee >= 1:
        return early if knee <= 0 else late
    if late.b:
        raise ValueError("it bends without levelling off")
    return Linear(float(early.at(1)), float(late.a), float(1 - knee))
