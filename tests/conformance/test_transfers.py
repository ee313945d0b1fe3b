"""Fills and copies of buffers, images and SVM; reads, writes and nesting."""

import numpy as np
import pyopencl as cl
import pyopencl.array as cl_array
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import (
    N,
    counter,
    holds,
    i32,
    make_image,
    make_svm,
    pixels_of,
    refused,
    run,
    svm_values,
    upload,
    zeros,
)  # fmt: skip

from cmdbuf import CapacityError, CommandBuffer, Series


def test_fill_and_copy(queue):
    source, dest, pattern = (
        upload(queue, np.arange(8, dtype=i32)),
        zeros(queue, 8),
        np.array([8, 9], i32),
    )
    cb = CommandBuffer(queue)
    cb.fill_buffer(dest, pattern, 8)
    pattern[:] = 0
    cb.copy_buffer(dest, source, 8, src_offset=4, dst_offset=16)
    cb.copy_buffer(dest, source, src_offset=28)
    cb.copy_buffer(dest, source, 0)
    cb.fill_buffer(dest, i32(1), size=0)
    run(cb)
    holds(queue, dest, [7, 0, 8, 9, 1, 2, 8, 9])


def test_bad_fills_and_copies(queue, foreign_queue):
    step = queue.device.mem_base_addr_align // 8
    parent, other = zeros(queue, step), zeros(queue, step)
    part, overlapping = parent.get_sub_region(step, step), parent.get_sub_region(0, 2 * step)
    cb = CommandBuffer(queue)
    for code, call, *arguments in [
        (-38, cb.fill_buffer, np.zeros(4), i32(0)),
        (-34, cb.fill_buffer, zeros(foreign_queue), i32(0)),
        (-30, cb.fill_buffer, parent, 0),
        (-30, cb.fill_buffer, parent, b"abc", 0, 3),
        (-30, cb.fill_buffer, parent, bytes(256)),
        (-30, cb.fill_buffer, parent, i32(0), 2, 4),
        (-30, cb.fill_buffer, parent, i32(0), 0, 6),
        (-30, cb.fill_buffer, parent, i32(0), -4),
        (-30, cb.fill_buffer, parent, i32(0), 8 * step),
        (-30, cb.fill_buffer, part, i32(0), 4, step),
        (-38, cb.copy_buffer, parent, None),
        (-34, cb.copy_buffer, parent, zeros(foreign_queue)),
        (-30, cb.copy_buffer, other, part, step + 1),
        (-30, cb.copy_buffer, part, other, step, 0, 1),
        (-8, cb.copy_buffer, parent, parent),
        (-8, cb.copy_buffer, parent, parent, 8, 0, 7),
        (-8, cb.copy_buffer, parent, part, 4, 0, step),
        (-8, cb.copy_buffer, overlapping, part, 4, 0, step + 3),
        (-30, cb.copy_buffer_rect, other, parent, (0,), (0,), (0, 1)),
        (-30, cb.copy_buffer_rect, other, parent, (0,), (0,), (8, 2), (4,)),
        (-30, cb.copy_buffer_rect, other, parent, (0,), (0,), (4, 2, 2), (4, 10)),
        (-30, cb.copy_buffer_rect, other, part, (0, 1), (0,), (step, 1)),
        (-30, cb.copy_buffer_rect, other, parent, (0, 0, 0, 0), (0,), (4,)),
        (-30, cb.copy_buffer_rect, parent, parent, (0,), (64,), (4, 2), (8,), (12,)),
        (-8, cb.copy_buffer_rect, parent, parent, (0,), (2, 1), (4, 2), (8,), (8,)),
    ]:
        with refused(code):
            call(*arguments)
    assert int(cb.copy_buffer(parent, part, 4, 0, step - 4)) == 1


def test_immutable_memory_cannot_be_written(queue):
    if "cl_ext_immutable_memory_objects" not in queue.device.extensions:
        pytest.skip("the device has no immutable memory objects")
    immutable = upload(queue, np.zeros(4, i32), 1 << 6)
    with refused(-59, "immutable"):
        CommandBuffer(queue).fill_buffer(immutable, i32(1))


