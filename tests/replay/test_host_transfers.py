"""An upload gets what an earlier download has put into its array, on NVIDIA's driver too."""

import attrs
import numpy as np
import pyopencl as cl
import pytest
from support import Kernels, N, holds, i32, make_queue, make_svm, refused, svm_values, zeros

import cmdbuf
from cmdbuf.opencl import devices

SLOW = """kernel void slow_add(global int *a, int passes) {
    uint x = a[get_global_id(0)];
    for (int i = 0; i < passes; i++) x = x * 1664525u + 1013904223u;
    a[get_global_id(0)] += 1 + (x == 1 && passes == 1);
}"""


@pytest.fixture
def queue(device, monkeypatch):
    """A queue of a driver that is taken to have the fault, whether it has or not."""
    name = device.platform.name
    if devices._QUIRKS[name].flush_blocks:
        pytest.skip("the device runs work only when it is waited for")
    quirks = attrs.evolve(devices._QUIRKS[name], uploads_early=True)
    monkeypatch.setitem(devices._QUIRKS, name, quirks)
    context = cl.Context([device])
    yield (queue := make_queue(context))
    queue.finish()


def add_slowly(cb, data):
    kernel = Kernels(cb._recorder.queues[0].device.context, SLOW).slow_add
    cb.nd_range_kernel(kernel, (N,), None, data, i32(60_000))


def round_trip(queue, first=None, second=None):
    """A buffer that adds one, and moves the result through the host. An early upload undoes it."""
    data, cb = zeros(queue), cmdbuf.CommandBuffer(queue)
    first = np.zeros(N, i32) if first is None else first
    add_slowly(cb, data)
    cb.read_buffer(first, data)
    cb.write_buffer(data, first if second is None else second)
    cb.finalize()
    return cb, data, first


@pytest.mark.parametrize("options", [{"repeat": 1}, {"repeat": 3}, {"events": True}])
def test_within_one_buffer(queue, options):
    cb, data, host = round_trip(queue)
    cb.enqueue(**options)
    assert (host == options.get("repeat", 1)).all()  # the host has waited
    holds(queue, data, options.get("repeat", 1))


def test_from_one_execution_to_the_next(queue):
    data, host, cb = zeros(queue), np.zeros(2 * N, i32), cmdbuf.CommandBuffer(queue)
    cb.write_buffer(data, host[8:][:N])
    add_slowly(cb, data)
    cb.read_buffer(host[8:][:N], data)
    cb.finalize()
    cb.enqueue(repeat=2), cb.enqueue()
    assert (host[8:][:N] == 3).all()


def test_through_svm_copies(queue, svm):
    data, host, cb = (
        make_svm(queue, np.zeros(N, i32)),
        np.zeros(N, i32),
        cmdbuf.CommandBuffer(queue),
    )
    add_slowly(cb, data)
    cb.svm_memcpy(host, data)
    cb.svm_memcpy(data, host)
    cb.finalize()
    cb.enqueue(repeat=2)
    assert (host == 2).all() and (svm_values(queue, data) == 2).all()


def test_between_the_buffers_of_a_chain(queue):
    data, host = zeros(queue), np.zeros(N, i32)
    chain = cmdbuf.CommandChain(queue, max_commands=1)
    add_slowly(chain, data)
    chain.read_buffer(host, data)
    chain.write_buffer(data, host)
    chain.finalize()
    chain.enqueue(repeat=2)
    assert (host == 2).all()
    holds(queue, data, 2)


def test_arrays_that_only_touch_need_no_wait(queue):
    host = np.arange(2 * N, dtype=i32)
    cb, data, _ = round_trip(queue, host[:N], host[N:])
    cb.enqueue()
    assert not cb._executable.player.downloads_block
    holds(queue, data, np.arange(N, 2 * N))


@pytest.mark.parametrize("is_listed", [True, False])
def test_a_user_event_does_not_block_the_host(queue, is_listed):
    cb, data, host = round_trip(queue)
    gate = cl.UserEvent(queue.context)
    if not is_listed:
        cl.enqueue_marker(queue, [gate])
    try:
        submission = cb.enqueue(wait_for=[gate] * is_listed, repeat=2)
        assert not host.any()
        with refused(-59, "Set the event first"):
            cb.enqueue(events=True)
    finally:
        gate.set_status(0)
    submission.wait()
    holds(queue, data, 2)


def test_after_a_swap_of_the_two_arrays(queue, svm):
    data, cb = make_svm(queue, np.zeros(N, i32)), cmdbuf.CommandBuffer(queue, mutable=True)
    a, b = (cl.SVM(np.zeros(N, i32)) for _ in range(2))
    cb.svm_memcpy(data, a)
    add_slowly(cb, data)
    cb.svm_memcpy(b, data)
    cb.finalize()
    gate = cl.UserEvent(queue.context)
    cb.enqueue(wait_for=[gate])
    cb.rebind([a, b], [b, a])
    second = cb.enqueue()
    has_waited = cb._executable.player.downloads_block
    gate.set_status(0)
    second.wait()
    assert has_waited and (a.mem == 2).all()


def test_a_user_event_on_a_second_queue_that_is_out_of_order(queue):
    other, data, host = make_queue(queue.context, in_order=False), zeros(queue), np.ones(N, i32)
    cb = cmdbuf.CommandBuffer([queue, other])
    cb.write_buffer(data, host, queue=queue, wait_for=[cb.read_buffer(host, data, queue=other)])
    cb.finalize()
    cl.enqueue_barrier(other, [gate := cl.UserEvent(queue.context)])
    submission = cb.enqueue()
    gate.set_status(0)
    submission.wait()
    assert not host.any()


def test_events_are_given_once_the_user_event_is_set(queue):
    cb, data, _ = round_trip(queue)
    cb.enqueue(wait_for=[gate := cl.UserEvent(queue.context)], repeat=20)
    gate.set_status(0)
    cb.enqueue(events=True).wait()
    holds(queue, data, 21)
