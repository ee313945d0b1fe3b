import inspect
import threading

import numpy as np
import pytest
from support import Kernels, N, holds, i32, refused, run, zeros

import cmdbuf
from cmdbuf import CapacityError, CommandBuffer, CommandChain, CommandPool, State


def test_overflow_is_latched_until_finalize(queue):
    data = zeros(queue)
    cb = CommandBuffer(queue, max_commands=2)
    points = [cb.fill_buffer(data, i32(1)), cb.barrier()]
    line = inspect.currentframe().f_lineno + 1
    points.append(cb.fill_buffer(data, i32(2), wait_for=points, label="third"))
    points.append(cb.barrier(points))
    assert list(map(int, points)) == [1, 2, 3, 4]
    assert (cb.capacity.used_commands, cb.can_record(0)) == (2, False)
    with refused(-30):
        cb.fill_buffer(data, i32(0), offset=1)
    message = rf"4 commands .* limit is 2\. .* command 3 'third' .*test_capacity.py:{line}\)"
    for _ in range(2):
        with refused(-5, message, CapacityError):
            cb.finalize()
    assert cb.state is State.FAILED
    with refused(-59):
        cb.enqueue()
    holds(queue, data, 0)


def test_bytes_follow_the_documented_rule(queue, kernels):
    assert (cmdbuf.command_bytes(), cmdbuf.command_bytes(kernels.add)) == (64, 128 + 2 * 32)
    cb = CommandBuffer(queue, max_bytes=300)
    cb.nd_range_kernel(kernels.add, (N,), None, zeros(queue), i32(1))
    assert (cb.capacity.used_bytes, cb.capacity.remaining_bytes) == (192, 108)
    assert [cb.can_record(), cb.can_record(2), cb.can_record(bytes=109)] == [True, False, False]
    cb.nd_range_kernel(kernels.add, (N,), None, zeros(queue), i32(1))
    cb.barrier()  # it would fit, but nothing is stored after an overflow
    assert cb.capacity.used_bytes == 192
    with refused(-5, "448 bytes .* limit is 300", CapacityError):
        cb.finalize()


def test_sync_points_never_wrap(queue):
    full, over = (CommandBuffer(queue, sync_point_bits=3) for _ in range(2))
    assert [int(full.barrier()) for _ in range(7)] == list(range(1, 8))
    assert full.capacity.remaining_sync_points == 0
    full.finalize()
    assert len({int(over.barrier()) for _ in range(20)} - {0}) == 20
    with refused(-5, "20 sync points .* limit is 7", cmdbuf.SyncPointOverflowError):
        over.finalize()
    assert CommandBuffer(queue).capacity.remaining_sync_points == 2**32 - 1


def test_a_refused_reservation_is_harmless(queue):
    cb = CommandBuffer(queue, max_commands=3)
    cb.barrier()
    with refused(-5, "4 commands", CapacityError):
        cb.reserve(commands=3)
    with cb.reserve(commands=2):
        with cb.reserve(commands=1):
            cb.barrier()
        assert cb.capacity.remaining_commands == 1
    cb.barrier()
    run(cb)


def test_another_thread_cannot_take_reserved_room(queue):
    cb, seen = CommandBuffer(queue, max_commands=5), []

    def look():
        thread = threading.Thread(target=lambda: seen.append(cb.capacity.remaining_commands))
        thread.start()
        thread.join()

    with cb.reserve(commands=4):
        look()
        cb.barrier()
        look()
    look()
    assert seen == [1, 1, 4]


def test_another_buffer_cannot_take_reserved_room(queue):
    pool = CommandPool(max_bytes=3 * 64)
    careful, greedy = CommandBuffer(queue, pool=pool), CommandBuffer(queue, pool=pool)
    with careful.reserve(commands=2):
        greedy.barrier()
        greedy.barrier()
        careful.barrier()
        careful.barrier()
    careful.finalize()
    with refused(-5, "pool", CapacityError):
        greedy.finalize()


def test_a_pool_counts_buffers_and_gets_its_room_back(queue):
    pool = CommandPool(max_buffers=2)
    released, dropped = CommandBuffer(queue, pool=pool), CommandBuffer(queue, pool=pool)
    released.barrier()
    dropped.barrier()
    released.reserve(bytes=10)
    with refused(-5, "allows 2", CapacityError):
        CommandBuffer(queue, pool=pool)
    use = pool.consumption
    assert (use.used_buffers, use.used_bytes, use.reserved_bytes) == (2, 128, 10)
    released.release()
    del dropped
    use = pool.consumption
    assert (use.used_buffers, use.used_bytes, use.reserved_bytes) == (0, 0, 0)


def test_the_guaranteed_minimum_is_recorded_in_full(queue, kernels):
    limits = cmdbuf.limits(queue.device)
    assert limits == cmdbuf.limits([queue, queue.device])
    assert limits.max_commands >= 2**20
    assert limits.guaranteed_commands * limits.max_command_bytes <= limits.max_bytes
    data, add, one = zeros(queue, 1), kernels.add, i32(1)
    cb = CommandBuffer(queue)
    assert cb.can_record(limits.guaranteed_commands, limits.max_bytes)
    for _ in range(limits.guaranteed_commands):
        cb.nd_range_kernel(add, (1,), None, data, one)
    cb.finalize()
    assert cb.capacity.used_commands == limits.guaranteed_commands
    if queue.device.platform.name != "Oclgrind":  # which takes minutes over so deep a queue
        run(cb)
        holds(queue, data, limits.guaranteed_commands)
    with refused(-33):
        cmdbuf.limits([])


def test_a_chain_cuts_a_recording_and_keeps_its_order(any_queue, kernels):
    data, stir, expected = zeros(any_queue), kernels.stir, np.zeros(N, np.uint32)
    with CommandChain(any_queue, max_commands=16, sync_point_bits=3) as chain:
        wait_for = None
        for value in range(50):
            point = chain.nd_range_kernel(stir, (N,), None, data, i32(value), wait_for=wait_for)
            wait_for = [point]
        chain.finalize()
        assert [each.capacity.used_commands for each in chain.buffers] == [7] * 7 + [1]
        buffer, last = chain.locate(point)
        assert (buffer, int(last)) == (chain.buffers[-1], 1)
        chain.enqueue(repeat=2)
        chain.enqueue().wait()
    for value in [*range(50)] * 3:
        expected = expected * 3 + value
    holds(any_queue, data, expected, np.uint32)


@pytest.mark.parametrize(
    "options",
    [
        lambda: {"max_commands": 1, "pool": CommandPool(max_buffers=2)},
        lambda: {"pool": CommandPool(max_bytes=300)},
        lambda: {"max_bytes": 100},
    ],
    ids=["out of buffers", "out of pool bytes", "a command fits nowhere"],
)
def test_a_chain_that_cannot_fit_runs_no_part(queue, options):
    data, add = zeros(queue), Kernels(queue.context).add
    chain = CommandChain(queue, **options())
    chain.fill_buffer(data, i32(1))
    for _ in range(3):
        chain.nd_range_kernel(add, (N,), None, data, i32(1))
    with refused(-5, kind=CapacityError):
        chain.finalize()
    with refused(-59):
        chain.enqueue()
    holds(queue, data, 0)