def test_rectangles_against_numpy(queue):
    side = 6
    extents = st.tuples(*[st.integers(1, 3)] * 3)
    origins = st.tuples(*[st.integers(0, 3)] * 3)

    @given(extents, origins, origins, st.booleans())
    def check(region, src_origin, dst_origin, in_place):
        source = np.arange(side**3, dtype=np.uint8).reshape(side, side, side)
        expected = source.copy() if in_place else np.zeros_like(source)
        dest = upload(queue, expected)
        src = dest if in_place else upload(queue, source)
        read, written = (
            tuple(slice(at, at + size) for at, size in zip(origin, region, strict=True))[::-1]
            for origin in (src_origin, dst_origin)
        )
        cb, pitches = CommandBuffer(queue), (side, side * side)
        arguments = (dest, src, src_origin, dst_origin, region, pitches, pitches)
        if in_place and np.shares_memory(source[read], source[written]):
            with refused(-8):
                cb.copy_buffer_rect(*arguments)
            return
        cb.copy_buffer_rect(*arguments)
        run(cb)
        expected[written] = source[read]
        holds(queue, dest, expected.ravel(), np.uint8)

    check()


def test_arrays_bring_their_offsets_and_their_bounds(queue):
    a, b = cl_array.arange(queue, 12, dtype=i32), cl_array.zeros(queue, 12, i32)
    tail = np.empty(2, i32)
    cb = CommandBuffer(queue)
    cb.fill_buffer(b[1:3], i32(9))
    cb.copy_buffer(b[3:5], a[10:])
    cb.copy_buffer_rect(b[5:7], a[3:], (0, 0), (0, 0), (4, 2), (8,))
    cb.write_buffer(b[8:], np.array([-1], i32), 4)
    cb.read_buffer(tail, a[6:])
    for call, *arguments in [
        (cb.fill_buffer, b[1:3], i32(0), 0, 12),
        (cb.copy_buffer, b[:2], a, 12),
        (cb.copy_buffer_rect, b[:2], a, (0,), (0,), (4, 3)),
        (cb.read_buffer, np.empty(3, i32), a[:2]),
        (cb.fill_buffer, b[::2], i32(0)),
    ]:
        with refused(-30):
            call(*arguments)
    run(cb)
    assert list(b.get()) == [0, 9, 9, 10, 11, 3, 5, 0, 0, -1, 0, 0]
    assert list(tail) == [6, 7]


def test_image_commands(queue, images):
    pixels = np.arange(4 * 5 * 4, dtype=np.uint32).reshape(4, 5, 4)
    source, dest = make_image(queue, pixels), make_image(queue, 0 * pixels)
    staging, color = zeros(queue, 20), np.array([1, 2, 3, 4], np.uint32)
    cb = CommandBuffer(queue)
    cb.fill_image(dest, color, (1, 0), (2, 1))
    cb.copy_image(dest, source, (0, 0), (3, 2), (2, 2))
    cb.copy_image_to_buffer(staging, source, (1, 1), (2, 2), 16)
    cb.copy_buffer_to_image(dest, staging, 16, (0, 1), (4, 1))
    run(cb)
    expected = 0 * pixels
    expected[0, 1:3], expected[2:, 3:] = color, pixels[:2, :2]
    expected[1, :4] = pixels[1:3, 1:3].reshape(4, 4)
    np.testing.assert_array_equal(pixels_of(queue, dest), expected)


def test_bad_image_commands(queue, foreign_queue, images):
    pixels, color = np.zeros((4, 4, 4)), np.zeros(4, np.uint32)
    image, buffer = make_image(queue, pixels), zeros(queue, 16)
    floats = cl.ImageFormat(cl.channel_order.RGBA, cl.channel_type.FLOAT)
    other = cl.create_image(queue.context, cl.mem_flags.READ_WRITE, floats, (4, 4))
    cb = CommandBuffer(queue)
    for code, call, *arguments in [
        (-38, cb.fill_image, buffer, color, (0, 0), (1, 1)),
        (-38, cb.fill_buffer, image, i32(0)),
        (-34, cb.fill_image, make_image(foreign_queue, pixels), color, (0, 0), (1, 1)),
        (-30, cb.fill_image, image, color[:2], (0, 0), (1, 1)),
        (-30, cb.fill_image, image, color, (3, 0), (2, 1)),
        (-30, cb.fill_image, image, color, (0, 0, 1), (1, 1)),
        (-30, cb.fill_image, image, color, (0, 0), (0, 1)),
        (-9, cb.copy_image, other, image, (0, 0), (0, 0), (1, 1)),
        (-8, cb.copy_image, image, image, (0, 0), (1, 1), (2, 2)),
        (-38, cb.copy_image, image, buffer, (0, 0), (0, 0), (1, 1)),
        (-30, cb.copy_image_to_buffer, buffer, image, (0, 0), (4, 1), 16),
        (-30, cb.copy_buffer_to_image, image, buffer, 0, (0, 0), (4, 2)),
        (-38, cb.copy_buffer_to_image, image, image, 0, (0, 0), (1, 1)),
    ]:
        with refused(code):
            call(*arguments)
    assert int(cb.copy_image(image, image, (0, 0), (2, 0), (2, 4))) == 1


