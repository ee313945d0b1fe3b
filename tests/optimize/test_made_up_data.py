"""A merge must hold for data that its first execution did not have."""

import numpy as np
import pyopencl as cl
import pyopencl.array as cla
import pytest
from support import Kernels, N, both_ways, holds, i32, is_nvidia, run, upload, zeros

import cmdbuf
from cmdbuf.kernels import compiler
from cmdbuf.kernels.dataflow import Dataflow
from cmdbuf.kernels.options import BuildOptions
from cmdbuf.kernels.source import Kernel
from cmdbuf.optimize import calls

f32 = np.float32
HELPERS = """
int same(int x) { return x; }
int sign_of(int x) { if (x < 0) return -1; return 1; }
void put(int *to, int x) { *to = x; }
void bump(global int *p) { *p += 1; }
global int *next(global int *p) { return p + 1; }
"""
# The critical parameters, and the others that decide whether global memory is touched.
FLOWS = {
    "a[i] = b[i] * n + c[i] / 2;": ("", ""),
    "for (int k = 0; k < 3; k++) a[i] += b[i + k];": ("", ""),
    "a[i] = sign_of(b[i]);": ("", ""),
    "vstore2(vload2(i, b), i, a); atomic_add(c, n);": ("", ""),
    "a[i] = b[c[i] + n];": ("cn", ""),
    "a[i] = c[i]; b[a[i]] = 1;": ("ac", ""),
    "a[same(b[i])] = c[i];": ("b", ""),
    "a[1 + sign_of(b[i])] = c[i];": ("b", ""),
    "int j; put(&j, b[i]); a[j] = 1;": ("b", ""),
    "int j = 0, *p = &j; *p = b[i]; a[j] = 1;": ("b", ""),
    "int j[2] = {0}; j[1] = b[i]; a[j[i & 1]] = 1;": ("b", ""),
    "struct { int j[1]; } s, t; s.j[0] = b[i]; t = s; a[t.j[0]] = 1;": ("b", ""),
    "union { int j; float f; } u; u.f = b[i]; a[u.j] = 1;": ("b", ""),
    "local int j[9]; j[i] = b[i]; barrier(1); a[j[0]] = 1;": ("b", ""),
    "int j = 0; if (b[i]) j = 9; a[j] = 1;": ("b", ""),
    "int j = 0; switch (b[i]) { case 1: j = 9; } a[j] = 1;": ("b", ""),
    "a[*next(b)] = c[i];": ("b", ""),
    "global int *p = n ? b : c; a[*p] = 1;": ("bcn", ""),
    "a[vload2(0, b).x] = 1;": ("b", ""),
    "vstore2(vload2(b[i], c), n, a);": ("bn", ""),
    "atomic_inc(a + b[i]);": ("b", ""),
    "int e; frexp((float)b[i], &e); a[e] = 1;": ("b", ""),
    "int4 v = 0; a[i] = v[b[i]];": ("b", ""),
    "a[i] = c[i] % b[i];": ("b", ""),
    "for (int k = b[i]; k < 9; k++) a[i] += c[i];": ("b", ""),
    "for (int k = 0; k < 9; k += b[i]) a[i] += c[i];": ("b", ""),
    "int x = b[i]; do { x >>= 1; } while (x);": ("b", ""),
    "for (;;) { if (b[i]) break; }": ("b", ""),
    "if (b[0]) barrier(1);": ("b", ""),
    "int j[2]; if (b[i]) j[i] = 1;": ("b", ""),
    "struct { global int *p; } s = {b}; a[i] = *s.p;": ("abcn", ""),
    "a[i] = *(global int *)(size_t)n;": ("abcn", ""),
    "if (b[i]) a[i] = c[i];": ("", "b"),
    "a[i] = b[i] && c[i];": ("", "b"),
    "if (i >= b[0]) return; a[i] = c[i];": ("", "b"),
    "if (n) bump(a + i);": ("", "n"),
}


@pytest.mark.parametrize("body", FLOWS)
def test_a_kernels_critical_parameters_are_found(body):
    head = "kernel void k(global int *a, global int *b, global int *c, int n)"
    text = f"{HELPERS} {head} {{ int i = get_global_id(0); {body} }}"
    flow = Dataflow(compiler.isolated(lambda: Kernel("k", text, BuildOptions())))
    found = flow.critical, flow.predicates - flow.critical
    assert tuple("".join("abcn"[at] for at in sorted(each)) for each in found) == FLOWS[body]


