"""What a buffer and its submissions keep alive, and when they let go."""

import gc
import weakref

import numpy as np
import pyopencl as cl
import pyopencl.tools
import pytest
from support import (
    N,
    counter,
    download,
    holds,
    i32,
    make_svm,
    python,
    refused,
    run,
    script,
    svm_values,
    zeros,
)

from cmdbuf import CommandBuffer


@pytest.fixture(autouse=True)
def without_collector():
    gc.disable()
    yield
    gc.enable()


@pytest.fixture
def pool(queue):
    return cl.tools.MemoryPool(cl.tools.ImmediateAllocator(queue))


def through(queue, temporary, out):
    cb = CommandBuffer(queue)
    cb.fill_buffer(temporary, i32(7))
    cb.copy_buffer(out, temporary)
    cb.finalize()
    return cb


@pytest.mark.parametrize("released", [False, True], ids=["dropped", "released"])
@pytest.mark.parametrize("pooled", [False, True], ids=["plain", "pooled"])
def test_operands_stay_the_buffers_own(queue, pool, pooled, released):
    allocate = pool if pooled else cl.tools.ImmediateAllocator(queue)
    temporary, out = allocate(4 * N), zeros(queue)
    cb = through(queue, temporary, out)
    if released:
        temporary.release()
    del temporary
    later = allocate(4 * N)
    cl.enqueue_fill_buffer(queue, later, i32(1), 0, 4 * N)
    run(cb)
    holds(queue, out, 7)
    assert (download(queue, later)[:N] == 1).all()


def test_release_gives_memory_back_at_once(queue, pool):
    temporary = pool(4 * N)
    with through(queue, temporary, zeros(queue)) as cb:
        temporary.release()
        run(cb)
        assert pool.active_blocks == 1
    assert pool.active_blocks == 0
    assert "release" not in vars(temporary)


def test_a_submission_in_flight_outlives_its_buffer(queue, pool, gate):
    out = zeros(queue)
    cb = through(queue, pool(4 * N), out)
    done = cb.enqueue(wait_for=[gate])
    cb.release()
    assert pool.active_blocks == 1
    gate.set_status(0)
    done.wait()
    assert pool.active_blocks == 0
    holds(queue, out, 7)


def test_an_update_frees_the_old_operand_once_no_submission_has_it(queue, kernels, pool, gate):
    cb = CommandBuffer(queue, mutable=True)
    point = cb.nd_range_kernel(kernels.add, (N,), None, pool(4 * N), i32(1))
    cb.finalize()
    cb.update(point, args={0: pool(4 * N)})
    assert pool.active_blocks == 1
    done = cb.enqueue(wait_for=[gate])
    cb.update(point, args={0: zeros(queue)})
    assert pool.active_blocks == 1
    gate.set_status(0)
    done.wait()
    assert pool.active_blocks == 0


def test_released_objects_are_refused(queue, kernels, pool):
    cb, recorded = CommandBuffer(queue), zeros(queue)
    cb.fill_buffer(recorded, i32(0))
    part = zeros(queue).get_sub_region(0, 4)
    for memory in zeros(queue), pool(4 * N), part, recorded:
        memory.release()
        with refused(-38, "released"):
            cb.fill_buffer(memory, i32(0))
        with refused(-38, "released"):
            cb.nd_range_kernel(kernels.add, (1,), None, memory, i32(0))


@pytest.mark.parametrize("pooled", [False, True], ids=["plain", "pooled"])
@pytest.mark.parametrize("how", ["release", "enqueue_release"])
def test_svm_survives_release(queue, svm, pooled, how):
    allocate = cl.tools.SVMAllocator(queue.context)  # PoCL 3.0 crashes in clEnqueueSVMFree
    allocate = cl.tools.SVMPool(allocate) if pooled else allocate
    temporary, out = allocate(4 * N), make_svm(queue, np.zeros(N, i32))
    cb = CommandBuffer(queue)
    cb.svm_memfill(temporary, i32(7))
    cb.svm_memcpy(out, temporary)
    temporary.release() if how == "release" else temporary.enqueue_release(queue)
    later = allocate(4 * N)
    cl.enqueue_svm_memfill(queue, later, i32(1))
    run(cb)
    assert (svm_values(queue, out) == 7).all()
    assert (svm_values(queue, later) == 1).all()
    cb.release()
    with refused(-38, "released"):
        CommandBuffer(queue).svm_memfill(temporary, i32(0))


def test_a_sub_buffer_keeps_its_parents_host_memory(queue):
    array, out = np.full(N, 5, i32), zeros(queue)
    alive, parent = (
        weakref.ref(array),
        cl.Buffer(queue.context, cl.mem_flags.USE_HOST_PTR, 0, array),
    )
    cb = CommandBuffer(queue)
    cb.copy_buffer(out, parent.get_sub_region(0, 4 * N))
    del array, parent
    assert alive() is not None
    run(cb)
    holds(queue, out, 5)


