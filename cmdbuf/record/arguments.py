"""Turn what a caller passed to a kernel into a command's arguments, as snapshots and slots."""

import struct
import weakref
from collections.abc import Mapping, Sequence
from operator import itemgetter
from typing import Any

import numpy as np
import pyopencl as cl
from pyopencl.array import Array

from cmdbuf.errors import Code, Error
from cmdbuf.ir.arguments import Argument, Local, Missing, SeriesValues
from cmdbuf.ir.launch import ExecInfo, ExecValue
from cmdbuf.ir.slots import Pointer, Slot
from cmdbuf.opencl import optional
from cmdbuf.opencl.devices import Device
from cmdbuf.opencl.driver import PrivateKernel
from cmdbuf.opencl.functions import Function
from cmdbuf.opencl.holds import PossibleArguments
from cmdbuf.opencl.internals import Assignment, WeakObject, assignments_for, struct_format
from cmdbuf.opencl.memory import MEMORY_TYPES
from cmdbuf.opencl.parameters import ParameterKind
from cmdbuf.opencl.presets import handle_of
from cmdbuf.record.operands import SlotOf, named_slot, owner_of
from cmdbuf.validation import flag, listed, natural, shown, snapshot

# The attribute of a Kernel in which a capture notes its Assignments, by argument index.
TRACKED = "_cmdbuf_assignments"
# By recording. Its clones share them, and they go with the last of those.
_possible_arguments: weakref.WeakValueDictionary[object, PossibleArguments] = (
    weakref.WeakValueDictionary()
)


class Series:
    """Give a scalar, an offset or a pattern the value `array[i]` in its i-th execution.

    The array is copied.
    """

    def __init__(self, array: Any) -> None:
        try:
            if isinstance(array, Array | cl.MemoryObjectHolder):
                raise TypeError(f"{shown(array)} is on the device")
            values = np.asarray(array)
        except (TypeError, ValueError, cl.Error) as error:
            raise Error(
                Code.INVALID_VALUE, f"a Series takes a host array of scalars: {error}"
            ) from None
        self._converted: dict[bytes, np.ndarray[Any, Any]] = {}  # by declared type
        self._values = values.astype(values.dtype.newbyteorder("="), order="C")
        if self._values.ndim != 1 or not self._values.size or self._values.dtype.hasobject:
            raise Error(
                Code.INVALID_VALUE,
                "a Series takes a non-empty 1-D array of scalars, not one of shape "
                f"{self._values.shape} and type {self._values.dtype}. "
                "View rows as a vector type, such as pyopencl.cltypes.float4",
            )
        self._is_typed = not isinstance(array, Sequence) or isinstance(array[0], np.generic)

    def __len__(self) -> int:
        return len(self._values)

    def __repr__(self) -> str:
        return f"Series({len(self)} x {self._values.dtype})"


def pattern_of(given: Any, name: str, origin: int) -> bytes | SeriesValues:
    """Return a copy of a fill's pattern. A Series starts at execution `origin`."""
    if not isinstance(given, Series):
        return given if isinstance(given, SeriesValues) else snapshot(given, name)
    if not given._is_typed:
        raise Error(
            Code.INVALID_VALUE,
            f"{name} must have a size in bytes, but it is a Series of Python's numbers. "
            "Make the Series from a numpy array",
        )
    return SeriesValues(given._values, origin)


def offset_of(given: Any, name: str, origin: int) -> int | SeriesValues:
    """Return a transfer's offset, once it is seen to have only natural numbers."""
    if isinstance(given, Series):
        values = given._values
        if values.dtype.kind in "iu" and values.max() <= np.iinfo(np.intp).max:
            if (code := np.dtype(np.intp).char.encode()) not in given._converted:
                given._converted[code] = values.astype(np.intp, copy=False)
            values = given._converted[code]
        given = SeriesValues(values, origin)
    if not isinstance(given, SeriesValues):
        return natural(given, name)
    if given.values.dtype != np.intp:
        raise Error(
            Code.INVALID_VALUE,
            f"{name} must be a Series of integers below 2**63, not of {given.values.dtype}",
        )
    natural(given.values.min(initial=0), f"each value of {name}")
    return given


_NEVER_PACKED = (Series, Missing, Slot)


def passed_arguments(
    kernel: cl.Kernel, function: Function, args: Sequence[Any]
) -> list[Assignment]:
    """Return what `kernel(queue, ..., *args)` would set, in the order of the parameters."""
    try:
        return sorted(assignments_for(kernel, args), key=itemgetter(0))
    except Error:
        raise
    except Exception as error:  # whatever PyOpenCL's generated code makes of a wrong value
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