SOURCE = """
kernel void mark(global float *to, global const float *from, float s) {
    int i = get_global_id(0);
    float x = from[i];
    if (x != 77) to[i] = x * s + 12345;
}
kernel void pass_on(global int *to, global const int *from) {
    to[get_global_id(0)] = from[get_global_id(0)];
}
kernel void gather(global int *to, global const int *from, global const int *at) {
    to[get_global_id(0)] += from[at[get_global_id(0)]];
}
kernel void guarded(global int *to, global const int *is_far) {
    if (is_far[get_global_id(0)]) to[(get_global_id(0) + 1) << 30] = 1;
}
kernel void kick_and_drift(global float *pairs, global float *forces, float dt) {
    int i = get_global_id(0);
    float force = 1 - pairs[2 * i];
    pairs[2 * i + 1] += force * dt;
    forces[i] = force;
    pairs[2 * i] += pairs[2 * i + 1] * dt;
}
"""


@pytest.fixture(scope="module")
def program(context):
    return Kernels(context, SOURCE)


def miscompile(monkeypatch, condition, *, only_with=""):
    """Make `mark` go wrong in a merged kernel, for some values."""
    write = calls.program

    def wrongly(*given):
        source = write(*given)
        return source.replace("12345", f"12345 + ({condition})") if only_with in source else source

    monkeypatch.setattr(calls, "program", wrongly)


@pytest.mark.parametrize("condition", ["x > 1 && x < 2", "x < -1e10f ? INFINITY : 0", "s != 0"])
def test_a_fault_that_zeros_would_hide_is_found(queue, program, monkeypatch, condition):
    miscompile(monkeypatch, condition)
    mark, (x, y) = program.mark, (cla.zeros(queue, 256, f32) for _ in range(2))

    @cmdbuf.jit(optimize=True, strict=True)
    def step(s):
        for _ in range(2):
            mark(queue, (256,), None, y.data, x.data, f32(s))

    with pytest.warns(RuntimeWarning, match="gave other bits"):
        for s in [0.0, -0.0] * 4:  # which change, and so are no constants of the merge
            step(s)
            y.get()
    values = np.resize(f32([1.5, -(2**40)]), 256)
    x.set(values)
    step(2.0)
    np.testing.assert_array_equal(y.get(), values * f32(2) + f32(12345))


def test_a_loops_launch_is_checked_on_made_up_data_too(queue, program, monkeypatch):
    if queue.device.platform.name in ("rusticl", "Oclgrind"):
        pytest.skip("no loop's arguments are streamed to the device")
    miscompile(monkeypatch, "x > 1 && x < 2", only_with="stream_words")
    mark, (x, y) = program.mark, (cla.zeros(queue, 256, f32) for _ in range(2))

    def body(_, k):
        mark(queue, (256,), None, y.data, x.data, f32(k))
        return None, None

    with pytest.warns(RuntimeWarning, match="gave other bits"):
        for _ in range(3):
            cmdbuf.scan(body, None, range(200), optimize=True, strict=True)
            queue.finish()
    x.fill(1.5)
    cmdbuf.scan(body, None, range(200), optimize=True, strict=True)
    assert (y.get() == 12345 + 1.5 * 199).all()


def test_indices_and_guards_keep_their_real_values(queue, program):
    """Made-up indices would reach far out of bounds."""
    order = np.random.default_rng(0).permutation(N).astype(i32)
    first, values = upload(queue, order), upload(queue, np.arange(N, dtype=i32))
    second, at, to, is_far = (zeros(queue) for _ in range(4))
    cb = cmdbuf.CommandBuffer(queue)
    cb.nd_range_kernel(program.pass_on, (N,), None, second, first)
    cb.copy_buffer(at, second, 4 * N)
    cb.nd_range_kernel(program.gather, (N,), None, to, values, at)
    cb.nd_range_kernel(program.guarded, (N,), None, to, is_far)
    cb.finalize(optimize=True)
    for _ in range(3):
        run(cb, repeat=2)
    holds(queue, to, 6 * order)
    assert cb.optimization_report().launches == 1


def test_indices_that_change_places_in_a_loop_keep_their_real_values(queue, program):
    gather, pass_on = program.gather, program.pass_on
    order = np.roll(np.arange(N, dtype=i32), 1)
    values, total = cla.arange(queue, N, dtype=i32), cla.zeros(queue, N, i32)

    def body(state, _):
        now, later, spare = state
        gather(queue, (N,), None, total.data, values.data, now.data)
        pass_on(queue, (N,), None, spare.data, now.data)
        return (later, spare, now), None

    start = tuple(cla.to_device(queue, order) for _ in range(3))
    for _ in range(3):
        cmdbuf.scan(body, start, length=100, optimize=True, strict=True)
    np.testing.assert_array_equal(total.get(), 300 * order)


