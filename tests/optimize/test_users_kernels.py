"""Kernels of the shapes that users write merge, with the bits of a plain replay."""

import gc
import weakref

import numpy as np
import pyopencl as cl
import pytest
from support import N, both_ways, noise

f32 = np.float32
SCALE = "kernel void scale(global float *a) { a[get_global_id(0)] *= BY; }"


def twice(queue, kernel):
    def record(cb, a):
        for _ in range(2):
            cb.nd_range_kernel(kernel, (N,), None, a)

    return both_ways(queue, noise(N, buffers=1), record)


@pytest.mark.parametrize("options", ["", "-cl-fast-relaxed-math"])
def test_options_outlive_the_program_and_pyopencls_cache(queue, tmp_path, options):
    for by in "0.3f", "0.7f", "0.3f":  # the last comes from the cache
        program = cl.Program(queue.context, SCALE).build(f"-DBY={by} {options}", cache_dir=tmp_path)
        kernel, released = program.scale, weakref.ref(program)
        del program
        gc.collect(0)
        assert released() is None
        report = twice(queue, kernel)
        assert bool(report.merged) != bool(options) and options in str(report), str(report)


def test_a_program_that_is_built_again_has_its_new_options(queue):
    program = cl.Program(queue.context, SCALE)
    with pytest.warns(UserWarning, match="defeats compiler caching"):
        other = cl.Program.from_int_ptr(program.int_ptr)
    program.build("-DBY=0.3f")
    other.build("-DBY=0.7f")
    kernel = program.scale
    del program, other
    assert twice(queue, kernel).merged
