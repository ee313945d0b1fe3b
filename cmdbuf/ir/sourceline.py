"""Find the line of the user's program that a call came from."""

import sys
import sysconfig
from functools import lru_cache
from pathlib import Path
from types import FrameType
from typing import NamedTuple

import pyopencl

_OWN = Path(__file__).parents[1]
_INSTALLED = (_OWN, Path(sysconfig.get_path("stdlib")), Path(pyopencl.__file__).parent)


class SourceLine(NamedTuple):
    """Name a line of a file."""

    file: str
    number: int

    def __str__(self) -> str:
        return f"{self.file}:{self.number}"

    def matches(self, place: int | str) -> bool:
        """Return whether this is at a line number, or at "file.py:12" with any folders before."""
        file, _, number = str(place).rpartition(":")
        wanted = Path(file).parts
        return (
            number == str(self.number)
            and Path(self.file).parts[::-1][: len(wanted)] == wanted[::-1]
        )


_shared_line = lru_cache(maxsize=4096)(SourceLine)


@lru_cache(maxsize=4096)
def is_library(file: str) -> bool:
    """Return whether a file belongs to Python or an installed package, and not to the user."""
    if file.startswith("<"):
        return not file.startswith(
            ("<stdin", "<string", "<python-", "<ipython-", "<timed", "<console")
        )
    path = Path(file)
    is_package = any(folder.endswith("-packages") for folder in path.parts)
    return is_package or any(map(path.is_relative_to, _INSTALLED))


@lru_cache(maxsize=4096)
def is_own(file: str) -> bool:
    """Return whether a file is cmdbuf's, or code that cmdbuf generated."""
    return file.startswith("<cmdbuf") or Path(file).is_relative_to(_OWN)


def user_line() -> SourceLine | None:
    """Return the line of the innermost caller that is the user's own code.

    Failing that, it is one in code that was run from a string, which may be a library's; and
    failing that, one in any library but cmdbuf.
    """
    frame: FrameType | None = sys._getframe(1)
    library = string = None
    while frame is not None:
        file = frame.f_code.co_filename
        if file == "<string>":
            string = string or frame
        elif not is_library(file):
            return _shared_line(file, frame.f_lineno)
        elif library is None and not is_own(file):
            library = frame
        frame = frame.f_back
    frame = string or library
    return frame and _shared_line(frame.f_code.co_filename, frame.f_lineno)
