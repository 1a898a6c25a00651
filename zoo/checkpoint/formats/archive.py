"""A checkpoint's members, within limits, be it a zip, a repacked zip, an unzipped folder or a bare `data` file."""

import io
import re
import shutil
import struct
import tempfile
import weakref
import zipfile
from collections.abc import Collection
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any, cast

from zoo.checkpoint.formats.damage import (
    MAX_MEMBER_BYTES,
    MAX_MEMBERS,
    MAX_NESTED_ZIPS,
    MAX_RATIO,
    MAX_TEXT_BYTES,
    MB,
    RATIO_APPLIES_FROM,
    TORCH_MAGIC,
    LimitError,
    not_a_checkpoint,
    refuse_binary,
    refuse_placeholder,
    size_text,
)
from zoo.errors import ZooError
from zoo.files import leads_outside

_END_RECORD = b"PK\x05\x06"
_TORCH_ZIP = re.compile(rb"PK\x03\x04.{26}[^/\0]{1,255}/(data\.pkl|version)FB", re.DOTALL)  # "FB" begins its padding
_MAX_TABLE_BYTES = 200 * MAX_MEMBERS


class FileSlice(io.RawIOBase):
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
        # Each `.pth` member is a zip too, and after a cut the last whole one's table passes for the file's.
        if min((member.header_offset for member in archive.infolist()), default=0) > len(b"PK00"):
            raise zipfile.BadZipFile("its table of contents is missing")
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


_IN_MEMORY = 32 * MB  # members are held in memory up to this total, so that most checkpoints keep no file open
_CHUNK = 1 << 20


class Archive:
    """Members by SB3's names. Files stay open while this object, or a member that it returned, is in use."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.is_data_only = False
        self.is_torch = False  # a file of torch's own, which is then the member `policy.pth`
        self._members: dict[str, Path | zipfile.ZipInfo] = {}
        self._room = _IN_MEMORY
        self._files = ExitStack()
        weakref.finalize(self, self._files.close)
        if path.is_dir():
            files = filter(Path.is_file, sorted(path.iterdir()))
            self._members = {file.name: file for file in files if not _is_os_metadata(file.name)}
            if "data" not in self._members:
                raise not_a_checkpoint(self._members, path)
            for name in self._members:
                if leads_outside(path / name, path):
                    raise ZooError(f"{path / name} leads out of its folder by a link. Put a copy in its place.")
        elif path.exists() and not path.is_file():
            raise ZooError(f"{path} is not a regular file. Save the checkpoint to one first.")
        else:
            self._open(self._files.enter_context(path.open("rb")), depth=1)

    @property
    def sizes(self) -> dict[str, int]:
        return {name: _size(member) for name, member in self._members.items()}

    def __contains__(self, name: str) -> bool:
        return name in self._members

    def stream(self, name: str) -> IO[bytes]:
        """A member to read once, from start to end."""
        member = self._members[name]
        if isinstance(member, Path):
            return member.open("rb")
        check_sizes([member], member.compress_size)
        return self._zip.open(member)

    def read(self, name: str, limit: int = MAX_TEXT_BYTES) -> bytes:
        if (size := _size(self._members[name])) > limit:
            raise LimitError(f"{name} has {size_text(size)}, over the limit of {size_text(limit)}")
        with self.stream(name) as member:
            return member.read(size + 1)

    def seekable(self, name: str) -> IO[bytes]:
        """A member to read in any order, once its checksum has been verified."""
        member = self._members[name]
        size = _size(member)
        if size <= self._room:
            self._room -= size
            return io.BytesIO(self.read(name, size))
        file: IO[bytes]
        start = 0
        if isinstance(member, Path):
            file = self._files.enter_context(member.open("rb"))
        elif member.compress_type == zipfile.ZIP_STORED:
            with self.stream(name) as stream:
                while stream.read(_CHUNK):
                    pass
            file, start = self._file, content_offset(self._file, member)
        else:
            file = self._files.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
            with self.stream(name) as stream:
                shutil.copyfileobj(stream, file, _CHUNK)
        return cast(IO[bytes], FileSlice(file, start, size, owner=self))

    def _open(self, file: IO[bytes], depth: int) -> None:
        head = file.read(4096)
        if depth == 1 and (head.startswith(TORCH_MAGIC) or _TORCH_ZIP.match(head)):
            self.is_torch, self._members = True, {"policy.pth": self.path}
            return
        if not b"PK".startswith(head[:2]) or not head:
            refuse_placeholder(head, self.path)
            refuse_binary(head, self.path)
            if depth > 1:
                raise ValueError("the zip inside it is not a zip")
            self.is_data_only, self._members = True, {"data": self.path}
            return
        try:
            self._file, self._zip = file, open_zip(file)
        except zipfile.BadZipFile:
            raise ZooError(
                f"{self.path} is a truncated zip: its table of contents is missing or damaged, as after a cut "
                "download or an interrupted save. Download or save it again."
            ) from None
        entries = {member.filename.replace("\\", "/"): member for member in self._zip.infolist()}
        entries = {name: member for name, member in entries.items() if not _is_os_metadata(name)}
        chosen = self._choose(entries)
        folder = chosen.removesuffix("data") if chosen.rpartition("/")[2] == "data" else None
        if folder is None:
            members = {chosen: entries[chosen]}
        else:
            inside = {name.removeprefix(folder): member for name, member in entries.items() if name.startswith(folder)}
            members = {name: member for name, member in inside.items() if "/" not in name}
        # The rest is never read, or only up to a small size: a buffer packed along may well be mostly zeros.
        large = [member for name, member in members.items() if name in (chosen, "data") or name.endswith(".pth")]
        check_sizes(large, file.seek(0, io.SEEK_END))
        self._members = dict(members)
        if folder is None:
            if depth == MAX_NESTED_ZIPS:
                raise LimitError(f"it has zips nested more than {MAX_NESTED_ZIPS} deep")
            self._open(self.seekable(chosen), depth + 1)

    def _choose(self, entries: dict[str, zipfile.ZipInfo]) -> str:
        """The `data` member nearest the top, or else the one zip inside."""
        found = [name for name in entries if name.rpartition("/")[2] == "data"]
        found = found or [name for name in entries if name.lower().endswith(".zip")]
        if not found:
            raise not_a_checkpoint(entries, self.path)
        top = min(name.count("/") for name in found)
        nearest = [name for name in found if name.count("/") == top]
        if len(nearest) > 1:
            listed = ", ".join(name.removesuffix("/data")[:80] for name in nearest[:6])
            raise ZooError(f"{self.path} holds several checkpoints ({listed}). Unzip it and name one, or its folder.")
        return nearest[0]


def _size(member: Path | zipfile.ZipInfo) -> int:
    return member.stat().st_size if isinstance(member, Path) else member.file_size


def _is_os_metadata(name: str) -> bool:
    """Folder entries, and what Finder and Explorer add."""
    last = name.rpartition("/")[2]
    return not last or "__MACOSX/" in name or last.startswith("._") or last in (".DS_Store", "Thumbs.db", "desktop.ini")
