"""Save each buffer as it is first enqueued, for `python -m cmdbuf run --save`."""

import itertools
import os
import sys
from collections.abc import Callable
from pathlib import Path

import pyopencl as cl

VARIABLE = "CMDBUF_SAVE_FOLDER"
FOLDER = os.environ.get(VARIABLE)
_numbers = itertools.count(1)


def save_next(save: Callable[[Path], None]) -> None:
    """Call `save` with a new file's path. A failure is reported, and the program goes on."""
    paths = (Path(FOLDER or "", f"{os.getpid()}-{number:04}.cmdbuf") for number in _numbers)
    try:
        save(path := next(each for each in paths if not each.exists()))
    except (cl.Error, OSError) as error:
        print(f"cmdbuf: {error}", file=sys.stderr)
    else:
        print(f"cmdbuf: saved {path}", file=sys.stderr)
