"""The clCommand* entry points: C arguments in, record calls out."""

from collections.abc import Callable
from ctypes import c_size_t, c_uint32
from typing import Any

import pyopencl as cl

from cmdbuf.buffer import CommandBuffer
from cmdbuf.errors import Code
from cmdbuf.ir.images import color_bytes
from cmdbuf.ir.launch import Field
from cmdbuf.layer import native
from cmdbuf.layer.arguments import settings_of
from cmdbuf.layer.handles import Buffer, MutableCommand, buffer_of
from cmdbuf.layer.native import data, memory, require, sizes, svm
from cmdbuf.opencl.functions import function_of
from cmdbuf.opencl.memory import Memory
from cmdbuf.record.calls import recorder_of
from cmdbuf.record.points import SyncPoint

_UPDATABLE_FIELDS, _ASSERTS = 0x12B1, 0x12B8
_MAX_PATTERN = 128


class Call:
    """The arguments that every clCommand* function has at its two ends."""

    def __init__(self, handle: int, queue: int, properties: int, *ending: int) -> None:
        self.entry: Buffer = buffer_of(handle)
        self.buffer: CommandBuffer = self.entry.buffer
        require(not queue, Code.INVALID_COMMAND_QUEUE)
        recorder = recorder_of(self.buffer)
        self.device = recorder.device(None)
        self.properties = properties
        count, points, self._point_out, self.handle_out = ending
        ids = native.array(c_uint32, points, count, Code.INVALID_SYNC_POINT_WAIT_LIST_KHR)
        self._max_id = 2**recorder.budget.sync_point_bits - 1
        issuer = recorder.issuer
        least = int(issuer.count <= self._max_id)
        require(
            all(least <= id <= issuer.count for id in ids), Code.INVALID_SYNC_POINT_WAIT_LIST_KHR
        )
        self.wait_for = [issuer.point(id - 1) for id in ids if id]

    def give(self, point: SyncPoint) -> None:
        """Past the last id it is 0, which is then accepted: finalize reports the overflow."""
        native.put(c_uint32, self._point_out, int(point) if int(point) <= self._max_id else 0)


Plain = Callable[..., Any]
ENTRIES: dict[str, Callable[..., None]] = {}


def _plain(name: str) -> Callable[[Plain], Plain]:
    """A command with no properties or handle. The function gives a record call and its args."""

    def register(translate: Plain) -> Plain:
        def entry(*words: int) -> None:
            call = Call(*words[:3], *words[-4:])
            native.properties(call.properties, {})
            require(not call.handle_out)
            record, *arguments = translate(call.buffer, *words[3:-4])
            call.give(record(*arguments, wait_for=call.wait_for))

        ENTRIES[name] = entry
        return translate

    return register


def _pattern(address: int, size: int) -> bytes:
    require(size <= _MAX_PATTERN)
    return data(address, size)


@_plain("CommandBarrierWithWaitList")
def _barrier(cb: CommandBuffer) -> Any:
    return (cb.barrier,)


@_plain("CommandFillBuffer")
def _fill_buffer(
    cb: CommandBuffer, mem: int, pattern: int, length: int, offset: int, size: int
) -> Any:
    return cb.fill_buffer, memory(mem), _pattern(pattern, length), offset, size


@_plain("CommandCopyBuffer")
def _copy_buffer(cb: CommandBuffer, src: int, dst: int, src_at: int, dst_at: int, size: int) -> Any:
    return cb.copy_buffer, memory(dst), memory(src), size, src_at, dst_at


@_plain("CommandCopyBufferRect")
def _copy_buffer_rect(
    cb: CommandBuffer, src: int, dst: int, src_origin: int, dst_origin: int, region: int,
    src_row: int, src_slice: int, dst_row: int, dst_slice: int,
) -> Any:  # fmt: skip
    buffers, places = (memory(dst), memory(src)), map(sizes, (src_origin, dst_origin, region))
    return cb.copy_buffer_rect, *buffers, *places, (src_row, src_slice), (dst_row, dst_slice)


@_plain("CommandFillImage")
def _fill_image(cb: CommandBuffer, mem: int, color: int, origin: int, region: int) -> Any:
    image = memory(mem)
    require(isinstance(image, cl.Image), Code.INVALID_MEM_OBJECT)
    size = color_bytes(Memory(image))
    return cb.fill_image, image, data(color, size), sizes(origin), sizes(region)


@_plain("CommandCopyImage")
def _copy_image(
    cb: CommandBuffer, src: int, dst: int, src_at: int, dst_at: int, region: int
) -> Any:
    return cb.copy_image, memory(dst), memory(src), sizes(src_at), sizes(dst_at), sizes(region)


@_plain("CommandCopyBufferToImage")
def _to_image(cb: CommandBuffer, src: int, dst: int, offset: int, origin: int, region: int) -> Any:
    return cb.copy_buffer_to_image, memory(dst), memory(src), offset, sizes(origin), sizes(region)


@_plain("CommandCopyImageToBuffer")
def _to_buffer(cb: CommandBuffer, src: int, dst: int, origin: int, region: int, offset: int) -> Any:
    return cb.copy_image_to_buffer, memory(dst), memory(src), sizes(origin), sizes(region), offset


@_plain("CommandSVMMemcpy")
def _svm_memcpy(cb: CommandBuffer, dst: int, src: int, size: int) -> Any:
    return cb.svm_memcpy, svm(dst, size), svm(src, size), size


@_plain("CommandSVMMemFill")
def _svm_memfill(cb: CommandBuffer, dst: int, pattern: int, length: int, size: int) -> Any:
    return cb.svm_memfill, svm(dst, size), _pattern(pattern, length), size


def _nd_range_kernel(*words: int) -> None:
    call = Call(*words[:3], *words[-4:])
    handle, dimensions, offset, global_size, local_size = words[3:-4]
    properties = native.properties(call.properties, {_UPDATABLE_FIELDS: Field.ALL, _ASSERTS: 1})
    kernel = call.entry.kernel(handle)
    function = function_of(kernel, call.device)
    require(1 <= dimensions <= 3, Code.INVALID_WORK_DIMENSION)
    require(global_size or call.device.version >= (2, 1), Code.INVALID_GLOBAL_WORK_SIZE)
    arguments, exec_info = settings_of(handle, function)
    point = call.buffer.nd_range_kernel(
        kernel,
        sizes(global_size, dimensions) if global_size else (0,) * dimensions,
        sizes(local_size, dimensions) if local_size else None,
        *arguments,
        global_offset=sizes(offset, dimensions) if offset else None,
        exec_info=exec_info,
        updatable=Field(properties.get(_UPDATABLE_FIELDS, Field.ALL)),
        no_additional_work_groups=call.entry.promises_no_more_groups
        or bool(properties.get(_ASSERTS)),
        wait_for=call.wait_for,
    )
    call.give(point)
    if call.handle_out:
        echo = native.echoed(call.properties, properties)
        command = MutableCommand(call.entry, point, kernel, echo, has_local_size=bool(local_size))
        native.put(c_size_t, call.handle_out, call.entry.add_command(command))


ENTRIES["CommandNDRangeKernel"] = _nd_range_kernel
