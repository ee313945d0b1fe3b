"""Mutable dispatch, rebind and Series."""

import numpy as np
import pyopencl as cl
import pyopencl.array as cl_array
import pytest
from support import N, holds, i32, make_image, make_svm, refused, run, svm_values, upload, zeros

from cmdbuf import UNSET, CommandBuffer, Field, Series, State


@pytest.fixture
def cb(queue):
    return CommandBuffer(queue, mutable=True)


def test_updates_accumulate_and_the_last_wins(cb, queue, kernels):
    first, second = zeros(queue), zeros(queue)
    point = cb.nd_range_kernel(kernels.add, (N,), None, first, i32(1))
    run(cb)
    cb.update(point, args={1: i32(5)})
    cb.update(point, args={1: i32(10)})
    run(cb)
    cb.update(point, args={0: second})
    run(cb, repeat=2)
    holds(queue, first, 11)
    holds(queue, second, 20)


def test_sizes_are_updated_and_queried(cb, queue, kernels):
    out, shape = zeros(queue, 3), kernels.shape
    point = cb.nd_range_kernel(shape, (8,), None, out, label="probe")
    cb.finalize()
    assert (cb.command(point).local_size, cb.command(point).global_offset) == (None, None)
    cb.update(point, global_size=(12,), local_size=(3,))
    cb.update(point, global_offset=(5,))
    run(cb)
    holds(queue, out, [12, 3, 5])
    info = cb.command(point)
    assert (info.global_size, info.local_size, info.global_offset) == ((12,), (3,), (5,))
    assert (info.kernel, info.args, info.queue, info.updatable) == (shape, (out,), queue, Field.ALL)
    assert cb.find("shape") == cb.find(label="probe") == cb.find(line=info.source) == [point]
    assert cb.find("add") == cb.find(line=1) == []


def test_null_local_declared_and_empty(cb, queue, kernels):
    out, data, add = zeros(queue, 1), upload(queue, np.arange(4, dtype=i32)), kernels.add
    add.set_scalar_arg_dtypes([None, i32])
    null = cb.nd_range_kernel(kernels.is_null, (1,), None, out, data)
    tile = cb.nd_range_kernel(kernels.reverse, (4,), (1,), data, cl.LocalMemory(4))
    empty = cb.nd_range_kernel(add, (0,), None, data, 1)
    cb.finalize()
    cb.update(
        {
            null: {"args": {1: None}},
            tile: {"args": {1: cl.LocalMemory(16)}, "local_size": (4,)},
            empty: {"args": {1: 10}, "global_size": (2,)},
        }
    )
    run(cb)
    holds(queue, out, 2)
    holds(queue, data, [13, 12, 1, 0])


def test_a_refused_update_changes_nothing(cb, queue, foreign_queue, kernels):
    data, add = zeros(queue), kernels.add
    good = cb.nd_range_kernel(add, (N,), None, data, i32(1))
    free = cb.nd_range_kernel(add, (N,), (4,), data, i32(1))
    masked = cb.nd_range_kernel(add, (N,), None, data, i32(1), updatable=Field.GLOBAL_OFFSET)
    promised = cb.nd_range_kernel(add, (N,), (4,), data, i32(1), no_additional_work_groups=True)
    barrier = cb.barrier()
    cb.finalize()
    for code, point, change in [
        (-1141, barrier, {"global_size": (1,)}),
        (-1141, CommandBuffer(queue).barrier(), {"global_size": (1,)}),
        (-1141, 2, {"global_size": (1,)}),
        (-30, free, {"size": (1,)}),
        (-30, free, {"args": [data]}),
        (-49, free, {"args": {2: i32(0)}}),
        (-49, free, {"args": {-1: i32(0)}}),
        (-50, free, {"args": {1: UNSET}}),
        (-51, free, {"args": {1: np.int64(0)}}),
        (-38, free, {"args": {0: np.int64(0)}}),
        (-34, free, {"args": {0: zeros(foreign_queue)}}),
        (-59, free, {"global_size": (8, 8), "local_size": (4, 1)}),
        (-54, free, {"global_size": (6,)}),
        (-59, masked, {"args": {1: i32(0)}}),
        (-59, masked, {"global_size": (1,)}),
        (-59, promised, {"local_size": (2,)}),
    ]:
        with refused(code):
            cb.update({good: {"args": {1: i32(100)}}, point: change})
    with refused(-30):
        cb.update([], args={1: i32(0)})
    cb.update(promised, local_size=(8,))
    run(cb)
    holds(queue, data, 4)


