"""Straight-line code: elements that stay in variables, and loops whose arguments are streamed to the device."""

import itertools
import os
import random
import runpy
import types
from functools import partialmethod

import numpy as np
import pyopencl as cl
import pyopencl.array as cla
import pytest
from pyopencl.clrandom import PhiloxGenerator
from pyopencl.elementwise import ElementwiseKernel
from support import (
    Kernels,
    both_ways,
    holds,
    i32,
    is_nvidia,
    is_rusticl,
    large,
    make_image,
    make_svm,
    noise,
    python,
    run,
    script,
    svm_values,
    upload,
    zeros,
)

import cmdbuf
from cmdbuf.optimize import calls
from cmdbuf.replay import reading, streaming, timing

f32 = np.float32
SOURCE = """
#define KERNEL(name, body) kernel void name(global float *z, global float *x, global float *y, float s, float t) \\
    { int i = get_global_id(0); body; }
KERNEL(product, z[i] = x[i] * y[i])
KERNEL(scaled, z[i] = s * x[i])
KERNEL(sum, z[i] = x[i] + y[i])
KERNEL(less, z[i] = x[i] * y[i] - z[i])
KERNEL(mixed, z[i] = s * x[i] - t * y[i])
KERNEL(crossed, z[i] = y[i] * x[i] - x[i] * z[i])
KERNEL(settled, z[i] = clamp(x[i], -2.0f, 2.0f))
KERNEL(literal, z[i] = 0.3f)
KERNEL(uniform_part, z[i] = x[i] - s * t)
KERNEL(skipped, return; z[i] = x[i])
KERNEL(ramp, z[i] = i * s)
KERNEL(on_a_ramp, z[i] = i * s + x[i] * t)
KERNEL(bits, ((global uint *)z)[i] = ((global uint *)x)[i] ^ 5)
kernel void count(global int *n, global int *done, int limit) { done[0] = ++n[0] >= limit; }
kernel void shifted(global uint *to, global const uint *from, uint k) {
    int i = get_global_id(0);
    to[i] = from[(i + 1) % get_global_size(0)] * 3 + k;
}
kernel void stepped(global uint *to, global const uint *from, uint k) { int i = get_global_id(0); to[i] = from[i + 1] * 3 + k; }
kernel void busy(global uint *a, global const int *passes) {
    uint x = a[get_global_id(0)];
    for (int k = 0; k < passes[0]; k++) x = x * 3 + 1;
    a[get_global_id(0)] = x;
}
"""
SIMPLE = [
    "product",
    "scaled",
    "sum",
    "less",
    "mixed",
    "crossed",
    "literal",
    "uniform_part",
    "bits",
    "skipped",
    "ramp",
    "on_a_ramp",
]


@pytest.fixture(scope="module")
def program(context):
    return Kernels(context, SOURCE)


@pytest.fixture
def straight(queue):
    if is_rusticl(queue):
        pytest.skip("the driver cuts long loops short")


@pytest.fixture
def sources(monkeypatch, straight):
    seen, program = [], calls.program
    monkeypatch.setattr(calls, "program", lambda *a: seen.append(program(*a)) or seen[-1])
    return seen


@pytest.fixture
def launches(monkeypatch, straight, device):
    """Collect the number of steps in each launch that read its arguments from a stream."""
    if device.platform.name == "Oclgrind":
        pytest.skip("the device is too slow for a loop to run far ahead of it")
    steps = []

    def counting(self, launch_next, stream, *rest):
        before, submission = stream.executions, launch_next(self, stream, *rest)
        if submission and not self.is_checking:
            steps.append(stream.executions - before)
        return submission

    for kind in streaming.StreamLauncher, reading.ReadingLauncher:
        monkeypatch.setattr(kind, "launch_next", partialmethod(counting, kind.launch_next))
    return steps


