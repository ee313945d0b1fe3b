"""Whole solvers that read scalars and compute with them: jitted against undecorated."""

import itertools
import math
import random
import runpy
import types
import warnings
from pathlib import Path

import numpy as np
import pyopencl as cl
import pyopencl.array as cla
import pytest
from jit_support import attempt, both_ways, floats, observed

import cmdbuf
from cmdbuf.ir.scalars import Operation
from cmdbuf.opencl.queues import queue_of
from cmdbuf.optimize import scalars
from cmdbuf.optimize.machines import Machine
from cmdbuf.replay.player import Player

ROOT = Path(__file__).parents[2]
TYPES = {"f4": "float", "f8": "double", "i4": "int", "i8": "long", "u1": "uchar"}
PICK = """
kernel void pick_{0}(global const {1} *table, global const int *at, global {1} *out)
    {{ out[0] = table[at[0] & 255]; }}"""
KERNELS = """
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
kernel void tick(global int *at) { at[0] += 1; }
kernel void blend(global const float *u, global float *out, float by)
    { int i = get_global_id(0); out[i] = 0.5f * u[(i + 1) & 7] + by; }
kernel void add(global double *sum, double x, int n) { sum[0] += x; sum[1] += n; }
kernel void first(global const float *u, global float *out) { out[0] = u[0]; }
""" + "".join(PICK.format(*each) for each in TYPES.items())
PRELUDE = """
import itertools, math, numpy as np, pyopencl as cl, pyopencl.array as cla
f32, f64, i32 = np.float32, np.float64, np.int32

def read(w, code, shape=()):
    out = cla.empty(w.queue, shape, code)
    w.tick(w.queue, (1,), None, w.at.data)
    w.picks[code](w.queue, (1,), None, w.tables[code].data, w.at.data, out.data)
    return out.get()

def fetch(w, code):
    w.tick(w.queue, (1,), None, w.at.data)
    w.picks[code](w.queue, (1,), None, w.tables[code].data, w.at.data, w.out.data)
    cl.enqueue_copy(w.queue, w.hosts[code], w.out.data)
    return w.hosts[code]

def first(w, u):
    w.first(w.queue, (1,), None, u.data, (out := cla.empty(w.queue, (), f32)).data)
    return out.get()
"""
ODD = {
    "f4": [0, -0.0, np.inf, np.nan, 3e38, 1e-40, 2e-38, -1],
    "f8": [0, -0.0, -np.inf, np.nan, 1e308, 5e-324, 1e-42, 1e39, -1],
    "i4": [0, 2**31 - 1, -(2**31)],
    "i8": [0, 2**53 + 1, -(2**63)],
    "u1": [0, 255],
}
READS = [
    *(f"read(w, {code!r})" for code in [*TYPES, "f4", "f8"]),
    *("float(read(w, 'f4'))", "read(w, 'f8').item()", "read(w, 'f4', (1,))[0]"),
    *("fetch(w, 'f4')[0]", "float(fetch(w, 'f8'))", "w.hosts['f4'][0]"),
    *("int(read(w, 'i4'))", "read(w, 'f8')[()]", "first(w, u)"),
]
NUMBERS = ["a", "b", "c", "a", "b", "2", "0.1", "f32(0.3)", "w.rate", "k", "1e-3"]
FORMS = [
    *(f"({{}} {sign} {{}})" for sign in "+-*/+-*/"),
    *("min({}, {})", "max(f64({}), f64({}))", "abs({})", "(-{})", "np.sqrt(abs({}))"),
    *("math.sqrt(abs({}))", "f32({})", "float({})", "int({})", "np.true_divide({}, {})"),
]
TESTS = ["{} > 1e4", "abs({}) < 1e-3", "{} == {} + 1", "not {}", "np.isnan({})", "-{} >= 3e3"]
HEADS = [
    "for k in range(steps):",
    "for k, _ in enumerate([0.5] * steps):",
    "for k in np.arange(steps, dtype=i32):",
    "for k, _ in zip(itertools.count(), range(steps)):",
    "while (k := k + 1) < steps:",
]