def test_permission_is_checked(cb, queue, kernels):
    arguments = (kernels.add, (N,), None, zeros(queue), i32(1))
    for options in {"updatable": 32}, {"no_additional_work_groups": True}:
        with refused(-30):
            cb.nd_range_kernel(*arguments, **options)
    with refused(-52):
        cb.nd_range_kernel(*arguments[:-1], UNSET, updatable=Field.GLOBAL_SIZE)
    fixed = CommandBuffer(queue)
    point = fixed.nd_range_kernel(*arguments)
    fixed.finalize()
    with refused(-59, "mutable=True"):
        fixed.update(point, global_size=(1,))
    with refused(-59, "mutable=True"):
        fixed.rebind(arguments[3], zeros(queue))


def test_deferred_arguments(cb, queue, kernels):
    data = zeros(queue)
    some = cb.nd_range_kernel(kernels.add, (N,), None, data, UNSET)
    all_of_them = cb.nd_range_kernel(kernels.add, (N,), None)
    cb.finalize()
    cb.update([some, all_of_them], args={1: i32(2)})
    assert cb.state is State.FINALIZED
    with refused(-59, "yet to set"):
        cb.enqueue()
    cb.update(all_of_them, args={0: data})
    assert cb.state is State.EXECUTABLE
    run(cb)
    holds(queue, data, 4)


def test_submissions_in_flight_keep_their_values(cb, queue, kernels, gate):
    data = zeros(queue)
    point = cb.nd_range_kernel(kernels.stir, (N,), None, data, np.uint32(1))
    cb.finalize()
    cb.enqueue(wait_for=[gate])
    cb.update(point, args={1: np.uint32(2)})
    cb.enqueue()
    cb.update(point, args={1: np.uint32(100)})
    gate.set_status(0)
    holds(queue, data, 5)


def test_rebind_swaps_throughout(cb, queue, kernels):
    a, b, c = (cl_array.zeros(queue, N, i32) for _ in range(3))
    cb.fill_buffer(a, i32(2), size=8)
    cb.nd_range_kernel(kernels.add, (N,), None, a.data, i32(1))
    cb.copy_buffer(b, a)
    cb.finalize()
    cb.rebind(a, c)
    run(cb)
    cb.rebind([b, c], [c, b])
    run(cb)
    assert not a.get().any()
    assert list(b.get()[:3]) == list(c.get()[:3]) == [3, 3, 2]


def test_rebind_is_checked_again(cb, queue, foreign_queue, kernels):
    a, b, parent = zeros(queue), zeros(queue), zeros(queue)
    cb.nd_range_kernel(kernels.add, (N,), None, a, i32(1))
    cb.copy_buffer(b, a)
    cb.fill_buffer(parent.get_sub_region(0, 4), i32(0))
    cb.finalize()
    for code, old, new in [
        (-8, a, b),
        (-30, a, zeros(queue, N - 1)),
        (-30, cl_array.Array(queue, 4, i32, data=a), cl_array.zeros(queue, 4, i32)),
        (-34, a, zeros(foreign_queue)),
        (-38, a, None),
        (-38, zeros(queue), b),
        (-59, parent, zeros(queue)),
        (-30, [a, b], [b]),
    ]:
        with refused(code):
            cb.rebind(old, new)
    run(cb)
    holds(queue, b, 1)