def test_svm_commands(queue, svm):
    source, dest = make_svm(queue, np.arange(6, dtype=i32)), make_svm(queue, np.zeros(6, i32))
    result = np.empty(2, i32)
    cb = CommandBuffer(queue)
    for code, call, *arguments in [
        (-30, cb.svm_memfill, zeros(queue), i32(0)),
        (-30, cb.svm_memfill, dest, i32(0), 28),
        (-30, cb.svm_memfill, dest, i32(0), 4, 2),
        (-30, cb.svm_memcpy, dest, source, 28),
        (-8, cb.svm_memcpy, dest, dest, 8, 0, 4),
        (-38, cb.fill_buffer, dest, i32(0)),
    ]:
        with refused(code):
            call(*arguments)
    cb.svm_memfill(dest, i32(7), 20, 4)
    cb.svm_memcpy(dest, source, 8, 12, 8)
    cb.svm_memcpy(result, dest, src_offset=12)
    run(cb)
    assert list(svm_values(queue, dest)) == [0, 7, 3, 4, 7, 7]
    assert list(result) == [4, 7]


def test_host_arrays_are_live(queue, kernels):
    given, taken, data = np.zeros(N, i32), np.zeros(N, i32), zeros(queue)
    cb = CommandBuffer(queue)
    cb.write_buffer(data, given)
    cb.nd_range_kernel(kernels.add, (N,), None, data, i32(1))
    cb.read_buffer(taken, data)
    for value in 3, 8:
        given[:] = value
        run(cb)
        assert (taken == value + 1).all()


def test_bad_host_transfers(queue):
    data, frozen = zeros(queue), np.zeros(N, i32)
    frozen.flags.writeable = False
    cb = CommandBuffer(queue)
    for array in frozen, np.zeros(N, i32)[::2], np.zeros(N + 1, i32), [1], np.array([None]):
        with refused(-30):
            cb.read_buffer(array, data)
        with refused(-30):
            cb.write_buffer(data, array)
    sealed = cl.Buffer(queue.context, cl.mem_flags.READ_WRITE | cl.mem_flags.HOST_NO_ACCESS, 4)
    with refused(-59):
        cb.read_buffer(np.zeros(1, i32), sealed)


def test_a_nested_buffer_keeps_its_order_and_outlives_the_original(queue, any_queue, kernels):
    data, stir = zeros(queue), kernels.stir
    inner = CommandBuffer(queue)
    for value in 1, 2:
        inner.nd_range_kernel(stir, (N,), None, data, np.uint32(value))
    inner.finalize()
    outer = CommandBuffer(any_queue)
    point = outer.fill_buffer(data, i32(1))
    for _ in range(2):
        point = outer.command_buffer(inner, wait_for=[point])
    outer.nd_range_kernel(stir, (N,), None, data, np.uint32(0), wait_for=[point])
    inner.release()
    run(outer)
    holds(queue, data, ((((1 * 3 + 1) * 3 + 2) * 3 + 1) * 3 + 2) * 3)


def test_a_nested_buffer_counts_against_the_outer_one(queue, kernels):
    inner, _ = counter(queue, kernels, 3)
    outer = CommandBuffer(queue, max_commands=5)
    outer.command_buffer(inner)
    assert outer.capacity.used_bytes == inner.capacity.used_bytes
    outer.command_buffer(inner)
    with pytest.raises(CapacityError, match="6 commands"):
        outer.finalize()


def test_bad_nesting(queue, foreign_queue, kernels):
    outer, foreign, varying = (
        CommandBuffer(queue),
        CommandBuffer(foreign_queue),
        CommandBuffer(queue),
    )
    varying.nd_range_kernel(kernels.add, (N,), None, zeros(queue), Series(np.zeros(2, i32)))
    foreign.finalize()
    varying.finalize()
    for inner, code in (outer, -59), (None, -1138), (foreign, -34), (varying, -59):
        with refused(code):
            outer.command_buffer(inner)


def test_an_svm_fill_of_ordinary_memory(queue, svm):
    array, wrapped = np.zeros(8, i32), np.zeros(4, i32)
    cb = CommandBuffer(queue)
    cb.svm_memfill(array, np.array([1, 2], i32), 16, 8)
    cb.svm_memfill(cl.SVM(wrapped), i32(3))
    for _ in range(2):
        array[:] = wrapped[:] = 0
        run(cb)
        assert [*array, *wrapped] == [0, 0, 1, 2, 1, 2, 0, 0, 3, 3, 3, 3]