def test_sub_buffers_whose_parent_is_gone(queue):
    step = queue.device.mem_base_addr_align // 8
    array = np.arange(step // 2, dtype=i32)
    parent = cl.Buffer(queue.context, cl.mem_flags.COPY_HOST_PTR, 0, array)
    both, high = parent.get_sub_region(0, 2 * step), parent.get_sub_region(step, step)
    del parent
    cb = CommandBuffer(queue)
    with refused(-8):
        cb.copy_buffer(both, high, dst_offset=4)
    cb.copy_buffer(both, high)
    run(cb)
    holds(queue, both, np.tile(np.arange(step // 4, step // 2), 2))


def test_parts_find_their_wholes_without_a_search_of_the_heap_each(queue, monkeypatch):
    arrays, out = [np.full(N, number, i32) for number in range(40)], zeros(queue, 40)
    looked_at, get_objects = [], gc.get_objects

    def counted(*generation):
        looked_at.append(len(objects := get_objects(*generation)))
        return objects

    cb, alive = CommandBuffer(queue), [weakref.ref(each) for each in arrays]
    gc.collect()
    monkeypatch.setattr(gc, "get_objects", counted)
    while arrays:
        parent = cl.Buffer(queue.context, cl.mem_flags.USE_HOST_PTR, 0, arrays.pop())
        cb.copy_buffer(out, parent.get_sub_region(0, 4), dst_offset=4 * len(arrays))
    del parent
    assert sum(looked_at) < 5 * len(get_objects())
    assert all(each() is not None for each in alive)
    run(cb)
    holds(queue, out, np.arange(40))


def test_a_slice_of_svm_keeps_its_allocation(queue, svm):
    allocations = [make_svm(queue, np.full(N, number, i32)) for number in range(8)]
    out, cb = make_svm(queue, np.zeros(8, i32)), CommandBuffer(queue)
    for number, each in enumerate(allocations):
        cb.svm_memcpy(out, cl.SVM(each.buf[4 * N - 4 :]), dst_offset=4 * number)
        each.release()
    later = [make_svm(queue, np.full(N, -1, i32)) for _ in allocations]
    run(cb)
    assert list(svm_values(queue, out)) == list(range(len(later)))


UNSEEN = """
import pyopencl.tools
pool = cl.tools.MemoryPool(cl.tools.ImmediateAllocator(queue))
blend, out = kernels.blend, zeros(queue)

def filled(allocate, value):
    cl.enqueue_fill_buffer(queue, memory := allocate(4 * N), i32(value), 0, 4 * N).wait()
    return memory

def record(cb, memory):
    blend.set_args(out, memory)
    cb.nd_range_kernel(blend, (N,), None)
"""


@pytest.fixture
def clones(device):
    if device.platform.name not in ("Intel(R) OpenCL", "NVIDIA CUDA", "rusticl"):
        pytest.skip("the device cannot clone kernels")


def test_arguments_that_only_a_clone_knows_stay_alive(clones):
    body = """
for allocate in pool, cl.tools.ImmediateAllocator(queue):
    cl.enqueue_fill_buffer(queue, out, i32(0), 0, 4 * N)
    cb, outer = cmdbuf.CommandBuffer(queue), cmdbuf.CommandBuffer(queue)
    record(cb, filled(allocate, 1))
    record(cb, released := filled(allocate, 2))
    released.release()
    cb.finalize()
    outer.command_buffer(cb)
    cb.release()
    later = [filled(allocate, 100) for _ in range(8)]
    run(outer)
    holds(queue, out, 1 * 5 + 2)
    del later
    outer.release()
    assert pool.active_blocks == 0
"""
    python("-c", script(UNSEEN + body))  # where no other test has called track_arguments()


def test_a_clone_does_not_inherit_what_earlier_ones_held(clones):
    body = """
for number in range(20):
    cb = cmdbuf.CommandBuffer(queue)
    record(cb, filled(pool, number))
    run(previous := cb)
    assert pool.active_blocks == 1
"""
    python("-c", script(UNSEEN + body))


def test_a_host_array_is_held(queue):
    array, data = np.full(N, 5, i32), zeros(queue)
    alive = weakref.ref(array)
    with CommandBuffer(queue) as cb:
        cb.write_buffer(data, array)
        del array
        run(cb)
        assert alive() is not None
    assert alive() is None
    holds(queue, data, 5)


def test_buffers_and_submissions_are_freed_without_the_collector(queue, kernels):
    cb, data = counter(queue, kernels)
    submissions = [weakref.ref(cb.enqueue()) for _ in range(50)]
    queue.finish()
    cb.enqueue().wait()
    assert not any(each() for each in submissions)
    alive = weakref.ref(cb)
    del cb
    assert alive() is None
    assert "release" not in vars(data)
