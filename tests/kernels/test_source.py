"""Reading OpenCL C: it must mean to us what it meant to the driver."""

import numpy as np
import pyopencl as cl
import pytest
from support import Kernels, N, both_ways, download, i32, is_rusticl, noise, zeros

from cmdbuf import CommandBuffer
from cmdbuf.kernels import macros
from cmdbuf.kernels.footprints import AccessFinder
from cmdbuf.record.calls import recorder_of


def twice(queue, source, options=()):
    program = Kernels(queue.context, source, options)

    def record(cb, a):
        for _ in range(2):
            cb.nd_range_kernel(program.k, (N,), None, a)

    return both_ways(queue, noise(N, buffers=1), record)


def branch(condition, before=""):
    return f"{before}\n#if {condition}\n#define V 1\n#else\n#define V 100\n#endif", "V"


READABLE = {
    "name inside a number": ("#define HALF_OF(f) (0.5f * (f))", "HALF_OF(8) + E * 1E-3f"),
    "signs side by side": ("#define MINUS -y\n#define ID(x) x", "-MINUS-ID(-1)+ID(+)ID(+)y"),
    "pasting": ("#define JOIN(a, b) a ## b\n#define F(x) JOIN(x, f)", "F(1.5) + JOIN(M_, PI_F)"),
    "comments": ("/* #define W 1\n*/ // \\\n#define W 2\n#if 0\nit's\n#endif", "'/' /* ) */ + '\"'"),
    "condition in a call": ("", "fmax(y,\n#ifdef E\n0.5f\n#else\n9.0f\n#endif\n)"),
    "redefinition": ("#define W 1\nconstant int w = W;\n#undef W\n#define W 2", "w * 10 + W"),
    "true": branch("FAST"),
    "chained choice": branch("(E > 8 ? 2 : E > 2 ? 1 : 0) == 2"),
    "negative remainder": branch("-7 % 2 == -1"),
    "wide literal": branch("0xFFFFFFFFFFFFFFFF > 0"),
    "skipped undef": branch("defined(M_PI_F)", "#ifdef NEVER\n#undef M_PI_F\n#endif"),
    "defined in a macro": branch("HAS", "#define HAS defined(FLT_MAX)"),
    "pasted condition": branch("JOIN(CHAR_, BIT) == 8", "#define JOIN(a, b) a ## b"),
    "the driver's own": branch("defined(cl_khr_fp64) ^ defined(__clang__) ^ (__OPENCL_VERSION__ > 200)"),
    "idle pragma": ("#if 0\n#pragma OPENCL FP_CONTRACT OFF\n#endif", "1"),
    "unrolling": ("#define W 2\nfloat f(float x) {\n#pragma unroll W\nfor (int i = 0; i < 4; i++) x *= 0.3f; return x; }", "f(y)"),
    "typedef of a typedef": ("typedef uint u32; typedef u32 uint;", "(u32)3"),
    "address space in a typedef": ("typedef global float remote;", "((remote *)a)[get_global_id(0)]"),
    "name of a component": ("constant float x = 2;", "((float2)(y, 3)).x + x"),
    "reinterpreting": ("int f(int i) { return i; }", "as_float(f(as_int(y)) ^ (int)get_global_id(0))"),
    "union": ("typedef union { float f; struct { short lo, hi; }; } bits;", "((bits){.f = y}).hi"),
    "tab in a condition": ("#ifndef\tM_PI_F\n#define M_PI_F 3\n#endif", "M_PI_F"),
    "carriage return": ("// one\r#define W 2\n#ifndef W\n#define W 9\n#endif", "W"),
    "apostrophe": ("#if 0\nit's /*\n#else\n#define W 2\n#endif\n#if 0\n*/\n#endif", "W"),
    "array parameters": ("constant float c[] = {1, 2}; float at(global float *p) { return *p; } float f(global float p[], constant float m[2]) { return at(p) + m[1]; }", "f(a + get_global_id(0), c)"),
    "kernel as a helper": ("kernel void add(global float *a) { a[get_global_id(0)] += 1; }", "(add(a), 2)"),
    "an axis beyond": ("", "get_global_size(get_work_dim()) + get_global_id(get_work_dim() - 1)"),
}  # fmt: skip


