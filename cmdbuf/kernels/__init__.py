"""OpenCL C, read by clang into a typed tree, and from that what each launch reads and writes.

Only this file can be imported without the optimize extra.
"""

from collections.abc import Callable, Iterable
from functools import cache
from importlib.util import find_spec

from cmdbuf.errors import Code, Error
from cmdbuf.ir.command import Command
from cmdbuf.ir.regions import Access
from cmdbuf.opencl.devices import Device


class Unproved(Exception):
    """Why something runs as recorded. The text finishes the sentence "Not merged: ..."."""


@cache
def compiler_fault() -> str | None:
    """Say why libclang cannot be used, and the remedy; None if it can.

    The first call loads libclang and tests it, so ask only when it is needed.
    """
    try:
        if find_spec("clang") is None:
            return "the optimize extra is not installed: pip install 'cmdbuf[optimize]'"
        from cmdbuf.kernels import compiler, selftest

        compiler.isolated(selftest.check)
    except Exception as error:  # another package of that name may raise anything
        return (
            f"the package `clang` does not work as libclang-ng's does ({error}). PyPI's libclang "
            "and clang install under that name too: pip install --force-reinstall "
            "'libclang-ng==22.*'"
        )
    return None


def has_compiler() -> bool:
    return compiler_fault() is None


def require_compiler(what: str) -> None:
    if fault := compiler_fault():
        raise Error(Code.INVALID_OPERATION, f"{what} needs libclang, but {fault}")


def access_finder() -> Callable[[Command, Device], Iterable[Access]]:
    """With the optimize extra, a kernel's source tells what it touches."""
    if not has_compiler():
        return lambda command, _: command.accesses()
    from cmdbuf.kernels.footprints import AccessFinder

    return AccessFinder()
