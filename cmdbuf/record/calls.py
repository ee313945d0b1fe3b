"""Define the record calls, which take PyOpenCL's arguments and store checked commands."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import pyopencl as cl
from pyopencl.array import Array

from cmdbuf.errors import Code, Error
from cmdbuf.ir.arguments import Missing
from cmdbuf.ir.command import Barrier
from cmdbuf.ir.launch import ExecInfo, Field, Launch, Mutability, unrestricted
from cmdbuf.opencl.functions import function_of
from cmdbuf.record.arguments import Series, convert, exec_values, passed_arguments, preset_arguments
from cmdbuf.record.enqueues import launch_geometry
from cmdbuf.record.operands import Window, buffer_window, host_window, image_window, svm_window
from cmdbuf.record.points import SyncPoint
from cmdbuf.record.recorder import Recorder, WaitFor
from cmdbuf.record.transfers import TransferMaker
from cmdbuf.validation import flag, listed, natural

OptionalQueue: TypeAlias = cl.CommandQueue | None
Sizes = Sequence[int]
Offset: TypeAlias = int | Series
BufferLike: TypeAlias = cl.MemoryObjectHolder | Array
HostArray = np.ndarray[Any, Any]
SvmLike: TypeAlias = "cl.SVMPointer | Array | HostArray"


class RecordCalls:
    """Provide the calls that record commands, for CommandBuffer and CommandChain.

    Each takes `wait_for`, `queue` and `label`, and returns the command's sync point. A call that
    raises has recorded nothing.
    """

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder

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
        queue: OptionalQueue = None,
        label: str | None = None,
    ) -> SyncPoint:
        """Record the launch that `kernel(queue, ...)` would make.

        With no `args`, the kernel's present arguments are taken.
        """
        recorder = self._recorder
        device = recorder.device(queue)
        function = function_of(kernel, device)
        geometry = launch_geometry(
            function, device, global_size, local_size, global_offset, g_times_l
        )
        fields = updatable_fields(updatable)
        may_defer = recorder.mutable and Field.ARGUMENTS in fields
        if args:
            given, clone = passed_arguments(kernel, function, args), None
        else:
            given, clone = preset_arguments(
                kernel, function, device, recorder.sync_points, may_defer=may_defer
            )
        values = tuple([convert(function, each, recorder.slot_of) for each in given])
        max_groups = None
        if flag(no_additional_work_groups, "no_additional_work_groups"):
            if local_size is None:
                raise Error(Code.INVALID_VALUE, "no_additional_work_groups needs a local_size")
            geometry.check(function.limits(device), function.name)
            max_groups = geometry.groups
        declared = tuple([each[1] for each in given])
        if recorder.mutable:
            mutability = Mutability(kernel, fields, max_groups, declared)
        else:
            mutability = unrestricted(declared)  # for when it is nested in a mutable buffer
        info = () if exec_info is None else exec_values(exec_info, recorder.slot_of)
        launch = Launch(function, geometry, values, info, clone, mutability)
        if not may_defer and not launch.is_complete:
            raise Error(
                Code.INVALID_KERNEL_ARGS,
                f"{function.name_of(values.index(Missing.UNSET))} is UNSET, and could never be "
                "set. Make the buffer with mutable=True, and leave its arguments updatable",
            )
        return recorder.add(launch, queue, wait_for, label)

    def barrier(
        self, wait_for: WaitFor = None, *, queue: OptionalQueue = None, label: str | None = None
    ) -> SyncPoint:
        """Record a barrier: later commands wait for `wait_for`, or else for all earlier ones."""
        code = Code.INVALID_SYNC_POINT_WAIT_LIST_KHR
        points = [] if wait_for is None else listed(wait_for, "wait_for", code)
        return self._recorder.add(Barrier(waits_for_all=not points), queue, points, label)

    def fill_buffer(
        self, mem: BufferLike, pattern: Any, offset: Offset = 0, size: int | None = None,
        *, wait_for: WaitFor = None, queue: OptionalQueue = None, label: str | None = None,
    ) -> SyncPoint:  # fmt: skip
        """Record filling `size` bytes from `offset`, or all the rest, with a pattern."""
        command = self._maker(queue).fill_buffer(
            self._buffer(mem, "mem", queue), pattern, offset, size
        )
        return self._recorder.add(command, queue, wait_for, label)

    def copy_buffer(
        self, dest: BufferLike, src: BufferLike, byte_count: int | None = None,
        src_offset: Offset = 0, dst_offset: Offset = 0,
        *, wait_for: WaitFor = None, queue: OptionalQueue = None, label: str | None = None,
    ) -> SyncPoint:  # fmt: skip
        """Record a copy between two buffers.

        With no `byte_count`, it copies as much as both have after their offsets.
        """
        buffers = self._buffer(dest, "dest", queue), self._buffer(src, "src", queue)
        command = self._maker(queue).copy_buffer(*buffers, byte_count, src_offset, dst_offset)
        return self._recorder.add(command, queue, wait_for, label)

    def copy_buffer_rect(
        self, dest: BufferLike, src: BufferLike, src_origin: Sizes, dst_origin: Sizes,
        region: Sizes, src_pitches: Sizes | None = None, dst_pitches: Sizes | None = None,
        *, wait_for: WaitFor = None, queue: OptionalQueue = None, label: str | None = None,
    ) -> SyncPoint:  # fmt: skip
        """Record a copy of a box of rows and slices between two buffers.

        The first entry of the origins and of the region is in bytes.
        """
        buffers = self._buffer(dest, "dest", queue), self._buffer(src, "src", queue)
        boxes = src_origin, dst_origin, region, src_pitches, dst_pitches
        command = self._maker(queue).copy_buffer_rect(*buffers, *boxes)
        return self._recorder.add(command, queue, wait_for, label)

    def fill_image(
        self, mem: cl.Image, color: Any, origin: Sizes, region: Sizes,
        *, wait_for: WaitFor = None, queue: OptionalQueue = None, label: str | None = None,
    ) -> SyncPoint:  # fmt: skip
        """Record filling a region of an image with a color."""
        image = self._image(mem, "mem", queue)
        command = self._maker(queue).fill_image(image, color, origin, region)
        return self._recorder.add(command, queue, wait_for, label)

    def copy_image(
        self, dest: cl.Image, src: cl.Image, src_origin: Sizes, dest_origin: Sizes, region: Sizes,
        *, wait_for: WaitFor = None, queue: OptionalQueue = None, label: str | None = None,
    ) -> SyncPoint:  # fmt: skip
        """Record copying a region from one image to another."""
        images = self._image(dest, "dest", queue), self._image(src, "src", queue)
        command = self._maker(queue).copy_image(*images, src_origin, dest_origin, region)
        return self._recorder.add(command, queue, wait_for, label)

    def copy_buffer_to_image(
        self, dest: cl.Image, src: BufferLike, offset: Offset, origin: Sizes, region: Sizes,
        *, wait_for: WaitFor = None, queue: OptionalQueue = None, label: str | None = None,
    ) -> SyncPoint:  # fmt: skip
        """Record copying packed pixels, from byte `offset` of a buffer, into an image."""
        operands = self._image(dest, "dest", queue), self._buffer(src, "src", queue)
        command = self._maker(queue).copy_buffer_to_image(*operands, offset, origin, region)
        return self._recorder.add(command, queue, wait_for, label)

    def copy_image_to_buffer(
        self, dest: BufferLike, src: cl.Image, origin: Sizes, region: Sizes, offset: Offset = 0,
        *, wait_for: WaitFor = None, queue: OptionalQueue = None, label: str | None = None,
    ) -> SyncPoint:  # fmt: skip
        """Record copying a region of an image into a buffer, packed from byte `offset`."""
        operands = self._buffer(dest, "dest", queue), self._image(src, "src", queue)
        command = self._maker(queue).copy_image_to_buffer(*operands, origin, region, offset)
        return self._recorder.add(command, queue, wait_for, label)

    def svm_memfill(
        self, dest: SvmLike, pattern: Any, byte_count: int | None = None, offset: Offset = 0,
        *, wait_for: WaitFor = None, queue: OptionalQueue = None, label: str | None = None,
    ) -> SyncPoint:  # fmt: skip
        """Record filling shared virtual memory with a pattern."""
        window = self._svm(dest, "dest", queue)
        command = self._maker(queue).svm_memfill(window, pattern, byte_count, offset)
        return self._recorder.add(command, queue, wait_for, label)

    def svm_memcpy(
        self, dest: SvmLike, src: SvmLike, byte_count: int | None = None,
        src_offset: Offset = 0, dst_offset: Offset = 0,
        *, wait_for: WaitFor = None, queue: OptionalQueue = None, label: str | None = None,
    ) -> SyncPoint:  # fmt: skip
        """Record a copy between two pieces of shared virtual memory.

        Either may be a numpy array, which is read or written when the command runs.
        """
        pointers = self._svm(dest, "dest", queue), self._svm(src, "src", queue)
        command = self._maker(queue).svm_memcpy(*pointers, byte_count, src_offset, dst_offset)
        return self._recorder.add(command, queue, wait_for, label)

    def read_buffer(
        self, dest: HostArray, src: BufferLike, src_offset: Offset = 0,
        byte_count: int | None = None,
        *, wait_for: WaitFor = None, queue: OptionalQueue = None, label: str | None = None,
    ) -> SyncPoint:  # fmt: skip
        """Record a read that fills `dest` each time it runs. This goes beyond the specification."""
        source, target = self._buffer(src, "src", queue), host_window(dest, "dest")
        command = self._maker(queue).read_buffer(target, source, src_offset, byte_count)
        return self._recorder.add(command, queue, wait_for, label)

    def write_buffer(
        self, dest: BufferLike, src: HostArray, dst_offset: Offset = 0,
        byte_count: int | None = None,
        *, wait_for: WaitFor = None, queue: OptionalQueue = None, label: str | None = None,
    ) -> SyncPoint:  # fmt: skip
        """Record an upload of what `src` holds when it runs. This goes beyond the specification."""
        target, source = self._buffer(dest, "dest", queue), host_window(src, "src")
        command = self._maker(queue).write_buffer(target, source, dst_offset, byte_count)
        return self._recorder.add(command, queue, wait_for, label)

    def _maker(self, queue: OptionalQueue) -> TransferMaker:
        return TransferMaker(self._recorder.device(queue))

    def _buffer(self, given: Any, what: str, queue: OptionalQueue) -> Window:
        return buffer_window(given, what, self._recorder.slot_of, self._recorder.device(queue))

    def _svm(self, given: Any, what: str, queue: OptionalQueue) -> Window:
        return svm_window(given, what, self._recorder.slot_of, self._recorder.device(queue))

    def _image(self, given: Any, what: str, queue: OptionalQueue) -> Window:
        return image_window(given, what, self._recorder.slot_of, self._recorder.device(queue))


def recorder_of(target: RecordCalls) -> Recorder:
    """Return a buffer's recorder, for a front end that needs more than the public interface."""
    return target._recorder


def updatable_fields(fields: Any) -> Field:
    """Return the checked form of a launch's `updatable`."""
    if fields is None:
        return Field.ALL
    if natural(fields, "updatable") > Field.ALL:
        raise Error(Code.INVALID_VALUE, f"updatable={int(fields)} is not a set of cmdbuf.Field")
    return Field(int(fields))
