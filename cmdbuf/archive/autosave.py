"""Save each buffer as it is first enqueued, for `python -m cmdbuf run --save`."""

import itertools
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import pyopencl as cl

VARIABLE = "CMDBUF_SAVE_FOLDER"
FOLDER = os.environ.get(VARIABLE)
_numbers = itertools.count(1)


@contextmanager
def saved_unless_refused(save: Callable[[Path], None]) -> Iterator[None]:
    """Call `save` with a new file's path, and delete the file if the block raises.

    A failure to save is reported, and the program goes on.
    """
    paths = (Path(FOLDER or "", f"{os.getpid()}-{number:04}.cmdbuf") for number in _numbers)
    path = next(each for each in paths if not each.exists())
    try:
        save(path)
        outcome = f"saved {path}"
    except (cl.Error, OSError) as error:
        outcome = str(error)
    try:
        yield
    except cl.Error:
        path.unlink(missing_ok=True)
        raise
    print(f"cmdbuf: {outcome}", file=sys.stderr)
