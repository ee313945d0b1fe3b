"""Serve the clCommand* entry points, by turning their C arguments into record calls."""

from collections.abc import Callable
from ctypes import c_size_t, c_uint32
from functools import partial

from cmdbuf.buffer import CommandBuffer
from cmdbuf.errors import Code
from cmdbuf.ir.launch import Field
from cmdbuf.layer import native
from cmdbuf.layer.arguments import settings_of
from cmdbuf.layer.handles import Buffer, MutableCommand, buffer_of
from cmdbuf.layer.native import memory, require, svm
from cmdbuf.layer.transfers import TRANSFERS, Transfers, pattern_at
from cmdbuf.opencl.functions import function_of
from cmdbuf.record.calls import recorder_of
from cmdbuf.record.points import SyncPoint

_UPDATABLE_FIELDS, _ASSERTS = 0x12B1, 0x12B8


class _CommandCall:
    """Decode the arguments that every clCommand* function has at its two ends."""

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
        sync_points = recorder.sync_points
        least = int(sync_points.count <= self._max_id)
        require(
            all(least <= id <= sync_points.count for id in ids),
            Code.INVALID_SYNC_POINT_WAIT_LIST_KHR,
        )
        self.wait_for = [sync_points.point(id - 1) for id in ids if id]

    def give(self, point: SyncPoint) -> None:
        """Give the caller a sync point's id.

        Past the last id that is 0, which wait lists then accept: finalize reports the overflow.
        """
        native.put(c_uint32, self._point_out, int(point) if int(point) <= self._max_id else 0)


def _record_plain(record: Callable[..., SyncPoint], *words: int) -> None:
    """Serve a call that takes no properties and gives no handle, which is any but a launch."""
    call = _CommandCall(*words[:3], *words[-4:])
    native.properties(call.properties, {})
    require(not call.handle_out)
    call.give(record(call, *words[3:-4]))


def _transfer(method: Callable[..., SyncPoint], call: _CommandCall, *operands: int) -> SyncPoint:
    return method(Transfers(call.buffer, memory, wait_for=call.wait_for), *operands)


def _barrier(call: _CommandCall) -> SyncPoint:
    return call.buffer.barrier(call.wait_for)


def _svm_memcpy(call: _CommandCall, dst: int, src: int, size: int) -> SyncPoint:
    return call.buffer.svm_memcpy(svm(dst, size), svm(src, size), size, wait_for=call.wait_for)


def _svm_memfill(call: _CommandCall, dst: int, pattern: int, length: int, size: int) -> SyncPoint:
    operands = svm(dst, size), pattern_at(pattern, length), size
    return call.buffer.svm_memfill(*operands, wait_for=call.wait_for)


def _nd_range_kernel(*words: int) -> None:
    call = _CommandCall(*words[:3], *words[-4:])
    handle, dimensions, offset, global_size, local_size = words[3:-4]
    properties = native.properties(call.properties, {_UPDATABLE_FIELDS: Field.ALL, _ASSERTS: 1})
    kernel = call.entry.kernels[handle]
    function = function_of(kernel, call.device)
    require(1 <= dimensions <= 3, Code.INVALID_WORK_DIMENSION)
    require(global_size or call.device.version >= (2, 1), Code.INVALID_GLOBAL_WORK_SIZE)
    arguments, exec_info = settings_of(handle, function)
    size, local, start = native.launch_sizes(dimensions, global_size, local_size, offset)
    point = call.buffer.nd_range_kernel(
        kernel,
        size or (0,) * dimensions,
        local,
        *arguments,
        global_offset=start,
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


_PLAIN: dict[str, Callable[..., SyncPoint]] = {
    **{name: partial(_transfer, method) for name, method in TRANSFERS.items()},
    "BarrierWithWaitList": _barrier,
    "SVMMemcpy": _svm_memcpy,
    "SVMMemFill": _svm_memfill,
}
ENTRIES: dict[str, Callable[..., None]] = {
    **{f"Command{name}": partial(_record_plain, record) for name, record in _PLAIN.items()},
    "CommandNDRangeKernel": _nd_range_kernel,
}
