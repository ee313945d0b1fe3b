"""Turn what a caller passed as memory into a slot, and the part of it that they meant."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np
import pyopencl as cl
from pyopencl.array import Array
from pyopencl.tools import PooledBuffer

from cmdbuf.errors import Code, Error, named
from cmdbuf.ir.arguments import SeriesOffsets, SeriesValues
from cmdbuf.ir.slots import Slot
from cmdbuf.ir.transfers import Extent
from cmdbuf.opencl import optional
from cmdbuf.opencl.devices import Device
from cmdbuf.opencl.memory import HostMemory

# Gives the slot for a PyOpenCL memory object or SVM pointer.
SlotOf = Callable[[Any], Slot[Any]]


class Window(NamedTuple):
    """Name all of a slot's memory, or an Array's part of it."""

    slot: Slot[Any]
    offset: int
    size: int
    name: str  # of the parameter that it was given for
    is_padded: bool = False  # as a pool's block is, to an odd size

    @classmethod
    def of(cls, slot: Slot[Any], extent: Extent = None, name: str = "") -> Self:
        """Return the window for a part of a slot's memory, or with no extent for all of it."""
        offset, size = extent or (0, slot.value.size)
        return cls(slot, offset, size, name)

    @property
    def extent(self) -> Extent:
        """Return the offset and the size, or None if the window is all of the memory."""
        return None if self.size == self.slot.value.size else (self.offset, self.size)

    def rest(self, offset: int | SeriesValues) -> int:
        """Return how many bytes there are from an offset on, or from the least of a Series."""
        least = offset if isinstance(offset, int) else int(offset.values.min())
        return max(self.size - least, 0)

    def locate(
        self, offset: int | SeriesValues, offset_name: str, count: int, count_name: str
    ) -> int | SeriesOffsets:
        """Return where a range of the window starts in the memory, or raise if it is too long."""
        most = offset if isinstance(offset, int) else int(offset.values.max(initial=0))
        if most + count > self.size:
            source = offset_name if isinstance(offset, int) else f"in the Series of {offset_name}"
            raise Error(
                Code.INVALID_VALUE,
                f"{count} bytes ({count_name}) from byte {most} ({source}) run past the end "
                f"of {self.name}, which has {self.size}",
            )
        if isinstance(offset, int):
            return self.offset + offset
        return SeriesOffsets(offset.values, offset.origin, self.offset)


def named_slot(owner: Any, what: str, slot_of: SlotOf) -> Slot[Any]:
    """Return the slot for a memory object. An error names the parameter, `what`."""
    try:
        return slot_of(owner)
    except Error as error:
        raise named(what, error) from None


def owner_of(given: Any, what: str) -> Any:
    """Return the memory behind an Array, or anything else as it is."""
    if not isinstance(given, Array):
        return given
    if not given.flags.forc:
        raise Error(Code.INVALID_VALUE, f"{what} is not contiguous (strides {given.strides})")
    return given.base_data


def memory_object(owner: Any, what: str) -> Any:
    """Return `owner`, or raise if it is not an OpenCL memory object."""
    if not isinstance(owner, cl.MemoryObjectHolder):
        hint = ". Use svm_memcpy or svm_memfill" if isinstance(owner, optional.SVMPointer) else ""
        raise Error(
            Code.INVALID_MEM_OBJECT,
            f"{what} must be an OpenCL memory object, not {type(owner).__name__}{hint}",
        )
    return owner


def buffer_window(given: Any, what: str, slot_of: SlotOf, device: Device) -> Window:
    """Return the window for a buffer, or for an Array in one."""
    slot = named_slot(memory_object(owner_of(given, what), what), what, slot_of)
    device.require_context(slot.value.context_handle, what)
    if not slot.value.is_buffer:
        raise Error(Code.INVALID_MEM_OBJECT, f"{what} must be a buffer, not an image")
    return _window(given, slot, what)


def image_window(given: Any, what: str, slot_of: SlotOf, device: Device) -> Window:
    """Return the window for an image. The command checks that it is one."""
    slot = named_slot(memory_object(given, what), what, slot_of)
    device.require_context(slot.value.context_handle, what)
    return Window.of(slot, None, what)


def host_window(array: Any, what: str) -> Window:
    """Return the window for a numpy array."""
    return Window.of(Slot(HostMemory(array, what)), None, what)


def svm_window(given: Any, what: str, slot_of: SlotOf, device: Device) -> Window:
    """Return the window for an SVM pointer, an Array in SVM, or a numpy array."""
    device.require(device.svm_capabilities, "shared virtual memory")
    pointer = owner_of(given, what)
    if isinstance(pointer, np.ndarray):
        pointer = optional.SVM(HostMemory(pointer, what).array)
    if not isinstance(pointer, optional.SVMPointer):
        raise Error(Code.INVALID_VALUE, f"{what} must be SVM, not {type(pointer).__name__}")
    return _window(given, named_slot(pointer, what, slot_of), what)


def _window(given: Any, slot: Slot[Any], what: str) -> Window:
    if isinstance(given, Array):
        return Window(slot, given.offset, given.nbytes, what)
    return Window(slot, 0, slot.value.size, what, isinstance(given, PooledBuffer))
