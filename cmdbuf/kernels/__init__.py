"""OpenCL C, read by clang into a typed tree, and from that what each launch reads and writes.

Only this file can be imported without the optimize extra.
"""

from collections.abc import Callable, Iterable
from importlib.util import find_spec

from cmdbuf.errors import Code, Error
from cmdbuf.ir.command import Command
from cmdbuf.ir.regions import Access
from cmdbuf.opencl.devices import Device


class Unproved(Exception):
    """Why something runs as recorded. The text finishes the sentence "Not merged: ..."."""


def has_compiler() -> bool:
    return find_spec("clang") is not None


def require_compiler(what: str) -> None:
    if not has_compiler():
        raise Error(
            Code.INVALID_OPERATION, f"{what} needs libclang: pip install 'cmdbuf[optimize]'"
        )


def access_finder() -> Callable[[Command, Device], Iterable[Access]]:
    """With the optimize extra, a kernel's source tells what it touches."""
    if not has_compiler():
        return lambda command, _: command.accesses()
    from cmdbuf.kernels.footprints import AccessFinder

    return AccessFinder()