def test_no_product_is_fused_across_calls(queue, program, sources, request):
    for seed in range(60 if request.config.getoption("--long") else 4):

        def record(cb, *buffers, seed=seed):
            choose = random.Random(seed)
            for number in range(24):
                z, x, y = choose.choices(buffers, k=3)
                name = "settled" if number % 3 == 2 else choose.choice(SIMPLE)
                scalars = (f32(choose.choice([0.7, 0.7, 1.3])) for _ in "st")
                cb.nd_range_kernel(getattr(program, name), (500,), None, z, x, y, *scalars)

        assert both_ways(queue, noise(500, seed, buffers=6), record, repeat=2).launches == 1
    assert "cmdbuf_promoted" in sources[0] or queue.device.platform.name == "Oclgrind"


def test_only_temporaries_stay_out_of_memory(queue, sources):
    values = np.random.default_rng(0).random((2, large(queue.device)), f32)
    results = []
    for optimize in False, True:
        x, y = (cla.to_device(queue, each) for each in values)
        with cmdbuf.capture(queue, optimize=optimize) as cb:
            kept = x * y + x
            x[:] = (kept * f32(0.3) - y * y) * (x + y) * f32(0.1)
        for _ in range(2):
            run(cb, repeat=2)
        results.append([each.get().tobytes() for each in (x, y, kept)])
    assert results[0] == results[1]
    assert cb.optimization_report().launches == 1
    if queue.device.platform.name != "Oclgrind":
        assert sources[0].count(") = c") <= 3  # of nine results


def test_a_temporary_that_is_read_at_another_place_reaches_memory(queue, straight):
    x = cla.arange(queue, 300, dtype=i32)
    expected = x.get()

    def step(x):
        doubled = (x + 1) * 2
        x[1:] = (doubled[:-1] + doubled[1:]) * 3

    cb = cmdbuf.capture_step(lambda: step(x), queue, optimize=True)
    x.set(expected)
    for _ in range(3):
        run(cb)
        step(expected)
    np.testing.assert_array_equal(x.get(), expected)
    assert cb.optimization_report().launches == 1


@pytest.mark.parametrize(
    ("limit", "obstacle"), [(1, ""), (70, ""), (1000, ""), (70, "series"), (70, "write-only")]
)
def test_until_is_tested_on_the_device(queue, program, kernels, launches, limit, obstacle):
    flags = cl.mem_flags.WRITE_ONLY if obstacle == "write-only" else cl.mem_flags.READ_WRITE
    n, done, data = zeros(queue, 1), upload(queue, i32([0]), flags), zeros(queue)
    amounts = np.arange(9000, dtype=i32) if obstacle == "series" else np.full(9000, 3, i32)
    cb = cmdbuf.CommandBuffer(queue, mutable=True)
    cb.nd_range_kernel(program.count, (1,), None, n, done, i32(limit))
    cb.nd_range_kernel(
        kernels.add, (64,), None, data, cmdbuf.Series(amounts) if obstacle == "series" else i32(3)
    )
    cb.finalize(optimize=True)
    for turn in range(1, 5):
        cl.enqueue_fill_buffer(queue, n, i32(0), 0, 4)
        cb.rebind(done, done := upload(queue, i32([0]), flags))
        submission = cb.enqueue(repeat=5000, until=done)
        submission.wait()
        assert submission.executions == limit
        holds(queue, n, limit)
        holds(queue, data, amounts[: turn * limit].sum())
    assert not launches if obstacle else max(launches) >= limit - 1


@pytest.mark.parametrize(("name", "is_large"), [("shifted", False), ("stepped", True)])
def test_scan_streams_its_scalars_and_buffers(queue, program, launches, name, is_large):
    """The second case is element-wise within a step, but not from one step to the next."""
    n, kernel = large(queue.device) if is_large else 200, getattr(program, name)
    ones = cla.zeros(queue, n + 1, np.uint32) + np.uint32(1)

    def body(x, k):
        y = ones * np.uint32(k)
        kernel(queue, (n,), None, y.data, x.data, np.uint32(k))
        return y, None

    expected = start = cla.arange(queue, n + 1, dtype=np.uint32)
    for k in range(150):
        expected, _ = body(expected, k)
    for _ in range(3):
        last, _ = cmdbuf.scan(body, start, range(150), optimize=True, strict=True)
        np.testing.assert_array_equal(last.get(), expected.get())
    assert max(launches) >= 8 if is_nvidia(queue.device) or not is_large else not launches


