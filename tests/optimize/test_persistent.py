"""A persistent kernel's work-groups stay on the device, and wait for each other."""

import random
from contextlib import nullcontext

import numpy as np
import pyopencl as cl
import pyopencl.array as cla
import pytest
from pyopencl.scan import InclusiveScanKernel
from support import Kernels, both_ways, download, holds, i32, is_nvidia, run, upload, zeros

import cmdbuf
from cmdbuf.kernels import Unproved
from cmdbuf.kernels.options import BuildOptions
from cmdbuf.kernels.source import Kernel
from cmdbuf.optimize import machines, merged
from cmdbuf.optimize.routines import Routine

SOURCE = """
kernel void smear(global uint *to, global const uint *from, int shift) {
    int i = get_global_id(0), n = get_global_size(0);
    to[i] = to[i] * 3 + from[(i + shift) % n];
}
kernel void turn(global uint *to, global const uint *from) {
    int x = get_global_id(0), y = get_global_id(1);
    to[y * get_global_size(0) + x] += from[x * get_global_size(1) + y] + get_group_id(1);
}
kernel void own(global uint *to, global const uint *from) { to[get_global_id(0)] ^= from[get_global_id(0)] >> 1; }
kernel void poke(global uint *to, global const uint *from, int at) { to[at] += from[at / 2]; }
kernel void tally(global uint *to, global const uint *from) {
    uint value = from[get_global_id(0)];
    if (value & 1) atomic_add(to + value % 61, value);
}
kernel void total(global uint *to, global const uint *from, local uint *part) {
    local uint first;
    int l = get_local_id(0), n = get_local_size(0);
    part[l] = from[get_global_id(0)];
    if (l == 0) first = part[0];
    for (int span = 1; span < n; span *= 2) {
        barrier(CLK_LOCAL_MEM_FENCE);
        if (l % (2 * span) == 0 && l + span < n) part[l] += part[l + span];
    }
    if (l == 0) to[get_group_id(0)] += part[0] ^ first;
}
"""


@pytest.fixture(scope="module")
def program(context):
    return Kernels(context, SOURCE)


def numbers(count, seed=0):
    return list(np.random.default_rng(seed).integers(2**32, size=(3, count), dtype=np.uint32))


def kinds(report):
    return [each.kind for each in report.merged], report.launches


@pytest.mark.parametrize("seed", range(3))
def test_random_phases(queue, program, persistent, generator, seed):
    choose, wide = random.Random(seed), is_nvidia(queue.device)
    rows = choose.choice([16, 64, 128] if wide else [2, 4])
    n, groups = rows * 480, [8, 32, 96, 160, 480] if wide and seed else [240]

    def record(cb, *buffers):
        choose.seed(seed)
        for kind in choose.sample([*range(6)] * 2, 12):
            pair, group = choose.sample(buffers, 2), choose.choice(groups)
            cb.nd_range_kernel(
                *[
                    (program.smear, (n,), None, *pair, i32(choose.randrange(n))),
                    (program.turn, (480, rows), (8, 2), *pair),
                    (program.own, (choose.choice([n, 50]),), None, *pair),
                    (program.poke, (1,), None, *pair, i32(choose.randrange(n))),
                    (program.tally, (n,), None, *pair),
                    (
                        program.total,
                        (choose.choice([n, group]),),
                        (group,),
                        *pair,
                        local_memory(group),
                    ),
                ][kind]
            )

    def local_memory(group):
        return cl.LocalMemory(4 * group)

    assert kinds(both_ways(queue, numbers(n, seed), record, repeat=5)) == (["resident"], 1)


def test_groups_that_cannot_all_start_do_not_hold_up_the_rest(
    queue, program, persistent, monkeypatch
):
    launch = merged._launch

    def crowded(function, run, config, *rest):
        return launch(function, run, config._replace(groups=4000), *rest)

    def record(cb, a, b, _):
        cb.nd_range_kernel(program.smear, (30_000,), None, a, b, i32(777))
        cb.nd_range_kernel(program.smear, (30_000,), None, b, a, i32(12_345))

    monkeypatch.setattr(merged, "_launch", crowded)
    monkeypatch.setattr(machines.Machine, "is_sure_to_gain", lambda *_: True)
    assert kinds(both_ways(queue, numbers(30_000), record, repeat=3)) == (["resident"], 1)


