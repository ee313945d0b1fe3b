"""Note a program's build options on each kernel that is made of it, in case the driver loses them.

Intel's driver forgets a program once it is released, though its kernels live on. rusticl has no
options for a program that comes from PyOpenCL's cache. Notes are taken from the import of cmdbuf
on. They are strings in the objects' own dicts, so they keep nothing alive.
"""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import pyopencl as cl
from pyopencl import _cl

from cmdbuf.errors import CaptureError
from cmdbuf.opencl.diversion import Diversion, Native, Wrapper

_NOTES = "_cmdbuf_options"  # by the handle of a device


def reported_options(program: Any, device: cl.Device) -> str:
    """Return the options that the driver says a program was built with, or else ""."""
    try:
        return program.get_build_info(device, cl.program_build_info.OPTIONS) if program else ""
    except cl.LogicError:  # it is not for this device
        return ""


def noted_options(kernel: cl.Kernel) -> dict[int, str]:
    """Return the options that were noted as a kernel was made, by the handle of each device."""
    return vars(kernel).get(_NOTES, {})


def _noting_on_program(build: Native) -> Native:
    def handler(
        program: Any, options: bytes = b"", devices: Sequence[cl.Device] | None = None
    ) -> None:
        build(program, options, devices)
        with suppress(cl.Error, UnicodeError):
            for device in devices or program.get_info(cl.program_info.DEVICES):
                vars(program).setdefault(_NOTES, {})[device.int_ptr] = options.decode()

    return handler


def _noting_on_kernel(construct: Native) -> Native:
    def handler(kernel: cl.Kernel, *args: Any, **keywords: Any) -> None:
        construct(kernel, *args, **keywords)
        program = args[0] if isinstance(args[0], _cl._Program) else args[0]._get_prg()
        given = vars(program).get(_NOTES, {})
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
