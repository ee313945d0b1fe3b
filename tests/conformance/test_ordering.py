"""Sync points, barriers, queue order and substitute queues, against numpy."""

import numpy as np
import pyopencl as cl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import (
    N,
    counter,
    eventually,
    holds,
    i32,
    make_queue,
    refused,
    require_concurrency,
    run,
    upload,
    zeros,
)  # fmt: skip

from cmdbuf import CommandBuffer

BUFFERS = 4
operations = st.lists(
    st.tuples(
        st.sampled_from(["stir", "blend", "fill", "copy", "barrier", "listed barrier"]),
        st.permutations(range(BUFFERS)),
        st.integers(0, 99),
    ),
    max_size=30,
)


def record_graph(cb, kernels, buffers, program):
    """Record with no more edges than the hazards need; return a numpy function that does it."""
    stir, blend = kernels.stir, kernels.blend
    writer, readers, effects = {}, {number: [] for number in range(BUFFERS)}, []
    for kind, (dest, src, *_), value in program:
        queue = cb.queues[value % len(cb.queues)]
        if kind == "barrier":
            cb.barrier(queue=queue)
            writer, readers = {}, {number: [] for number in readers}
            continue
        if kind == "listed barrier":
            if dest in writer:
                cb.barrier([writer.pop(dest)], queue=queue)
            continue
        used = (dest, src) if kind in ("blend", "copy") else (dest,)
        order = {
            "wait_for": [writer[n] for n in used if n in writer] + readers[dest],
            "queue": queue,
        }
        if kind == "stir":
            point = cb.nd_range_kernel(stir, (N,), None, buffers[dest], np.uint32(value), **order)
        elif kind == "blend":
            point = cb.nd_range_kernel(blend, (N,), None, buffers[dest], buffers[src], **order)
        elif kind == "fill":
            point = cb.fill_buffer(buffers[dest], np.uint32(value), **order)
        else:
            point = cb.copy_buffer(buffers[dest], buffers[src], **order)
        readers[used[-1]].append(point)
        writer[dest], readers[dest] = point, []
        effects.append((kind, dest, src, value))

    def model(data):
        for kind, dest, src, value in effects:
            a, b = data[dest], data[src]
            data[dest] = {"stir": a * 3 + value, "blend": a * 5 + b, "fill": value, "copy": b}[kind]

    return model


def check_graph(recorded, executing, kernels, program, repeat, **finalize):
    expected = np.arange(BUFFERS * N, dtype=np.uint32).reshape(BUFFERS, N)
    buffers = [upload(recorded[0], row) for row in expected]
    cb = CommandBuffer(recorded)
    model = record_graph(cb, kernels, buffers, program)
    cb.finalize(**finalize)
    cb.enqueue(executing, repeat=repeat)
    cb.enqueue(executing).wait()
    for _ in range(repeat + 1):
        model(expected)
    for buffer, row in zip(buffers, expected, strict=True):
        holds(recorded[0], buffer, row, np.uint32)


@pytest.mark.parametrize("recorded", [True, False], ids=["recorded in order", "recorded unordered"])
@pytest.mark.parametrize("executing", [True, False], ids=["run in order", "run unordered"])
def test_random_graphs_on_every_pairing(context, kernels, recorded, executing):
    queues = [make_queue(context, recorded)], [make_queue(context, executing)]

    @given(operations, st.integers(1, 3))
    def check(program, repeat):
        check_graph(*queues, kernels, program, repeat)

    check()


@pytest.mark.parametrize("in_order", [(True, True, True), (True, False), (False, True)])
def test_random_graphs_across_queues(context, kernels, in_order):
    queues = [make_queue(context, each) for each in in_order]

    @given(operations, st.integers(1, 3))
    def check(program, repeat):
        check_graph(queues, queues[::-1], kernels, program, repeat)

    check()


