"""Kernel launches: every kind of argument, snapshots, and the checks at record time."""

import numpy as np
import pyopencl as cl
import pyopencl.array as cl_array
import pyopencl.tools
import pytest
from pyopencl import cltypes
from support import (
    Kernels,
    N,
    download,
    holds,
    i32,
    make_image,
    make_svm,
    python,
    refused,
    run,
    script,
    svm_values,
    upload,
    zeros,
)  # fmt: skip

from cmdbuf import UNSET, CommandBuffer, ExecInfo

TYPED = """
typedef struct { int a; float b; int c; } triple;
typedef float real;
kernel void take(global float *out, triple t, float4 v, char c, real r) {
    out[0] = t.a; out[1] = t.b; out[2] = t.c; out[3] = v.w; out[4] = c; out[5] = r;
}
"""
SAMPLE = """
kernel void sample(global uint *out, read_only image2d_t image, sampler_t sampler, long x) {
    out[0] = read_imageui(image, sampler, (int2)(x, 1)).x;
}
"""
TRIPLE = np.dtype([("a", i32), ("b", np.float32), ("c", i32)])


def test_arguments_are_snapshots_and_the_kernel_is_untouched(queue, kernels):
    recorded, own, add = zeros(queue), zeros(queue), kernels.add
    add.set_args(own, i32(100))
    cb = CommandBuffer(queue)
    value, size = np.array(1, i32), [N]
    cb.nd_range_kernel(add, size, None, recorded, value)
    value[()], size[0] = 20, N // 2
    cb.nd_range_kernel(add, size, None, recorded, value)
    value[()] = 300
    holds(queue, recorded, 0)
    run(cb)
    cl.enqueue_nd_range_kernel(queue, add, (N,), None)
    holds(queue, recorded, np.repeat([21, 1], N // 2))
    holds(queue, own, 100)


def test_structs_vectors_and_small_scalars(queue):
    out = upload(queue, np.zeros(6, np.float32))
    arguments = np.array((1, 2.5, 3), TRIPLE), cltypes.make_float4(0, 0, 0, 4), np.int8(-5)
    cb = CommandBuffer(queue)
    take = Kernels(queue.context, TYPED).take
    cb.nd_range_kernel(take, (1,), None, out, *arguments, np.float32(6))
    for wrong in (i32(1), *arguments[1:], np.float32(6)), (*arguments, np.float64(6)):
        with refused(-51, "bytes"):
            cb.nd_range_kernel(take, (1,), None, out, *wrong)
    run(cb)
    holds(queue, out, [1, 2.5, 3, 4, -5, 6], np.float32)


def test_declared_types_convert_as_they_do_in_a_launch(queue, kernels):
    data, add = zeros(queue), kernels.add
    cb = CommandBuffer(queue)
    with refused(-50, "np.float32"):
        cb.nd_range_kernel(add, (N,), None, data, 7)
    add.set_scalar_arg_dtypes([None, i32])
    cb.nd_range_kernel(add, (N,), None, data, 7)
    cb.nd_range_kernel(add, (N,), None, data, np.int64(2))
    for value in 2**40, "seven", 1.5:
        with refused(-50, "int32"):
            cb.nd_range_kernel(add, (N,), None, data, value)
    run(cb)
    holds(queue, data, 9)


def test_declared_arrays_bring_their_offsets(queue):
    source = "kernel void set(global char *a, long offset) { *(global int *)(a + offset) = 7; }"
    kernel = Kernels(queue.context, source).set
    kernel.set_scalar_arg_dtypes([cl.tools.VectorArg(i32, "a", with_offset=True)])
    array = cl_array.zeros(queue, 4, i32)
    cb = CommandBuffer(queue)
    cb.nd_range_kernel(kernel, (1,), None, array[2:])
    run(cb)
    assert list(array.get()) == [0, 0, 7, 0]


def test_null_and_local_memory(queue, kernels):
    absent, present, data = zeros(queue, 1), zeros(queue, 1), upload(queue, np.arange(8, dtype=i32))
    cb = CommandBuffer(queue)
    cb.nd_range_kernel(kernels.is_null, (1,), None, present, data)
    cb.nd_range_kernel(kernels.is_null, (1,), None, absent, None)
    cb.nd_range_kernel(kernels.reverse, (8,), (4,), data, cl.LocalMemory(16))
    run(cb)
    holds(queue, present, 1)
    holds(queue, absent, 2)
    holds(queue, data, [3, 2, 1, 0, 7, 6, 5, 4])


def test_images_and_samplers(queue, images):
    program = Kernels(queue.context, SAMPLE)
    sample, out = program.sample, zeros(queue, 1)
    pixels = np.arange(48).reshape(3, 4, 4)
    image = make_image(queue, pixels)
    sampler = cl.Sampler(queue.context, False, cl.addressing_mode.CLAMP, cl.filter_mode.NEAREST)
    x = np.int64(2)
    cb = CommandBuffer(queue)
    for arguments, code in [
        ((image, image, sampler, x), -38),
        ((out, out, sampler, x), -38),
        ((out, x, sampler, x), -38),
        ((out, make_image(queue, np.ones((2, 2, 2, 4))), sampler, x), -38),
        ((out, make_image(queue, pixels, cl.mem_flags.WRITE_ONLY), sampler, x), -50),
        ((out, image, x, x), -41),
        ((out, image, sampler, sampler), -50),
    ]:
        with refused(code):
            cb.nd_range_kernel(sample, (1,), None, *arguments)
    cb.nd_range_kernel(sample, (1,), None, out, image, sampler, x)
    del image, sampler
    run(cb)
    holds(queue, out, pixels[1, 2, 0])


def test_svm_arguments_and_execution_info(queue, svm):
    source = "kernel void chase(global ulong *to) { *(global int *)to[0] += 1; }"
    chase = Kernels(queue.context, source).chase
    first, second = (make_svm(queue, np.zeros(1, i32)) for _ in range(2))
    link, other_link = (
        make_svm(queue, np.array([to.svm_ptr], np.uint64)) for to in (first, second)
    )
    cb = CommandBuffer(queue, mutable=True)
    for exec_info in {1: 2}, {ExecInfo.SVM_PTRS: [zeros(queue)]}, [first]:
        with refused(-30):
            cb.nd_range_kernel(chase, (1,), None, link, exec_info=exec_info)
    point = cb.nd_range_kernel(chase, (1,), None, link, exec_info={ExecInfo.SVM_PTRS: [first]})
    run(cb)
    cb.update(point, args={0: other_link}, exec_info={ExecInfo.SVM_PTRS: [second]})
    run(cb, repeat=2)
    assert [svm_values(queue, each)[0] for each in (first, second)] == [1, 2]


@pytest.mark.parametrize(
    ("size", "local", "options"),
    [
        ((8,), (2,), {}),
        ((8,), (4,), {"global_offset": (3,)}),
        ((3,), (4,), {"g_times_l": True, "global_offset": (2,)}),
        ((2,), (2, 2), {"g_times_l": True}),
        ((np.int64(4), 2, 2), (2, 1, 2), {}),
    ],
)
def test_sizes_mean_what_they_do_in_a_launch(queue, kernels, size, local, options):
    eager, replayed = zeros(queue, 3), zeros(queue, 3)
    kernels.shape(queue, size, local, eager, **options)
    cb = CommandBuffer(queue)
    cb.nd_range_kernel(kernels.shape, size, local, replayed, **options)
    run(cb)
    holds(queue, replayed, download(queue, eager))


def test_no_local_size_honours_the_required_one(queue, kernels):
    out = zeros(queue)
    cb = CommandBuffer(queue)
    cb.nd_range_kernel(kernels.fours, (N,), None, out)
    with refused(-54, "reqd_work_group_size"):
        cb.nd_range_kernel(kernels.fours, (N,), (8,), out)
    run(cb)
    holds(queue, out, 4)


def test_an_empty_range_runs_nothing_and_keeps_its_edges(any_queue, kernels):
    data = zeros(any_queue)
    cb = CommandBuffer(any_queue)
    filled = cb.fill_buffer(data, i32(1))
    empty = cb.nd_range_kernel(kernels.add, (0,), None, data, i32(5), wait_for=[filled])
    cb.nd_range_kernel(kernels.stir, (N,), None, data, np.uint32(1), wait_for=[empty])
    run(cb)
    holds(any_queue, data, 4)


def test_bad_launches_are_refused_and_nothing_is_lost(queue, foreign_queue, kernels):
    data, one, add = zeros(queue), i32(1), kernels.add
    too_many = 2 * queue.device.max_work_group_size
    hoard = cl.LocalMemory(queue.device.local_mem_size + 1)
    is_before_3_1 = queue.device.version < "OpenCL 3.1"  # which allows local memory of no size
    cb = CommandBuffer(queue)
    cb.nd_range_kernel(add, (N,), None, data, one)
    for code, *call in [
        (-48, "add", (N,), None, data, one),
        (-34, Kernels(foreign_queue.context).add, (N,), None, data, one),
        (-34, add, (N,), None, zeros(foreign_queue), one),
        (-52, add, (N,), None, data),
        (-52, add, (N,), None, data, one, one),
        (-52, add, (N,), None),
        (-52, add, (N,), None, data, UNSET),
        (-51, add, (N,), None, data, np.int64(1)),
        (-51, add, (N,), None, data, b""),
        (-38, add, (N,), None, np.int64(1), one),
        (-38, add, (N,), None, np.zeros(N, i32), one),
        (-38, add, (N,), None, cl.LocalMemory(4), one),
        (-50, kernels.wide, (1,), None, data, data),
        (-50, kernels.wide, (1,), None, data, None),
        (-50, kernels.wide, (1,), None, data, queue),
        (-50, kernels.reverse, (4,), (4,), data, data),
        *[(-51, kernels.reverse, (4,), (4,), data, cl.LocalMemory(0))] * is_before_3_1,
        (-5, kernels.reverse, (4,), (4,), data, hoard),
        (-53, add, (), None, data, one),
        (-53, add, (1, 1, 1, 1), None, data, one),
        (-53, add, (N,), (1, 1), data, one),
        (-63, add, N, None, data, one),
        (-63, add, (-1,), None, data, one),
        (-63, add, (2**64,), None, data, one),
        (-54, add, (N,), (0,), data, one),
        (-54, add, (N,), (7,), data, one),
        (-54, add, (too_many,), (too_many,), data, one),
    ]:
        with refused(code):
            cb.nd_range_kernel(*call)
    for offset, code in ((2**64 - 1,), -56), ((-1,), -56), ((0, 0), -53):
        with refused(code):
            cb.nd_range_kernel(add, (N,), None, data, one, global_offset=offset)
    with refused(-51, "has 8 bytes, but the kernel takes 4"):
        cb.nd_range_kernel(add, (N,), None, data, np.float64(1))
    assert cb.capacity.used_commands == 1
    run(cb)
    holds(queue, data, 1)


def test_an_array_argument_is_taken_whole_or_refused(queue, kernels):
    array = cl_array.zeros(queue, N, i32)
    cb = CommandBuffer(queue)
    cb.nd_range_kernel(kernels.add, (N,), None, array, i32(2))
    for view, reason in (array[4:], "16 bytes into"), (array[::2], "not contiguous"):
        with refused(-30, reason):
            cb.nd_range_kernel(kernels.add, (4,), None, view, i32(1))
    run(cb)
    assert (array.get() == 2).all()


def test_device_side_enqueue(queue):
    if queue.device.version < "OpenCL 2" or not queue.device.max_on_device_queues:
        pytest.skip("the device has no device-side queues")
    source = """
    kernel void parent(global int *a, queue_t children) {
        enqueue_kernel(children, CLK_ENQUEUE_FLAGS_WAIT_KERNEL, ndrange_1D(4), ^{
            a[get_global_id(0)] += 1;
        });
    }"""
    program = Kernels(queue.context, source, ["-cl-std=CL2.0"])
    names = cl.command_queue_properties
    properties = names.ON_DEVICE | names.ON_DEVICE_DEFAULT | names.OUT_OF_ORDER_EXEC_MODE_ENABLE
    children, data = cl.CommandQueue(queue.context, properties=properties), zeros(queue, 4)
    with refused(-1140):
        CommandBuffer(children)
    cb = CommandBuffer(queue)
    with refused(-70):
        cb.nd_range_kernel(program.parent, (1,), None, data, queue)
    cb.nd_range_kernel(program.parent, (1,), None, data, children)
    run(cb, repeat=2)
    holds(queue, data, 2)


def test_printf_prints_once_for_each_replay():
    body = r"""
        say = Kernels(context, 'kernel void say(int n) { printf("said %d\\n", n); }').say
        cb = cmdbuf.CommandBuffer(queue)
        cb.nd_range_kernel(say, (1,), None, i32(7))
        run(cb, repeat=3)
    """
    assert python("-c", script(body)).split("\n").count("said 7") == 3
