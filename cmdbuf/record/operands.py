"""From what a caller passed as memory to a slot, and the part of it that they meant."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pyopencl as cl
from pyopencl.array import Array

from cmdbuf.errors import Code, Error
from cmdbuf.ir.regions import check_range
from cmdbuf.ir.slots import Slot
from cmdbuf.opencl import optional
from cmdbuf.opencl.devices import Device
from cmdbuf.opencl.memory import HostMemory
from cmdbuf.validation import natural

# Gives the slot for a PyOpenCL memory object or SVM pointer.
SlotOf = Callable[[Any], Slot[Any]]


class Window(NamedTuple):
    """All of a slot's memory, or an Array's part of it."""

    slot: Slot[Any]
    offset: int
    size: int

    def locate(self, offset: Any, count: Any, what: str) -> tuple[int, int]:
        """The start within the memory, and the size; a count of None means the rest."""
        offset = natural(offset, f"the offset into {what}")
        count = max(self.size - offset, 0) if count is None else natural(count, "the size")
        check_range(self.size, offset, count, what)
        return self.offset + offset, count


def owner_of(given: Any, what: str) -> Any:
    """The memory behind an Array; anything else as it is."""
    if not isinstance(given, Array):
        return given
    if not given.flags.forc:
        raise Error(Code.INVALID_VALUE, f"{what} is not contiguous (strides {given.strides})")
    return given.base_data


def memory_object(owner: Any, what: str) -> Any:
    if not isinstance(owner, cl.MemoryObjectHolder):
        hint = ". Use svm_memcpy or svm_memfill" if isinstance(owner, optional.SVMPointer) else ""
        raise Error(
            Code.INVALID_MEM_OBJECT,
            f"{what} must be an OpenCL memory object, not {type(owner).__name__}{hint}",
        )
    return owner


def buffer_window(given: Any, what: str, slot_of: SlotOf, device: Device) -> Window:
    slot = slot_of(memory_object(owner_of(given, what), what))
    device.require_context(slot.value.context_handle, what)
    if not slot.value.is_buffer:
        raise Error(Code.INVALID_MEM_OBJECT, f"{what} must be a buffer, not an image")
    return _window(given, slot)


def svm_window(given: Any, what: str, slot_of: SlotOf, device: Device) -> Window:
    """Of an SVM pointer, an Array in SVM, or a numpy array."""
    device.require(device.svm_capabilities, "shared virtual memory")
    pointer = owner_of(given, what)
    if isinstance(pointer, np.ndarray):
        pointer = optional.SVM(HostMemory(pointer, what).array)
    if not isinstance(pointer, optional.SVMPointer):
        raise Error(Code.INVALID_VALUE, f"{what} must be SVM, not {type(pointer).__name__}")
    return _window(given, slot_of(pointer))


def _window(given: Any, slot: Slot[Any]) -> Window:
    if isinstance(given, Array):
        return Window(slot, given.offset, given.nbytes)
    return Window(slot, 0, slot.value.size)