@pytest.mark.parametrize("name", READABLE)
def test_it_is_read_as_the_driver_reads_it(queue, name):
    before, value = READABLE[name]
    body = f"float y = a[get_global_id(0)], z = {value}; a[get_global_id(0)] = y + z;"
    source = f"{before}\nkernel void k(global float *a) {{ {body} }}"
    report = twice(queue, source, ["-DE=2000", "-DFAST=true"])
    assert report.launches == 1 or (is_rusticl(queue) and "loops short" in str(report)), str(report)


@pytest.mark.parametrize(
    ("body", "options", "reason"),
    [
        ("a[ID] += 1;", ["-cl-fast-relaxed-math"], "built with -cl-fast-relaxed-math"),
        ("a[ID] += __OPENCL_VERSION__;", [], "uses __OPENCL_VERSION__"),
        ("a[ID] += __LINE__;", [], "uses __LINE__"),
        ("\n#if __LINE__ > 1\na[ID] += 1;\n#endif\n", [], "macro __LINE__"),
        ("\n#if ULONG_MAX > 0xffffffff\na[ID] += 1;\n#endif\n", [], "macro ULONG_MAX"),
        ("a[ID] += get_local_size(0);", [], "Give it a local_size"),
        ("\n#pragma OPENCL FP_CONTRACT OFF\na[ID] += 1;", [], "FP_CONTRACT"),
        ('_Pragma("OPENCL FP_CONTRACT OFF") a[ID] += 1;', [], "FP_CONTRACT"),
        ("// ??/\na[ID] += 1;\na[ID] += 2;", [], "trigraph"),
        (
            "((global struct { int m; union { struct { float x; }; }; } *)a)[ID / 2].x += 0;",
            [],
            "cannot analyse",
        ),
        ("goto end; end: a[ID] += 1;", [], "cannot analyse `goto end`"),
        ("((volatile global float *)a)[ID] += 1;", [], "volatile"),
        pytest.param("a[ID] += 1;" + "{}" * 50_000, [], "more than 50,000", id="long"),
        pytest.param("a[ID] += " + "1 + " * 1500 + "1;", [], "nested too deeply", id="deep"),
        ("a[ID] += 1;", None, "from a binary"),
    ],
)
def test_what_is_not_proved_runs_as_recorded(queue, body, options, reason):
    source = f"""#define ID get_global_id(0)
    kernel void k(global float *a) {{ {body} }}"""
    program = Kernels(queue.context, source, options or []).program
    if options is None:
        program = cl.Program(queue.context, [queue.device], program.binaries).build()
    kernel = program.k

    def record(cb, a):
        for _ in range(2):
            cb.nd_range_kernel(kernel, (N,), None, a)

    report = both_ways(queue, noise(N, buffers=1), record)
    assert (report.launches, reason in str(report)) == (2, True), str(report)


def test_a_name_that_is_also_an_attribute_is_not_renamed(queue):
    source = """typedef struct __attribute__((aligned(16))) { float x; } wide;
    int aligned(void) { return sizeof(wide); }
    kernel void k(global float *a) { a[get_global_id(0)] += aligned(); }"""
    assert "also an attribute" in str(twice(queue, source))


def test_a_header_that_may_have_changed_since_the_build_is_not_trusted(queue, tmp_path):
    source = '#include "step.h"\nkernel void k(global int *a) { a[get_global_id(0)] += STEP; }'
    (tmp_path / "step.h").write_text("#define STEP 2\n")
    program = Kernels(queue.context, source, ["-I", str(tmp_path)])
    (tmp_path / "step.h").write_text("#define STEP 3\n")

    def record(cb, a):
        for _ in range(2):
            cb.nd_range_kernel(program.k, (N,), None, a)

    assert "step.h has changed" in str(both_ways(queue, [np.zeros(N, i32)], record))


