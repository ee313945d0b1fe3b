"""A bounded cache on disk, by which a later process skips the analysis of a kernel.

An entry's name covers all that it was made from, with cmdbuf's code and libclang's. So a stale one
is never found, and in time is deleted as the least recently used.
"""

import hashlib
import os
import pickle
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import TypeVar

import clang
import platformdirs

Value = TypeVar("Value")

MOST_BYTES = 32 << 20
_DIGEST_BYTES = 32


def folder() -> Path:
    return platformdirs.user_cache_path("cmdbuf-kernels", appauthor=False)


def cached(key: tuple[object, ...], make: Callable[[], Value]) -> Value:
    """Return what `make` would. The `repr` of the key has to settle that."""
    if os.environ.get("PYOPENCL_NO_CACHE"):
        return make()
    name = hashlib.sha256(repr((_makers(), key)).encode()).hexdigest()
    with suppress(Exception):  # it is missing or damaged
        return _load(folder() / name)  # type: ignore[return-value]
    value = make()
    with suppress(OSError, RecursionError):
        _store(folder() / name, pickle.dumps(value))
    return value


@cache
def _makers() -> object:
    """Describe the code that makes the entries."""
    libclang = Path(clang.__file__).parent
    own = [each.read_bytes() for each in sorted(Path(__file__).parent.glob("*.py"))]
    theirs = map(Path.stat, sorted([*libclang.glob("*.py"), *libclang.glob("native/*.*")]))
    stamps = [(each.st_size, each.st_mtime_ns) for each in theirs]
    return hashlib.sha256(b"".join(own)).digest(), stamps, sys.version_info[:2]


def _digest(path: Path, payload: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + payload).digest()


def _load(path: Path) -> object:
    stored = path.read_bytes()
    if _digest(path, payload := stored[_DIGEST_BYTES:]) != stored[:_DIGEST_BYTES]:
        raise ValueError("the entry is damaged")
    with suppress(OSError):
        path.touch()
    return pickle.loads(payload)


def _store(path: Path, payload: bytes) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
        file.write(_digest(path, payload) + payload)
    os.replace(file.name, path)
    entries = [(each.stat(), each.path) for each in os.scandir(path.parent)]
    total = 0
    for status, each in sorted(entries, key=lambda entry: -entry[0].st_mtime_ns):
        if (total := total + status.st_size) > MOST_BYTES:
            os.unlink(each)
