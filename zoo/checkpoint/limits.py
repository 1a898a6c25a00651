"""Limits on what a file may make the reader do, and the boundary that turns damage into one clear error."""

import struct
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager

from zoo.errors import ZooError

MB = 1_000_000
MAX_MEMBERS = 10_000
MAX_MEMBER_BYTES = 16_000 * MB
MAX_RATIO = 200  # expanded size over packed size...
RATIO_APPLIES_FROM = 64 * MB  # ...for members this large; a small one full of zeros packs a thousandfold
MAX_NESTED_ZIPS = 3
MAX_TEXT_BYTES = 4 * MB  # zoo.json, the version and the system information
MAX_DATA_BYTES = 128 * MB  # `data`, without the fields that are skipped
MAX_FIELD_BYTES = 8 * MB  # a larger field of `data` is skipped...
MAX_SPACE_BYTES = 64 * MB  # ...unless it is a space, which stores its bounds in full
MAX_JSON_VALUES = 1_000_000
MAX_PICKLE_STEPS = 300_000
MAX_DEPTH = 64
MAX_SCHEDULE_DEPTH = 256  # SB3 2.3 to 2.6 wrap a schedule in one more closure, six levels deep, at every load
MAX_ELEMENTS = 2**28  # in a space, or in a layer's width
MAX_ENVS = 2**20

_DAMAGE = (
    ArithmeticError,
    AttributeError,
    EOFError,
    LookupError,
    MemoryError,
    RuntimeError,
    TypeError,
    ValueError,
    struct.error,
    zipfile.BadZipFile,
    zlib.error,
)


class LimitError(ValueError):
    """A file asks for more than a limit allows."""


@contextmanager
def reading(origin: object) -> Iterator[None]:
    """Inside this block the values come from a file, so one of the wrong type or shape means that it is damaged."""
    try:
        yield
    except LimitError as error:
        raise ZooError(f"{origin} is refused: {error}. No real checkpoint needs that; check its source.") from None
    except OSError as error:
        raise ZooError(f"Can't read {origin}: {error.strerror or error}. Check the path and the file.") from None
    except _DAMAGE as error:
        raise ZooError(f"{origin} is damaged: {cause_of(error)}. Download or save it again.") from None


def cause_of(error: Exception) -> str:
    text = f"it lacks {error}" if isinstance(error, KeyError) else str(error) or type(error).__name__
    return " ".join(text[:600].split()).rstrip(".")


def size_text(count: float) -> str:
    for unit in ("B", "kB", "MB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:,.1f} GB"
