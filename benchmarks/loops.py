"""Whole loops, merged: against CUDA graphs, JAX, and a kernel that is written by hand.

Name some of its parts as arguments to run only those.
"""

import importlib.util
import statistics
import sys
from functools import partial
from unittest.mock import patch

import jobs
import numpy as np
import pyopencl as cl
import pyopencl.array as cla
import solvers
from harness import context, cuda_graph, queue, race, repeated

import cmdbuf
from cmdbuf.jit import cache
from cmdbuf.opencl import background

has_jax = "NVIDIA" in queue.device.platform.name and importlib.util.find_spec("jax")
jax_jobs = has_jax and importlib.import_module("jax_jobs")

BY_HAND = """
#define FORCE(x, v, drive) (-0.2 * (v) + (x) - (x) * (x) * (x) + (drive))
kernel void rk4(global double *xs, global double *vs, double dt, double d0, double d1, double d2) {
    int i = get_global_id(0);
    double x = xs[i], v = vs[i], a1 = FORCE(x, v, d0);
    double x2 = x + dt / 2 * v, v2 = v + dt / 2 * a1, a2 = FORCE(x2, v2, d1);
    double x3 = x + dt / 2 * v2, v3 = v + dt / 2 * a2, a3 = FORCE(x3, v3, d1);
    double x4 = x + dt * v3, v4 = v + dt * a3, a4 = FORCE(x4, v4, d2);
    xs[i] = x + dt / 6 * (v + 2 * v2 + 2 * v3 + v4);
    vs[i] = v + dt / 6 * (a1 + 2 * a2 + 2 * a3 + a4);
}"""


def undecorated(function):
    return function


def as_cuda(source):
    for axis, name in enumerate("xy"):
        place = f"(blockIdx.{name} * blockDim.{name} + threadIdx.{name})"
        source = source.replace(f"get_global_id({axis})", place)
    return source.replace("__global ", "").replace("__kernel", 'extern "C" __global__')


def yee(sizes=(64, 128, 256, 512, 1024), steps=500):
    names = jobs.example("fdtd")
    kernels, source = (names["update_h"], names["update_e"]), as_cuda(names["prg"].source)
    for size in sizes:
        fields, n = [cla.zeros(queue, size**2, np.float32) + 1 for _ in range(3)], np.int32(size)
        entrants = {}
        for name, optimize in ("merged", True), ("plain", False):
            cb = cmdbuf.CommandBuffer(queue)
            for kernel in kernels:
                cb.nd_range_kernel(kernel, (size, size), None, *fields, n, n)
            cb.finalize(optimize)
            for _ in range(3):  # its checks
                cb.enqueue(repeat=steps).wait()
            entrants[name] = partial(cb.enqueue, repeat=steps)

        def launches(cupy, n=n):
            arguments = (*(cupy.ones(n * n, "f") for _ in range(3)), n, n)
            each = [(k.function_name, (n // 32, n // 8), (32, 8), arguments) for k in kernels]
            return each * steps

        entrants |= cuda_graph(source, launches)
        name = f"Yee grid, {size} x {size}"
        race(f"{name}, a launch", entrants, 2 * steps, rounds=15)


def scans(steps=2000):
    ratios = []
    for name, make in (jobs.JOBS | {"cfl, 100000": partial(jobs.cfl, size=100_000)}).items():
        entrants = {
            "scan": partial(make(undecorated).scanned, steps),
            "a loop in a jitted function": partial(make(undecorated).decorated_whole(), steps),
        }
        for work in [*entrants.values()] * 3:
            work()
        if has_jax:
            entrants["JAX"] = jax_jobs.whole_loop(name, steps)
        ours, _, *theirs = race(f"{name}, a step", entrants, steps, rounds=11).values()
        ratios += (each / ours for each in theirs if name in jobs.JOBS)
    if ratios:
        print(f"\nJAX over scan, in geometric mean: {statistics.geometric_mean(ratios):.2f}x")


def chunks(steps=2000, length=100):
    job = jobs.rk4(undecorated)
    entrants = {
        "one scan": partial(job.scanned, steps),
        f"scans of {length}": repeated(steps // length, partial(job.scanned, length)),
    }
    for work in [*entrants.values()] * 3:
        work()
    race("RK4 in chunks, a step", entrants, steps, rounds=11)


def whole_solvers():
    """Default settings, once each has merged."""
    ratios = []
    for name, make in solvers.SOLVERS.items():
        solve, given = make(queue)
        jitted, wanted = cmdbuf.jit(solve), solve(given)
        for _ in range(16):
            result = jitted(given)
            background.wait_for_all()
        assert result[0] == wanted[0] and result[1].get().tobytes() == wanted[1].get().tobytes()
        entrants = {"jit": partial(jitted, given), "PyOpenCL": partial(solve, given)}
        ours, plain = race(f"{name}, each of {wanted[0]} steps", entrants, wanted[0], 7).values()
        ratios.append(plain / ours)
    print(f"\nPyOpenCL over jit, in geometric mean: {statistics.geometric_mean(ratios):.2f}x")


def called_with_reads(steps=300):
    def calls(decorator):
        step, start = solvers.conjugate_gradients_step(queue)
        step = decorator(step)
        return partial(jobs.Job(lambda state, _: step(*state), start), steps)

    entrants = {"jit": calls(cmdbuf.jit(optimize=True)), "PyOpenCL": calls(undecorated)}
    entrants["jit, with a round trip for each read"] = calls(
        lambda step: cmdbuf.jit(lambda *state: step(*state), optimize=True)
    )
    with patch.object(cache, "REPLAYS_TO_JOIN", 0):
        entrants["jit, with a round trip for each read"]()
    for _ in range(3):
        entrants["jit"]()
    race("A called step of cg, with two reads", entrants, steps, rounds=11)


def converging(tolerance=1e-20):
    step, start = jobs.cg(undecorated)

    def plain():
        state, steps = start, 0
        while state[3].get() > tolerance:
            state, steps = step(state, 0), steps + 1
        return steps

    def ours():
        cmdbuf.while_loop(lambda s: s[3] > tolerance, lambda s: step(s, 0), start, optimize=True)

    for _ in range(4):
        ours()
    entrants = {"while_loop": ours, "PyOpenCL": plain}
    if has_jax:
        entrants["JAX"] = jax_jobs.converging(tolerance)
    steps = plain()
    race(f"cg, each of {steps} steps", entrants, steps, rounds=15)


def large_rk4(size=10**6, steps=2000 if has_jax else 500):
    job, kernel = jobs.rk4(undecorated, size), cl.Program(context, BY_HAND).build().rk4
    kernel.set_scalar_arg_dtypes([None, None, *[np.float64] * 4])
    x, v = (each.copy() for each in job.start)
    drives = (0.3 * np.cos(1.2 * 0.01 * (np.arange(steps)[:, None] + [0, 0.5, 1]))).tolist()

    def by_hand():
        for drive in drives:
            kernel(queue, (size,), None, x.data, v.data, 0.01, *drive)

    for _ in range(3):
        job.scanned(steps)
    entrants = {"one kernel, by hand": by_hand, "scan": partial(job.scanned, steps)}
    race(f"RK4 on {size:,} doubles, a step", entrants, steps, rounds=5)


parts = yee, scans, chunks, whole_solvers, called_with_reads, converging, large_rk4
for part in [each for each in parts if each.__name__ in sys.argv] or parts:
    part()
