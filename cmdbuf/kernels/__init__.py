"""This package reads OpenCL C with clang, and finds what each launch reads and writes.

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
    """The reason why a command runs as recorded. Its text follows "Not merged: " in the report."""


@cache
def compiler_fault() -> str | None:
    """Return why libclang cannot be used, with the remedy, or None if it can.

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
    """Raise an error that names `what` unless libclang can be used."""
    if fault := compiler_fault():
        raise Error(Code.INVALID_OPERATION, f"{what} needs libclang, but {fault}")


def access_finder() -> Callable[[Command, Device], Iterable[Access]]:
    """Return a function that lists a command's accesses.

    With the optimize extra, it reads a kernel's source to narrow them down.
    """
    if not has_compiler():
        return lambda command, _: command.accesses()
    from cmdbuf.kernels.footprints import AccessFinder

    return AccessFinder()