def test_scan_stacks_its_outputs_within_the_launch(queue, launches):
    def body(x, _):
        return (x := x * 3 + 1), x[2:22]

    expected = [np.arange(50, dtype=np.uint32)]
    for _ in range(200):
        expected.append(expected[-1] * 3 + 1)
    for _ in range(3):
        _, rows = cmdbuf.scan(body, cla.to_device(queue, expected[0]), length=200, optimize=True)
        np.testing.assert_array_equal(rows.get(), np.array(expected)[1:, 2:22])
    assert max(launches) >= 8


def halving(queue):
    def body(state):
        x, steps = state
        return x * f32(0.9), steps + 1

    start = cla.zeros(queue, 100, f32) + f32(1), 0
    return cmdbuf.while_loop(lambda s: s[0][:1] > f32(1e-9), body, start, optimize=True)


def test_while_loop_stops_on_the_device(queue, launches):
    x, expected = f32(1), 0
    while x > f32(1e-9):
        x, expected = x * f32(0.9), expected + 1
    for _ in range(4):
        last, steps = halving(queue)
        assert steps == expected and (last.get() == x).all()
    assert max(launches) >= 32


def test_a_streamed_launch_is_checked(queue, program, kernels, monkeypatch, straight):
    source = calls.program
    never = ("has_stopped = !!", "has_stopped = 0 && ")
    monkeypatch.setattr(calls, "program", lambda *a: source(*a).replace(*never))
    n, done = zeros(queue, 1), zeros(queue, 1)
    cb = cmdbuf.CommandBuffer(queue)
    cb.nd_range_kernel(program.count, (1,), None, n, done, i32(90))
    cb.finalize(optimize=True)
    with pytest.warns(RuntimeWarning, match="gave other bits"):
        for _ in range(4):
            cl.enqueue_fill_buffer(queue, n, i32(0), 0, 4)
            run(cb, repeat=500, until=done)
            holds(queue, n, 90)


@pytest.mark.parametrize("is_faster", [True, False])
def test_what_cannot_be_counted_is_timed(queue, program, kernels, monkeypatch, straight, is_faster):
    timed, seconds = [], timing.seconds_if_faster

    def rigged(*given):
        timed.append(seconds(*given))
        return 1e-6 if is_faster else None

    monkeypatch.setattr(timing, "seconds_if_faster", rigged)
    data, passes, cb = zeros(queue, 4), upload(queue, i32([2])), cmdbuf.CommandBuffer(queue)
    cb.nd_range_kernel(program.busy, (4,), None, data, passes)
    for _ in range(2):
        cb.nd_range_kernel(kernels.add, (4,), None, data, i32(1))
    cb.finalize(optimize=True)
    expected = 0
    for _ in range(3):
        run(cb)
        expected = 9 * expected + 6
    holds(queue, data, expected)
    report = cb.optimization_report()
    assert len(timed) == 1 and report.launches == (1 if is_faster else 2)
    assert is_faster or "was timed" in str(report)


def test_a_merge_that_is_slower_is_found_out(queue, program, monkeypatch, straight):
    seconds = iter([0, 9, 0, 1] * 5)  # to restore, merged; to restore, plain
    now = itertools.accumulate(each for took in seconds for each in (0, took))
    monkeypatch.setattr(timing, "time", types.SimpleNamespace(perf_counter=now.__next__))
    monkeypatch.setattr(timing, "_NOISE", 1.1)
    data, passes, cb = zeros(queue, 4), upload(queue, i32([1])), cmdbuf.CommandBuffer(queue)
    for _ in range(2):
        cb.nd_range_kernel(program.busy, (4,), None, data, passes)
    cb.finalize(optimize=True)
    assert cb.optimization_report().launches == 1
    run(cb)
    run(cb)
    holds(queue, data, 40)
    assert "was timed" in str(cb.optimization_report())