def solver(rng):
    """Return the source of a function with a loop, and of one that takes one of its steps."""

    def number(depth=2):
        if not depth or rng.random() < 0.25:
            return rng.choice(NUMBERS)
        return rng.choice(FORMS).format(number(depth - 1), number(depth - 1))

    def test():
        return rng.choice(TESTS).format(number(1), number(0))

    statements = [
        lambda: f"{rng.choice('ab')} = {rng.choice(READS)}",
        lambda: f"c = {rng.choice(READS)} {rng.choice('+-*/')} {number(1)}",
        lambda: f"{rng.choice('abc')} = {number()}",
        lambda: f"w.total = w.total + {number(1)}",
        lambda: "a, b = b, a",
        lambda: f"w.blend(w.queue, (8,), None, u.data, v.data, f32({number()})); u, v = v, u",
        lambda: f"u = u * f32(0.5) + f32({number(1)})",
        lambda: f"w.add(w.queue, (1,), None, w.sum.data, f64({number(1)}), i32(k))",
        lambda: f"history.append({rng.choice(['a', '(k, b)', number(1)])})",
        lambda: f"if {test()}: {rng.choice(['break', 'continue', 'return u', 'a = 1.0'])}",
        lambda: "if k % 50 == 49: history.append(u.get())",
    ]
    body = [statements[0](), *(rng.choice(statements)() for _ in range(rng.randint(2, 7)))]
    rng.shuffle(body)
    lines = "".join(f"            {each}\n" for each in body)
    return f"""{PRELUDE}
def solve(w, u, steps):
    a, b, c, k, v, history = 1.5, f32(2), f64(0.5), 0, u.copy(), []
    try:
        {rng.choice(HEADS)}
{lines}
        else:
            history.append("else")
    finally:
        w.left = a, b, c, k, u, v, history

def step(w, a, b, c, k, u, v, history):
    for _ in [0]:
            a = {rng.choice(READS[:7])} * 2
            c = {rng.choice(READS[:7])} / a
{lines.replace("return u", "break")}
    return a, b, c, k + 1, u, v, history

def call_steps(w, u, steps):
    w.left = 1.5, f32(2), f64(0.5), 0, u, u.copy(), []
    for _ in range(steps):
        w.left = w.step(w, *w.left)
"""


@pytest.fixture(scope="module")
def program(context, device):
    if not device.double_fp_config:
        pytest.skip("the device has no doubles")
    return cl.Program(context, KERNELS).build()


def world(queue, program, seed=0, odd=0):
    rng, tables = np.random.default_rng(seed), {}
    for code, values in ODD.items():
        table = rng.uniform(1, 9, 256).astype(code)
        table[rng.integers(20, 256, odd)] = rng.choice(np.array(values, code), odd)
        tables[code] = cla.to_device(queue, table)
    return types.SimpleNamespace(
        **{name: cl.Kernel(program, name) for name in ("tick", "blend", "add", "first")},
        picks={code: cl.Kernel(program, f"pick_{code}") for code in TYPES},
        queue=queue, tables=tables, rate=0.25, total=0.0, out=cla.zeros(queue, 1, np.float64),
        hosts={"f4": np.ones(1, np.float32), "f8": np.ones((), np.float64)},
        at=cla.zeros(queue, 1, np.int32), sum=cla.zeros(queue, 2, np.float64),
    )  # fmt: skip


def with_one_nan(thing):
    """A merge may change the sign and the payload of a NaN."""
    if type(thing) in (tuple, list):
        return type(thing)(map(with_one_nan, thing))
    host = thing.get() if isinstance(thing, cla.Array) else thing
    has_nan = isinstance(host, np.ndarray | np.floating | float) and np.isnan(host).any()
    return (type(host).__name__, np.where(np.isnan(host), np.nan, host)) if has_nan else thing


def runs_in_a_kernel(queue):
    return Machine.of(queue_of(queue).device, may_overlap=False).takes_straight_code


