"""The replay loop under strain: threads, signals, driver errors and exit."""

import ctypes
import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyopencl as cl
import pyopencl.tools
import pytest
from support import N, counter, holds, i32, make_queue, python, refused, run, script, zeros

from cmdbuf import CommandBuffer
from cmdbuf.buffer import executable_of
from cmdbuf.opencl import driver
from cmdbuf.opencl.queues import queue_of
from cmdbuf.replay import _loop
from cmdbuf.replay.player import QueueSet


@pytest.fixture
def threads(device):
    if device.platform.name == "Oclgrind":
        pytest.skip("the driver is not thread-safe")
    with ThreadPoolExecutor(4) as executor:
        yield lambda work: list(executor.map(work, range(4)))


@pytest.fixture
def spy():
    """Send the loop's launches through `spy.on_launch(has_event)`, which may refuse them."""
    pointer = ctypes.c_void_p
    signature = ctypes.CFUNCTYPE(ctypes.c_int, *[pointer] * 9)
    launch = signature(driver.address_of("clEnqueueNDRangeKernel"))

    @signature
    def watched(*arguments):
        return watched.on_launch(arguments[-1] is not None) or launch(*arguments)

    spied = {"clEnqueueNDRangeKernel": ctypes.cast(watched, pointer).value}
    _loop.bind(lambda name: spied.get(name) or driver.address_of(name))
    yield watched
    _loop.bind(driver.address_of)


def test_an_in_order_replay_makes_events_only_at_its_ends(queue, kernels, spy):
    cb, data = counter(queue, kernels, 100)
    events = []
    spy.on_launch = events.append
    run(cb, repeat=2)
    assert events == [True] + [False] * 198 + [True]
    holds(queue, data, 200)


def test_a_driver_error_names_the_command_and_leaks_nothing(any_queue, queue, kernels, spy):
    pool, data = cl.tools.MemoryPool(cl.tools.ImmediateAllocator(queue)), zeros(queue)
    cb = CommandBuffer(any_queue)
    cb.fill_buffer(pool(64), i32(0))
    for label in "abc":
        cb.barrier()
        cb.nd_range_kernel(kernels.add, (N,), None, data, i32(1), label=label)
    cb.finalize()
    codes = iter([0, -5, 0, 0, 0])
    spy.on_launch = lambda _: next(codes)
    with refused(-5, r"command 5 'b' \(add 64, recorded at .*test_replay.py"):
        cb.enqueue()
    cb.finish()
    run(cb)
    holds(queue, data, 4)
    cb.release()
    gc.collect()  # pytest's record of the exception is a cycle, which holds our frames
    assert pool.active_blocks == 0


@pytest.mark.parametrize("optimize", [False, True])
def test_direct_submissions_mix_with_full_ones_and_follow_updates(queue, kernels, optimize):
    cb, data = CommandBuffer(queue, mutable=True), zeros(queue)
    points = [cb.nd_range_kernel(kernels.add, (N,), None, data, i32(1)) for _ in range(2)]
    cb.finalize(optimize)
    runner, queue_set = executable_of(cb, "test").runner, QueueSet((queue_of(queue),))
    if optimize:
        assert runner.submit_direct(queue_set, b"", 0) is None  # the merge is not checked yet
    for _ in range(2):
        run(cb)
    runner.submit_direct(queue_set, b"", 0)[1].wait()
    holds(queue, data, 6)
    cb.update(points[1], args={1: i32(10)})
    if optimize:
        assert runner.submit_direct(queue_set, b"", 0) is None
    else:
        runner.submit_direct(queue_set, b"", 0)[1].wait()
    run(cb)
    holds(queue, data, 17 if optimize else 28)


def test_threads_record_into_one_buffer_while_the_kernel_is_in_use(queue, kernels, threads):
    recorded, eager, add = zeros(queue), zeros(queue), kernels.add
    cb = CommandBuffer(queue)

    def work(number):
        if number == 0:
            for _ in range(500):
                add(queue, (N,), None, eager, i32(1))
            return []
        return [int(cb.nd_range_kernel(add, (N,), None, recorded, i32(number))) for _ in range(500)]

    assert sorted(id for ids in threads(work) for id in ids) == list(range(1, 1501))
    run(cb)
    holds(queue, eager, 500)
    holds(queue, recorded, 3000)


def test_submissions_from_several_threads_do_not_interleave(queue, kernels, threads):
    scratch, add, total = zeros(queue), kernels.add, zeros(queue)

    def work(number):
        cb = CommandBuffer(queue)
        cb.fill_buffer(scratch, i32(number))
        for _ in range(10):
            cb.nd_range_kernel(add, (N,), None, scratch, i32(-number))
        cb.nd_range_kernel(add, (N,), None, scratch, i32(9 * number))
        cb.nd_range_kernel(kernels.blend, (N,), None, total, scratch)
        cb.finalize()
        for _ in range(50):
            cb.enqueue()
        cb.finish()

    threads(work)
    holds(queue, total, 0)


def test_a_soak_of_threads_recording_updating_enqueuing_and_releasing(queue, kernels, threads):
    shared, shared_data = counter(queue, kernels, 3, mutable=True)

    def work(seed):
        random, own, add = np.random.default_rng(seed), make_queue(queue.context), kernels.add
        data, total = zeros(own), 0
        for _ in range(60):
            with CommandBuffer(own, mutable=True) as cb:
                count, value = random.integers(1, 9, 2)
                points = [cb.nd_range_kernel(add, (N,), None, data, i32(1)) for _ in range(count)]
                cb.finalize()
                cb.enqueue()
                cb.update(points, args={1: i32(value)})
                cb.enqueue(repeat=2).add_done_callback(lambda _: None)
                total += count * (1 + 2 * value)
            shared.update(shared.find("add"), args={1: i32(1)})
            shared.enqueue(own)
        holds(own, data, total)

    threads(work)
    shared.finish()
    holds(queue, shared_data, 4 * 60 * 3)


def test_ctrl_c_stops_a_long_run_between_executions():
    body = """
        import os, signal, threading
        cb, data = counter(queue, kernels, 7)
        run(cb)
        threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
        try:
            cb.enqueue(repeat=10**15)
        except KeyboardInterrupt:
            cb.finish()
            print(download(queue, data)[0])
    """
    launches = int(python("-c", script(body)))
    assert launches > 7
    assert launches % 7 == 0


@pytest.mark.parametrize(
    "ending",
    [
        "cb.enqueue(repeat=200)",
        "cb.enqueue(repeat=200); cb.release(); del data",
        "cb.enqueue(wait_for=[cl.UserEvent(context)]); cb.enqueue()",
    ],
)
def test_exit_with_work_in_flight_is_clean(ending):
    body = f"cb, data = counter(queue, kernels, 10)\n{ending}\nprint('leaving')"
    assert python("-c", script(body)) == "leaving\n"


def test_callbacks_run_before_exit():
    body = (
        "counter(queue, kernels)[0].enqueue(repeat=500).add_done_callback(lambda _: print('end'))"
    )
    assert python("-c", script(body)) == "end\n"