def test_headers_are_followed_where_their_place_is_sure(queue, tmp_path, monkeypatch):
    (tmp_path / "inner.h").write_text("#pragma once\nconstant float step_size = -OUTER;\n")
    (tmp_path / "outer.h").write_text('#define OUTER -2\n#include "inner.h"\n#include <inner.h>\n')
    source = (
        '#include "outer.h"\nkernel void k(global float *a) { a[get_global_id(0)] += step_size; }'
    )
    monkeypatch.setattr(macros, "STARTED", float("inf"))
    assert twice(queue, source, ["-I", str(tmp_path)]).launches == 1
    monkeypatch.chdir(tmp_path)
    assert "depends on the working directory" in str(twice(queue, source, ["-I", "."]))


def test_helpers_are_summarized_once_however_often_they_are_called(queue):
    if is_rusticl(queue):
        pytest.skip("the device has no function calls: its compiler would inline all 2**24")
    source = "void f0(global int *a, int i) { a[i] += 1; }" + "".join(
        f"void f{n + 1}(global int *a, int i) {{ f{n}(a, i); if (!a[0]) f{n}(a, i + {2**n}); }}"
        for n in range(24)
    ).replace("void", "__attribute__((noinline)) void")
    program = Kernels(queue.context, source + "kernel void k(global int *a) { f24(a + 1, 0); }")
    assert touched(queue, program.k, (1,), None, zeros(queue)) == [(0, 4 * N, True), (4, 8, False)]


def touched(queue, kernel, *launch, **options):
    cb = CommandBuffer(queue)
    cb.nd_range_kernel(kernel, *launch, **options)
    recorder = recorder_of(cb)
    accesses = AccessFinder()(recorder.graph.nodes[0].command, recorder.queues[0].device)
    return sorted((each.start, each.stop, each.writes) for each in accesses)


WRITERS = {
    "three axes": "a[(Z * 9 + Y) * n + X] = 1;",
    "groups": "a[get_group_id(1) * 64 + get_group_id(0) * get_num_groups(2)] = 1;",
    "backwards": "a[100 - X - n * Y] = 1;",
    "loops": "for (int j = -1; j <= 1; j++) for (size_t k = 0; k < n; k += 2) a[40 + j * 20 + k] = 1;",
    "triangle": "for (int j = 0; j < n; j++) for (int k = j; k >= 0; k--) a[5 + j] = 1;",
    "helper": "row(a + 3, n);",
    "array parameter": "put(a + 5, X);",
    "member": "((global struct { int u, v[3]; } *)a)[X].v[1] = 1;",
    "vstore": "vstore3((int3)1, X, a + n);",
    "reassigned": "int j = X; j += n; j <<= 1; a += 2; a[j] = 1;",
}  # fmt: skip


@pytest.mark.parametrize("name", WRITERS)
def test_the_bytes_that_a_launch_writes_are_found_exactly(queue, name):
    source = """
    void row(global int *p, int n) { for (int k = 0; k < n; k++) p[get_global_id(1) * n + k] = 1; }
    void put(global int p[], int k) { p[k] = 1; }
    kernel void k(global int *a, int n) {
        int X = get_global_id(0), Y = get_global_id(1), Z = get_global_id(2);"""
    program, data = Kernels(queue.context, source + WRITERS[name] + "}"), zeros(queue, 512)
    launch, offset = (program.k, (4, 6, 2), (2, 3, 1), data, i32(7)), {"global_offset": (1, 0, 1)}
    launch[0](queue, *launch[1:], **offset)
    written = np.flatnonzero(download(queue, data))
    assert touched(queue, *launch, **offset) == [(4 * written[0], 4 * written[-1] + 4, True)]
