"""A merge is checked on copies. This module picks their bytes, and which may be made up."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

import pyopencl as cl

from cmdbuf.ir.slots import Pointer, Slot
from cmdbuf.kernels import Unproved
from cmdbuf.kernels.dataflow import closure
from cmdbuf.opencl.devices import Device
from cmdbuf.opencl.holds import hold
from cmdbuf.optimize.routines import aligned
from cmdbuf.optimize.runs import Run
from cmdbuf.optimize.tasks import BufferUse, Task

WORD = 8  # bytes; a copy is filled and summed in whole words
_SHARE_OF_MEMORY = 4  # the copies may take a quarter of the device's
_COPIED_WHOLE = 2**20  # bytes; of a larger buffer, only the part that the run is known to touch
_SPARSE = 8  # a buffer is sparse if its copy takes this many times the bytes that are touched
MOST_SPARSE_BYTES = 2**24  # that a merge which nobody asked for may take in copies of those


class BufferRange(NamedTuple):
    """Bytes `start` to `stop` of one of a run's buffers."""

    slot: Slot[Any]
    start: int
    stop: int
    sparse_bytes: int  # what its copy takes, if the run touches little of that; or else 0
    is_written: bool
    is_compared: bool  # not a temporary, which may never reach memory, nor an unused alias
    has_floats: bool  # whose NaNs may differ


def parts_of(run: Run, device: Device) -> dict[int, BufferRange]:
    """Return a part for each of a run's buffers, by the handle that it had in the proof."""
    used, traffic = defaultdict[int, set[BufferUse]](set), defaultdict[int, float](float)
    floats = set[object]()
    for task in _distinct(run):
        for use in task.uses:
            used[use.handle].add(use)
        for handle, moved in task.traffic.items():
            traffic[handle] += moved
        floats.update(_holder(run, task.arguments[at]) for at in task.routine.may_hold_floats)
    parts = {}
    for handle, pointer in run.buffers.items():
        if pointer is None:
            continue
        uses, size = used[handle], pointer.slot.value.size
        start, stop, sparse_bytes = 0, size, 0
        if size > _COPIED_WHOLE:
            start = min((use.access.start - use.extent.start for use in uses), default=0)
            stop = max((use.access.stop - use.extent.start for use in uses), default=0)
            taken = size if device.is_gpu else stop - start  # a host maps only pages that are used
            touched = min(traffic[handle], sum(e.access.stop - e.access.start for e in uses))
            is_dense = taken <= max(_COPIED_WHOLE, _SPARSE * touched)
            sparse_bytes = 0 if is_dense else taken
        parts[handle] = BufferRange(
            pointer.slot,
            start // WORD * WORD,
            min(aligned(stop, WORD), size),
            sparse_bytes,
            any(use.access.writes for use in uses),
            bool(uses) and pointer.slot not in run.temporaries,
            handle in floats,
        )
    return parts


def copied(parts: Mapping[int, BufferRange]) -> dict[int, BufferRange]:
    """Return the parts that need a copy.

    A large buffer of which little is read and nothing written has none: both forms read the
    original.
    """
    return {
        handle: part
        for handle, part in parts.items()
        if part.is_written or (part.start < part.stop and not part.sparse_bytes)
    }


def too_costly_to_check(runs: Iterable[Run], devices: Sequence[Device]) -> Iterator[int]:
    """Yield the commands that write a little of large buffers, if copies of those take too much."""
    sparse = {
        run: {h: p.sparse_bytes for h, p in copied(parts_of(run, devices[run.queue])).items()}
        for run in runs
    }
    sizes = {handle: size for each in sparse.values() for handle, size in each.items() if size}
    for run, taken in sparse.items() if sum(sizes.values()) > MOST_SPARSE_BYTES else ():
        for index, task in zip(run.indices, run.tasks, strict=True):
            if any(use.access.writes and taken[use.handle] for use in task.uses):
                yield index


def critical_inputs(run: Run, rotating: Collection[int] = ()) -> set[object]:
    """Return the buffers, by handle, and the scalars' slots that must keep their real values.

    They may reach an address, a loop's bound or a divisor, perhaps by way of other buffers.
    `rotating` buffers change places from one pass to the next.
    """
    needs: defaultdict[object, set[object]] = defaultdict(set)
    needs.update({handle: set(rotating) for handle in rotating})
    roots = set[object]()
    for task in _distinct(run):
        flow, holders = task.routine.dataflow, [_holder(run, each) for each in task.arguments]
        roots.update(holders[at] for at in flow.critical)
        roots.update(holders[at] for at in flow.predicates if not task.may_take_any_branch)
        for holder, inputs in zip(holders, flow.inputs, strict=True):
            needs[holder].update(holders[at] for at in inputs if holder is not None)
    return closure(roots, needs)


def _holder(run: Run, argument: object) -> object:
    """Return what holds an argument's value: a buffer's handle, a scalar's slot, or None."""
    if type(argument) is Pointer:
        return run.handles.get(argument.slot)
    return argument if type(argument) is Slot else None


def _distinct(run: Run) -> Iterable[Task]:
    """Return one of each set of tasks that differ only in constants that change no access."""
    return {
        (
            task.routine,
            task.uses,
            task.may_take_any_branch,
            *(_holder(run, each) for each in task.arguments),
        ): task
        for task in run.tasks
    }.values()


def allocated(
    parts: Mapping[int, Mapping[int, BufferRange]], extra: int, devices: Sequence[Device]
) -> dict[int, dict[int, Slot[Any]]]:
    """Allocate a copy for each part of each run. The runs take turns, so they share them.

    Raise Unproved unless the device has memory for that, and for `extra` bytes more.
    """
    ranked = {  # the nth largest buffers of all runs share a copy
        number: sorted(((e.slot.value.size, handle) for handle, e in of_run.items()), reverse=True)
        for number, of_run in parts.items()
    }
    sizes = [max(alike)[0] for alike in zip_longest(*ranked.values(), fillvalue=(0, 0))]
    needed = sum(sizes) + extra
    if needed * _SHARE_OF_MEMORY > min(device.cl.global_mem_size for device in devices):
        raise Unproved(f"the device cannot spare the {needed:,} bytes that the merge's check needs")
    pool = [new_buffer(size, devices[0]) for size in sizes]
    return {n: {h: pool[rank] for rank, (_, h) in enumerate(each)} for n, each in ranked.items()}


def new_buffer(size: int, device: Device) -> Slot[Any]:
    """Allocate a buffer now, so that a lack of memory shows before anything is enqueued."""
    memory = cl.Buffer(device.context, cl.mem_flags.READ_WRITE, aligned(size, WORD))
    cl.enqueue_copy(device.side_queue, memory, bytes(1))  # drivers allocate at the first use
    return Slot(hold(memory, device))
