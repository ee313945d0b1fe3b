"""Slots and nested bodies, through the interface that front ends have."""

import gc
import sys

import numpy as np
import pyopencl as cl
import pyopencl.array as cl_array
import pytest
from pyopencl import tools
from support import (
    Kernels,
    N,
    download,
    holds,
    i32,
    is_rusticl,
    large,
    make_queue,
    refused,
    run,
    upload,
    zeros,
)

from cmdbuf import CaptureError, CommandBuffer, Series, capture
from cmdbuf.buffer import executable_of
from cmdbuf.ir.slots import Slot
from cmdbuf.ir.transfers import Copy, Fill
from cmdbuf.opencl.devices import Device
from cmdbuf.opencl.driver import PrivateKernel
from cmdbuf.opencl.holds import hold
from cmdbuf.record.calls import recorder_of
from cmdbuf.record.copying import nest

u32 = np.uint32
both = pytest.mark.parametrize("optimize", [False, True], ids=["plain", "merged"])


def table_of(cb):
    """Return the replay table, or None while a merge has yet to be made or checked."""
    merging = executable_of(cb, "test").merging
    cb.finish()
    if merging.optimized:
        merging.merge()
    return merging.merged if merging.optimizer else merging.ready


@both
def test_swapping_buffers_changes_no_row(queue, kernels, gate, optimize):
    x, y = np.arange(N, dtype=u32), np.ones(N, u32)
    a, b, cb = upload(queue, x), upload(queue, y), CommandBuffer(queue, mutable=True)
    cb.nd_range_kernel(kernels.blend, (N,), None, a, b)
    cb.nd_range_kernel(kernels.stir, (N,), None, b, u32(1))
    cb.finalize(optimize)
    run(cb)
    x, y = x * 5 + y, y * 3 + 1
    table, rows = table_of(cb), list(table_of(cb).rows)
    for _ in range(6):
        cb.enqueue(wait_for=[gate])
        cb.rebind([a, b], [b, a])
        x, y = y * 3 + 1, x * 5 + y
    gate.set_status(0)
    holds(queue, a, x, u32)
    holds(queue, b, y, u32)
    assert table_of(cb) is table and all(map(lambda old, new: old is new, rows, table.rows))
    assert len(rows) == 2 - optimize
    other = upload(queue, x)
    cb.rebind(a, other)
    run(cb)
    holds(queue, other, x * 5 + y, u32)


def test_a_rebind_that_makes_slots_overlap_is_proved_again(queue, kernels):
    n, shift = large(queue.device), queue.device.mem_base_addr_align // 32
    whole, cb = zeros(queue, n + shift), CommandBuffer(queue, mutable=True)
    a, b, c = zeros(queue, n + shift), zeros(queue, n), zeros(queue, n)
    cb.nd_range_kernel(kernels.add, (n,), None, a, i32(1))
    cb.nd_range_kernel(kernels.blend, (n,), None, c, b)
    cb.finalize(optimize=True)
    cb.rebind(a, whole)
    assert cb.optimization_report().launches == 1
    cb.rebind(b, whole.get_sub_region(4 * shift, 4 * n))
    assert cb.optimization_report().launches == 2
    run(cb)
    holds(queue, c, np.arange(n) < n - shift)


def test_a_rebind_that_makes_a_copy_overlap_changes_nothing(queue):
    a, b, cb = zeros(queue), upload(queue, np.ones(N, i32)), CommandBuffer(queue, mutable=True)
    cb.copy_buffer(a, b)
    cb.finalize()
    with refused(-8):
        cb.rebind(b, a)
    run(cb)
    holds(queue, a, 1)


