"""Kernel arguments: snapshots of what the user passed, checked against the parameters."""

import struct
from collections.abc import Sequence
from enum import Enum
from operator import itemgetter
from typing import Any, TypeAlias

import attrs
import numpy as np
import pyopencl as cl
from pyopencl.array import Array

from cmdbuf.errors import Code, Error
from cmdbuf.opencl import optional
from cmdbuf.opencl.devices import Device
from cmdbuf.opencl.functions import Function, Kind, Parameter
from cmdbuf.opencl.internals import Setting, settings_for
from cmdbuf.opencl.memory import Memory, SharedMemory, array_storage
from cmdbuf.validation import snapshot


class Series:
    """A scalar argument that takes `array[i]` in its i-th execution. The array is copied."""

    def __init__(self, array: Any) -> None:
        try:
            values = np.asarray(array)
        except ValueError as error:
            raise Error(
                Code.INVALID_VALUE, f"a Series takes an array of scalars: {error}"
            ) from None
        self._values = values.astype(values.dtype.newbyteorder("="), order="C")
        if self._values.ndim != 1 or not self._values.size or self._values.dtype.hasobject:
            raise Error(
                Code.INVALID_VALUE,
                "a Series takes a non-empty 1-D array of scalars, not one of shape "
                f"{self._values.shape} and type {self._values.dtype}",
            )

    def __len__(self) -> int:
        return len(self._values)

    def __repr__(self) -> str:
        return f"Series({len(self)} x {self._values.dtype})"


class Missing(Enum):
    UNSET = "UNSET"  # to be given by update()
    CLONED = "CLONED"  # unknown to us, but carried by a clone of the user's kernel

    def __repr__(self) -> str:
        return self.value


class Counter(Enum):
    """A 64-bit value that the replay loop supplies."""

    EXECUTION = "how many executions came before this one"
    BATCH = "how many executions this launch stands for"


@attrs.frozen(eq=False)
class SeriesValues:
    """A Series in a command: execution `origin + i` of the buffer takes `values[i]`."""

    values: np.ndarray[Any, Any]
    origin: int

    @property
    def end(self) -> int:
        return self.origin + len(self.values)


@attrs.frozen
class Local:
    size: int


@attrs.frozen
class SharedPointer:
    memory: SharedMemory
    offset: int = 0

    @property
    def address(self) -> int:
        return self.memory.start + self.offset


Argument: TypeAlias = (
    bytes
    | Memory
    | Local
    | cl.Sampler
    | cl.CommandQueue
    | SharedPointer
    | SeriesValues
    | Missing
    | Counter
    | None
)


def settings_of(kernel: cl.Kernel, function: Function, args: Sequence[Any]) -> list[Setting]:
    """What `kernel(queue, ..., *args)` would set, in the order of the parameters."""
    try:
        return sorted(settings_for(kernel, args), key=itemgetter(0))
    except (TypeError, AttributeError, AssertionError, RuntimeError, struct.error) as error:
        if "positional argument" in str(error):
            raise Error(
                Code.INVALID_KERNEL_ARGS,
                f"kernel {function.name} has {function.argument_count} parameters, and "
                f"cannot be called with {len(args)} arguments",
            ) from None
        raise Error(
            Code.INVALID_ARG_VALUE,
            f"an argument of {function.name} does not fit its declared type: {error}",
        ) from None


def convert(function: Function, setting: Setting, device: Device, origin: int = 0) -> Argument:
    index, declared, value = setting
    if declared and not isinstance(value, Series | Missing):
        return _pack(function, index, declared, value)
    match value:
        case cl.MemoryObjectHolder():
            return Memory.hold(value, device)
        case np.number():
            return bytes(value.data)
        case None | Missing() | Memory() | cl.Sampler() | cl.CommandQueue():
            return value
        case cl.LocalMemory():
            return Local(value.size)
        case optional.SVMPointer():
            return SharedPointer(SharedMemory.hold(value, device))
        case SharedMemory():
            return SharedPointer(value)
        case Series():
            return SeriesValues(_series_values(function, index, declared, value), origin)
        case Array():
            return _array_argument(_name(function, index), value, device)
    return snapshot(value, _name(function, index), Code.INVALID_ARG_VALUE)


