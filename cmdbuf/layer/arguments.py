"""Turn what a C program set on a kernel into what PyOpenCL would be given."""

import ctypes
from collections.abc import Callable
from ctypes import c_size_t
from typing import Any

import pyopencl as cl

from cmdbuf.errors import Code, Error
from cmdbuf.ir.arguments import Missing
from cmdbuf.layer import native
from cmdbuf.layer.native import Note, data, memory, require, shim, svm
from cmdbuf.opencl import driver, optional
from cmdbuf.opencl.functions import Function
from cmdbuf.opencl.parameters import HANDLE_BYTES, ParameterKind


def settings_of(
    kernel: int, function: Function, memory_of: Callable[[int], Any] = memory
) -> tuple[list[Any], dict[Any, bytes]]:
    """Return the arguments and the execution info that a kernel has now."""
    arguments: list[Any] = [Missing.UNSET] * function.argument_count
    exec_info = {}
    for kind, index, size, address in native.notes(kernel):
        match kind:
            case Note.VALUE:
                arguments[index] = argument(function, index, size, address, memory_of)
            case Note.NO_VALUE:
                arguments[index] = argument(function, index, size, None)
            case Note.SVM:
                arguments[index] = svm_argument(c_size_t.from_address(address).value)
            case Note.VENDOR_POINTER:
                arguments[index] = _vendor_pointer(function, index, data(address, size))
            case Note.EXEC_INFO:
                exec_info[index] = data(address, size)
            case _:
                raise native.unsupported(
                    f"kernel {function.name} was changed by a vendor's clSetKernel function that "
                    "the layer does not know, so it cannot be recorded. Enqueue it directly"
                )
    return arguments, exec_info


def svm_argument(address: int | None) -> "cl.SVM | None":
    return svm(address) if address else None


def argument(
    function: Function, index: int, size: int, address: int | None,
    memory_of: Callable[[int], Any] = memory,
) -> Any:  # fmt: skip
    """Return what clSetKernelArg(kernel, index, size, address) means, as PyOpenCL would take it."""
    require(index < function.argument_count, Code.INVALID_ARG_INDEX)
    kind = function.parameters[index].kind
    if kind is ParameterKind.LOCAL:
        require(not address, Code.INVALID_ARG_VALUE)
        return cl.LocalMemory(size)
    require(address or kind is ParameterKind.POINTER, Code.INVALID_ARG_VALUE)
    if kind in (ParameterKind.VALUE, ParameterKind.OPAQUE):
        require(size < 2**16, Code.INVALID_ARG_SIZE)
        return data(address or 0, size)
    require(not address or size == ctypes.sizeof(c_size_t), Code.INVALID_ARG_SIZE)
    handle = c_size_t.from_address(address).value if address else 0
    if kind is ParameterKind.SAMPLER:
        return native.adopt(cl.Sampler, handle, Code.INVALID_SAMPLER)
    if kind is ParameterKind.QUEUE:
        return native.adopt(cl.CommandQueue, handle, Code.INVALID_DEVICE_QUEUE)
    return memory_of(handle) if handle or kind is ParameterKind.IMAGE else None


def exec_value(function: Function, name: int, size: int, address: int) -> bytes:
    """Return the bytes of execution info, or raise if the driver refuses them.

    Only the driver knows which execution info it takes, and a replay is too late to ask.
    """
    require(address or not size)
    trial = function.instantiate()
    if code := driver.set_exec_info(trial.handle, name, size, address):
        raise Error(code, f"the driver refused execution info {name:#x} for {function.name}")
    return ctypes.string_at(address, size)


class _StandIn(ctypes.Array[ctypes.c_char]):
    """Take the place of a vendor's pointer in a recording, since that need not be valid as SVM.

    When a replay sets this as an SVM argument, the shim calls the vendor's setter with the real
    pointer.
    """

    _type_, _length_ = ctypes.c_char, 1

    def __del__(
        self,
        forget: Callable[[Any], None] = shim.cmdbuf_forget,  # globals go first at exit
    ) -> None:
        forget(self)


def _vendor_pointer(function: Function, index: int, setting: bytes) -> "cl.SVM":
    require(optional.HAS_SVM, Code.INVALID_OPERATION)
    probe = function.instantiate()
    driver.set_kernel_argument(probe.handle, index, HANDLE_BYTES, None)
    if not shim.cmdbuf_notes(probe.handle):  # so the shim would not see the stand-in either
        raise native.unsupported(
            f"{function.name_of(index)} is a vendor's pointer, which cannot be recorded unless "
            "PyOpenCL's loader loads the layer too. Name the driver in OCL_ICD_VENDORS"
        )
    stand_in = _StandIn()
    native.mark(ctypes.addressof(stand_in), Note.STAND_IN, setting)
    return cl.SVM(stand_in)
