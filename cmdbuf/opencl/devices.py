"""Describe what a device allows, and how its driver departs from the specification."""

import math
import re
from collections.abc import Mapping
from functools import cached_property

import attrs
import pyopencl as cl

from cmdbuf.errors import Code, Error
from cmdbuf.opencl.driver import is_pocl


@attrs.frozen
class CompilerQuirks:
    """List what a driver's compiler may do to a merged kernel. The defaults are the strictest."""

    # The vectorizer makes wrong results and wild accesses of a switch within a loop.
    miscompiles_switches: bool = True
    # The vectorizer crashes on `fabs(x > 0 ? s : b[i])`, `fabs(b[i]) * b[i + 1]` and their like.
    crashes_on_calls_after_branching: bool = True
    # The compiler crashes on a copy of a struct from behind a cast pointer.
    crashes_on_struct_copies: bool = True
    # A float sum in a loop is reordered, unless the work-items happen to run as vectors.
    reorders_sums: bool = True
    # Of two products in a sum, it chooses the one to fuse by where their factors come from.
    fuses_either_product: bool = True
    # sin, exp and the like round alike whether or not the compiler has vectorized the caller.
    has_one_math_library: bool = False
    # Or else they differ at most by the width of vector, so that a test can compare the variants.
    has_math_by_width: bool = False
    # An integer division by zero, and a float out of an int's or a long's range, have one result.
    specifies_wide_results: bool = False
    # A kernel is compiled once, knowing nothing of its launches' sizes.
    compiles_for_any_size: bool = False
    # Barriers within a merged kernel's loops compile quickly, and to the right result.
    merges_barriers: bool = False
    # A loop is vectorized only under `assume_safety`, and then keeps each pass's accesses in order.
    needs_assume_safety: bool = False
    # A work-item's loops end without an error after this many passes in all.
    max_loop_passes: float = 60_000


@attrs.frozen
class Quirks:
    """List the driver faults that cmdbuf works around. docs/drivers.md describes each."""

    # Failing a user event aborts the process, unless the events behind it are still held.
    needs_gated_events_held: bool = False
    # After a user event fails, only the commands that list it are skipped.
    needs_gate_on_every_command: bool = False
    # A command is freed twice if two events in its wait list fail.
    crashes_on_two_failed_waits: bool = False
    # clFlush runs the queue in the calling thread, so it blocks on an unset user event.
    flush_blocks: bool = False
    # Nothing starts until its own queue is flushed, even if a flushed command waits for it.
    needs_every_queue_flushed: bool = False
    # clFinish returns at once if all of the queue's commands have been flushed. A wait for any
    # of its events flushes them, so we wait for none that has ended.
    finish_needs_unflushed_work: bool = False
    # A cloned kernel keeps its arguments, and launches safely whatever they are.
    clones_soundly: bool = False
    # CL_KERNEL_WORK_GROUP_SIZE is less than what the kernel launches with.
    understates_work_group_size: bool = False
    # CL_DEVICE_LOCAL_MEM_SIZE is less than what kernels launch with.
    understates_local_memory: bool = False
    # A small upload takes its bytes before an earlier command has written them to the host.
    uploads_early: bool = False
    # A rectangular copy of a sub-buffer crashes, and so does a copy from an image of a buffer.
    crashes_on_copies_of_views: bool = False
    # From this status on, nothing can hold a command back any more.
    begun_status: int = cl.command_execution_status.RUNNING
    # By the type of device that we have run it on. Any other type has another code generator.
    compilers: Mapping[int, CompilerQuirks] = attrs.field(factory=dict, hash=False)