def test_random_graphs_across_queues_when_optimized(queue, unordered_queue, kernels):
    @settings(max_examples=15)
    @given(operations, st.integers(1, 3))
    def check(program, repeat):
        queues = [queue, unordered_queue]
        check_graph(queues, queues[::-1], kernels, program, repeat, optimize=True)

    check()


def test_an_in_order_recording_keeps_its_chain_on_an_unordered_queue(
    queue, unordered_queue, kernels
):
    data, stir, expected = zeros(queue), kernels.stir, np.zeros(N, np.uint32)
    cb = CommandBuffer(queue)
    for value in range(200):
        cb.nd_range_kernel(stir, (N,), None, data, np.uint32(value))
        expected = expected * 3 + value
    run(cb, queue=unordered_queue)
    holds(queue, data, expected, np.uint32)


def test_independent_commands_stay_independent(unordered_queue):
    """The first kernel spins until the second has run, which it can only do beside it."""
    require_concurrency(unordered_queue)
    if unordered_queue.device.max_compute_units < 2:
        pytest.skip("the device has one compute unit")
    source = """
    kernel void await(volatile global int *flag, global int *saw) {
        for (long spins = 0; spins < 2000000000 && !atomic_or(flag, 0); spins++);
        saw[0] = flag[0];
    }
    kernel void raise(volatile global int *flag) { atomic_xchg(flag, 1); }
    """
    program = cl.Program(unordered_queue.context, source).build()
    flag, saw = zeros(unordered_queue, 1), zeros(unordered_queue, 1)
    cb = CommandBuffer(unordered_queue)
    cb.nd_range_kernel(cl.Kernel(program, "await"), (1,), (1,), flag, saw)
    cb.nd_range_kernel(cl.Kernel(program, "raise"), (1,), (1,), flag)
    run(cb)
    holds(unordered_queue, saw, 1)


def test_a_barrier_does_not_wait_for_or_hold_back_outside_work(unordered_queue, kernels, gate):
    require_concurrency(unordered_queue)
    outside = zeros(unordered_queue)
    held = cl.enqueue_fill_buffer(unordered_queue, outside, i32(1), 0, 4, wait_for=[gate])
    buffers = [zeros(unordered_queue) for _ in range(20)]
    cb = CommandBuffer(unordered_queue)
    for buffer in buffers:
        cb.fill_buffer(buffer, i32(4))
    cb.barrier()
    for buffer in buffers:
        cb.nd_range_kernel(kernels.add, (N,), None, buffer, i32(1))
    cb.finalize()
    done = cb.enqueue()
    eventually(lambda: done.done)
    assert held.command_execution_status > 0
    gate.set_status(0)
    for buffer in buffers:
        holds(unordered_queue, buffer, 5)


def test_a_submission_is_one_command_to_an_in_order_queue(queue, kernels):
    cb, data = counter(queue, kernels, 3)
    cl.enqueue_fill_buffer(queue, data, i32(10), 0, data.size)
    cb.enqueue()
    kernels.stir(queue, (N,), None, data, np.uint32(0))
    holds(queue, data, 39)


def test_sync_points_count_from_one_and_belong_to_their_buffer(queue):
    cb, other = CommandBuffer(queue), CommandBuffer(queue)
    points = [cb.barrier(), cb.barrier()]
    assert list(map(int, points)) == [1, 2]
    assert points[0] != other.barrier()
    for wait_for in [other.barrier()], [0], [1], points[0]:
        with refused(-1139):
            cb.barrier(wait_for)
        with refused(-1139):
            cb.fill_buffer(zeros(queue), i32(0), wait_for=wait_for)
    assert int(cb.barrier(points)) == 3


def test_a_record_call_names_only_the_buffers_own_queues(queue):
    other = make_queue(queue.context)
    with refused(-36):
        CommandBuffer(queue).barrier(queue=other)
    with refused(-36):
        CommandBuffer([queue, other]).barrier()
