"""Zip files within limits, and seekable views of their members."""

import io
import struct
import zipfile
from collections.abc import Collection
from typing import IO, Any

from zoo.checkpoint.limits import MAX_MEMBER_BYTES, MAX_MEMBERS, MAX_RATIO, RATIO_APPLIES_FROM, LimitError, size_text

_END_RECORD = b"PK\x05\x06"
_MAX_TABLE_BYTES = 200 * MAX_MEMBERS


class Window(io.RawIOBase):
    """A stretch of a file as a file of its own. It keeps `owner`, which closes that file, alive."""

    def __init__(self, file: IO[bytes], start: int, size: int, owner: object = None) -> None:
        self._file, self._start, self._size, self._owner = file, start, size, owner
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._position, self._size)[whence]
        if position < 0:
            raise OSError("it points before its own start")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        self._file.seek(self._start + self._position)
        count = self._file.readinto(memoryview(buffer)[: max(0, self._size - self._position)])  # type: ignore[attr-defined]
        self._position += count
        return count

    def read(self, size: int = -1) -> bytes:
        left = max(0, self._size - self._position)
        return super().read(left if size < 0 else min(size, left)) or b""


def open_zip(file: IO[bytes]) -> zipfile.ZipFile:
    """Open a zip, unless its table of contents alone is too large."""
    size = file.seek(0, io.SEEK_END)
    file.seek(max(0, size - 66_000))
    tail = file.read()
    end, end64 = tail.rfind(_END_RECORD), tail.rfind(b"PK\x06\x06")
    count, table_bytes = struct.unpack_from("<HL", tail, end + 10) if 0 <= end <= len(tail) - 22 else (0, 0)
    if 0 <= end64 == end - 76:
        count, table_bytes = struct.unpack_from("<QQ", tail, end64 + 32)
    if table_bytes > size or (count <= MAX_MEMBERS and table_bytes <= _MAX_TABLE_BYTES):  # the first is mere damage
        archive = zipfile.ZipFile(file)
        if len(archive.infolist()) <= MAX_MEMBERS:
            return archive
    raise LimitError(f"it has more than {MAX_MEMBERS:,} members")


def check_sizes(members: Collection[zipfile.ZipInfo], file_size: int) -> None:
    """Refuse, from the table of contents alone, members that would expand too far."""
    for member in members:
        if member.flag_bits & 1:
            raise OSError("it is encrypted, so unzip it with its password first")
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise OSError("it is packed with a method other than deflate, so unzip it first")
        if member.file_size > MAX_MEMBER_BYTES:
            raise LimitError(
                f"{member.filename} declares {size_text(member.file_size)}, over the limit of "
                f"{size_text(MAX_MEMBER_BYTES)}"
            )
    sizes = [(member.filename, member.file_size, min(member.compress_size, file_size)) for member in members]
    for name, expanded, packed in (*sizes, ("it", sum(member.file_size for member in members), file_size)):
        if expanded > RATIO_APPLIES_FROM and expanded > MAX_RATIO * packed:
            raise LimitError(
                f"{name} expands from {size_text(packed)} to {size_text(expanded)}, over the limit of "
                f"{MAX_RATIO} times, as a zip bomb does"
            )


def content_offset(file: IO[bytes], member: zipfile.ZipInfo) -> int:
    """Where a member's bytes begin."""
    file.seek(member.header_offset + 26)
    return member.header_offset + 30 + sum(struct.unpack("<HH", file.read(4)))