def test_a_work_item_reads_what_it_has_just_stored_in_interleaved_data(queue, program, generator):
    pairs, forces = zeros(queue, 512), zeros(queue, 256)
    cb = cmdbuf.CommandBuffer(queue)
    for _ in range(2):
        cb.nd_range_kernel(program.kick_and_drift, (256,), (1,), pairs, forces, f32(0.25))
    cb.finalize(optimize=True)
    run(cb)
    expected = np.arange(512, dtype=f32)
    cl.enqueue_copy(queue, pairs, expected)
    run(cb)
    for _ in range(2):  # which is exact
        expected[1::2] += (1 - expected[::2]) / 4
        expected[::2] += expected[1::2] / 4
    holds(queue, pairs, expected, f32)
    assert cb.optimization_report().launches == 1


EVERYWHERE, ON_NVIDIA, NOWHERE = range(3)
# Each sets r, from a float x and the ints j and k, which are data; n is 7, and z is 0.
RESULTS = {
    "r = convert_short_sat(x);": EVERYWHERE,
    "r = (uchar)clamp(x, 0.0f, 255.0f);": EVERYWHERE,
    "r = (short)(i + 0.5f);": EVERYWHERE,
    "r = as_int(x) >> k;": EVERYWHERE,
    "r = j / 3 + j % n + j / (int)get_global_size(0);": EVERYWHERE,
    "r = (int)x;": ON_NVIDIA,
    "r = as_int((float)(int)x);": ON_NVIDIA,
    "r = convert_uint_rte(x);": ON_NVIDIA,
    "r = j / k;": ON_NVIDIA,
    "r = j; r %= k;": ON_NVIDIA,
    "r = k > 0 ? j / z : 0;": ON_NVIDIA,
    "r = (short)x;": NOWHERE,
    "ushort s = x; r = s;": NOWHERE,
    "short s = j; s *= 2.5f; r = s;": NOWHERE,
    "r = convert_uchar2((float2)x).y;": NOWHERE,
    "r = (char)clamp(x, 0.0f, 255.0f);": NOWHERE,
    "r = j > 0 ? (uchar)(i + 200.5f) : 0;": NOWHERE,
}


def test_results_that_opencl_leaves_unspecified_are_those_of_a_plain_launch(queue):
    source = "".join(
        f"""kernel void k{number}(global int *to, global float *xs, global int *js, int n, int z) {{
            int i = get_global_id(0), j = js[i], k = js[i + 1] % 4, r;
            float x = xs[i]; {body} to[i] = r; }}"""
        for number, body in enumerate(RESULTS)
    )
    program, chance = Kernels(queue.context, source), np.random.default_rng(0)
    xs = f32(chance.standard_normal(204) * 2.0 ** chance.integers(40, size=204))
    xs[::17], xs[1::17] = np.nan, np.inf
    js = chance.integers(-(2**31), 2**31, 204, i32)

    def record(cb, xs, js, *results):
        for number, to in enumerate(results):
            for _ in range(2):
                kernel = getattr(program, f"k{number}")
                cb.nd_range_kernel(kernel, (203,), None, to, xs, js, i32(7), i32(0))

    initial = [xs, js, *np.zeros((len(RESULTS), 203), i32)]
    left = {each.name: each.reason for each in both_ways(queue, initial, record).unmerged}
    most = ON_NVIDIA if is_nvidia(queue.device) else EVERYWHERE
    assert set(left) == {f"k{n}" for n, where in enumerate(RESULTS.values()) if where > most}
    assert all("may give another result" in each for each in left.values())


def test_a_divisor_that_changes_may_become_zero(queue):
    program = Kernels(queue.context, "kernel void k(global int *a, int n) { a[0] += 60 / n; }")
    data, cb = zeros(queue, 1), cmdbuf.CommandBuffer(queue)
    for _ in range(2):
        cb.nd_range_kernel(program.k, (1,), None, data, cmdbuf.Series(i32([1, 2, 3])))
    cb.finalize(optimize=True)
    run(cb, repeat=3)
    holds(queue, data, 220)
    assert ("the divisor is zero" in str(cb.optimization_report())) != is_nvidia(queue.device)