def _name(function: Function, index: int) -> str:
    return f"argument {index} of {function.name}"


def _pack(function: Function, index: int, declared: bytes, value: Any) -> bytes:
    try:
        return struct.pack(declared.replace(b"c", b"b"), value)
    except (struct.error, TypeError, OverflowError):
        raise Error(
            Code.INVALID_ARG_VALUE,
            f"{_name(function, index)} is declared as {np.dtype(declared.decode())}, "
            f"which cannot hold {value!r}",
        ) from None


def _series_values(
    function: Function, index: int, declared: bytes | None, series: Series
) -> np.ndarray[Any, Any]:
    if not declared or series._values.dtype == declared.decode():
        return series._values
    packed = b"".join(_pack(function, index, declared, each) for each in series._values.tolist())
    return np.frombuffer(packed, declared.decode())


def _array_argument(name: str, array: Array, device: Device) -> Argument:
    storage = array_storage(array, name)
    if isinstance(storage, optional.SVMPointer):
        return SharedPointer(SharedMemory.hold(storage, device), array.offset)
    if array.offset:
        raise Error(
            Code.INVALID_VALUE,
            f"{name} starts {array.offset} bytes into its buffer, which a pointer parameter "
            "cannot express. Pass a sub-buffer, or base_data and the offset",
        )
    return None if storage is None else Memory.hold(storage, device)


_MISMATCH_CODES = {
    Kind.POINTER: Code.INVALID_MEM_OBJECT,
    Kind.IMAGE: Code.INVALID_MEM_OBJECT,
    Kind.SAMPLER: Code.INVALID_SAMPLER,
    Kind.QUEUE: Code.INVALID_DEVICE_QUEUE,
}
_IMAGE_TYPES = {
    "image1d_t": cl.mem_object_type.IMAGE1D,
    "image1d_array_t": cl.mem_object_type.IMAGE1D_ARRAY,
    "image1d_buffer_t": cl.mem_object_type.IMAGE1D_BUFFER,
    "image2d_t": cl.mem_object_type.IMAGE2D,
    "image2d_array_t": cl.mem_object_type.IMAGE2D_ARRAY,
    "image3d_t": cl.mem_object_type.IMAGE3D,
}


def check(function: Function, index: int, argument: Argument, device: Device) -> None:
    parameter = function.parameters[index]
    given = _kind_of(argument)
    if given is None:
        return
    if given is not parameter.kind and not (
        parameter.kind is Kind.OPAQUE and given not in (Kind.POINTER, Kind.LOCAL)
    ):
        raise Error(
            _MISMATCH_CODES.get(parameter.kind, Code.INVALID_ARG_VALUE),
            f"{_name(function, index)} must be {parameter.kind.value}, but it is {given.value}",
        )
    match argument:
        case bytes():
            function.check_value_size(index, len(argument))
        case Memory():
            argument.check(device, _name(function, index))
            if parameter.kind is Kind.IMAGE:
                _check_image(_name(function, index), parameter, argument)
        case SeriesValues():
            function.check_value_size(index, argument.values.itemsize)
        case Local(size=0):
            raise Error(Code.INVALID_ARG_SIZE, f"{_name(function, index)} is empty LocalMemory")
        case SharedPointer():
            device.require(device.svm_capabilities, "shared virtual memory")
        case cl.CommandQueue() if not argument.properties & optional.QUEUE_ON_DEVICE:
            raise Error(Code.INVALID_DEVICE_QUEUE, f"{_name(function, index)} is a host queue")
        case cl.Sampler() | cl.CommandQueue():
            device.require_context(argument.context.int_ptr, _name(function, index))


def _kind_of(argument: Argument) -> Kind | None:
    match argument:
        case Memory():
            return Kind.POINTER if argument.is_buffer else Kind.IMAGE
        case bytes() | SeriesValues():
            return Kind.VALUE
        case None | SharedPointer():
            return Kind.POINTER
        case Local():
            return Kind.LOCAL
        case cl.Sampler():
            return Kind.SAMPLER
        case cl.CommandQueue():
            return Kind.QUEUE
    return None


def _check_image(name: str, parameter: Parameter, image: Memory) -> None:
    if _IMAGE_TYPES.get(parameter.type_name, image.type) != image.type:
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
