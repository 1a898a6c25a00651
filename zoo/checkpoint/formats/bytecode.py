"""The few instructions that a schedule needs, from the bytecode of Python 3.6 to 3.14, under one set of names."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

_MAX_BYTES = 600
_UNUSUAL_FLAGS = 0x2AC  # *args, **kwargs, generators and coroutines

_BEFORE_3_11 = {
    **{9: "skip", 11: "negate", 83: "return", 100: "constant", 107: "compare", 114: "jump unless"},
    **{116: "global", 124: "local", 125: "store", 131: "call", 136: "free"},
    **{19: "**", 20: "*", 23: "+", 24: "-", 27: "/", 29: "/", 55: "+", 56: "-", 57: "*"},
}
_FROM_3_11 = {
    **dict.fromkeys((0, 2, 9, 149, 151, 166), "skip"),  # CACHE, PUSH_NULL, NOP, COPY_FREE_VARS, RESUME, PRECALL
    **{11: "negate", 83: "return", 100: "constant", 107: "compare", 114: "jump unless", 116: "global"},
    **{121: "return constant", 122: "binary", 124: "local", 125: "store", 137: "free", 171: "call"},
}
_FROM_3_13 = {
    **dict.fromkeys((0, 30, 34, 62, 149), "skip"),  # CACHE, NOP, PUSH_NULL, COPY_FREE_VARS, RESUME
    **{36: "return", 41: "negate", 45: "binary", 53: "call", 58: "compare", 83: "constant", 84: "free"},
    **{85: "local", 88: "two locals", 91: "global", 97: "jump unless", 103: "return constant", 110: "store"},
    111: "store and local",
}
_FROM_3_14 = {
    **dict.fromkeys((0, 27, 28, 33, 60, 128), "skip"),  # CACHE, NOP, NOT_TAKEN, PUSH_NULL, COPY_FREE_VARS, RESUME
    **{35: "return", 41: "negate", 44: "binary", 52: "call", 56: "compare", 82: "constant", 83: "free"},
    **{84: "local", 86: "local", 87: "two locals", 89: "two locals", 92: "global", 94: "small integer"},
    **{100: "jump unless", 112: "store", 113: "store and local"},
}
_BINARY = {0: "+", 5: "*", 8: "**", 10: "-", 11: "/", 13: "+", 18: "*", 23: "-", 24: "/"}
_GREATER = (4, 5, 68, 92, 148, 188)  # > and >=, as Python up to 3.11, 3.12 and 3.13 onwards number them


@dataclass(frozen=True)
class Code:
    parameters: tuple[str, ...]
    free: tuple[str, ...]
    instructions: list[tuple[str, Any]]


def read_code(fields: tuple[Any, ...]) -> Code:
    """Decode a code object's arguments. Anything beyond plain arithmetic raises ValueError or LookupError."""
    if len(fields) == 15:  # before 3.8 there were no positional-only parameters
        fields = (fields[0], 0, *fields[1:])
    count, _, keyword_only, _, _, flags, raw, constants, names, variables = fields[:10]
    free, cells = fields[-2:]
    if keyword_only or cells or flags & _UNUSUAL_FLAGS or len(raw) > _MAX_BYTES or not isinstance(raw, bytes):
        raise ValueError("not a plain function")
    table = _table(fields, raw, bool(free))
    old = table is _BEFORE_3_11

    def decode(position: int) -> Iterator[tuple[str, Any]]:
        action, argument = table[raw[position]], raw[position + 1]
        match action:
            case "constant" | "return constant":
                yield "constant", constants[argument]
                if action != "constant":
                    yield "return", None
            case "small integer":
                yield "constant", argument
            case "local" | "store":
                yield action, variables[argument]
            case "two locals" | "store and local":
                yield "local" if action == "two locals" else "store", variables[argument >> 4]
                yield "local", variables[argument & 15]
            case "free":
                yield "local", (free if old else (*variables, *free))[argument]
            case "global":
                yield action, names[argument if old else argument >> 1]
            case "binary":
                yield _BINARY[argument], None
            case "compare" if argument not in _GREATER:
                raise ValueError("not a comparison that is understood")
            case "jump unless" if not _jumps_past_first_return(raw, position, table):
                raise ValueError("not a simple branch")
            case _ if action != "skip":
                yield action, argument

    instructions = [instruction for position in range(0, len(raw), 2) for instruction in decode(position)]
    return Code(tuple(variables[:count]), tuple(free), instructions)


def _table(fields: tuple[Any, ...], raw: bytes, has_closure: bool) -> dict[int, str]:
    """The number of fields tells 3.10 from 3.11, and the opcode of the opening RESUME tells the later ones apart."""
    if len(fields) == 16:
        return _BEFORE_3_11
    if len(fields) != 18 or fields[15]:  # the second is a table of exception handlers
        raise ValueError("not a known kind of code")
    return {151: _FROM_3_11, 149: _FROM_3_13, 128: _FROM_3_14}[raw[2 if has_closure else 0]]


def _jumps_past_first_return(raw: bytes, position: int, table: dict[int, str]) -> bool:
    target = 2 + next(at for at in range(position, len(raw), 2) if table[raw[at]].startswith("return"))
    argument = raw[position + 1]
    if table is _BEFORE_3_11:  # in bytes up to 3.9, and in instructions in 3.10
        return target in (argument, 2 * argument)
    return target == position + 2 * argument + (2 if table is _FROM_3_11 else 4)