def test_periods_wait_for_each_other_in_a_loop_that_has_a_flag(queue, program, persistent):
    """The check's long batches see only zeros, so it cannot tell."""
    n, results = 3000, []
    for optimize in False, True:
        a, b, cb = zeros(queue, n), zeros(queue, n), cmdbuf.CommandBuffer(queue)
        for pair in [(b, a), (a, b)] * 2:
            cb.nd_range_kernel(program.smear, (n,), None, *pair, i32(1501))
        cb.finalize(optimize)
        flag = cla.Array(queue, 1, i32, data=a)
        for _ in range(3):
            run(cb, repeat=70, until=flag)
        start = np.zeros(n, i32)
        start[700:1200] = 1  # too far from the flag to reach it
        cl.enqueue_copy(queue, a, start)
        done = cb.enqueue(repeat=70, until=flag)
        results.append((download(queue, a).tolist(), done.executions))
    assert results[0] == results[1] and results[0][1] == 70
    assert kinds(cb.optimization_report()) == (["resident"], 1)


def test_submissions_that_may_overlap_are_not_persistent(queue, program, persistent):
    cb = cmdbuf.CommandBuffer(queue, simultaneous_use=True)
    a, b = zeros(queue, 30_000), upload(queue, np.ones(30_000, i32))
    cb.nd_range_kernel(program.smear, (30_000,), None, a, b, i32(1))
    cb.nd_range_kernel(program.smear, (30_000,), None, b, a, i32(1))
    cb.finalize(optimize=True)
    run(cb)
    holds(queue, b, 4)
    assert not cb.optimization_report().merged


UNIFORM = [
    "for (int k = get_group_id(0); k < 3; k++) WAIT;",
    "if (get_group_id(0) > a[0]) return; WAIT;",
    "for (int k = 0; k < 3; k++) { for (int j = 0; j < 9; j++) if (j > l) break; WAIT; }",
    "local int n; if (l == 0) n = 2; WAIT; if (n) waits();",
    "WAIT; if (l) return; a[0] = 1;",
]
DIVERGENT = [
    "if (l >= 40) return; WAIT;",
    "if (l) waits();",
    "if (is_odd(l)) WAIT;",
    "for (int k = l; k < 3; k++) WAIT;",
    "for (int k = 0; k < 3; k++) { WAIT; if (k > l) break; }",
    "for (int k = 0; k < 3; k++) { WAIT; switch (l) { case 1: return; } }",
    "for (int k = 0; k < 3; k++) { switch (l) { case 1: continue; } WAIT; }",
    "int n = 0; while (n < 3) { WAIT; if (l) n++; n++; }",
    "int n = 1; *&n = l; if (n) WAIT;",
    "int n[2] = {0, 0}; n[l & 1] = 1; if (n[0]) WAIT;",
    "if (a[l]) WAIT;",
    "int n = 0; l && (n = 1); do WAIT; while (n--);",
]


@pytest.mark.parametrize("body", UNIFORM + DIVERGENT)
def test_a_barrier_that_some_may_skip_is_not_merged(body):
    source = f"""
    void waits(void) {{ WAIT; }}
    int is_odd(int n) {{ if (n & 1) return 1; return 0; }}
    kernel void k(global int *a) {{ int l = get_local_id(0); {body} }}"""
    kernel = Kernel("k", source.replace("WAIT", "barrier(CLK_LOCAL_MEM_FENCE)"), BuildOptions())
    with pytest.raises(Unproved, match="may skip") if body in DIVERGENT else nullcontext():
        assert Routine(kernel).is_cooperative


@pytest.mark.parametrize("n", [700, 50_000])
def test_pyopencls_reductions_and_scans(queue, n):
    if queue.device.platform.name not in ("NVIDIA CUDA", "Intel(R) OpenCL"):
        pytest.skip("the device cannot merge barriers, or is too slow")
    running = InclusiveScanKernel(queue.context, np.float32, "a + b", neutral="0")
    values, results = np.random.default_rng(0).random((2, n), np.float32), []
    for optimize in False, True:
        x, y = (cla.to_device(queue, each) for each in values)

        def step(x=x, y=y):
            running(x, y)
            x[:] = y / cla.max(y) + x / cla.dot(x, x)

        cb = cmdbuf.capture_step(step, queue, optimize=optimize)
        for _ in range(2):
            run(cb, repeat=4)
        results.append(x.get().tobytes())
    assert results[0] == results[1]
    report = cb.optimization_report()
    assert report.launches == 1 if is_nvidia(queue.device) else report.merged, str(report)
