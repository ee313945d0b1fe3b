"""Kernels of the shapes that users write merge, with the bits of a plain replay."""

import gc
import weakref

import numpy as np
import pyopencl as cl
import pyopencl.array as cl_array
import pytest
from pyopencl.elementwise import ElementwiseKernel
from support import Kernels, N, both_ways, is_rusticl, noise

import cmdbuf
from cmdbuf.opencl import functions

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


TABLES = """
constant int EX[9] = {0, 1, 0, -1, 0, 1, -1, -1, 1}, EY[9] = {0, 0, 1, 0, -1, 1, 1, -1, -1};
constant float HALVES[2] = {.5f, -1 / 4.f}, WEIGHTS[2] = {4 / 9.f, 1 / 9.f};
float along(float direction, float speed, float plus) { return direction * speed + plus; }
float balance(int q, float r, float u, float v) {
    float e = 3 * (EX[q] * u + EY[q] * v);
    return WEIGHTS[q > 0] * r * (1 + e + e * e / 2 - 1.5f * (u * u + v * v));
}"""


def each_once(queue, bodies, local=(16,)):
    """Return the report for a kernel of each body. Each starts from `b`, and has its own `a`."""
    source = TABLES + "".join(
        f"kernel void k{number}(global float *a, global float *b, float s, int n)"
        f"{{ int i = get_global_id(0), l = get_local_id(0); {body} }}"
        for number, body in enumerate(bodies)
    )
    program = Kernels(queue.context, source)

    def record(cb, b, *results):
        for number, a in enumerate(results):
            kernel = getattr(program, f"k{number}")
            cb.nd_range_kernel(kernel, (N,), local, a, b, f32(0.7), np.int32(40))

    return both_ways(queue, noise(40 * N, buffers=1 + len(bodies)), record)


def test_a_product_merges_if_it_is_exact_or_reaches_no_sum(queue, generator):
    bodies = [
        "a[i] = b[i] + EX[l % 9] * (l > 4 ? .3f : .7f);",
        "float sides[] = {1, -1}; a[i] = along(sides[l & 1], WEIGHTS[l > 2], b[i]);",
        "a[i] = b[i] + HALVES[l & 1] * l;",
        "a[i] = i * .013f;",
        "float x = (l - 3) * .013f; a[i] = x * b[i] + s;",
        "float x = .3f; x = b[i]; a[i] = s - x * .13f;",
    ]
    report = each_once(queue, bodies)
    assert report.launches == 1, str(report)


def test_a_lattice_boltzmann_kernel_with_a_force_merges(queue):
    collide = """
    float r = 0, u = 0, v = 0;
    for (int q = 0; q < 9; q++) { float p = b[q * 64 + i]; r += p; u += EX[q] * p; v += EY[q] * p; }
    u = u / r + .001f; v /= r;
    for (int q = 0; q < 9; q++) a[q * 64 + i] += s * (balance(q, r, u, v) - a[q * 64 + i]);"""
    report = each_once(queue, [collide, "a[i] += b[i];"])
    assert "ahead of time" not in str(report)
    assert report.launches == 1 or is_rusticl(queue), str(report)


def test_a_sum_from_zero_is_no_product_of_scalar_arguments(queue):
    body = """
    float sum = 0;
    for (int k = 0; k < 4; k++) sum += b[i + k];
    float scaled = sum * s, other = b[i] * b[i + 5];
    a[i] = scaled + other;"""
    report = each_once(queue, [body, body.replace("scaled + other", "other - scaled")])
    assert report.launches == 1 or is_rusticl(queue), str(report)


def test_math_functions_merge_where_all_their_variants_agree(queue):
    bodies = [
        "a[i] = exp(-b[i]) * s + sqrt(b[i + 1]);",
        "if (i < n) a[i] += sin(s * .1f);",
        "vstore4(exp(vload4(i, b)), i, a);",
    ]
    report = each_once(queue, bodies)
    assert "round differently" not in str(report)
    assert report.launches == 1 or is_rusticl(queue), str(report)


def test_a_function_whose_variants_differ_keeps_its_bits(queue):
    """Intel's `rsqrt` differs between scalars and vectors. Groups of 1 run as scalars."""
    report = each_once(queue, ["a[i] = rsqrt(b[i]);"] * 2, local=(1,))
    assert report.merged or is_rusticl(queue) or "it calls rsqrt" in str(report)


def test_a_loop_that_carries_no_float_merges(queue):
    bodies = [
        "for (int k = 0; k < n; k++) { float t = b[i + k]; t += s; t *= b[k]; a[i * n + k] = t; }",
        "float t; for (int k = 0; k < n; k++) { t = b[i + k]; a[k * 64 + i] += t * s; }",
    ]
    report = each_once(queue, bodies)
    assert report.launches == 1 or is_rusticl(queue), str(report)


def test_a_function_of_an_element_that_the_last_work_item_has_read(queue):
    """Intel's vectorizer crashes on it, if the loop starts at a known work-item."""
    bodies = ["a[i + 64] = a[128 + i / 2];", "a[i] = b[i + 1] * fabs(b[i]) * (i * s);"]
    report = each_once(queue, [bodies[1], *bodies])
    assert report.launches == 1, str(report)


def test_a_kernel_from_before_the_import_needs_the_drivers_options(queue, monkeypatch):
    """Those of PyOpenCL's own kernels can be found regardless."""
    monkeypatch.setattr(functions, "noted_options", lambda kernel: {})
    context = cl.Context([queue.device])
    queue = cl.CommandQueue(context)
    report = twice(queue, cl.Program(queue.context, SCALE).build("-DBY=0.3f").scale)
    assert report.merged or "Import cmdbuf before" in str(report)
    x, halve = (
        cl_array.zeros(queue, N, f32),
        ElementwiseKernel(queue.context, "float *x", "x[i] /= 2"),
    )
    with cmdbuf.capture(queue, optimize=True) as cb:
        x += f32(1)
        halve(x)
    cb.enqueue().wait()
    assert cb.optimization_report().launches == 1 and np.array_equal(x.get(), np.full(N, 0.75))
