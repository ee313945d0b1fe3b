"""Several queues and devices, and remap."""

import numpy as np
import pyopencl as cl
from support import Kernels, N, counter, holds, i32, make_queue, refused, run, zeros

from cmdbuf import CommandBuffer, Series, State


def relay(queues, kernels, data, **options):
    """Record commands that alternate between the queues, and turn 0 into 18."""
    cb, wait_for = CommandBuffer(queues, **options), None
    for value in range(4):
        where = {"queue": queues[value % len(queues)], "wait_for": wait_for}
        wait_for = [cb.nd_range_kernel(kernels.stir, (N,), None, data, np.uint32(value), **where)]
    return cb, wait_for[0]


def test_edges_cross_devices(device_pair):
    data = zeros(device_pair[0])
    cb, _ = relay(device_pair, Kernels(device_pair[0].context), data)
    cb.finalize()
    done = cb.enqueue()
    assert done.queue is None
    done.wait()
    holds(device_pair[0], data, 18)
    with refused(-33, "remap"):
        cb.enqueue(device_pair[::-1])
    run(cb.remap(device_pair[::-1]))
    holds(device_pair[1], data, 18 * 81 + 18)


def test_a_kernel_must_be_built_for_its_device(device_pair):
    first, second = device_pair
    source = "kernel void only_here(global int *a) { a[0] = 1; }"
    program = cl.Program(first.context, source).build(devices=[first.device])
    cb = CommandBuffer(first)
    cb.nd_range_kernel(program.only_here, (1,), None, zeros(first))
    with refused(-45):
        cb.remap(second)


def test_the_submission_is_one_command_to_every_in_order_queue(queue, kernels, gate):
    other, data = make_queue(queue.context), zeros(queue)
    cb = CommandBuffer([queue, other])
    cb.nd_range_kernel(kernels.stir, (N,), None, data, np.uint32(1), queue=queue)
    cb.finalize()
    cl.enqueue_fill_buffer(other, data, i32(2), 0, data.size, wait_for=[gate])
    cb.enqueue()
    kernels.stir(other, (N,), None, data, np.uint32(0))
    gate.set_status(0)
    holds(other, data, 21)


def test_remap_makes_an_independent_copy_that_knows_our_sync_points(queue, kernels):
    data = zeros(queue)
    original, last = relay([queue], kernels, data, mutable=True)
    original.finalize()
    copy = original.remap(make_queue(queue.context))
    assert (copy.state, copy.flags) == (State.EXECUTABLE, original.flags)
    copy.update(last, args={1: np.uint32(4)})
    run(original)
    original.release()
    run(copy)
    holds(queue, data, 18 * 81 + 19)


def test_remap_keeps_the_edges_of_an_in_order_queue(queue, unordered_queue, kernels):
    data, expected = zeros(queue), np.zeros(N, np.uint32)
    cb, stir = CommandBuffer(queue), kernels.stir
    for value in range(100):
        cb.nd_range_kernel(stir, (N,), None, data, np.uint32(value))
        expected = expected * 3 + value
    run(cb.remap(unordered_queue))
    holds(queue, data, expected, np.uint32)


def test_a_copy_that_is_still_recording_goes_its_own_way(queue):
    original = CommandBuffer(queue)
    shared = original.barrier()
    copy = original.remap(queue)
    later = original.barrier()
    assert int(copy.barrier([shared])) == 2
    with refused(-1139):
        copy.barrier([later])


def test_a_copy_carries_on_a_series(queue, kernels):
    data, cb = zeros(queue), CommandBuffer(queue)
    cb.nd_range_kernel(kernels.add, (N,), None, data, Series(np.array([1, 10], i32)))
    run(cb)
    run(cb.remap(queue))
    holds(queue, data, 11)


def test_automatic_remap_takes_any_number_of_queues(queue, kernels):
    queues = [make_queue(queue.context) for _ in range(3)]
    for count in 1, 3:
        data = zeros(queue)
        cb, _ = relay(queues[:2], kernels, data)
        run(cb.remap(queues[:count], automatic=True))
        holds(queue, data, 18)


def test_bad_remaps(queue, foreign_queue, kernels):
    cb, _ = counter(queue, kernels)
    for queues, code in ([], -30), ([queue, queue], -30), ([None], -36), (foreign_queue, -34):
        with refused(code):
            cb.remap(queues)
