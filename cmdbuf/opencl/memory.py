"""Describe the memory that commands work on."""

import copy
import ctypes
import itertools
import mmap
import struct
from typing import Any, NamedTuple, Self

import numpy as np
import pyopencl as cl

from cmdbuf.errors import Code, Error
from cmdbuf.opencl import driver, optional
from cmdbuf.opencl.devices import Device
from cmdbuf.validation import shown

HOST_SPACE = 0
MEMORY_TYPES = (cl.MemoryObjectHolder, optional.SVMPointer)  # PyOpenCL's, for device memory

_placeholder_handles = itertools.count(1, 2)  # odd, since a driver's handles are aligned pointers


class Storage:
    """Describe bytes `start` to `start + size` of a space.

    A space is an outermost memory object, or HOST_SPACE. Only memory in one space can overlap.
    """

    hold: Any = None  # what keeps it alive. A temporary has none while it is recorded
    may_be_ordinary = False  # whether it may be host memory that the driver did not allocate

    def __init__(self, handle: int, space: int, start: int, size: int, traits: object) -> None:
        self.handle = handle  # what the driver knows it by: a cl_mem, or an address
        self.word = struct.pack("N", handle)
        self.space, self.start, self.size = space, start, size
        self.root = handle  # the handle of the allocation that it lies in
        self.traits = traits  # everything else that a command's checks depend on

    def may_be_in(self, device: Device) -> bool:
        """Return whether the memory can belong to the device's context. SVM does not say."""
        return True

    def placeholder(self, overlapping: "Storage | None" = None) -> Self:
        """Return a copy whose handle no real memory has, and that overlaps no other memory.

        It stays distinct even if the real memory is freed and its handle is given out again. To
        keep an overlap between two pieces of memory, pass the first one's placeholder.
        """
        placeholder = copy.copy(self)
        placeholder.handle = placeholder.root = next(_placeholder_handles)
        placeholder.space = overlapping.space if overlapping else placeholder.handle
        return placeholder


class ImageLayout(NamedTuple):
    """Describe an image's size and pixels."""

    extent: tuple[int, int, int]
    pixel_bytes: int
    format: tuple[int, int]
    row_pitch: int

    @property
    def read_as(self) -> str:
        """Return the type that a kernel must use for the pixels."""
        name = cl.channel_type.to_string(self.format[1], "%d") if self.pixel_bytes else ""
        return {"SIGNED": "int", "UNSIGNED": "uint"}.get(name.partition("_")[0], "float")

    @classmethod
    def of(cls, image: cl.Image, *, is_view: bool) -> Self:
        kinds = cl.mem_object_type
        rows = image.array_size if image.type == kinds.IMAGE1D_ARRAY else image.height
        slices = image.array_size if image.type == kinds.IMAGE2D_ARRAY else image.depth
        pixel_format = (image.format.channel_order, image.format.channel_data_type)
        # Only where an image is a view of a buffer do the gaps between its rows matter.
        pitch = max(image.width * image.element_size, image.row_pitch if is_view else 0)
        return cls((image.width, rows or 1, slices or 1), image.element_size, pixel_format, pitch)