def preset_arguments(
    kernel: cl.Kernel, function: Function, device: Device, recording: object, *, may_defer: bool
) -> tuple[list[Assignment], PrivateKernel | None]:
    """Return the kernel's present arguments, and a clone to carry any that we did not see."""
    tracked: dict[int, Assignment] = dict(getattr(kernel, TRACKED, ()))
    unseen = [index for index in range(function.argument_count) if index not in tracked]
    filler = Missing.UNSET
    clone = None
    if unseen and _lacks_arguments(kernel, device):
        if not may_defer:
            raise Error(
                Code.INVALID_KERNEL_ARGS,
                f"kernel {function.name} has arguments that are not set. Pass them after "
                "local_size, or defer them in a buffer made with mutable=True",
            )
    elif unseen:
        if not device.quirks.clones_soundly:
            raise Error(
                Code.INVALID_KERNEL_ARGS,
                f"arguments {unseen} of kernel {function.name} were set where cmdbuf could not "
                "see them, and this driver cannot copy a kernel safely. "
                "Call cmdbuf.track_arguments() before they are set",
            )
        filler, clone = Missing.CLONED, PrivateKernel.clone(handle_of(kernel))
        if any(
            function.parameters[index].kind not in (ParameterKind.VALUE, ParameterKind.LOCAL)
            for index in unseen
        ):
            clone.kept_alive = possible = _possible_arguments.setdefault(
                recording, PossibleArguments()
            )
            possible.update(device)
    indices = range(function.argument_count)
    return [tracked.get(index, (index, None, filler)) for index in indices], clone


def _lacks_arguments(kernel: cl.Kernel, device: Device) -> bool:
    """Return whether some argument of the kernel has never been set.

    A launch of no work-items runs nothing, but the driver still checks the arguments.
    """
    try:
        cl.enqueue_nd_range_kernel(device.side_queue, kernel, (0,), None).wait()
    except cl.Error as error:
        return bool(error.code == Code.INVALID_KERNEL_ARGS)
    return False


def convert(function: Function, given: Assignment, slot_of: SlotOf, origin: int = 0) -> Argument:
    """Return the command's form of one argument. A Series starts at execution `origin`."""
    index, declared, value = given
    if declared and not isinstance(value, _NEVER_PACKED):
        return _pack(function, index, declared, value)
    if isinstance(value, np.number):  # the usual ones first: a match is slower
        return bytes(value.data)
    if isinstance(value, MEMORY_TYPES):
        return Pointer(named_slot(value, function.name_of(index), slot_of))
    match value:
        case None | Missing() | Slot() | cl.Sampler() | cl.CommandQueue():
            return value
        case cl.LocalMemory():
            return Local(value.size)
        case Series():
            return SeriesValues(_series_values(function, index, declared, value), origin)
        case Array():
            return _array_argument(function.name_of(index), value, slot_of)
        case WeakObject() if (owner := value()) is not None:
            return Pointer(slot_of(owner))
        case WeakObject():
            raise Error(Code.INVALID_MEM_OBJECT, f"{function.name_of(index)} has been freed")
    return snapshot(value, function.name_of(index), Code.INVALID_ARG_VALUE)


def _pack(function: Function, index: int, declared: bytes, value: Any) -> bytes:
    try:
        return struct.pack(struct_format(declared), value)
    except (struct.error, TypeError, ValueError, OverflowError):
        raise Error(
            Code.INVALID_ARG_VALUE,
            f"{function.name_of(index)} is declared as {np.dtype(declared.decode())}, "
            f"which cannot hold {shown(value)}",
        ) from None


def _series_values(
    function: Function, index: int, declared: bytes | None, series: Series
) -> np.ndarray[Any, Any]:
    if not declared or series._values.dtype == declared.decode():
        return series._values
    if declared not in series._converted:  # once, however many launches take it
        packed = (_pack(function, index, declared, each) for each in series._values.tolist())
        series._converted[declared] = np.frombuffer(b"".join(packed), declared.decode())
    return series._converted[declared]


def _array_argument(name: str, array: Array, slot_of: SlotOf) -> Argument:
    owner = owner_of(array, name)
    if array.offset and not isinstance(owner, optional.SVMPointer):
        raise Error(
            Code.INVALID_VALUE,
            f"{name} starts {array.offset} bytes into its buffer, which a pointer parameter "
            "cannot express. Pass a sub-buffer, or base_data and the offset",
        )
    return None if owner is None else Pointer(named_slot(owner, name, slot_of), array.offset)


def exec_values(exec_info: Any, slot_of: SlotOf) -> tuple[ExecValue, ...]:
    """Return the command's form of the `exec_info` of a record call or an update."""
    if not isinstance(exec_info, Mapping):
        raise Error(Code.INVALID_VALUE, f"exec_info must be a dict, not {shown(exec_info)}")
    values = []
    for name, value in exec_info.items():
        if isinstance(name, int) and 0 <= name < 2**32 and isinstance(value, bytes):
            values.append(ExecValue(name, value))
        elif name == ExecInfo.SVM_PTRS:
            pointers = listed(value, "SVM_PTRS in exec_info", Code.INVALID_VALUE)
            if not pointers or not all(isinstance(each, optional.SVMPointer) for each in pointers):
                raise Error(
                    Code.INVALID_VALUE,
                    f"SVM_PTRS in exec_info takes SVM pointers, not {shown(value)}",
                )
            values.append(ExecValue(name, slots=tuple(map(slot_of, pointers))))
        elif name == ExecInfo.SVM_FINE_GRAIN_SYSTEM:
            values.append(ExecValue(name, struct.pack("I", flag(value, "a value in exec_info"))))
        else:
            raise Error(
                Code.INVALID_VALUE, f"{shown(name)} in exec_info is not a member of cmdbuf.ExecInfo"
            )
    return tuple(values)
