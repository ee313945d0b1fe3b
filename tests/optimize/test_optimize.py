"""Optimized replays against plain ones, bit for bit, on code built to tempt a wrong merge."""

import random

import numpy as np
import pyopencl as cl
import pyopencl.array as cl_array
import pytest
from pyopencl import clmath, elementwise
from support import (
    PAD,
    Kernels,
    N,
    both_ways,
    holds,
    i32,
    is_nvidia,
    is_rusticl,
    large,
    make_queue,
    noise,
    refused,
    run,
    upload,
    zeros,
)

from cmdbuf import CommandBuffer, Series, capture
from cmdbuf.optimize import machines, merged

f32 = np.float32
HEAD = "global float *a, global float *b, global const int *order, float s, float t, int n"
PRELUDE = """
#define AT(p, k) p[k]
#define NEGATED(x) (-x)
#define LOW -0.1f
#define TWICE(x) ((x) + (x))
typedef struct { float u, v; } pair;
constant float table[2] = {0.25f, 0.75f};
float helper(float x) { return x * 0.5f + table[get_global_id(0) & 1]; }
void bump(global float *p, int k) { p[k] = p[k] * 0.5f + 1; }
float vload_and_bump(global float *p, int k) { return p[k] += 1; }
global float *beyond(global float *p, int k) { return p + k + 7; }
"""
# Each is free of races when a and b are different buffers.
OWN = {
    "scale": "a[i] = a[i] * s;",
    "shift_up": "a[i] = a[i] + t;",
    "late_product": "a[i] = (a[i] + t) * s;",
    "two_products": "a[i] = s * a[i] + t * b[i];",
    "uniform_product": "a[i] = a[i] * 0.5f - s * t;",
    "named_product": "float p = s * t, q = b[i] * s; a[i] = q + p;",
    "stored_product": "a[i] = b[i] * s; a[i] = a[i] + t;",
    "early": "if (i >= n / 2 || a[i] < 0.3f) return; a[i] = b[i] / (s + 2);",
    "macros": "AT(a, i) = TWICE(*(b + i)) * FACTOR;",
    "signs": "float y = b[i]; a[i] = NEGATED(-y) * 0.5f-LOW;",
    "helped": "a[i] = helper(b[i]);",
    "late_index": "int j; j = i; a[j] = a[j] * s - b[j];",
    "bits": "((global uint *)a)[i] ^= 0x155;",
    "strided": "for (int j = get_global_id(0); j < n; j += get_global_size(0)) a[j] = a[j] * s + s * t;",
    "looped": "for (int k = 0; k < 3; k++) a[i] = a[i] * s + s * t;",
    "in_helper": "bump(a, i);",
    "splat": "a[i] = ((float2)(a[i] + t) * s).y;",
    "private_array": "float both[2] = {b[i], -b[i]}; a[i] += both[order[i] & 1];",
    "one_pass": "for (int k = 0; k < 1; k++) a[i + k] += s;",
    "groups": "a[i] = b[i] + get_local_id(0) * s - get_group_id(0) * t + get_num_groups(0);",
}
TEMPTING = {
    "ahead": "a[i] = b[i + 1] * s;",
    "behind": "a[i + 1] = b[i] + t;",
    "mirrored": "a[i] = b[n - 1 - i];",
    "gathered": "a[i] = b[order[i]] * s;",
    "scattered": "a[order[i]] = b[i] + t;",
    "broadcast": "a[i] = a[i] * s + b[3];",
    "halved": "a[i] = b[i / 2];",
    "doubled": "if (2 * i < n) a[2 * i] = b[i];",
    "moved_pointer": "b += 2; a[i] = b[i];",
    "moved_index": "float x = a[i]; int j = i; i++; a[j] = x * s + b[i];",
    "index_by_address": "int j = i; int *p = &j; *p += 1; a[i] = b[j];",
    "shadowed": "float x; { int i = 5; x = b[i]; } a[i] = x + a[i] * s;",
    "narrowed": "a[i] = b[(uchar)i];",
    "wrapped": "uint back = 0xFFFFFFFF; if (i) a[i] = b[(uint)i + back];",
    "chosen_pointer": "global float *p = s > 0 ? b + 1 : b; a[i] = p[i];",
    "address_of": "global float *p = &b[3]; a[i] = p[i];",
    "through_helper": "bump(a + 1, i);",
    "pairs": "if (2 * i < n) ((global pair *)a)[i].v = ((global pair *)b)[i].u;",
    "vectors": "if (4 * i < n) ((global float4 *)a)[i].yz = vload2(i, b) * s;",
    "shorts": "((global ushort *)a)[i] ^= 3 * !(i & 1);",
    "macro_shift": "a[i] = AT(b, i + SHIFT);",
    "conditional_shift": "\n#if __OPENCL_C_VERSION__ >= 100 && !defined(NOBODY)\na[i] = b[i + 1];\n#else\na[i] = b[i];\n#endif\n",
    "carried": "float sum = 0; for (int j = i; j < n; j += get_global_size(0)) { sum += b[j]; a[j] = sum; }",
    "stride_sees_id": "for (int j = i; j < n; j += get_global_size(0)) a[j] = b[j] + i;",
    "stride_adds_up": "for (int j = i; j < n; j += get_global_size(0)) a[j % get_global_size(0)] += b[j];",
    "stride_few": "for (int j = i; j < n; j += get_global_size(0)) if (j % 8 == 0 && j < 4) a[j % 8] += b[j];",
    "carried_by_pointer": "float sum = 0; float *p = &sum; for (int j = i; j < n; j += get_global_size(0)) { *p += b[j]; a[j] = *p; }",
    "carried_in_vector": "float2 v = 0; for (int j = i; j < n; j += get_global_size(0)) { v[0] += b[j]; a[j] = v[0]; }",
    "in_case": "int j = i; switch (n > 0) { case 1: ; int j = n - 1 - i; default: a[i] = b[j]; }",
    "falls_through": "int j = i; switch (n & 1) { case 0: j = n - 1 - i; case 1: a[i] = b[j]; }",
    "either_side": "int j = i; if (s > 0) j = n - 1 - i; else j = i; a[i] = b[j];",
    "short_circuit": "int j = n - 1 - i; if (s < 0 && (j = i)) return; a[i] = b[j];",
    "next_pass": "int j = i; float x; for (int k = 0; k < 2; k++) { x = b[j]; j = n - 1 - i; } a[i] = x;",
    "window": "float x = 0; for (int k = 2; k >= 0; k--) x += b[i + k]; a[i] = x * 0.3f;",
    "counter_moved": "float x = 0; for (int k = 0; k < 1; k++) { k += 9; x += b[i + k]; } a[i] = x;",
    "after_loop": "int k; for (k = 0; k < 1; k++) a[i] = t; a[i] += b[i + k];",
    "stepped_pointer": "global float *p = b + i; p++; a[i] = *p++; a[i] += *p;",
    "returned_pointer": "a[i] = *beyond(b, i);",
    "named_like_a_builtin": "vload_and_bump(a + 1, i);",
    "pointer_in_struct": "struct { global float *p; } h = {b + 1}; a[i] = h.p[i];",
    "chained_id": "int id; int same = id = get_global_id(0); for (int j = get_global_id(0); j < n; j += get_global_size(0)) a[j] = id;",
    "counted": "atomic_add((global int *)a + (i & 3), 1);",
    "ticketed": "if (atomic_inc((global int *)a + (i & 3)) < 0) b[i] = s;",
    "tiled": "local float tile[8]; tile[get_local_id(0)] = b[i]; barrier(CLK_LOCAL_MEM_FENCE); a[i] = tile[7 - get_local_id(0)];",
}  # fmt: skip