class Memory(Storage):
    """Describe a buffer, a sub-buffer or an image."""

    image = ImageLayout((0, 0, 0), 0, (0, 0), 0)

    def __init__(self, owner: cl.MemoryObjectHolder) -> None:
        handle = owner.int_ptr
        self.context_handle, self.type, self.flags = owner.context.int_ptr, owner.type, owner.flags
        self.is_buffer = self.type == cl.mem_object_type.BUFFER
        self.parent = _number(handle, cl.mem_info.ASSOCIATED_MEMOBJECT)
        if not self.is_buffer and self.type != optional.MEM_OBJECT_PIPE:
            image = cl.MemoryObject.from_int_ptr(handle)
            self.image = ImageLayout.of(image, is_view=bool(self.parent))
        root, parent, self.origin = handle, self.parent, 0
        while parent:
            part, root = root, parent
            if _number(part, cl.mem_info.TYPE) == cl.mem_object_type.BUFFER:
                self.origin = _number(part, cl.mem_info.OFFSET)
                break  # its parent has none, and Intel cannot be asked once that is released
            parent = _number(root, cl.mem_info.ASSOCIATED_MEMOBJECT)
        space, start = root, self.origin
        if self.flags & cl.mem_flags.USE_HOST_PTR and (self.is_buffer or self.parent):
            # Two of these may cover the same host memory.
            space, start = HOST_SPACE, start + _number(root, cl.mem_info.HOST_PTR)
        flags = self.flags & ~cl.mem_flags.COPY_HOST_PTR  # which says only how it was filled
        traits = (self.context_handle, self.type, flags, self.origin, start % 128, self.image)
        super().__init__(handle, space, start, owner.size, traits)
        self.root = root

    def may_be_in(self, device: Device) -> bool:
        return bool(self.context_handle == device.context_handle)

    def check(self, device: Device, what: str) -> None:
        """Raise unless the device can use this memory, which the message calls `what`."""
        device.require_context(self.context_handle, what)
        if self.origin % device.buffer_alignment:
            raise Error(
                Code.MISALIGNED_SUB_BUFFER_OFFSET,
                f"{what} starts at byte {self.origin} of its parent, but {device.name} needs "
                f"a multiple of {device.buffer_alignment}",
            )


class SharedMemory(Storage):
    """Describe a piece of shared virtual memory (SVM)."""

    def __init__(self, owner: Any) -> None:
        address = owner.svm_ptr
        base = exporter_of(owner) if isinstance(owner, optional.SVM) else owner
        # Whether the driver surely did not allocate it. A ctypes array may own its memory, or not.
        self.is_ordinary = isinstance(base, bytearray | mmap.mmap | None) or bool(
            getattr(base, "_b_needsfree_", False)
        )
        self.may_be_ordinary = self.is_ordinary or isinstance(base, ctypes.Array)
        traits = (address % 128, self.is_ordinary)
        super().__init__(address, HOST_SPACE, address, owner.size or 0, traits)


class HostMemory(Storage):
    """Describe a numpy array, which is read or written when the command runs."""

    may_be_ordinary = True

    def __init__(self, array: Any, what: str) -> None:
        if not isinstance(array, np.ndarray) or array.dtype.hasobject:
            raise Error(
                Code.INVALID_VALUE,
                f"{what} must be a numpy array of plain data, not {shown(array)}",
            )
        if not array.flags.forc:
            raise Error(Code.INVALID_VALUE, f"{what} is not contiguous (strides {array.strides})")
        if not array.flags.writeable:
            raise Error(Code.INVALID_VALUE, f"{what} is read-only; pass a writeable array")
        self.array = array.view()  # a view makes numpy refuse to resize the array
        super().__init__(array.ctypes.data, HOST_SPACE, array.ctypes.data, array.nbytes, None)


def exporter_of(wrapper: Any) -> Any:
    """Return the object whose memory a pyopencl.SVM wraps, or None if it is a numpy array's own."""
    base = wrapper.mem
    while isinstance(base, np.ndarray) or (isinstance(base, memoryview) and base.obj is not None):
        base = base.base if isinstance(base, np.ndarray) else base.obj
    return base


def describe(owner: Any) -> Memory | SharedMemory:
    """Return a description of a PyOpenCL memory object or SVM pointer, which does not hold it."""
    return SharedMemory(owner) if isinstance(owner, optional.SVMPointer) else Memory(owner)


def stands_alone(handle: int) -> bool:
    """Return whether a memory object has storage of its own."""
    is_hosts = _number(handle, cl.mem_info.FLAGS) & cl.mem_flags.USE_HOST_PTR
    return not (is_hosts or _number(handle, cl.mem_info.ASSOCIATED_MEMOBJECT))


def _number(handle: int, name: int) -> int:
    try:
        return driver.query_number(driver.get_mem_info, handle, name)
    except Error as error:
        fault = (
            "the driver no longer knows the buffer that this sub-buffer or image was made from. "
            "Keep that buffer alive"
        )
        raise Error(error.code, fault) from None
