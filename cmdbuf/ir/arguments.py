"""Define the forms that a kernel argument takes in a command, and check them."""

from enum import Enum
from typing import Any, NamedTuple, Self, TypeAlias

import attrs
import numpy as np
import pyopencl as cl

from cmdbuf.errors import Code, Error
from cmdbuf.ir.slots import Pointer, Slot, current
from cmdbuf.opencl import optional
from cmdbuf.opencl.devices import Device, opencl_version
from cmdbuf.opencl.driver import is_pocl
from cmdbuf.opencl.functions import Function
from cmdbuf.opencl.memory import Memory
from cmdbuf.opencl.parameters import Parameter, ParameterKind


class Missing(Enum):
    """Stand for an argument that has no value yet. `cmdbuf.UNSET` is to be given by `update()`."""

    UNSET = "UNSET"  # to be given by update()
    CLONED = "CLONED"  # unknown to us, but carried by a clone of the user's kernel

    def __repr__(self) -> str:
        return self.value


class Counter(Enum):
    """Stand for a 64-bit value that the replay loop supplies."""

    EXECUTION = "how many executions came before this one"
    BATCH = "how many passes this launch stands for"


@attrs.frozen(eq=False)
class SeriesValues:
    """Hold a Series in a command: execution `origin + i` of the buffer takes `values[i]`."""

    values: np.ndarray[Any, Any]
    origin: int

    def starting_at(self, execution: int) -> Self:
        """Return the series without the values of earlier executions."""
        if execution <= self.origin:
            return self
        return attrs.evolve(self, values=self.values[execution - self.origin :], origin=execution)


@attrs.frozen(eq=False)
class SeriesOffsets(SeriesValues):
    """Hold a Series of offsets in bytes, as machine words that count from byte `start`.

    So the commands on many Arrays can share their values.
    """

    start: int


class Local(NamedTuple):
    """Ask for `size` bytes of local memory."""

    size: int


Scalar: TypeAlias = bytes | Slot[bytes] | SeriesValues | Counter
Argument: TypeAlias = Pointer | Scalar | Local | cl.Sampler | cl.CommandQueue | Missing | None

_MISMATCH_CODES = {
    ParameterKind.POINTER: Code.INVALID_MEM_OBJECT,
    ParameterKind.IMAGE: Code.INVALID_MEM_OBJECT,
    ParameterKind.SAMPLER: Code.INVALID_SAMPLER,
    ParameterKind.QUEUE: Code.INVALID_DEVICE_QUEUE,
}


def scalar_size(scalar: bytes | Slot[bytes] | SeriesValues) -> int:
    """Return the size in bytes of a scalar argument or a pattern."""
    return scalar.values.itemsize if isinstance(scalar, SeriesValues) else len(current(scalar))


def check_argument(function: Function, index: int, argument: Argument, device: Device) -> None:
    """Raise unless the kernel's parameter at `index` can take this argument on the device."""
    name, parameter = function.name_of(index), function.parameters[index]
    # PoCL takes such an image for a buffer, and crashes on such a sampler.
    if parameter.hides_its_kind and is_pocl(device.cl):
        raise Error(
            Code.INVALID_OPERATION,
            f"{name} is {parameter.kind.value} of the type {parameter.type_name}, and PoCL "
            "mishandles those behind a typedef. Spell out the parameter's type",
        )
    given = _kind_of(argument)
    if given not in (None, parameter.kind) and not (
        parameter.kind is ParameterKind.OPAQUE
        and given not in (ParameterKind.POINTER, ParameterKind.LOCAL)
    ):
        raise Error(
            _MISMATCH_CODES.get(parameter.kind, Code.INVALID_ARG_VALUE),
            f"{name} must be {parameter.kind.value}, but it is {given and given.value}",
        )
    match argument:
        case bytes() | Slot() | SeriesValues():
            function.check_value_size(index, scalar_size(argument))
        case Pointer(Slot(value=Memory() as memory)):
            memory.check(device, name)
            if parameter.kind is ParameterKind.IMAGE:
                _check_image(name, parameter, memory)
        case Pointer():
            device.require(device.svm_capabilities, "shared virtual memory")
        case Local(size=0) if opencl_version(device.cl) < (3, 1):
            raise Error(Code.INVALID_ARG_SIZE, f"{name} is empty LocalMemory")
        case cl.CommandQueue() if not argument.properties & optional.QUEUE_ON_DEVICE:
            raise Error(Code.INVALID_DEVICE_QUEUE, f"{name} is a host queue")
        case cl.Sampler() | cl.CommandQueue():
            device.require_context(argument.context.int_ptr, name)


def _kind_of(argument: Argument) -> ParameterKind | None:
    match argument:
        case Pointer(Slot(value=Memory(is_buffer=False))):
            return ParameterKind.IMAGE
        case Pointer() | None:
            return ParameterKind.POINTER
        case bytes() | Slot() | SeriesValues():
            return ParameterKind.VALUE
        case Local():
            return ParameterKind.LOCAL
        case cl.Sampler():
            return ParameterKind.SAMPLER
        case cl.CommandQueue():
            return ParameterKind.QUEUE
    return None


def _check_image(name: str, parameter: Parameter, image: Memory) -> None:
    # image2d_array_t takes an IMAGE2D_ARRAY, and so on.
    if getattr(cl.mem_object_type, parameter.type_name[:-2].upper(), image.type) != image.type:
        raise Error(
            Code.INVALID_MEM_OBJECT,
            f"{name} is an {parameter.type_name}, not {cl.mem_object_type.to_string(image.type)}",
        )
    if (image.flags & cl.mem_flags.READ_ONLY and not parameter.is_read_only) or (
        image.flags & cl.mem_flags.WRITE_ONLY and not parameter.is_write_only
    ):
        raise Error(
            Code.INVALID_ARG_VALUE, f"the flags of {name} forbid the access that the kernel makes"
        )
