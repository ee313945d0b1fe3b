"""Decode the C operands of fills and copies, and record them.

clEnqueueCopyBuffer and clCommandCopyBufferKHR take the same operands, and so on for the others. So
these functions serve both the layer's entry points and a capture of a C library.
"""

from collections.abc import Callable
from typing import Any

import pyopencl as cl

from cmdbuf.errors import Code
from cmdbuf.ir.images import color_bytes
from cmdbuf.layer.native import data, require, sizes
from cmdbuf.opencl.memory import Memory
from cmdbuf.record.calls import RecordCalls
from cmdbuf.record.points import SyncPoint

_MAX_PATTERN = 128


def pattern_at(address: int, size: int) -> bytes:
    """Return a copy of a fill's pattern."""
    require(size <= _MAX_PATTERN)
    return data(address, size)


class Transfers:
    """Record one transfer, by the method that has the OpenCL call's name without its prefix.

    `memory_of` gives the PyOpenCL object for a cl_mem, and `order` goes to the record call.
    """

    def __init__(self, buffer: RecordCalls, memory_of: Callable[[int], Any], **order: Any) -> None:
        self._buffer, self._memory, self._order = buffer, memory_of, order

    def FillBuffer(self, mem: int, pattern: int, length: int, offset: int, size: int) -> SyncPoint:
        operands = self._memory(mem), pattern_at(pattern, length), offset, size
        return self._buffer.fill_buffer(*operands, **self._order)

    def CopyBuffer(self, src: int, dst: int, src_at: int, dst_at: int, size: int) -> SyncPoint:
        operands = self._memory(dst), self._memory(src), size, src_at, dst_at
        return self._buffer.copy_buffer(*operands, **self._order)

    def CopyBufferRect(
        self, src: int, dst: int, src_origin: int, dst_origin: int, region: int, *pitches: int
    ) -> SyncPoint:
        buffers = self._memory(dst), self._memory(src)
        box = sizes(src_origin), sizes(dst_origin), sizes(region), pitches[:2], pitches[2:]
        return self._buffer.copy_buffer_rect(*buffers, *box, **self._order)

    def FillImage(self, mem: int, color: int, origin: int, region: int) -> SyncPoint:
        image = self._memory(mem)
        require(isinstance(image, cl.Image), Code.INVALID_MEM_OBJECT)
        operands = image, data(color, color_bytes(Memory(image))), sizes(origin), sizes(region)
        return self._buffer.fill_image(*operands, **self._order)

    def CopyImage(self, src: int, dst: int, src_at: int, dst_at: int, region: int) -> SyncPoint:
        operands = self._memory(dst), self._memory(src), sizes(src_at), sizes(dst_at), sizes(region)
        return self._buffer.copy_image(*operands, **self._order)

    def CopyBufferToImage(self, src: int, dst: int, at: int, origin: int, region: int) -> SyncPoint:
        operands = self._memory(dst), self._memory(src), at, sizes(origin), sizes(region)
        return self._buffer.copy_buffer_to_image(*operands, **self._order)

    def CopyImageToBuffer(self, src: int, dst: int, origin: int, region: int, at: int) -> SyncPoint:
        operands = self._memory(dst), self._memory(src), sizes(origin), sizes(region), at
        return self._buffer.copy_image_to_buffer(*operands, **self._order)


TRANSFERS = {name: method for name, method in vars(Transfers).items() if name[0].isupper()}
