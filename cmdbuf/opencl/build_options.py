"""Note a program's build options on each kernel that is made of it, in case the driver loses them.

Intel's driver forgets a program once it is released, though its kernels live on. rusticl has no
options for a program that comes from PyOpenCL's cache. Notes are taken from the import of cmdbuf
on. They are plain data in the objects' own dicts, so they keep nothing alive.
"""

import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, Self

import pyopencl as cl
from pyopencl import _cl

from cmdbuf.errors import CaptureError
from cmdbuf.opencl.diversion import Diversion, Native, Wrapper

_NOTES = "_cmdbuf_options"  # by the handle of a device
_BUILD = "_cmdbuf_build"


class Build(NamedTuple):
    """Say when a program was built, and in which working directory. Both bear on its headers."""

    time: float
    folder: Path

    @classmethod
    def now(cls) -> Self:
        try:
            return cls(time.time(), Path.cwd())
        except OSError:  # it has been deleted
            return cls(time.time(), Path())


def reported_options(program: Any, device: cl.Device) -> str:
    """Return the options that the driver says a program was built with, or else ""."""
    try:
        return program.get_build_info(device, cl.program_build_info.OPTIONS) if program else ""
    except cl.LogicError:  # it is not for this device
        return ""


def noted_options(kernel: cl.Kernel) -> dict[int, str]:
    """Return the options that were noted as a kernel was made, by the handle of each device."""
    return vars(kernel).get(_NOTES, {})


def noted_build(kernel: cl.Kernel) -> Build:
    """Return the build of a kernel's program or, if that was not seen, the present instead."""
    return vars(kernel).get(_BUILD) or Build.now()


def _noting_on_program(build: Native) -> Native:
    def handler(
        program: Any, options: bytes = b"", devices: Sequence[cl.Device] | None = None
    ) -> None:
        vars(program)[_BUILD] = Build.now()
        build(program, options, devices)
        with suppress(cl.Error, UnicodeError):
            for device in devices or program.get_info(cl.program_info.DEVICES):
                vars(program).setdefault(_NOTES, {})[device.int_ptr] = options.decode()

    return handler


def _noting_on_kernel(construct: Native) -> Native:
    def handler(kernel: cl.Kernel, *args: Any, **keywords: Any) -> None:
        construct(kernel, *args, **keywords)
        program = args[0] if isinstance(args[0], _cl._Program) else args[0]._get_prg()
        given, vars(kernel)[_BUILD] = vars(program).get(_NOTES, {}), vars(program).get(_BUILD)
        # The driver comes first, since the program may have been built again by another wrapper.
        with suppress(cl.Error, UnicodeError):
            vars(kernel)[_NOTES] = {
                device.int_ptr: reported_options(program, device) or given.get(device.int_ptr, "")
                for device in program.get_info(cl.program_info.DEVICES)
            }

    return handler


def _wrappers() -> list[tuple[Any, Wrapper]]:
    return [(_cl._Program._build, _noting_on_program), (cl.Kernel.__init__, _noting_on_kernel)]


with suppress(CaptureError):  # PyOpenCL has been patched, so only the driver can be asked
    Diversion(_wrappers).hold(__name__)