def test_a_rebind_of_a_view_is_refused_if_commands_go_outside_it(queue):
    a, b = (cl_array.to_device(queue, np.full((2, N), each, i32)) for each in (1, 5))
    out = cl_array.zeros(queue, N, i32)
    for step in (lambda: out.__iadd__(a[1]), lambda: a.__iadd__(a), lambda: a.copy()):
        with capture(queue, mutable=True) as cb:
            step()
        for old in a[0], a.base_data:
            with refused(-30, f"uses bytes outside the array: {4 * N} to {8 * N}"):
                cb.rebind(old, b[0])
    holds(queue, b.data, 5)


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_a_rebind_of_views_that_the_commands_keep_to(queue):
    a, b = (cl_array.to_device(queue, np.full((3, N), each, i32)) for each in (1, 5))
    out = cl_array.zeros(queue, N, i32)
    with capture(queue, mutable=True) as cb:
        out[:] = a[0] + a[1]
    cb.rebind([a[0], a[1]], [b[0], b[1]])
    run(cb)
    holds(queue, out.data, 10)
    cb.rebind(b[:2], a[:2])
    run(cb)
    holds(queue, out.data, 2)


def test_a_rebind_of_a_view_is_refused_if_a_kernel_may_go_outside_it(queue):
    source = """
    kernel void put(global int *a, int n) { int i = get_global_id(0); if (i < n) a[i] = 7; }"""
    a, b = (cl_array.zeros(queue, N, i32) for _ in range(2))
    cb = CommandBuffer(queue, mutable=True)
    cb.nd_range_kernel(Kernels(queue.context, source).put, (N,), None, a[:9], i32(9))
    cb.finalize()
    with refused(-30, "put may use bytes outside", CaptureError):
        cb.rebind(a[:9], b[:9])
    cb.rebind(a, b)
    run(cb)
    holds(queue, b.data, 7 * (np.arange(N) < 9))


def test_a_rebind_tells_a_view_from_the_padding_of_a_pool(queue):
    pool = tools.MemoryPool(tools.ImmediateAllocator(queue))
    a, b = (cl_array.zeros(queue, 250, i32, allocator=pool) for _ in range(2))
    with capture(queue, mutable=True) as cb:
        cl.enqueue_fill_buffer(queue, a.data, np.uint8(0), 0, a.data.size)
        a += 1
    with refused(-30, "outside the array"):
        cb.rebind(a[:-1], b[:-1])
    cb.rebind(a, b)
    run(cb)
    assert (b.get() == 1).all()


@pytest.mark.parametrize("in_a_cycle", [False, True])
def test_letting_go_runs_no_python_in_which_ctrl_c_would_be_lost(queue, in_a_cycle):
    data, program, calls = zeros(queue), Kernels(queue.context).program, []
    view = cl.Buffer.from_int_ptr(data.int_ptr)
    counts, device = (
        (data.reference_count, program.reference_count),
        Device(queue.context, queue.device),
    )
    gc.collect()
    things = [hold(view, device), PrivateKernel.create(program.int_ptr, "add")]
    things += [things] * in_a_cycle
    view.release()
    sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code))
    del things
    gc.collect()
    sys.setprofile(None)
    assert not [each for each in calls if "cmdbuf" in each.co_filename]
    assert "release" not in vars(view)
    assert (data.reference_count + 1, program.reference_count) == counts


def test_a_scalar_that_keeps_changing_stays_merged(queue, kernels):
    data, out, cb = zeros(queue), zeros(queue, 2), CommandBuffer(queue, mutable=True)
    points = [cb.nd_range_kernel(kernels.add, (N,), None, data, i32(1)) for _ in range(3)]
    wide = cb.nd_range_kernel(kernels.wide, (1,), None, out, np.int64(0))
    cb.finalize(optimize=True)
    tables = []
    for value in range(30):
        cb.update(
            {points[1]: {"args": {1: i32(value)}}, wide: {"args": {1: np.int64(value << 35)}}}
        )
        cb.enqueue()
        tables.append(table_of(cb))
    assert tables[-8:] == [tables[-1]] * 8 and len(tables[-1].rows) == 1
    holds(queue, data, 60 + sum(range(30)))
    holds(queue, out, 29 << 35, np.int64)


