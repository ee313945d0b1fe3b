"""Write and read the ZIP archive, within the format's limits."""

import io
import os
import secrets
import shutil
import struct
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, TypeAlias
from zipfile import ZIP_DEFLATED, ZIP_STORED, BadZipFile, ZipFile, ZipInfo

from cmdbuf.archive import format, records
from cmdbuf.archive.records import damage
from cmdbuf.errors import Code, Error, naming
from cmdbuf.validation import shown

FilePath: TypeAlias = str | os.PathLike[str]
CHUNK_BYTES = 2**23
_MAX_DIRECTORY_BYTES = 2**24  # ample for MAX_ENTRIES
# What zipfile raises for one kind of damage or another.
_ZIP_ERRORS = (
    BadZipFile,
    zlib.error,
    struct.error,
    EOFError,
    OSError,
    OverflowError,
    RuntimeError,
    ValueError,
)


def checked_path(path: Any) -> Path:
    """Return what a caller gave as a path."""
    if not isinstance(path, str | bytes | os.PathLike) or "\0" in (text := os.fsdecode(path)):
        raise Error(Code.INVALID_VALUE, f"path must name a file, not {shown(path)}")
    return Path(text)


def require_within(amount: int, limit: int, unit: str) -> None:
    """Raise if something is past one of the format's limits."""
    if amount > limit:
        raise Error(Code.OUT_OF_RESOURCES, f"{amount:,} {unit} are past the limit of {limit:,}")


class ArchiveWriter:
    """Add entries to an archive, one at a time."""

    def __init__(self, archive: ZipFile) -> None:
        self._archive = archive

    def add(self, name: str, pieces: Iterable[Any], *, is_text: bool = False) -> None:
        """Add an entry with these pieces of bytes. Only text is worth the time to compress."""
        entry = ZipInfo(name)
        entry.compress_type, entry.external_attr = (
            ZIP_DEFLATED if is_text else ZIP_STORED,
            0o644 << 16,
        )
        with self._archive.open(entry, "w", force_zip64=True) as stream:
            for piece in pieces:
                stream.write(piece)


@contextmanager
def writing(path: Path) -> Iterator[ArchiveWriter]:
    """Write an archive beside `path`, and put it in that place only once it is whole."""
    path = Path(os.path.realpath(path))
    if path.exists() and not path.is_file():
        raise Error(Code.INVALID_VALUE, f"{path} is there already, and is not an ordinary file")
    path.parent.stat()  # so that an error names the folder, and not the draft
    draft = path.with_name(f".cmdbuf-{secrets.token_hex(8)}.part")
    try:
        with draft.open("xb") as file:
            if path.exists():
                shutil.copymode(path, draft)
            archive = ZipFile(file, "w")
            try:
                yield ArchiveWriter(archive)
                archive.close()
            finally:
                archive.fp = None  # or after a failure, it would write again as it is freed
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


class _File(io.BufferedReader):
    """Report how much is read, and refuse a huge directory, which zipfile reads in one piece."""

    on_read: Callable[[int], object]

    def read(self, size: int | None = -1) -> bytes:
        require_within(size or 0, _MAX_DIRECTORY_BYTES, "bytes in the list of entries")
        data = super().read(size)
        self.on_read(len(data))
        return data


class ArchiveReader:
    """Read the entries of an archive. Nothing is extracted, so no name is ever used as a path."""

    def __init__(self, file: IO[bytes]) -> None:
        with _as_damage("it is cut short, or is no ZIP archive"):
            self._archive = ZipFile(file)
        require_within(len(self._archive.filelist), format.MAX_ENTRIES, "entries")
        require_within(self.size_of(format.MANIFEST), format.MAX_JSON_BYTES, "bytes of manifest")
        given = records.loads(self.read(format.MANIFEST), format.MANIFEST)
        if given.get("format") != format.NAME:
            raise damage(f"{format.MANIFEST} is not that of a command buffer")
        if (version := records.parse(int, given.get("version"), "version")) != format.VERSION:
            raise Error(
                Code.INVALID_VALUE,
                f"the file is of version {version}, but this cmdbuf reads version "
                f"{format.VERSION}. Install a newer cmdbuf",
            )
        self.manifest = records.parse(format.Manifest, given, format.MANIFEST)

    def size_of(self, name: str) -> int:
        """Return an entry's size. No more than that is read, however it is compressed."""
        return self._entry(name).file_size

    def require_size(self, name: str, size: int) -> None:
        """Raise unless an entry has the size that the manifest gives it."""
        if self.size_of(name) != size:
            raise damage(f"{name} has {self.size_of(name):,} bytes, and should have {size:,}")

    def read(self, name: str) -> bytes:
        """Return all of an entry."""
        data = bytearray(self.size_of(name))
        self.read_into(name, memoryview(data))
        return bytes(data)

    def read_into(self, name: str, target: memoryview) -> None:
        """Copy an entry into memory of its size."""
        starts = range(0, len(target), CHUNK_BYTES)
        sizes = (min(CHUNK_BYTES, len(target) - start) for start in starts)
        for start, piece in zip(starts, self.pieces(name, sizes), strict=True):
            target[start : start + len(piece)] = piece

    def pieces(self, name: str, sizes: Iterable[int]) -> Iterator[bytes]:
        """Yield an entry in pieces of these sizes. Its checksum is tested before the last."""
        with _as_damage(f"{name} cannot be read"), self._archive.open(self._entry(name)) as stream:
            for size in sizes:
                if len(piece := stream.read(size)) < size:
                    raise damage(f"{name} is cut short")
                yield piece

    def lines(self, name: str) -> Iterator[bytes]:
        """Yield an entry's lines."""
        with _as_damage(f"{name} cannot be read"), self._archive.open(self._entry(name)) as stream:
            buffered = io.BufferedReader(stream, 2**16)  # type: ignore[type-var]
            for line in iter(lambda: buffered.readline(format.MAX_JSON_BYTES + 1), b""):
                require_within(len(line), format.MAX_JSON_BYTES, "bytes in one command")
                yield line

    def _entry(self, name: str) -> ZipInfo:
        try:
            entry = self._archive.getinfo(name)
        except KeyError:
            raise damage(f"it has no entry {name}") from None
        if entry.compress_type not in (ZIP_STORED, ZIP_DEFLATED):
            raise damage(f"{name} is compressed by another method than deflate")
        return entry


@contextmanager
def _as_damage(fault: str) -> Iterator[None]:
    try:
        yield
    except _ZIP_ERRORS as error:
        raise damage(f"{fault} ({error or type(error).__name__})") from None


@contextmanager
def reading(
    path: Path, on_read: Callable[[int], object] = lambda size: None
) -> Iterator[ArchiveReader]:
    """Open an archive. Any OpenCL error within the block is raised as ours, naming the file."""
    with _File(io.FileIO(os.fspath(path))) as file, naming(f"cannot load {path}"):
        file.on_read = on_read
        yield ArchiveReader(file)
