"""Fusion: stencils of slices in one pass, and element-wise work within its consumers."""

import random
from types import SimpleNamespace

import attrs
import numpy as np
import pyopencl as cl
import pyopencl.array as cla
import pyopencl.clmath as clm
import pytest
from pyopencl.clrandom import PhiloxGenerator
from pyopencl.reduction import ReductionKernel
from pyopencl.scan import ExclusiveScanKernel
from pyopencl.tools import ImmediateAllocator, MemoryPool
from support import Kernels, is_nvidia, is_rusticl, run

import cmdbuf
from cmdbuf.ir.geometry import Geometry
from cmdbuf.kernels.options import BuildOptions
from cmdbuf.kernels.source import Kernel
from cmdbuf.optimize import machines, optimizer
from cmdbuf.optimize.coverage import stores_each_once
from cmdbuf.optimize.formulas import Call, Loop
from cmdbuf.optimize.routines import Routine

f32 = np.float32
SOURCE = """
#define ID int i = get_global_id(0)
kernel void limited(global float *to, global const float *a, global const float *b, int n) {
    ID;
    to[i] = i < n - 1 ? a[i + 1] * 0.5f + b[i] : a[0];
}
kernel void scattered(global float *to, global const float *a, int n) {
    int at = 2 * (get_global_size(0) - 1 - get_global_id(0));
    for (; at + 2 <= n; at += 2 * get_global_size(0))
        vstore2((float2)(a[at + 1], a[0]) * 3, 0, to + at);
    if (at < n) to[at] = a[at] * a[at];
}
kernel void locate(global int *at, global int *count) {
    ID;
    at[i] = get_global_size(0) - 1 - i;
    count[i]++;
}
kernel void take(global float *to, global const float *a, global const int *at) {
    ID;
    to[i] = a[at[i]] * 2;
}
kernel void reversed(global float *to, global const float *a) {
    ID;
    for (int k = 0; k < 1; k++) {
        global const float *p = a + i;
        to[get_global_size(0) - 1 - i] = *p;
    }
}
kernel void by_rows(global float *to, global const float *a) {
    int i = get_global_id(0), j = get_global_id(1), n = get_global_size(1);
    to[(i - 1) * n + j] = a[j * get_global_size(0) + i - 1] + get_local_id(0) + 7 * get_group_id(1);
}
kernel void partial_sums(global float *to, global const float *a, int n, int passes) {
    int at = get_global_id(0);
    float sum = 0;
    for (int k = 0; k < passes; k++) {
        if (at >= n) break;
        sum = sum * 0.5f + a[at] - a[n - 1 - at];
        at += 64;
    }
    to[get_global_id(0)] = sum;
}"""


@pytest.fixture
def plans(queue, monkeypatch):
    """Collect the stages of each run that became straight-line code."""
    if is_rusticl(queue) or queue.device.platform.name == "Oclgrind":
        pytest.skip("it is not known which product the device's compiler contracts")
    built, launch = [], optimizer.straight_launch

    def noting(run, device):
        try:
            made = launch(run, device)
        except cl.Error as error:
            pytest.fail(f"straight-line code did not build: {error}")
        built.append(run.fusion.stages)
        return made

    monkeypatch.setattr(optimizer, "straight_launch", noting)
    return built


@pytest.fixture(params=["as it is", "persistent"])
def machine(request, device, monkeypatch):
    """Run a test on the device, and again with a GPU's loops where a CPU can stand in for one."""
    if request.param == "persistent":
        request.getfixturevalue("persistent")
        if is_nvidia(device):  # so that few items fill it
            of = machines.Machine.of
            small = lambda *a, **k: attrs.evolve(of(*a, **k), compute_units=3)  # noqa: E731
            monkeypatch.setattr(machines.Machine, "of", small)
    return request.param


def compare(queue, step, size, dtype=f32, allocator=None):
    """Check that merging changes no bit of three arrays, and return the report."""
    values, results = np.random.default_rng(size).random((3, size)).astype(dtype), []
    for optimize in False, True:
        arrays = [cla.to_device(queue, each, allocator) for each in values]
        with cmdbuf.capture(queue, optimize=optimize) as cb:
            step(*arrays)
        for _ in range(3):
            run(cb, repeat=2)
        results.append([each.get().tobytes() for each in arrays])
    assert results[0] == results[1]
    return cb.optimization_report()


def smoothed(u):
    v = u.copy()
    v[1:-1] = u[1:-1] + f32(0.2) * (u[2:] - 2 * u[1:-1] + u[:-2])
    return v


def stored_bytes(stages):
    formulas = [each.formula for each in stages if isinstance(each, Loop)]
    return sum(len(each.items) * place.size for each in formulas for place in each.results)


@pytest.mark.parametrize(("is_large", "times"), [(False, 2), (True, 1), (True, 2)])
def test_a_stencil_of_slices_is_one_pass(queue, plans, is_large, times):
    size = (2**22 + 6 if is_nvidia(queue.device) else 100_001) if is_large else 50

    def step(x, y, _):
        y[:] = smoothed(x) if times == 1 else smoothed(smoothed(x))

    assert compare(queue, step, size).launches == 1
    assert stored_bytes(plans[-1]) == 4 * size


