"""Kernels that the driver launches are recorded, however their program was written and built."""

import numpy as np
import pyopencl as cl
import pytest
from support import Kernels, N, download, holds, i32, make_image, refused, run, zeros

from cmdbuf import CommandBuffer

MARK = "kernel void mark(global int *a, short k) { a[get_global_id(0)] = k * get_local_size(0); }"
SAMPLE = """
typedef image2d_t picture;
typedef sampler_t how;
typedef long column;
kernel void sample(global uint *out, %s image, %s sampler, column x) {
    out[0] = read_imageui(image, sampler, (int2)(x, 1)).x;
}
"""


def built(context, source, options):
    """Build without PyOpenCL's cache, so that the program has its source and can be built again."""
    program = cl.Program(context, source)
    with pytest.warns(UserWarning, match="defeats compiler caching"):
        assert program.int_ptr
    return program.build(options)


def nearest(context):
    return cl.Sampler(context, False, cl.addressing_mode.CLAMP, cl.filter_mode.NEAREST)


@pytest.mark.parametrize("origin", ["source", "dropped", "binary"])
@pytest.mark.parametrize(
    "options", ["", "-cl-std=CL3.0", "-cl-std=CL3.0 -cl-uniform-work-group-size"]
)
def test_partial_groups_are_recorded_just_where_they_launch(queue, origin, options):
    if options and queue.device.version < "OpenCL 3":
        pytest.skip("the device has no OpenCL C 3")
    if "uniform" in options and "NVIDIA" in queue.device.platform.name:
        pytest.skip("the device's compiler lacks -cl-uniform-work-group-size")
    program = built(queue.context, MARK, options)
    if origin == "binary":
        program = cl.Program(queue.context, [queue.device], program.binaries).build()
    mark, unused = cl.Kernel(program, "mark"), cl.Kernel(program, "mark")
    if origin == "dropped":
        del program
    eager, replayed, cb = zeros(queue), zeros(queue), CommandBuffer(queue)
    try:
        mark(queue, (10,), (4,), eager, np.int16(3))
    except cl.LogicError:
        with refused(-54, "does not divide"):
            cb.nd_range_kernel(unused, (10,), (4,), replayed, np.int16(3))
    else:
        cb.nd_range_kernel(unused, (10,), (4,), replayed, np.int16(3))
    run(cb)
    holds(queue, replayed, download(queue, eager))


@pytest.mark.parametrize("option", ['-DK=" 7 "', "-DK='a'", "-DK=7 -DIDLE=it's", '-DK=7 -I"/a b"'])
def test_quoted_options(queue, option):
    if queue.device.platform.name == "rusticl":
        pytest.skip("the device's compiler crashes on such quotes")
    # The typedef has cmdbuf build the program again, on drivers that do not check its size.
    source = "typedef int whole; kernel void set(global int *a, whole k) { a[0] = k + sizeof(K); }"
    try:
        kernel = cl.Kernel(program := built(queue.context, source, [option]), "set")
    except cl.Error:
        pytest.skip("the device's compiler does not take such quotes")
    eager, replayed, cb = zeros(queue), zeros(queue), CommandBuffer(queue)
    kernel(queue, (1,), None, eager, i32(1))
    cb.nd_range_kernel(kernel, (1,), None, replayed, i32(1))
    with refused(-51):
        cb.nd_range_kernel(kernel, (1,), None, replayed, np.int64(1))
    del program
    run(cb)
    holds(queue, replayed, download(queue, eager))


@pytest.mark.parametrize("types", [("picture", "sampler_t"), ("image2d_t", "how")])
def test_images_and_samplers_behind_typedefs(queue, images, types):
    program = Kernels(queue.context, SAMPLE % types)
    pixels, x = np.arange(48).reshape(3, 4, 4), np.int64(2)
    out, image, sampler = zeros(queue, 1), make_image(queue, pixels), nearest(queue.context)
    cb = CommandBuffer(queue)
    if queue.device.platform.name == "Portable Computing Language":
        with refused(-59, "typedef"):
            cb.nd_range_kernel(program.sample, (1,), None, out, image, sampler, x)
        return
    for code, wrong in (
        (-38, (out, sampler, x)),
        (-41, (image, x, x)),
        (-50, (image, *[sampler] * 2)),
    ):
        with refused(code):
            cb.nd_range_kernel(program.sample, (1,), None, out, *wrong)
    cb.nd_range_kernel(program.sample, (1,), None, out, image, sampler, x)
    run(cb)
    holds(queue, out, pixels[1, 2, 0])


def test_images_and_samplers_in_a_header(queue, images, tmp_path):
    (tmp_path / "sample.h").write_text(SAMPLE % ("image2d_t", "sampler_t"))
    program = Kernels(queue.context, '#include "sample.h"', ["-I", str(tmp_path)])
    pixels, out, cb = np.arange(48).reshape(3, 4, 4), zeros(queue, 1), CommandBuffer(queue)
    arguments = make_image(queue, pixels), nearest(queue.context), np.int64(2)
    cb.nd_range_kernel(program.sample, (1,), None, out, *arguments)
    run(cb)
    holds(queue, out, pixels[1, 2, 0])


def test_a_recorded_program_cannot_be_built_into_another(queue):
    program = built(queue.context, "kernel void add(global int *a) { *a += K; }", "-DK=1")
    data = zeros(queue, 1)
    with CommandBuffer(queue) as cb:
        cb.nd_range_kernel(cl.Kernel(program, "add"), (1,), None, data)
        try:
            program.build("-DK=100")
        except cl.Error:
            run(cb)
            holds(queue, data, 1)
        else:
            with refused(-45, "built again"):
                run(cb)
    data = zeros(queue, 1)
    program.build("-DK=100")
    with CommandBuffer(queue) as cb:
        cb.nd_range_kernel(cl.Kernel(program, "add"), (1,), None, data)
        run(cb)
    holds(queue, data, 100)


def test_a_copy_between_an_image_and_another_part_of_its_buffer(queue, images):
    if queue.device.platform.name != "Intel(R) OpenCL":
        pytest.skip("the device is not known to make images of sub-buffers")
    whole = zeros(queue, 2048)
    cl.enqueue_copy(queue, whole, np.arange(N, dtype=i32), dst_offset=4096)
    low, high = whole.get_sub_region(0, 4096), whole.get_sub_region(4096, 4096)
    layout = cl.ImageFormat(cl.channel_order.RGBA, cl.channel_type.SIGNED_INT32)
    description = cl.ImageDescriptor()
    description.image_type, description.buffer = cl.mem_object_type.IMAGE1D_BUFFER, high
    description.shape, description.pitches = (N // 4, 0, 0), (0, 0)
    image = cl.Image.__new__(cl.Image)
    cl.Image._custom_init(image, queue.context, cl.mem_flags.READ_WRITE, layout, description, None)
    cb = CommandBuffer(queue)
    with refused(-38, "this very buffer"):
        cb.copy_image_to_buffer(high, image, (0,), (N // 4,), 1024)
    with refused(-8):
        cb.copy_image_to_buffer(whole, image, (0,), (N // 4,), 4096 - 16)
    cb.copy_image_to_buffer(low, image, (0,), (N // 4,))
    run(cb)
    assert list(download(queue, whole)[:N]) == list(range(N))