def observations(solve, step, queue, program, seed, path):
    """Yield all that a caller can see of some runs, of which the later meet odd numbers."""
    for call, steps in enumerate([100, 300, 101, 300, 3, 257]):
        w, mode = world(queue, program, seed + call, odd=call // 2), ["warn", "raise"][call == 3]
        w.step = step
        with warnings.catch_warnings(record=True) as caught, np.errstate(all=mode, under="ignore"):
            warnings.simplefilter("always")
            result = attempt(solve, w, floats(queue), steps)
        texts = [(str(each.message), each.lineno) for each in caught if each.filename == str(path)]
        texts = [each for each in texts if "plain Python" not in each[0]]
        yield observed(
            with_one_nan((result, w.left, w.total, w.at, w.sum, [*w.hosts.values()], texts))
        )


@pytest.mark.parametrize("optimize", [False, True])
@pytest.mark.parametrize("decorated", ["solve", "step"])
def test_random_solvers(queue, program, tmp_path, decorated, optimize, request):
    count = (300 if request.config.getoption("--long") else 8) // (2 if optimize else 1)
    joined = on_the_device = 0
    for seed in range(count):
        (path := tmp_path / f"solver{seed}.py").write_text(solver(random.Random(seed)))
        names, seen = runpy.run_path(str(path)), []
        jitted = cmdbuf.jit(names[decorated], optimize=optimize)
        for function in names[decorated], jitted:
            pair = (function, None) if decorated == "solve" else (names["call_steps"], function)
            seen.append(list(observations(*pair, queue, program, seed, path)))
        assert seen[0] == seen[1], f"seed {seed}\n{path.read_text()[len(PRELUDE) :]}"
        joined += ", and computes with" in jitted.explain(verbose=True)
        on_the_device += "read(s) on the device" in jitted.explain(verbose=True)
    print(f"of {count}, {joined} were joined, and {on_the_device} computed on the device")
    assert joined > 0.6 * count
    assert on_the_device > 0.2 * count or not (optimize and runs_in_a_kernel(queue))


@pytest.mark.parametrize("optimize", [False, True])
@pytest.mark.parametrize("name", ["conjugate_gradients", "bicgstab", "burgers", "jacobi"])
def test_the_benchmarks_solvers(queue, program, name, optimize):
    make = runpy.run_path(str(ROOT / "benchmarks/solvers.py"))["SOLVERS"][name]

    def run(jit):
        solve, given = make(queue, {"burgers": 512, "jacobi": 32}.get(name, 12))
        solve = jit(solve)
        for scale in 1, 1.5, 1, 2, 3:
            yield solve(given * np.float32(scale))

    (solve,) = both_ways(run, optimize=optimize)
    assert "steps in batches, and computes" in solve.explain(verbose=True)
    if optimize and queue.device.platform.name == "NVIDIA CUDA":
        assert "read(s) on the device" in solve.explain(verbose=True)


def decay(w, u, limit):
    steps, v = 0, u.copy()
    while (size := first(w, u)) > limit:
        w.blend(w.queue, (8,), None, u.data, v.data, np.float32(size * 0.49))
        u, v, steps = v, u, steps + 1
    return u, steps, size


def first(w, u):
    w.first(w.queue, (1,), None, u.data, (out := cla.empty(w.queue, (), np.float32)).data)
    return out.get()


@pytest.mark.parametrize("optimize", [False, True])
def test_a_loop_leaves_on_the_right_step(queue, program, optimize):
    def run(jit):
        solve, w = jit(decay), world(queue, program)
        for limit in 1e-4, *np.geomspace(1, 0.8, 24).tolist(), 1e-9, 1e-3:
            yield solve(w, floats(queue, [1] * 8), limit)

    (solve,) = both_ways(run, optimize=optimize)
    is_merged = optimize and runs_in_a_kernel(queue)
    assert f"1 read(s) {'on the device' if is_merged else 'without Python'}" in solve.explain(
        verbose=True
    )


def test_a_kernel_whose_arithmetic_is_wrong_is_never_used(queue, program, monkeypatch):
    if not runs_in_a_kernel(queue):
        pytest.skip("this driver cuts long loops short")
    monkeypatch.setitem(scalars._STATEMENTS, Operation.MULTIPLY, "{result} = {left} * 0.48;")
    solve, w = cmdbuf.jit(decay, optimize=True), world(queue, program)
    with pytest.warns(RuntimeWarning, match="other bits"):
        got = [observed(solve(w, floats(queue, [1] * 8), 1e-5)) for _ in range(3)]
    assert got == [observed(decay(w, floats(queue, [1] * 8), 1e-5))] * 3
    assert "without Python" in solve.explain(verbose=True)


@pytest.mark.parametrize("function", [np.exp, math.log, lambda x: x**0.5, lambda x: x % 2])
def test_what_is_inexact_stays_in_python(queue, program, function):
    def run(jit):
        @jit
        def solve(w, u):
            for _ in range(100):
                u = u * np.float32(0.5) + np.float32(function(first(w, u) / 100 + 1))
            return u

        yield solve(world(queue, program), floats(queue))

    (solve,) = both_ways(run)
    assert "nor joined, since only Python can do" in solve.explain(verbose=True)


def test_an_underflow_is_reported_if_numpy_is_asked_to(queue, program):
    def run(jit):
        @jit
        def solve(w, u):
            tiny = np.float64(1)
            for w.steps in itertools.count():
                tiny = tiny * first(w, u) * 1e-2
                if not tiny:
                    return

        for mode in "ignore", "raise":
            with np.errstate(under=mode):
                yield attempt(solve, w := world(queue, program), floats(queue, [1] * 8)), w.steps

    (solve,) = both_ways(run)
    assert "steps in batches" in solve.explain(verbose=True)


@pytest.mark.parametrize("optimize", [False, True])
def test_a_called_step_with_several_reads_is_one_submission(queue, program, optimize, monkeypatch):
    enqueues, enqueue = [], Player.enqueue
    monkeypatch.setattr(Player, "enqueue", lambda *a, **k: enqueues.append(1) or enqueue(*a, **k))

    def run(jit):
        @jit
        def step(w):
            w.u = w.u * np.float32(0.5) + np.float32(1 / first(w, w.u))
            w.total += (size := first(w, w.u))
            if size > 3:
                return None
            w.u = w.u + np.float32(size / 4)
            return size

        w = world(queue, program)
        for n in range(200):
            if n % 90 == 0:
                w.u = floats(queue, [9] * 8)
            enqueues.clear()
            yield step(w), w.u, w.total

    (step,) = both_ways(run, optimize=optimize)
    is_merged = optimize and runs_in_a_kernel(queue)
    assert f"2 read(s) {'on the device' if is_merged else 'without Python'}" in step.explain(
        verbose=True
    )
    assert len(enqueues) == 1


def test_a_scalar_is_bound_in_a_fragment_that_computes_nothing(queue, program):
    def run(jit):
        @jit
        def solve(w, u, rates):
            w.add.set_scalar_arg_dtypes([None, np.float64, np.int32])
            for _ in range(100):
                u = u + np.float32(1)
                a, _, _ = float(first(w, u)), first(w, u), rates[0]
                w.add(w.queue, (1,), None, w.sum.data, a, 1)

        solve(w := world(queue, program), floats(queue), np.ones(3))
        yield w.sum

    assert "steps in batches" in both_ways(run)[0].explain(verbose=True)


def test_a_kernel_reads_anew_what_a_command_has_changed(queue, program):
    def run(jit):
        @jit
        def solve(w, rate):
            for _ in range(200):
                w.add(w.queue, (1,), None, w.sum.data, np.float64(1), np.int32(0))
                change = w.sum[:1].get()[0] * rate
                w.add(w.queue, (1,), None, w.sum.data, change, np.int32(0))
                w.total = float(w.sum[:1].get()[0])

        for rate in 0.0, 0.0, 0.0, 0.001:
            solve(w := world(queue, program), rate)
            yield w.total

    (solve,) = both_ways(run, optimize=True)
    assert ("on the device" in solve.explain(verbose=True)) == runs_in_a_kernel(queue)


def test_a_flag_may_be_reset_from_the_new_array_that_it_is_read_into(queue, program):
    def run(jit):
        @jit
        def solve(w, total):
            for steps in itertools.count():
                flag = np.zeros(1, np.int32)
                cl.enqueue_copy(queue, w.at.data, flag)
                w.tick(queue, (1,), None, w.at.data)
                cl.enqueue_copy(queue, flag, w.at.data)
                if (total := total + flag[0]) > 150:
                    return steps, flag
            return None

        yield solve(world(queue, program), 0)

    assert "steps in batches" in both_ways(run)[0].explain(verbose=True)


def test_a_joined_call_is_right_after_one_that_was_interrupted(queue, program, monkeypatch):
    @cmdbuf.jit(optimize=False)
    def step(w, u):
        a = float(first(w, u))
        return a, float(first(w, u * np.float32(a)))

    def interrupted(*args, **keywords):
        enqueue(*args, **keywords)
        raise KeyboardInterrupt

    w, enqueue = world(queue, program), Player.enqueue
    for n in range(20):
        assert step(w, floats(queue, [n] * 8)) == (n, n * n)
    with monkeypatch.context() as patches, pytest.raises(KeyboardInterrupt):
        patches.setattr(Player, "enqueue", interrupted)
        step(w, floats(queue, [50] * 8))
    assert step(w, floats(queue, [3] * 8)) == (3, 9) and "as one submission" in step.explain(
        verbose=True
    )


def test_a_loop_that_waits_sees_the_memory_behind_a_buffer(queue, program, device):
    if not device.type & cl.device_type.CPU or device.platform.name == "Oclgrind":
        pytest.skip("the device does not work on the host's memory")

    def run(jit):
        @jit
        def solve(tick, memory, seen):
            for steps in range(1000):
                if seen[0] >= 300:
                    return steps
                tick(queue, (1,), None, memory).wait()
            return None

        for flags in cl.mem_flags.USE_HOST_PTR, cl.mem_flags.COPY_HOST_PTR:
            memory = cl.Buffer(queue.context, flags, hostbuf=np.zeros(1024, np.int32))
            seen, _ = cl.enqueue_map_buffer(queue, memory, cl.map_flags.READ, 0, 1, np.int32)
            yield solve(cl.Kernel(program, "tick"), memory, seen)

    both_ways(run)
