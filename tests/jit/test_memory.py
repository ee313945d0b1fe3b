"""The memory that jit keeps for reuse is bounded, and goes when its users go."""

import gc
import sys
import weakref

import numpy as np
import pyopencl as cl
import pyopencl.array as cla
import pytest
from pyopencl import tools
from support import finish

import cmdbuf
from cmdbuf.jit.runtime import allocation, memory
from cmdbuf.jit.runtime.ordering import order_of
from cmdbuf.opencl.queues import queue_of

f32 = np.float32
LARGE = memory.SMALL_BYTES // 4 + 1024  # floats


@pytest.fixture(autouse=True)
def no_collector(device):
    """Memory has to go with its last reference, and not when the collector next runs."""
    if device.platform.name == "Oclgrind":
        pytest.skip("the device is too slow")
    gc.disable()
    yield
    gc.enable()


def kept_for_reuse(*counts):
    """Return the bytes in scratch blocks and free lists, for arrays of so many floats."""
    blocks = (each for pool in memory._pools.values() for each in pool._blocks.values())
    freed = (each for share in allocation._free_lists.values() for each in share.blocks() or ())
    sizes = [each.size for each in (*blocks, *freed)]
    return sum(size for size in sizes if size // 4 in counts)


def logistic(x):
    return (x * f32(3)) * (f32(1) - x)


def with_a_read(x):
    """Keep a temporary alive across a graph break, so that a free list serves it."""
    rest = f32(1) - x
    x[:1].get()
    return (x * f32(3)) * rest


def start(queue, count, **options):
    return cla.to_device(queue, np.full(count, 0.25, f32), **options)


def advanced(step, x, calls=4):
    """Call a logistic map, and compare it with numpy's."""
    wanted = x.get()
    for _ in range(calls):
        x, wanted = step(x), logistic(wanted)
    np.testing.assert_array_equal(x.get(), wanted)
    return x


@pytest.mark.parametrize("function", [logistic, with_a_read])
@pytest.mark.parametrize("dropped", ["the function", "the arrays"])
def test_it_goes_with_either_of_its_users(queue, function, dropped):
    count = LARGE + 1
    step = cmdbuf.jit(function, strict=True)
    x = advanced(step, start(queue, count))
    assert step.stats.replays == 3 and kept_for_reuse(count)
    if dropped == "the function":
        del step
    else:
        del x
    finish(queue)
    assert kept_for_reuse(count) == 0


def test_a_trace_serves_again_once_its_memory_has_gone(queue):
    step, count = cmdbuf.jit(logistic, strict=True), LARGE + 2
    for _ in range(3):
        advanced(step, start(queue, count))
        assert kept_for_reuse(count) == 0
    assert (step.stats.traces, step.stats.replays) == (1, 11)


@pytest.mark.parametrize("optimize", [False, True])
def test_a_jitted_method_keeps_nothing_of_models_that_are_gone(queue, optimize):
    class Model:
        def __init__(self, count):
            self.x = start(queue, count)

        @cmdbuf.jit(optimize=optimize, strict=True)
        def step(self):
            self.x = logistic(self.x)

    for count in LARGE + 3, LARGE + 4:
        model, wanted = Model(count), f32(0.25)
        for _ in range(4):
            model.step()
            wanted = logistic(wanted)
        assert (model.x.get() == wanted).all() and kept_for_reuse(count)
        references = weakref.ref(model), weakref.ref(model.x)
        del model
        assert [each() for each in references] == [None, None] and kept_for_reuse(count) == 0
    assert Model.step.stats.replays == 6


@pytest.mark.parametrize("loop", ["scan", "while_loop"])
def test_a_loop_keeps_nothing_once_its_state_is_gone(queue, loop):
    count, wanted = LARGE + 5, f32(0.25)
    for _ in range(20):
        wanted = logistic(wanted)
    if loop == "scan":
        body = cmdbuf.jit(lambda x, _: (logistic(x), None), strict=True)
        x, _ = cmdbuf.scan(body, start(queue, count), length=20)
    else:
        body = cmdbuf.jit(logistic, strict=True)
        x = cmdbuf.while_loop(lambda _: True, body, start(queue, count), 20)
    assert (x.get() == wanted).all() and body.stats.replays >= 15 and kept_for_reuse(count)
    del x
    assert kept_for_reuse(count) == 0


def test_an_array_that_a_closure_has_is_not_kept_by_the_trace(queue):
    def scaling(by):
        return lambda x: x * by

    step, x = cmdbuf.jit(lambda apply, x: apply(x), strict=True), start(queue, 8)
    apply = scaling(factors := start(queue, 8))
    assert [step(apply, x).get()[0] for _ in range(3)] == [1 / 16] * 3 and step.stats.replays == 2
    reference = weakref.ref(factors)
    del apply, factors
    assert reference() is None


@pytest.mark.parametrize("blocks", [5, 1])
def test_the_bound_holds_however_many_sizes_are_in_use(queue, monkeypatch, blocks):
    """Each step needs two blocks. With room for one, they are allocated at each call."""
    counts, bound = range(LARGE + 10, LARGE + 14), blocks * 4 * (LARGE + 14)
    monkeypatch.setattr(memory, "_SHARE_OF_DEVICE", queue.device.global_mem_size // bound)
    step, arrays = cmdbuf.jit(logistic, strict=True), [start(queue, count) for count in counts]
    for _ in range(2):
        for at, x in enumerate(arrays):
            arrays[at] = advanced(step, x, calls=2)
            assert (blocks > 1) <= bool(kept_for_reuse(*counts)) and kept_for_reuse(
                *counts
            ) <= bound
    assert step.stats.replays == 12


def test_one_free_list_cannot_outgrow_the_bound(queue, monkeypatch):
    count = LARGE + 20
    monkeypatch.setattr(memory, "_SHARE_OF_DEVICE", queue.device.global_mem_size // (10 * count))
    step, x = cmdbuf.jit(lambda x: x * f32(2), strict=True), start(queue, count)
    for _ in range(3):
        assert all((each.get() == 0.5).all() for each in [step(x) for _ in range(5)])
    assert kept_for_reuse(count) == 2 * x.nbytes


def test_small_results_are_not_kept_in_any_number(queue):
    count = LARGE // 4
    step, x = cmdbuf.jit(lambda x: x * f32(2), strict=True), start(queue, count)
    for _ in range(3):
        assert len([step(x) for _ in range(10)]) == 10
    assert kept_for_reuse(count) > memory.SMALL_BYTES
    del x
    assert kept_for_reuse(count) == 0


def test_a_history_of_results_is_freed_when_it_is_dropped(queue):
    count = LARGE + 21
    step, history = cmdbuf.jit(lambda x: x * f32(2), strict=True), [start(queue, count)]
    for _ in range(10):
        history.append(step(history[-1]))
    assert [each.get()[0] for each in history] == [2**n / 4 for n in range(11)]
    del history[1:]
    assert kept_for_reuse(count) == history[0].nbytes


def test_a_pool_goes_when_the_program_drops_it(queue):
    pool, step = (
        tools.MemoryPool(tools.ImmediateAllocator(queue)),
        cmdbuf.jit(logistic, strict=True),
    )
    before = sys.getrefcount(pool)
    advanced(step, start(queue, 64, allocator=pool))
    finish(queue)
    assert (step.stats.replays, pool.active_blocks, sys.getrefcount(pool)) == (3, 0, before)


def test_a_subclass_of_a_pool_sees_every_allocation(queue):
    class Audited(tools.MemoryPool):
        def __call__(self, size):
            requests.append(size)
            return super().__call__(size)

    logs = []
    for step in logistic, cmdbuf.jit(logistic, strict=True):
        logs.append(requests := [])
        advanced(step, start(queue, 64, allocator=Audited(tools.ImmediateAllocator(queue))))
    assert logs[0] == logs[1] and step.stats.replays == 3


def test_no_event_of_a_fill_is_kept(queue):
    """On Intel's driver, such an event would keep the buffer that was filled."""

    @cmdbuf.jit(strict=True)
    def step(x):
        x += f32(1)
        return cla.zeros_like(x)

    for _ in range(4):
        x = cla.zeros(queue, 64, f32)
        finish(queue)
        assert not step(x).get().any() and (x.get() == 1).all()
    order = order_of(queue_of(queue))
    kinds = {each.command_type for each in (*order.recent.values(), *order.ended.values())}
    assert step.stats.replays == 3 and cl.command_type.FILL_BUFFER not in kinds
