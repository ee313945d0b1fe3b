"""When a kernel's text alone shows that it takes no image and no sampler."""

import pyopencl as cl
import pytest
from support import Kernels, N, holds, i32, run, zeros

import cmdbuf
from cmdbuf.opencl import functions
from cmdbuf.opencl.parameters import has_plain_parameters


@pytest.mark.parametrize(
    ("source", "is_plain"),
    [
        ("kernel void\nk(__global real *a, /* image2d_t i, */ const unsigned int n) {}", True),
        ("kernel void k(local float4 * restrict a, float4 v) {}", True),
        ("kernel void k(global int *a, read_only image2d_t i) {}", False),
        ("kernel void k(global int *a, picture i) {}", False),
        ("kernel void k(global int *a, const picture i) {}", False),
        ("kernel void k(global int *a) {}", False),
        ("#define uint sampler_t\nkernel void k(global int *a, uint s) {}", False),
        ("kernel void k(global int *a, half s) {}", False),
        ("#if A\nkernel void k(int a, int b)\n#else\nkernel void k(int a, sampler_t b)", False),
        ("KERNEL(k, global int *a, sampler_t s)", False),
    ],
)
def test_only_pointers_and_numbers_are_plain(source, is_plain):
    assert has_plain_parameters(source, "-D half=sampler_t", "k", 2) == is_plain


def test_another_kernels_image_costs_no_second_build(queue, images, monkeypatch):
    source = """kernel void look(read_only image2d_t image) {}
        kernel void set(global int *a, int k) { a[get_global_id(0)] = k; }"""
    monkeypatch.setattr(functions.Function, "_describe", lambda *_: None)
    monkeypatch.setattr(functions, "_Twin", lambda *_: pytest.fail("it was built again"))
    cb, data = cmdbuf.CommandBuffer(queue), zeros(queue)
    kernel = Kernels(queue.context, source).set
    with pytest.raises(cl.Error):
        cb.nd_range_kernel(kernel, (N,), None, data, data)
    cb.nd_range_kernel(kernel, (N,), None, data, i32(7))
    cb.finalize()
    run(cb)
    holds(queue, data, 7)