@pytest.fixture(scope="module")
def library(context):
    source = PRELUDE + "".join(
        f"kernel void {name}({HEAD}) {{ int i = get_global_id(0); {body} }}\n"
        for name, body in (OWN | TEMPTING).items()
    )
    program = Kernels(context, source, ["-DFACTOR=0.4f", "-D", "SHIFT=2"])
    yield {name: getattr(program, name) for name in OWN | TEMPTING}


@pytest.fixture
def tiles_only(monkeypatch):
    """Allow only tiles, since large launches could otherwise run as phases too."""
    monkeypatch.setattr(machines, "_TIMED_WORK_ON_A_CPU", 0)
    of = machines.Machine.of
    monkeypatch.setattr(machines.Machine, "of", lambda device, **_: of(device, may_overlap=True))


def launcher(queue, library, n):
    order = upload(queue, np.random.default_rng(1).permutation(n).astype(i32))

    def launch(cb, name, a, b, s=0.731, t=0.177, items=n):
        items = 8 * max(n // 32, 1) if "get_global_size" in (OWN | TEMPTING)[name] else items
        cb.nd_range_kernel(library[name], (items,), (8,), a, b, order, f32(s), f32(t), i32(n))

    return launch


@pytest.mark.parametrize("is_large", [False, True], ids=["small", "large"])
def test_element_wise_kernels_become_one_launch(queue, library, is_large, generator):
    n = large(queue.device) if is_large else 256
    launch = launcher(queue, library, n)
    names = [name for name in OWN if not is_large or name not in ("looped", "one_pass", "groups")]
    if queue.device.type & cl.device_type.GPU:  # whose compiler may fuse the other product
        names.remove("named_product")

    def record(cb, a, b, c):
        for name in names:
            launch(cb, name, a, b)
            launch(cb, "two_products", c, a)
        cb.copy_buffer(b, c, 4 * n)
        cb.barrier()
        cb.fill_buffer(a, f32(0.3), 0, 2 * n)
        launch(cb, "two_products", a, a)

    report = both_ways(queue, noise(n), record, repeat=1 if is_large else 3)
    if is_rusticl(queue):
        assert {run.kind for run in report.merged} == {"element-wise"}
        return
    assert [(run.kind, run.commands) for run in report.merged] == [
        ("element-wise", 2 * len(names) + 3)
    ]


@pytest.mark.parametrize("is_large", [False, True], ids=["small", "large"])
def test_each_hazard_between_element_wise_neighbours(queue, library, is_large):
    n = large(queue.device, barely=True) if is_large else 320
    launch = launcher(queue, library, n)

    def record(cb, a, b, c):
        for name in TEMPTING:
            launch(cb, "late_product", b, c)
            launch(cb, name, a, b)
            launch(cb, "two_products", b, a)
            launch(cb, "two_products", c, b)

    report = both_ways(queue, noise(n), record)
    assert report.launches < report.commands / (1.2 if is_large else 4)
    assert "returns" in next(each.reason for each in report.unmerged if each.name == "ticketed")


@pytest.mark.parametrize("seed", range(6))
def test_random_programs(any_queue, queue, library, seed):
    choose = random.Random(seed)
    n = choose.choice([64, 520, large(queue.device, barely=True) // 2 * 2]) if seed % 3 else 96
    launch, step = launcher(queue, library, n), queue.device.mem_base_addr_align // 8
    names = choose.sample(sorted(OWN), 5) * 3 + choose.sample(sorted(TEMPTING), 4)

    def record(cb, *buffers):
        choose.seed(seed)
        views = [[each, each.get_sub_region(step, 4 * (n + PAD))] for each in buffers]
        for _ in range(40):
            a, b = (each[choose.random() < 0.1] for each in choose.sample(views, 2))
            action, offset = choose.random(), choose.choice([0, 0, 4, 2])
            if action < 0.1:
                cb.copy_buffer(a, b, 4 * n, offset // 4 * 4, choose.choice([0, 4]))
            elif action < 0.15:
                cb.fill_buffer(a, np.uint16(0x3F11), offset, n)
            else:
                name = choose.choice(names)
                b = a if name in OWN and choose.random() < 0.2 else b
                launch(
                    cb, name, a, b, choose.random(), choose.random(), n - 8 * choose.randrange(2)
                )
            cb.barrier()

    report = both_ways(any_queue, noise(n + step // 4, seed), record, repeat=2)
    assert report.merged


def test_a_launch_that_races_with_itself_is_left_alone(queue, library):
    launch, cb, a = launcher(queue, library, 64), CommandBuffer(queue), upload(queue, noise(64)[0])
    for _ in range(2):
        launch(cb, "ahead", a, a)
    cb.finalize(optimize=True)
    assert "Not merged: 1 and 1 more, ahead at" in str(cb.optimization_report())
    assert "Write to a separate buffer" in str(cb.optimization_report())


@pytest.mark.parametrize("seed", range(4))
def test_random_array_expressions(queue, seed, doubles):
    n, results = [40, 1000, 300, large(queue.device, barely=True)][seed], []
    for optimize in False, True:
        choose = random.Random(seed)
        fields = [cl_array.to_device(queue, each[:n]) for each in noise(n, seed)]
        counts, phases = (
            cl_array.arange(queue, n, dtype=i32),
            (fields[0] + np.complex64(1j) * fields[1]).astype(np.complex64),
        )
        with capture(queue, optimize=optimize) as cb:
            for _ in range(12):
                x, y, z = choose.sample(fields, 3)
                match choose.randrange(8):
                    case 0:
                        x[:] = 0.3 * y + z * 0.6
                    case 1:
                        x[1:] = (y * z)[1:] + z[:-1] * 0.5
                    case 2:
                        x *= y
                    case 3:
                        x[:] = clmath.sin(y) / (2 + clmath.exp(-z)) + clmath.sqrt(abs(x))
                    case 4:
                        x[:] = y / cl_array.sum(abs(z) + 1)
                    case 5:
                        counts += (x > y).astype(i32)
                        x[:] = cl_array.if_positive(counts - 9, y, z)
                    case 6:
                        phases[:] = phases * np.complex64(0.6 + 0.7j) + x
                    case 7:
                        x[: n // 2] = y[n // 2 :] - 0.25
        state = *fields, counts, phases
        values = [each.get() for each in state]
        for start in map(np.zeros_like, values), values:  # the merge is checked on the first
            for array, each in zip(state, start, strict=True):
                array.set(each)
            cb.enqueue(repeat=2).wait()
        results.append([each.get().tobytes() for each in state])
    assert results[0] == results[1]
    report = cb.optimization_report()
    assert report.merged and "lost its build options" not in str(report)


@pytest.mark.parametrize(("half", "merges"), [("0.5f", True), ("0.5", False)])
def test_kernels_of_opencl_c_1_1(queue, half, merges):
    source = f"""inline float halved(float x) {{ return x * {half}; }}
        kernel void old(global float *a) {{ a[get_global_id(0)] = halved(a[get_global_id(0)]); }}"""
    kernels = Kernels(queue.context, source, ["-cl-std=CL1.1", "-w"])
    start = np.arange(N, dtype=f32)
    x, cb = cl_array.to_device(queue, start), CommandBuffer(queue)
    for _ in range(3):
        cb.nd_range_kernel(kernels.old, (N,), None, x)
    cb.finalize(optimize=True)
    cb.enqueue().wait()
    assert np.array_equal(x.get(), start / 8)
    assert [each.commands for each in cb.optimization_report().merged] == [3] * merges
    assert ("with no f" in str(cb.optimization_report())) != merges


def test_only_the_options_of_array_kernels_are_taken_for_granted(queue, monkeypatch):
    def report_of(kernel, *arguments):
        cb = CommandBuffer(queue)
        for _ in range(2):
            cb.nd_range_kernel(kernel, (N,), (N,), *arguments)
        cb.finalize(optimize=True)
        return cb.optimization_report()

    x, fast = cl_array.zeros(queue, N, f32), "-cl-fast-relaxed-math"
    own = elementwise.get_copy_kernel(queue.context, x.dtype, x.dtype)
    assert report_of(own, x, x.copy(), N).merged
    alike = elementwise.get_elwise_kernel(
        queue.context, "float *dest, float *src", "dest[i] = src[i]", name="copy", options=[fast]
    )
    assert not report_of(alike, x, x.copy(), N).merged
    with monkeypatch.context() as patch:
        patch.setenv("PYOPENCL_BUILD_OPTIONS", fast)
        context = cl.Context([queue.device])
        queue = cl.CommandQueue(context)
        x = cl_array.zeros(queue, N, f32)
        forced = elementwise.get_copy_kernel(context, x.dtype, x.dtype)
        assert not report_of(forced, x, x.copy(), N).merged


# The first is merged. In the others a compiler may know both factors, in one form of the kernel.
PRODUCTS = [
    "float sum = 0; for (int k = 0; k < 2; k++) sum += b[i + k]; a[i] = sum * .3f - l * s + .3f * .7f;",
    "a[i] = b[i] - l * .01f;",
    "a[i] = b[i] - (i & 15) * .013f;",
    "a[i] = b[i] - (get_local_size(0) + 3) * .013f;",
    "a[i] = b[i] - (l < 5 ? .3f : .7f) * .13f;",
    "float x = b[i]; if (i & 1) x = .3f; a[i] = b[i] - x * .13f;",
    "a[i] = b[i] - table[i & 1] * .13f;",
    "a[i] = l; a[i] = b[i] - a[i] * .013f;",
    "put(a + i, l); a[i] = b[i] - a[i] * .013f;",
    "a[i] = b[i] - place() * .013f;",
    "a[i] = less(b[i], l);",
    "a[i] = mad((float)l, -.013f, b[i]);",
    "float x = b[i]; for (int k = 0; k < get_local_size(0); k++) x -= k * .0013f; a[i] = x;",
]  # fmt: skip


def test_a_product_that_the_compiler_may_know_is_not_merged(queue):
    source = """
    constant float table[2] = {.3f, .7f};
    void put(global float *p, float x) { *p = x; }
    float place(void) { return get_local_id(0); }
    float less(float x, float by) { return x - by * .013f; }"""
    source += "".join(
        f"kernel void k{number}(global float *a, global float *b, float s)"
        f"{{ size_t i = get_global_id(0), l = get_local_id(0); {body} }}"
        for number, body in enumerate(PRODUCTS)
    )
    program = Kernels(queue.context, source)

    def record(cb, b, *results):
        for number, a in enumerate(results):
            for _ in range(2):
                cb.nd_range_kernel(getattr(program, f"k{number}"), (256,), (16,), a, b, f32(0.7))

    report = both_ways(queue, noise(256, buffers=1 + len(PRODUCTS)), record)
    reasons = [each.reason for each in report.unmerged if each.name != "k0"]
    assert all("ahead of time" in each for each in reasons)
    # NVIDIA's compiler knows no ids, and they can be hidden from it in the merged kernel too.
    assert len(reasons) == 2 * (4 if is_nvidia(queue.device) else len(PRODUCTS) - 1)
    assert report.merged or is_rusticl(queue)


@pytest.mark.parametrize(("shape", "kinds"), [((64,), 1), ((1, 64), 1), ((1, 1), 24)])
def test_no_command_is_lost_to_a_limit_on_loops(queue, shape, kinds):
    """The check's long batches see only zeros, so it cannot tell."""
    body = "int i = get_global_id(1); a[i] += b[i];"
    if len(shape) == 1:
        body = "for (int i = get_global_id(0); i < 64; i += get_global_size(0)) a[i] += b[i];"
    names = [f"k{number}" for number in range(kinds)]
    source = "".join(
        f"kernel void {name}(global int *a, global int *b) {{ {body} }}" for name in names
    )
    program, a, b = Kernels(queue.context, source), zeros(queue, shape[-1]), zeros(queue, shape[-1])
    cb, repeat = CommandBuffer(queue), 3000 // kinds if is_rusticl(queue) else 20
    for name in names:
        cb.nd_range_kernel(getattr(program, name), shape, None, a, b)
    cb.finalize(optimize=True)
    for _ in range(2):
        run(cb, repeat=repeat)
    cl.enqueue_fill_buffer(queue, b, i32(1), 0, b.size)
    run(cb, repeat=repeat)
    holds(queue, a, kinds * repeat)
    assert cb.optimization_report().merged


def test_library_functions_round_as_they_did(queue):
    calls = ["sin(x)", "exp(x)", "log(x)", "pow(x, 1.3f)", "tanh(x)", "sqrt(x)", "rsqrt(x)"]
    calls += ["native_recip(x)", "native_exp(x)", "mad(x, x, 0.1f)", "mix(x, 0.3f, x)", "0.7f / x"]
    source = "".join(
        f"kernel void k{number}(global float *to, global float *from)"
        f"{{ float x = from[get_global_id(0)]; to[get_global_id(0)] = {call}; }}"
        for number, call in enumerate(calls)
    )
    program = Kernels(queue.context, source)

    def record(cb, given, *results):
        for number, result in enumerate([*results, results[-1]]):
            cb.nd_range_kernel(
                getattr(program, f"k{min(number, len(calls) - 1)}"), (509,), None, result, given
            )

    assert both_ways(queue, noise(509, buffers=len(calls) + 1), record).merged


def test_stencils_and_reductions_run_as_phases(queue, generator):
    source = """
    kernel void blur(global float *to, global const float *from) {
        int x = get_global_id(0), y = get_global_id(1), w = get_global_size(0) + 2;
        to[y * w + x] = 0.3f * (from[y * w + x - 1] + from[(y + 1) * w + x]) + get_local_id(1);
    }
    kernel void total(global float *to, global const float *from, local float *part) {
        local float base;
        int l = get_local_id(0);
        part[l] = from[get_global_id(0)];
        if (l == 0) base = from[0];
        for (int span = get_local_size(0) / 2; span; span /= 2) {
            barrier(CLK_LOCAL_MEM_FENCE);
            if (l < span) part[l] += part[l + span];
        }
        if (l == 0) to[get_group_id(0)] = part[0] / 64 + base;
    }"""
    program = Kernels(queue.context, source)
    blur, total = program.blur, program.total

    def record(cb, a, b, c):
        for _ in range(3):
            cb.nd_range_kernel(blur, (12, 6), (4, 2), b, a, global_offset=(1, 1))
            cb.nd_range_kernel(blur, (12, 6), (4, 3), c, b, global_offset=(1, 1))
            cb.nd_range_kernel(total, (32,), (32,), a, c, cl.LocalMemory(128))

    report = both_ways(queue, noise(128), record, repeat=3)
    assert {run.kind for run in report.merged} == {"phases"}
    on_intel = generator == "straight-line" and queue.device.platform.name == "Intel(R) OpenCL"
    assert report.launches == (1 if on_intel or queue.device.type & cl.device_type.GPU else 6)


def test_programs_keep_their_own_names_and_macros(queue):
    template = """
    #define K {0}
    typedef {1} real;
    typedef real real;
    enum {{ BIAS = {0} }};
    static real f(void) {{ return K; }}
    kernel void apply(global real *a, global real *none) {{ a[get_global_id(0)] *= f() + BIAS + !none; }}
    kernel void unreadable(global int *a) {{ goto end; end: a[0] = __LINE__; }}
    """
    programs = [
        Kernels(queue.context, template.format(*each)) for each in [(2, "int"), (3, "uint")]
    ]

    def record(cb, a):
        for program in programs * 2:
            cb.nd_range_kernel(program.apply, (N,), None, a, None)

    assert both_ways(queue, [np.arange(N, dtype=i32)], record).launches == 1


def test_structs_are_copied_whole(queue, generator):
    source = """
    typedef struct { int x, y; } two;
    kernel void given(global int *a, two t) { a[get_global_id(0)] += t.y; }
    kernel void loaded(global int *a, global two *p) { two t = *p; a[get_global_id(0)] += t.y; }"""
    program = Kernels(queue.context, source)

    def record(cb, a, b):
        cb.nd_range_kernel(program.given, (N,), None, a, np.int64(3 << 32))
        cb.nd_range_kernel(program.loaded, (N,), None, a, b)

    assert both_ways(queue, [np.arange(N, dtype=i32)] * 2, record).merged or is_rusticl(queue)


def test_an_item_may_own_several_elements(queue, tiles_only):
    source = """
    kernel void both(global float *a) { int i = get_global_id(0); a[2 * i] *= 2; a[2 * i + 1] += 3; }
    kernel void next(global float *a) { int i = get_global_id(0); a[2 * i + 2] *= 0.7f; }
    """
    program, n = Kernels(queue.context, source), large(queue.device)

    def record(cb, a):
        for kernel in program.both, program.both, program.next, program.next:
            cb.nd_range_kernel(kernel, (n,), None, a)

    report = both_ways(queue, noise(2 * n, buffers=1), record)
    assert [(run.first, run.last) for run in report.merged] == [(1, 2), (3, 4)]


def test_large_grids_that_keep_to_their_own_elements_are_merged(queue, tiles_only):
    source = """
    size_t place(void) {
        return (get_global_id(2) * get_global_size(1) + get_global_id(1)) * get_global_size(0) + get_global_id(0);
    }
    kernel void rows(global float *a, global float *b) { a[place()] = b[place()] * 0.7f + get_global_id(1); }
    kernel void columns(global float *a, global float *b) {
        a[get_global_id(0) * get_global_size(1) + get_global_id(1)] = b[place()];
    }"""
    program, n = Kernels(queue.context, source), large(queue.device)

    def record(cb, a, b):
        for shape in (96, n // 96), (24, 3, n // 72), (n,):
            cb.nd_range_kernel(program.rows, shape, None, a, b)
            a, b = b, a
        cb.nd_range_kernel(program.columns, (96, n // 96), None, a, b)

    report = both_ways(queue, noise(n, buffers=2), record)
    assert [(run.kind, run.commands) for run in report.merged] == [("element-wise", 3)]


def test_a_failed_build_leaves_only_its_own_commands(queue, kernels, monkeypatch):
    build = merged.programs.build
    broken = lambda device, source, *rest: build(device, source.replace("* 3", "* * 3"), *rest)  # noqa: E731
    monkeypatch.setattr(merged.programs, "build", broken)

    def record(cb, a):
        for kernel in kernels.add, kernels.add, kernels.stir, kernels.stir:
            cb.nd_range_kernel(kernel, (N,), None, a, i32(2))

    report = both_ways(queue, [np.zeros(N, i32)], record)
    assert [each.id for each in report.unmerged if "could not build" in each.reason] == [3, 4]
    assert report.launches == 3


def test_a_long_recording_builds_one_program(queue, kernels, monkeypatch):
    sources, build, choose = set(), merged.built, random.Random(0)
    monkeypatch.setattr(
        merged, "built", lambda source, *rest: sources.add(source) or build(source, *rest)
    )
    add, stir = kernels.add, kernels.stir

    def record(cb, *buffers):
        choose.seed(0)
        for _ in range(2500):
            kernel, buffer = choose.choice([add, stir]), choose.choice(buffers)
            cb.nd_range_kernel(kernel, (4,), None, buffer, i32(choose.randrange(99)))
        assert cb.capacity.used_commands == 2500

    report = both_ways(queue, np.zeros((80, 4), i32), record)
    assert len(sources) == 1
    assert report.launches < 40


def test_series_and_repeat_share_launches(queue, kernels, generator):
    values = np.arange(10_000, dtype=np.uint32)

    def record(cb, a):
        cb.nd_range_kernel(kernels.stir, (4,), None, a, Series(values))
        cb.nd_range_kernel(kernels.add, (4,), None, a, i32(1))

    repeat = 2100 if queue.device.platform.name == "Oclgrind" else 5000  # either is over one batch
    assert both_ways(queue, [np.zeros(4, i32)], record, repeat).launches == 1


def test_updates_and_rebind_are_proved_again(queue, kernels, gate, tiles_only):
    source = "kernel void take(global int *a, global int *b, int k) { int i = get_global_id(0); a[i] += b[i + k]; }"
    program, n = Kernels(queue.context, source), large(queue.device)
    start = np.arange(n + 1, dtype=i32)
    a, b, c = (upload(queue, start) for _ in range(3))
    cb = CommandBuffer(queue, mutable=True)
    first = cb.nd_range_kernel(kernels.add, (n,), None, b, i32(1))
    second = cb.nd_range_kernel(program.take, (n,), None, a, b, i32(0))
    cb.finalize(optimize=True)
    x, y, z = start.copy(), start.copy(), start.copy()

    def check(launches, target, added, shift, **options):
        assert launches is None or cb.optimization_report().launches == launches
        done = cb.enqueue(**options)
        y[:n] += added
        target[:n] += y[shift : n + shift]
        return done

    done = check(1, x, 1, 0, wait_for=[gate], events=True)
    assert done.event_of(first) == done.event_of(second)
    cb.update(first, args={1: i32(5)})
    done = check(None, x, 5, 0, events=True)
    assert done.event_of(first) != done.event_of(second)  # plain, until merging again would pay
    cb.update(first, args={1: Series(np.full(3, 7, i32))})
    check(1, x, 7, 0)
    cb.rebind(a, c)
    check(1, z, 7, 0)
    cb.update(second, args={2: i32(1)})
    check(2, z, 7, 1)
    gate.set_status(0)
    for buffer, expected in (a, x), (b, y), (c, z):
        holds(queue, buffer, expected)


def test_a_command_that_keeps_changing_is_left_unmerged(queue, kernels):
    data, cb = zeros(queue), CommandBuffer(queue, mutable=True)
    points = [cb.nd_range_kernel(kernels.add, (N,), None, data, i32(1)) for _ in range(5)]
    cb.finalize(optimize=True)
    for value in range(4):
        cb.update(points[2], args={0: data, 1: i32(value)})
        run(cb)
    run(cb, repeat=20)
    done = cb.enqueue(events=True)
    assert done.event_of(points[0]) == done.event_of(points[1]) != done.event_of(points[2])
    holds(queue, data, 4 * 4 + 6 + 21 * 7)
    assert [each.id for each in cb.optimization_report().unmerged] == [3]
    assert cb.remap(make_queue(queue.context)).optimization_report().launches == 1


def test_there_is_no_report_without_optimization(queue):
    cb = CommandBuffer(queue)
    cb.finalize()
    with refused(-59, "optimize=True"):
        cb.optimization_report()