def test_a_stencil_in_place_waits_for_its_neighbours(queue, plans, machine):
    def step(x, *_):
        flux = x[1:] * x[:-1]
        x[1:-1] -= f32(0.1) * (flux[1:] - flux[:-1])

    assert compare(queue, step, 9000).launches == 1
    assert stored_bytes(plans[-1]) == 2 * 4 * 8998  # the change, but not the flux


@pytest.mark.parametrize("is_pooled", [False, True], ids=["exact", "pooled"])
def test_a_reduction_computes_its_input(queue, plans, persistent, is_pooled):
    def step(x, y, z):
        shifted = x - cla.max(abs(x * y))
        z[:] = shifted * shifted / cla.sum(shifted * shifted)

    allocator = MemoryPool(ImmediateAllocator(queue)) if is_pooled else None
    size = 2**22 + 77 if is_nvidia(queue.device) else 20_077
    assert compare(queue, step, size, allocator=allocator).launches == 1
    assert stored_bytes(plans[-1]) == 4 * size


def test_a_scan_computes_its_input(queue, plans, persistent):
    running = ExclusiveScanKernel(queue.context, f32, "a + b", neutral="0")
    compare(queue, lambda x, y, z: running(x * y, z), 2**21 if is_nvidia(queue.device) else 5000)
    calls = [each for stages in plans for each in stages if isinstance(each, Call)]
    assert any(each.computed for each in calls) or not is_nvidia(queue.device)


def test_a_result_that_is_read_many_times_is_stored(queue, plans, persistent):
    wide = ReductionKernel(
        queue.context, f32, "0", "a + b", " + ".join(f"x[(i + {k}) % n]" for k in range(12)),
        "float *x",
    )  # fmt: skip

    def step(x, y, z):
        z[:] = z / wide(x * y + z)

    assert compare(queue, step, 3000).launches == 1
    assert stored_bytes(plans[-1]) == 2 * 4 * 3000


@pytest.mark.parametrize(("size", "dtype"), [(4001, f32), (4000, np.float64)])
def test_a_generator_does_the_arithmetic_on_its_numbers(
    queue, plans, persistent, doubles, size, dtype
):
    generators = [PhiloxGenerator(queue.context, seed=1) for _ in range(2)]
    each = iter(generators)

    def step(x, y, _):
        x += dtype(0.1) * next(each).uniform(queue, x.shape, dtype) * y

    size += 2**22 * is_nvidia(queue.device)
    assert compare(queue, step, size, dtype).launches == 1
    (call,) = plans[-1]
    assert call.epilogue


@pytest.mark.parametrize(
    ("body", "is_proved"),
    [
        ("to[n - 1 - i] = a[i];", True),
        ("for (int k = i; k < n; k += 64) if (k > 5) to[k] = 1; else to[k] = a[k];", True),
        ("if (i > 0) to[i] = 1;", False),
        ("to[i] = 1; if (i == 3) to[i] = 2;", False),
        ("to[i == 4 ? 3 : i] = 1;", False),
        ("to[i + 1] = 1;", False),
        ("if (a[i] > 0) to[i] = 1;", False),
        ("int k = i; if (a[i] > 0) k++; to[k] = 1;", False),
        ("int k = i; *&k = 0; to[k] = 1;", False),
        ("if (i == 9) return; to[i] = 1;", False),
        ("to[(uchar)(i * 8) / 8] = 1;", False),
        ("to[i] += 1;", False),
        ("to[i] = 1; a[i] = 2;", False),
        ("if (i < 31) vstore2((float2)1, 0, to + 2 * i + 1); if (i < 2) to[i * 63] = 1;", False),
    ],
)
def test_an_epilogue_needs_each_element_stored_once(body, is_proved):
    head = "kernel void k(global float *to, global float *a, int n)"
    source = f"{head} {{ int i = get_global_id(0); {body} }}"
    task = SimpleNamespace(
        routine=Routine(Kernel("k", source, BuildOptions())),
        geometry=Geometry((64,)),
        axes=(0,),
        arguments=(None, None, np.int32(64).tobytes()),
    )
    assert stores_each_once(task, 0, 64) == is_proved


def test_items_follow_the_axis_along_which_a_kernel_stores(queue, generator):
    kernels = Kernels(queue.context, SOURCE)

    def step(x, y, _):
        kernels.by_rows(queue, (12, 20), (3, 4), y.data, x.data, global_offset=(1, 0))
        y *= f32(0.5)

    assert [each.kind for each in compare(queue, step, 240).merged] == ["element-wise"]