@both
def test_offsets_patterns_and_scalars_are_bound_at_enqueue(queue, kernels, gate, optimize):
    ring, last, cb = zeros(queue, 8), zeros(queue, 1), CommandBuffer(queue)
    recorder, offset, pattern, scalar = recorder_of(cb), Slot(0), Slot(bytes(4)), Slot(bytes(4))
    recorder.add(Fill(recorder.slot_of(last), pattern, 0, 4))
    cb.nd_range_kernel(kernels.add, (1,), None, last, scalar)
    recorder.add(Copy(recorder.slot_of(ring), recorder.slot_of(last), 4, 0, offset))
    cb.finalize(optimize)
    bind = executable_of(cb, "bind").bind
    for at in range(8):
        bind({offset: 4 * at, pattern: i32(at).tobytes(), scalar: i32(100 * at).tobytes()})
        cb.enqueue(wait_for=[gate])
    with refused(-30, "past the end"):
        bind({scalar: bytes(4), offset: 32})
    with refused(-51, "4 bytes, not 8"):
        bind({scalar: bytes(8)})
    gate.set_status(0)
    run(cb)
    holds(queue, ring, 101 * np.arange(8))
    assert len(table_of(cb).rows) == 3 - optimize


def stirring(queue, kernels, data, *values):
    cb = CommandBuffer(queue)
    for value in values:
        cb.nd_range_kernel(kernels.stir, (N,), None, data, u32(value))
        cb.barrier()
    return cb


def stirred(*values):
    result = 0
    for value in values:
        result = (3 * result + value) % 2**32
    return result


@both
@pytest.mark.parametrize("on_two_queues", [False, True], ids=["one queue", "two queues"])
def test_bodies_nest_and_are_not_unrolled(any_queue, queue, kernels, optimize, on_two_queues):
    data, other = zeros(queue), make_queue(queue.context)
    inner, middle = stirring(any_queue, kernels, data, 1, 2), stirring(any_queue, kernels, data, 3)
    inner.finalize()
    nest(recorder_of(inner), recorder_of(middle), [None], repeat=3)
    middle.finalize()
    cb, count = CommandBuffer([any_queue, other][: 1 + on_two_queues]), Slot(0)
    first = cb.nd_range_kernel(kernels.stir, (N,), None, data, u32(4), queue=any_queue)
    end = nest(recorder_of(middle), recorder_of(cb), cb.queues[-1:], [first], repeat=count)
    last = cb.nd_range_kernel(kernels.stir, (N,), None, data, u32(5), queue=any_queue)
    cb.finalize(optimize)
    values = []
    for times in 0, 1, 5, 0:
        executable_of(cb, "bind").bind({count: times})
        cb.enqueue(repeat=2)
        done = cb.enqueue(events=True)
        values += [4, *[3, *[1, 2] * 3] * times, 5] * 3
        done.event_of(last).wait()
        # On rusticl a command that has run reads as submitted for a moment, in plain PyOpenCL too.
        ran = cl.command_execution_status.SUBMITTED if is_rusticl(queue) else 0
        assert 0 <= done.event_of(end).command_execution_status <= ran
    done.wait()
    holds(queue, data, stirred(*values), u32)
    assert len(cb.find("stir")) == 5


@both
def test_a_captured_repeat_is_one_body(queue, kernels, optimize):
    data = zeros(queue)
    inner = stirring(queue, kernels, data, 1, 2)
    inner.finalize()
    with capture(queue, optimize=optimize, max_commands=10, mutable=True) as cb:
        inner.enqueue(repeat=50)
        kernels.stir(queue, (N,), None, data, u32(7))
    run(cb)
    values = [*[1, 2] * 50, 7] * 2
    holds(queue, data, stirred(*values), u32)
    assert "repeat" in str(cb) and "50 times" in str(cb)
    assert (table_of(cb).graph.nodes[0].command.batch > 50) == optimize

    cb.update(cb.find("stir")[0], args={1: Series(np.array([8, 9], u32))})
    assert not optimize or cb.optimization_report().launches == 2
    run(cb, repeat=2)
    assert download(queue, data, u32)[0] == stirred(*values, *[8, 2] * 50, 7, *[9, 2] * 50, 7)
