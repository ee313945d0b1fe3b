"""The record calls: PyOpenCL's spelling in, checked commands out."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import pyopencl as cl
from pyopencl.array import Array
from pyopencl.tools import PooledBuffer

from cmdbuf import arguments, capacity
from cmdbuf.commands.base import Barrier, Command
from cmdbuf.commands.buffers import CopyBuffer, CopyRect, FillBuffer, Transfer
from cmdbuf.commands.geometry import Geometry
from cmdbuf.commands.images import CopyImage, CopyPixels, FillImage
from cmdbuf.commands.launch import ExecInfo, Field, Launch, Mutability, exec_settings, unrestricted
from cmdbuf.commands.ranges import Box
from cmdbuf.commands.svm import CopySvm, FillSvm
from cmdbuf.errors import Code, Error
from cmdbuf.opencl.devices import Device
from cmdbuf.opencl.functions import function_of
from cmdbuf.opencl.lanes import Lane
from cmdbuf.opencl.memory import HostMemory, Window, buffer_window, memory_of, svm_window
from cmdbuf.preset import preset_settings
from cmdbuf.recorder import SyncPoint
from cmdbuf.validation import listed, natural, padded, snapshot

WaitFor = Iterable[SyncPoint] | None
Queue: TypeAlias = cl.CommandQueue | None
Sizes = Sequence[int]
BufferLike: TypeAlias = cl.MemoryObjectHolder | Array
HostArray = np.ndarray[Any, Any]
SvmLike: TypeAlias = "cl.SVMPointer | Array | HostArray"


def command_bytes(kernel: cl.Kernel | None = None) -> int:
    """What a launch of `kernel` takes of max_bytes; with no kernel, what any other command does."""
    if kernel is None:
        return capacity.COMMAND_BYTES
    if not isinstance(kernel, cl.Kernel):
        raise Error(Code.INVALID_KERNEL, f"expected a pyopencl.Kernel, not {kernel!r}")
    return capacity.kernel_bytes(kernel.num_args)


class RecordCalls(ABC):
    """Each call takes `wait_for`, `queue` and `label`, and returns the command's sync point.

    A call that raises has recorded nothing.
    """

    _lanes: tuple[Lane, ...]
    _mutable: bool

    @abstractmethod
    def _require_recording(self) -> None: ...

    @abstractmethod
    def _append(self, command: Command, queue: int, wait_for: WaitFor, label: Any) -> SyncPoint:
        """Store a command that has passed its checks."""

    def nd_range_kernel(
        self,
        kernel: cl.Kernel,
        global_size: Sizes,
        local_size: Sizes | None,
        *args: Any,
        global_offset: Sizes | None = None,
        g_times_l: bool = False,
        exec_info: Mapping[ExecInfo, Any] | None = None,
        updatable: Field | None = None,
        no_additional_work_groups: bool = False,
        wait_for: WaitFor = None,
        queue: Queue = None,
        label: str | None = None,
    ) -> SyncPoint:
        """Launch as `kernel(queue, ...)` would. With no `args`, those it has now are taken."""
        device = self._device(queue)
        function = function_of(kernel, device)
        geometry = Geometry.of(global_size, local_size, global_offset, g_times_l)
        geometry = geometry.completed(function.limits(device))
        fields = _updatable_fields(updatable)
        may_defer = self._mutable and Field.ARGUMENTS in fields
        if args:
            settings, clone = arguments.settings_of(kernel, function, args), None
        else:
            settings, clone = preset_settings(kernel, function, device, may_defer=may_defer)
        values = tuple([arguments.convert(function, setting, device) for setting in settings])
        max_groups = None
        if no_additional_work_groups:
            if local_size is None:
                raise Error(Code.INVALID_VALUE, "no_additional_work_groups needs a local_size")
            geometry.check(function.limits(device), function.name)
            max_groups = geometry.groups
        declared = tuple([setting[1] for setting in settings])
        if self._mutable:
            mutability = Mutability(kernel, fields, max_groups, declared)
        else:
            mutability = unrestricted(declared)  # for when it is nested in a mutable buffer
        info = () if exec_info is None else exec_settings(exec_info, device)
        launch = Launch(function, geometry, values, info, clone, mutability)
        if not may_defer and not launch.is_complete:
            raise Error(
                Code.INVALID_KERNEL_ARGS,
                f"an argument of {function.name} is UNSET, and could never be set. "
                "Make the buffer with mutable=True, and leave its arguments updatable",
            )
        return self._record(launch, queue, wait_for, label)

    def barrier(
        self, wait_for: WaitFor = None, *, queue: Queue = None, label: str | None = None
    ) -> SyncPoint:
        """Later commands wait for `wait_for`; if that is empty, for all earlier commands."""
        code = Code.INVALID_SYNC_POINT_WAIT_LIST_KHR
        points = [] if wait_for is None else listed(wait_for, "wait_for", code)
        return self._record(Barrier(waits_for_all=not points), queue, points, label)

    def fill_buffer(
        self, mem: BufferLike, pattern: Any, offset: int = 0, size: int | None = None,
        *, wait_for: WaitFor = None, queue: Queue = None, label: str | None = None,
    ) -> SyncPoint:  # fmt: skip
        window = buffer_window(mem, "the buffer", self._device(queue))
        pattern = snapshot(pattern, "the pattern")
        start, count = window.locate(offset, size, "the buffer")
        if size is None and pattern and isinstance(mem, PooledBuffer):
            count -= count % len(pattern)  # a pool rounds its blocks up to odd sizes
        command = FillBuffer(window.storage, pattern, start, count)
        return self._record(command, queue, wait_for, label)

    def copy_buffer(
        self, dest: BufferLike, src: BufferLike, byte_count: int | None = None,
        src_offset: int = 0, dst_offset: int = 0,
        *, wait_for: WaitFor = None, queue: Queue = None, label: str | None = None,
    ) -> SyncPoint:  # fmt: skip
        """With no `byte_count`, as much as both have after their offsets."""
        device = self._device(queue)
        target, source = buffer_window(dest, "dest", device), buffer_window(src, "src", device)
        extent = _copy_extent(target, source, byte_count, src_offset, dst_offset)
        command = CopyBuffer(target.storage, source.storage, *extent)
        return self._record(command, queue, wait_for, label)

    def copy_buffer_rect(
        self, dest: BufferLike, src: BufferLike, src_origin: Sizes, dst_origin: Sizes,
        region: Sizes, src_pitches: Sizes | None = None, dst_pitches: Sizes | None = None,
        *, wait_for: WaitFor = None, queue: Queue = None, label: str | None = None,
    ) -> SyncPoint:  # fmt: skip
        """The first entry of the origins and the region is in bytes."""
        device = self._device(queue)
        target, source = buffer_window(dest, "dest", device), buffer_window(src, "src", device)
        src_box = Box.of(src_origin, region, src_pitches, "src")
        dst_box = Box.of(dst_origin, region, dst_pitches, "dst")
        source.locate(src_box.start, src_box.span, "src")
        target.locate(dst_box.start, dst_box.span, "dest")
        boxes = src_box.moved(source.offset), dst_box.moved(target.offset)
        command = CopyRect(target.storage, source.storage, *boxes)
        return self._record(command, queue, wait_for, label)

    def fill_image(
        self, mem: cl.Image, color: Any, origin: Sizes, region: Sizes,
        *, wait_for: WaitFor = None, queue: Queue = None, label: str | None = None,
    ) -> SyncPoint:  # fmt: skip
        image = memory_of(mem, "the image", self._device(queue))
        command = FillImage(_region(region), image, snapshot(color, "color"), _origin(origin))
        return self._record(command, queue, wait_for, label)

    def copy_image(
        self, dest: cl.Image, src: cl.Image, src_origin: Sizes, dest_origin: Sizes, region: Sizes,
        *, wait_for: WaitFor = None, queue: Queue = None, label: str | None = None,
    ) -> SyncPoint:  # fmt: skip
        device = self._device(queue)
        images = memory_of(dest, "dest", device), memory_of(src, "src", device)
        command = CopyImage(_region(region), *images, _origin(src_origin), _origin(dest_origin))
        return self._record(command, queue, wait_for, label)

    def copy_buffer_to_image(
        self, dest: cl.Image, src: BufferLike, offset: int, origin: Sizes, region: Sizes,
        *, wait_for: WaitFor = None, queue: Queue = None, label: str | None = None,
    ) -> SyncPoint:  # fmt: skip
        command = _pixel_copy(dest, src, offset, origin, region, self._device(queue), True)
        return self._record(command, queue, wait_for, label)

    def copy_image_to_buffer(
        self, dest: BufferLike, src: cl.Image, origin: Sizes, region: Sizes, offset: int = 0,
        *, wait_for: WaitFor = None, queue: Queue = None, label: str | None = None,
    ) -> SyncPoint:  # fmt: skip
        command = _pixel_copy(src, dest, offset, origin, region, self._device(queue), False)
        return self._record(command, queue, wait_for, label)

    def svm_memfill(
        self, dest: SvmLike, pattern: Any, byte_count: int | None = None, offset: int = 0,
        *, wait_for: WaitFor = None, queue: Queue = None, label: str | None = None,
    ) -> SyncPoint:  # fmt: skip
        window = svm_window(dest, "dest", self._device(queue))
        place = window.locate(offset, byte_count, "dest")
        command = FillSvm(window.storage, snapshot(pattern, "the pattern"), *place)
        return self._record(command, queue, wait_for, label)

    def svm_memcpy(
        self, dest: SvmLike, src: SvmLike, byte_count: int | None = None,
        src_offset: int = 0, dst_offset: int = 0,
        *, wait_for: WaitFor = None, queue: Queue = None, label: str | None = None,
    ) -> SyncPoint:  # fmt: skip
        """Either side may be a numpy array, which is read or written when the command runs."""
        device = self._device(queue)
        target, source = svm_window(dest, "dest", device), svm_window(src, "src", device)
        extent = _copy_extent(target, source, byte_count, src_offset, dst_offset)
        command = CopySvm(target.storage, source.storage, *extent)
        return self._record(command, queue, wait_for, label)

    def read_buffer(
        self, dest: HostArray, src: BufferLike, src_offset: int = 0,
        *, wait_for: WaitFor = None, queue: Queue = None, label: str | None = None,
    ) -> SyncPoint:  # fmt: skip
        """Fill `dest` from the buffer, each time the command runs. Beyond the specification."""
        command = _transfer(src, dest, src_offset, self._device(queue), to_host=True)
        return self._record(command, queue, wait_for, label)

    def write_buffer(
        self, dest: BufferLike, src: HostArray, dst_offset: int = 0,
        *, wait_for: WaitFor = None, queue: Queue = None, label: str | None = None,
    ) -> SyncPoint:  # fmt: skip
        """Upload what `src` holds when the command runs. Beyond the specification."""
        command = _transfer(dest, src, dst_offset, self._device(queue), to_host=False)
        return self._record(command, queue, wait_for, label)

    def _record(self, command: Command, queue: Queue, wait_for: WaitFor, label: Any) -> SyncPoint:
        index = self._queue_index(queue)
        command.check(self._lanes[index].device)
        return self._append(command, index, wait_for, label)

    def _device(self, queue: Queue) -> Device:
        return self._lanes[self._queue_index(queue)].device

    def _queue_index(self, queue: Queue) -> int:
        self._require_recording()
        if queue is None and len(self._lanes) == 1:
            return 0
        for index, lane in enumerate(self._lanes):
            if isinstance(queue, cl.CommandQueue) and lane.queue == queue:
                return index
        raise Error(
            Code.INVALID_COMMAND_QUEUE,
            f"queue= must be one of the buffer's {len(self._lanes)} queue(s), not {queue!r}",
        )


def _updatable_fields(fields: Any) -> Field:
    if fields is None:
        return Field.ALL
    if natural(fields, "updatable") > Field.ALL:
        raise Error(Code.INVALID_VALUE, f"updatable={fields} is not a set of cmdbuf.Field")
    return Field(fields)


def _origin(origin: Sizes) -> tuple[int, ...]:
    return padded(origin, "origin", 3, 0)


def _region(region: Sizes) -> tuple[int, ...]:
    return padded(region, "region", 3, 1)


def _copy_extent(
    target: Window[Any], source: Window[Any], size: Any, src_offset: Any, dst_offset: Any
) -> tuple[int, int, int]:
    src_start, src_size = source.locate(src_offset, size, "src")
    dst_start, dst_size = target.locate(dst_offset, size, "dest")
    return min(src_size, dst_size), src_start, dst_start


def _pixel_copy(
    image: Any,
    buffer: Any,
    offset: int,
    origin: Sizes,
    region: Sizes,
    device: Device,
    to_image: bool,
) -> CopyPixels:
    window = buffer_window(buffer, "the buffer", device)
    start, _ = window.locate(offset, 0, "the buffer")
    memory = memory_of(image, "the image", device)
    command = CopyPixels(_region(region), memory, window.storage, _origin(origin), start, to_image)
    command.check(device)
    window.locate(offset, command.size, "the buffer")
    return command


def _transfer(buffer: Any, array: Any, offset: int, device: Device, *, to_host: bool) -> Transfer:
    window, host = buffer_window(buffer, "the buffer", device), HostMemory(array, "the array")
    start, _ = window.locate(offset, host.size, "the buffer")
    return Transfer(window.storage, host, start, to_host)