def test_no_lane_follows_the_index_of_another(queue, plans, persistent):
    """Until the stage before has stored it, that index may lead anywhere."""
    kernels, size = Kernels(queue.context, SOURCE), 2**20 + 52 if is_nvidia(queue.device) else 5052
    values, at = cla.arange(queue, size, dtype=f32), cla.empty(queue, size, np.int32)
    taken, count = cla.empty_like(values), cla.zeros_like(at)
    with cmdbuf.capture(queue, optimize=True) as cb:
        kernels.locate(queue, (size,), None, at.data, count.data)
        kernels.take(queue, (size,), None, taken.data, values.data, at.data)
    for turn in range(8):
        at.fill(2**31 - 1 if turn > 1 and not is_nvidia(queue.device) else 0)
        run(cb)
    assert plans and (taken.get() == 2 * values.get()[::-1]).all()


def test_one_kernel_has_both_an_accessor_and_an_epilogue(queue, plans, persistent):
    kernels = Kernels(queue.context, SOURCE)

    def step(x, y, z):
        product, turned = x * y, cla.empty_like(x)
        kernels.reversed(queue, x.shape, None, turned.data, product.data)
        z[:] = turned + z

    compare(queue, step, 3000)
    ((call,),) = plans
    assert call.computed and call.epilogue


def test_large_launches_that_compute_much_merge_too(queue, plans):
    def step(x, y, z):
        z[:] = clm.exp(-x * y) * f32(0.5) + z

    assert compare(queue, step, 50_000).launches == 1


def test_results_that_nobody_needs_are_not_computed(queue, plans):
    assert compare(queue, lambda x, *_: x * 2 + x, 100).launches == 1
    assert plans == [[]]


STATEMENTS = [
    "{a} = {b} * s + {c} * t",
    "{a} = {b} * {c} - {a} * {a}",
    "{a} = {b}.copy()",
    "{a} *= s",
    "{a} = smoothed({b})",
    "{a}[{i}:{j}] = {b}[{k}:{l}] * s + {c}[{i}:{j}]",
    "{a}[{i}:{j}] += {a}[{k}:{l}] * t",
    "{a}[{i}:{j}] = ({b} * {c})[{k}:{l}]",
    "{a}[{i}:{k} + 3].fill(s)",
    "{a}[-1:] = {b}[{i}:{i} + 1] * t",
    "{a} = {b} / (cla.max(abs({c} * s)) + t)",
    "{a} = {c} * (cla.dot({b}, {c} + {a}) / (cla.dot({b}, {b}) + cla.sum({c} * {c}) + t))",
    "{a} = {b} - cla.sum({a}[{i}:{j}] * s) / len({a}) * t",
    "{a} = ({b} * 50).astype(np.float64).astype({b}.dtype) * t * t",
    "{a} = limited({b} * s, {c} + {a})",
    "{a} = cla.if_positive({b} - s, {c} * s, {a}) * t + cla.maximum({a} * {b}, {c})",
    "{a} = {a} * s + scattered({b}) * t",
    "{a}[:64] = partial_sums({b} * {c})",
]


def test_random_steps(queue, plans, machine, doubles, request):
    kernels = Kernels(queue.context, SOURCE)

    def limited(a, b):
        a, b = a.astype(f32), b.astype(f32)
        to = cla.empty_like(a)
        kernels.limited(queue, a.shape, None, to.data, a.data, b.data, np.int32(a.size))
        return to.astype(dtype)

    def scattered(a):
        a, to = a.astype(f32), cla.empty(queue, a.shape, f32)
        kernels.scattered(queue, (-(-a.size // 9),), None, to.data, a.data, np.int32(a.size))
        return to.astype(dtype)

    def partial_sums(a):
        a, to = a.astype(f32), cla.empty(queue, 64, f32)
        kernels.partial_sums(queue, (64,), None, to.data, a.data, np.int32(a.size), np.int32(11))
        return to.astype(dtype)

    for seed in range(150 if request.config.getoption("--long") else 4):
        choose, lines = random.Random(seed), []
        for _ in range(choose.randint(2, 6)):
            cut, (i, k) = choose.choice([4, 5, 8]), choose.choices(range(4), k=2)
            names = dict(zip("abc", choose.sample("xyz", 3), strict=True))
            lines.append(choose.choice(STATEMENTS).format(**names, i=i, j=i - cut, k=k, l=k - cut))
        dtype = choose.choice([f32, f32, np.float64])
        names = {"cla": cla, "np": np, "s": dtype(0.7), "t": dtype(0.1), "smoothed": smoothed}
        names |= {"limited": limited, "scattered": scattered, "partial_sums": partial_sums}
        last = "x, y, z = x * s, y * s, z * s; given[0][:], given[1][:], given[2][:] = x, y, z"
        exec("\n ".join(["def step(*given):", "x, y, z = given", *lines, last]), names)
        size = choose.choice([70, 600, 5003, 40_000] + [1_500_001] * is_nvidia(queue.device))
        try:
            compare(queue, names["step"], size, dtype)
        except (AssertionError, RuntimeWarning) as error:
            raise AssertionError(f"seed {seed}, {size} of {dtype}: {lines}") from error
    assert any(step.shift for s in plans for e in s if type(e) is Loop for step in e.formula.steps)