def test_images_and_samplers(queue, images, straight):
    source = """
    constant sampler_t edge = CLK_ADDRESS_CLAMP_TO_EDGE | CLK_FILTER_NEAREST;
    uint red(read_only image2d_t picture, int x) { return read_imageui(picture, edge, (int2)(x, 1)).x; }
    kernel void look(global uint *a, read_only image2d_t picture, sampler_t how) {
        int i = get_global_id(0);
        a[i] = a[i] * 3 + red(picture, i) + read_imageui(picture, how, (int2)(i, 0)).y + get_image_width(picture);
    }"""
    program = Kernels(queue.context, source)
    pictures = [make_image(queue, np.arange(64).reshape(2, 8, 4) * k) for k in (1, 7)]
    how = cl.Sampler(queue.context, False, cl.addressing_mode.CLAMP, cl.filter_mode.NEAREST)

    def record(cb, a):
        for picture in pictures:
            cb.nd_range_kernel(program.look, (12,), None, a, picture, how)

    report = both_ways(queue, [np.zeros(12, np.uint32)], record, repeat=2)
    assert report.launches == 1, str(report)


def test_shared_virtual_memory(queue, kernels, svm, generator):
    a, b = make_svm(queue, np.ones(64, i32)), upload(queue, np.full(64, 2, i32))
    cb = cmdbuf.CommandBuffer(queue)
    for pair in (a, b), (b, a):
        cb.nd_range_kernel(kernels.blend, (64,), None, *pair)
    cb.finalize(optimize=True)
    x, y = 1, 2
    for _ in range(3):
        run(cb)
        x = 5 * x + y
        y = 5 * y + x
    assert (svm_values(queue, a) == x).all() and cb.optimization_report().launches == 1
    holds(queue, b, y)


def test_shapes_from_real_packages(queue, straight):
    source = """
    kernel void table(global float *a, constant float *c) { a[get_global_id(0)] += c[1]; }
    kernel void stripes(global float *a, int odd) {
        int i = get_global_id(0);
        if (i % 2 == odd && i && i < 63) a[i] = a[i - 1] + a[i + 1];
    }"""
    program, results = Kernels(queue.context, source), []
    preamble = "void bump(int i, __global float *a) { a[i] += BY; }"
    helped = ElementwiseKernel(
        queue.context, "float *a", "bump(i, a)", options=["-DBY=3"], preamble=preamble
    )
    for optimize in False, True:
        x, y, empty = (cla.zeros(queue, n, f32) for n in (64, 64, 0))
        generator = PhiloxGenerator(queue.context, seed=1)
        with cmdbuf.capture(queue, optimize=optimize) as cb:
            generator.fill_uniform(y)
            helped(x)
            empty * f32(2)
            program.table(queue, (64,), None, x.data, y.data)
            for odd in 0, 1:
                program.stripes(queue, (64,), None, x.data, i32(odd))
        for _ in range(2):
            run(cb, repeat=2)
        results.append(x.get().tobytes())
    assert results[0] == results[1]
    assert cb.optimization_report().launches == 1, str(cb.optimization_report())


def test_another_process_asks_for_the_same_programs(straight, tmp_path):
    """The sources must be the same, so that PyOpenCL's cache or the driver's serves them."""
    body = """
    import hashlib, pyopencl.array as cla
    from cmdbuf.opencl import programs

    def build(device, source, *rest, build=programs.build, **options):
        print("merged" in source, options, hashlib.md5(source.encode()).hexdigest())
        return build(device, source, *rest, **options)

    def step(s, k):
        return (s[1] + k, s[0] * s[1]), None

    programs.build, x = build, cla.zeros(queue, 99, "i")
    cmdbuf.scan(step, (x, x + 1), range(2, 200), optimize=True, strict=True)
    """
    (file := tmp_path / "loop.py").write_text(script(body))
    environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path)}
    first, second = (python(file, env=environment | {"PYTHONHASHSEED": seed}) for seed in "12")
    assert first == second and "True {}" in first and "cached" not in first