_CPU, _GPU = cl.device_type.CPU, cl.device_type.GPU
_FAULTLESS = CompilerQuirks(
    miscompiles_switches=False,
    crashes_on_calls_after_branching=False,
    crashes_on_struct_copies=False,
    reorders_sums=False,
    fuses_either_product=False,
    has_one_math_library=True,
    merges_barriers=True,
    max_loop_passes=math.inf,
)
_QUIRKS = {
    "Portable Computing Language": Quirks(
        needs_gated_events_held=True,
        begun_status=cl.command_execution_status.SUBMITTED,
        compilers={_CPU: attrs.evolve(_FAULTLESS, merges_barriers=False)},
    ),
    "Intel(R) OpenCL": Quirks(
        needs_gate_on_every_command=True,
        crashes_on_two_failed_waits=True,
        clones_soundly=True,
        compilers={
            _CPU: attrs.evolve(
                _FAULTLESS,
                miscompiles_switches=True,
                crashes_on_calls_after_branching=True,
                reorders_sums=True,
                has_one_math_library=False,
                has_math_by_width=True,
                needs_assume_safety=True,
            )
        },
    ),
    "NVIDIA CUDA": Quirks(
        clones_soundly=True,
        understates_work_group_size=True,
        uploads_early=True,
        compilers={
            _GPU: attrs.evolve(
                _FAULTLESS,
                fuses_either_product=True,
                specifies_wide_results=True,
                compiles_for_any_size=True,
            )
        },
    ),
    "rusticl": Quirks(
        understates_local_memory=True,
        understates_work_group_size=True,
        needs_gate_on_every_command=True,
        needs_every_queue_flushed=True,
        finish_needs_unflushed_work=True,
        clones_soundly=True,
        begun_status=cl.command_execution_status.SUBMITTED,
        compilers={
            _CPU: attrs.evolve(
                _FAULTLESS,
                crashes_on_struct_copies=True,
                merges_barriers=False,
                max_loop_passes=60_000,
            )
        },
    ),
    "Oclgrind": Quirks(
        needs_gate_on_every_command=True,
        flush_blocks=True,
        compilers={_GPU: attrs.evolve(_FAULTLESS, fuses_either_product=True)},
    ),
}
# Every workaround that is also right for a driver without the fault.
_UNKNOWN = Quirks(
    needs_gated_events_held=True,
    needs_gate_on_every_command=True,
    crashes_on_two_failed_waits=True,
    needs_every_queue_flushed=True,
)


def opencl_version(subject: cl.Platform | cl.Device) -> tuple[int, int]:
    """Return the major and minor OpenCL version that a platform or a device reports."""
    major, minor = re.findall(r"\d+", subject.version)[:2]
    return int(major), int(minor)


class SideQueue(cl.CommandQueue):
    """Mark a queue as cmdbuf's own, for questions to the driver. A capture ignores its work."""


class Device:
    """Describe a device within one context, with the properties that the checks need."""

    def __init__(self, context: cl.Context, device: cl.Device) -> None:
        self.context = context
        self.context_handle = context.int_ptr
        self.cl = device
        self.handle = device.int_ptr
        self.name = device.name
        self.quirks = _QUIRKS.get(device.platform.name, _UNKNOWN)
        if is_pocl(device) and device.driver_version.startswith("3."):
            self.quirks = attrs.evolve(self.quirks, crashes_on_copies_of_views=True)
        self.is_gpu = bool(device.type & _GPU)
        kind = _GPU if self.is_gpu else device.type & _CPU
        self.compiler = self.quirks.compilers.get(kind) or CompilerQuirks()
        self.version = min(
            opencl_version(device.platform), opencl_version(device), cl.get_cl_header_version()
        )
        self.local_memory = device.local_mem_size
        self.buffer_alignment = device.mem_base_addr_align // 8

    @cached_property
    def svm_capabilities(self) -> int:
        return self.cl.svm_capabilities if self.version >= (2, 0) else 0

    @cached_property
    def side_queue(self) -> SideQueue:
        return SideQueue(self.context, self.cl)

    def require(self, supported: object, feature: str) -> None:
        """Raise that the device lacks `feature`, unless `supported` is true."""
        if not supported:
            raise Error(Code.INVALID_OPERATION, f"{self.name} does not support {feature}")

    def require_context(self, context_handle: int, what: str) -> None:
        """Raise that `what` is from another context, unless the handle is that of this one."""
        if context_handle != self.context_handle:
            raise Error(
                Code.INVALID_CONTEXT,
                f"{what} belongs to another context than the command buffer. "
                "Make it in the context of the buffer's queue",
            )