def test_rebind_refuses_an_array_that_would_be_misread(cb, queue):
    values = np.arange(12, dtype=i32).reshape(3, 4)
    old, out = cl_array.to_device(queue, -values), cl_array.zeros(queue, (3, 4), i32)
    cb.copy_buffer(out, old)
    cb.finalize()
    for reason, new in [
        ("holds int64", values.astype(np.int64)),
        ("holds float32", values.astype(np.float32)),
        ("strides", np.asfortranarray(values)),
        ("strides", np.asfortranarray(values.reshape(1, 3, 4))),
        ("strides", values.reshape(4, 3)),
        ("strides", np.tile(values, 2)),
    ]:
        with refused(-30, reason):
            cb.rebind(old, cl_array.to_device(queue, new))
    with refused(-30, "past its end"):
        cb.rebind(old, cl_array.to_device(queue, values.ravel())[:4])
    with refused(-30, "twice"):
        cb.rebind([old, old], [old.copy(), old.copy()])
    for new in values[None], values.ravel(), values, np.vstack([values, values]):
        cb.rebind(old, old := cl_array.to_device(queue, new))
        out.fill(0)
        run(cb)
        assert (out.get() == values).all()


def test_rebind_refuses_an_image_that_would_be_misread(cb, queue, images):
    old, out = make_image(queue, np.ones((2, 2, 4))), zeros(queue, 16)
    cb.copy_image_to_buffer(out, old, (0, 0), (2, 2))
    cb.finalize()
    floats = cl.ImageFormat(cl.channel_order.RGBA, cl.channel_type.FLOAT)
    with refused(-9, "read as float"):
        cb.rebind(old, cl.create_image(queue.context, cl.mem_flags.READ_WRITE, floats, (2, 2)))
    cb.rebind(old, make_image(queue, np.full((2, 2, 4), 7)))
    run(cb)
    holds(queue, out, 7)


def test_rebind_of_svm(cb, queue, kernels, svm):
    old, new = (make_svm(queue, np.zeros(N, i32)) for _ in range(2))
    cb.svm_memfill(old, i32(1))
    cb.nd_range_kernel(kernels.add, (N,), None, old, i32(1))
    cb.finalize()
    partial = CommandBuffer(queue, mutable=True)
    partial.svm_memfill(old, i32(1))
    partial.svm_memfill(cl.SVM(old.buf[8:]), i32(1))
    partial.finalize()
    with refused(-59, "left behind"):
        partial.rebind(old, new)
    cb.rebind(old, new)
    run(cb)
    assert [svm_values(queue, each).sum() for each in (old, new)] == [0, 2 * N]


def test_a_series_counts_executions_across_submissions(cb, queue, kernels):
    data, values = zeros(queue), np.array([1, 2, 3, 4], np.uint32)
    point = cb.nd_range_kernel(kernels.stir, (N,), None, data, Series(values))
    values[:] = 0
    run(cb)
    cb.update(point, global_size=(N,))
    run(cb, repeat=2)
    with refused(-59, "1 value"):
        cb.enqueue(repeat=2)
    run(cb)
    holds(queue, data, ((1 * 3 + 2) * 3 + 3) * 3 + 4)
    cb.update(point, args={1: Series(np.array([7], np.uint32))})
    run(cb)
    holds(queue, data, 58 * 3 + 7)


def test_scalars_keep_their_meaning_when_nested_or_big_endian(cb, queue, kernels):
    data, add, inner = zeros(queue), kernels.add, CommandBuffer(queue)
    cb.nd_range_kernel(add, (N,), None, data, Series(np.array([1], ">i4")))
    add.set_scalar_arg_dtypes([None, i32])
    inner.nd_range_kernel(add, (N,), None, data, 0)
    inner.finalize()
    point = cb.command_buffer(inner)
    cb.finalize()
    cb.update(point, args={1: np.int64(20)})
    run(cb)
    holds(queue, data, 21)


def test_a_series_is_checked_like_a_scalar(cb, queue, kernels):
    data, add = zeros(queue), kernels.add
    for values in [], [[1]], [None], [[1], [1, 2]]:
        with refused(-30):
            Series(values)
    with refused(-51):
        cb.nd_range_kernel(add, (N,), None, data, Series(np.arange(3, dtype=np.int64)))
    add.set_scalar_arg_dtypes([None, i32])
    cb.nd_range_kernel(add, (N,), None, data, Series(range(5)))
    run(cb, repeat=5)
    holds(queue, data, 10)