def test_a_fill_that_is_rebound_to_less_aligned_host_memory(queue, kernels):
    host = np.zeros(200, i32)
    first = -host.ctypes.data % 128 // 4
    views = [host[first : first + 64], host[first + 65 : first + 129]]
    flags = cl.mem_flags.READ_WRITE | cl.mem_flags.USE_HOST_PTR
    aligned, shifted = (cl.Buffer(queue.context, flags, hostbuf=each) for each in views)
    cb = cmdbuf.CommandBuffer(queue, mutable=True)
    cb.fill_buffer(aligned, np.arange(4, dtype=i32), 0, 256)
    cb.nd_range_kernel(kernels.add, (64,), None, aligned, i32(1))
    cb.finalize(optimize=True)
    run(cb, repeat=2)
    cb.rebind(aligned, shifted)
    for _ in range(3):
        run(cb, repeat=20)
    holds(queue, shifted, np.arange(64) % 4 + 1)


@pytest.mark.parametrize("rows", [4, 100])
def test_a_sum_in_a_loop_keeps_its_order(queue, rows):
    """The check would warn of a difference."""
    source = """
    kernel void sums(global float *to, global const float *from, int n) {
        float sum = 0;
        for (int k = 0; k < n; k++) sum += from[get_global_id(0) + k];
        to[get_global_id(0)] = sum / n;
    }
    kernel void flip(global float *a) {
        local float tile[64];
        tile[get_local_id(0)] = a[get_global_id(0)];
        barrier(CLK_LOCAL_MEM_FENCE);
        a[get_global_id(0)] = tile[63 - get_local_id(0)];
    }"""
    program = Kernels(queue.context, source)

    def record(cb, a, b, c):
        cb.nd_range_kernel(program.sums, (rows,), None, a, b, i32(100))
        cb.nd_range_kernel(program.sums, (rows,), None, c, a, i32(100))
        cb.nd_range_kernel(program.flip, (64,), (64,), a)

    report = both_ways(queue, noise(400), record)
    is_refused = is_rusticl(queue) or "Intel" in queue.device.platform.name
    assert bool(report.merged) != is_refused, str(report)


STATEMENTS = [
    "{a} = {b} * f32(0.3) + {c} * f32(0.6)",
    "{a} = ({b} * {c} - {a} * {a}) * f32(0.1) + f32(0.01 * k % 1)",
    "{a}, {b} = {b}, {a}",
    "{a} = {b} / (cla.max(abs({b})) + f32(1))",
    "{a} = {c} * (cla.dot({b}, {c}) / (cla.dot({b}, {b}) + cla.dot({c}, {c}) + f32(1)))",
    "{a}[1:] = {b}[:-1] * f32(0.5) + {c}[1:] * f32(0.4)",
    "{a} *= f32(0.9)",
]


def test_random_loops(queue, launches, request, tmp_path):
    for seed in range(60 if request.config.getoption("--long") else 2):
        choose = random.Random(seed)
        lines = [
            choose.choice(STATEMENTS).format(
                **dict(zip("abc", choose.sample("xyz", 3), strict=True))
            )
            for _ in range(choose.randint(2, 5))
        ]
        source = (
            "def body(state, k):\n    x, y, z = state\n    {}\n    return (x, y, z), x[3:5] + y[:2]"
        )
        (file := tmp_path / f"body{seed}.py").write_text(source.format("\n    ".join(lines)))
        body = runpy.run_path(file, {"cla": cla, "f32": f32})["body"]
        size = choose.choice([70, 3000, 40_000] if is_nvidia(queue.device) else [70, 300])

        def start(seed=seed, size=size):
            return tuple(cla.to_device(queue, each) for each in noise(size, seed))

        state, rows = start(), []
        for k in range(150):
            state, row = body(state, k)
            rows.append(row.get())
        expected = [*(each.get().tobytes() for each in state), np.array(rows).tobytes()]
        cmdbuf.scan(body, tuple(map(cla.zeros_like, state)), range(150), optimize=True)  # checks
        for _ in range(2):
            state, rows = cmdbuf.scan(body, start(), range(150), optimize=True)
            assert [each.get().tobytes() for each in (*state, rows)] == expected, (seed, lines)
    print(f"{sum(launches)} steps were streamed to the device")
    assert launches or not is_nvidia(queue.device)
