"""Finding the line of the user's program that a call came from."""

import sys
import sysconfig
from functools import lru_cache
from pathlib import Path
from types import FrameType
from typing import NamedTuple

import pyopencl

_OWN = f"{Path(__file__).parent}/"
_INSTALLED = (f"{sysconfig.get_path('stdlib')}/", f"{Path(pyopencl.__file__).parent}/")


class SourceLine(NamedTuple):
    file: str
    number: int

    def __str__(self) -> str:
        return f"{self.file}:{self.number}"


_shared_line = lru_cache(maxsize=4096)(SourceLine)


@lru_cache(maxsize=4096)
def _is_library(file: str) -> bool:
    generated = file.startswith("<") and not file.startswith(("<stdin", "<string", "<python-"))
    return generated or file.startswith((_OWN, *_INSTALLED)) or "-packages/" in file


def user_line() -> SourceLine | None:
    """The innermost caller that is not an installed library; failing that, not cmdbuf."""
    frame: FrameType | None = sys._getframe(1)
    library = None
    while frame is not None:
        file = frame.f_code.co_filename
        if not _is_library(file):
            return _shared_line(file, frame.f_lineno)
        if library is None and not file.startswith(_OWN):
            library = frame
        frame = frame.f_back
    return library and _shared_line(library.f_code.co_filename, library.f_lineno)
