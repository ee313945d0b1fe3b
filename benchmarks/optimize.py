"""finalize(optimize=True) against plain replay: where it helps, and where it does not."""

import time

import numpy as np
import pyopencl as cl
from harness import (
    ITEMS,
    LAUNCHES,
    A,
    B,
    context,
    cuda_axpb_chain,
    cuda_graph,
    floats,
    program,
    queue,
    race,
)

import cmdbuf

STENCIL = "to[i + 1] = 0.25f * (from[i] + from[i + 2]) + 0.5f * from[i + 1];"
SOURCE = f"""
#define KERNEL(name, body) \\
    kernel void name(global float *to, global const float *from) \\
    {{ int i = get_global_id(0); body }}
KERNEL(stencil, {STENCIL})
KERNEL(blend, to[i] = 0.5f * (to[i] + from[i]);)
KERNEL(wave, to[i] = sin(from[i]) + exp(-to[i]);)
KERNEL(iterate, float x = from[i]; for (int k = 0; k < 200; k++) x = x * 0.9f + 0.1f; to[i] = x;)
"""
others = cl.Program(context, SOURCE).build()
axpb = program.axpb


def updates(cb, items, launches):
    x = floats(items)
    for _ in range(launches):
        cb.nd_range_kernel(axpb, (items,), None, x, A, B)


def alternating(name):
    kernel = cl.Kernel(others, name)

    def record(cb, items, launches):
        pair = [floats(items + 2), floats(items + 2)]
        for _ in range(launches):
            cb.nd_range_kernel(kernel, (items,), None, *pair)
            pair.reverse()

    return record


def compare(title, record, items, launches, repeat=1, baselines=None):
    candidates = {}
    for name, optimize in ("optimized", True), ("plain", False):
        cb = cmdbuf.CommandBuffer(queue)
        record(cb, items, launches)
        cb.finalize(optimize)
        candidates[name] = lambda cb=cb: cb.enqueue(repeat=repeat)
        if optimize:
            merged = cb.optimization_report().launches
    title = f"{launches} {title} of {items:,} items, merged to {merged}, per launch"
    race(title, candidates | (baselines or {}), launches * repeat, rounds=15)


def first_execution(items, launches, rounds=9):
    """Time the check of a merge, which runs within a buffer's first execution."""
    candidates = {}
    for name, optimize in ("plain", False), ("optimized, with its check", True):
        fresh = [cmdbuf.CommandBuffer(queue) for _ in range(rounds + 1)]
        for cb in fresh:
            updates(cb, items, launches)
            cb.finalize(optimize)
        turns = iter(fresh)
        candidates[name] = lambda turns=turns: next(turns).enqueue().wait()
    race(f"The first execution of {launches} updates of {items:,} items", candidates, 1, rounds)


def stencil_launches(cupy):
    a, b = cupy.ones(1026, "f"), cupy.ones(1026, "f")
    return [("stencil", (4,), (256,), pair) for pair in [(a, b), (b, a)]] * (LAUNCHES // 2)


stencil_graph = cuda_graph(
    'extern "C" __global__ void stencil(float *to, const float *from)'
    f"{{ int i = blockIdx.x * blockDim.x + threadIdx.x; {STENCIL} }}",
    stencil_launches,
)
compare("updates", updates, ITEMS, LAUNCHES, baselines=cuda_axpb_chain())
compare("updates, repeated 500 times,", updates, ITEMS, 2, repeat=500)
compare("updates", updates, 2**16, 100)
compare("updates", updates, 2**22, 32)
compare("updates", updates, 2**24, 2)
compare("stencils", alternating("stencil"), 1024, LAUNCHES, baselines=stencil_graph)
compare("stencils", alternating("stencil"), 8192, 100)
compare("stencils", alternating("stencil"), 2**16, 100)
compare("sines", alternating("wave"), 4096, 32)
compare("sines", alternating("wave"), 2**20, 4)
compare("long loops", alternating("iterate"), 2**14, 16)
first_execution(ITEMS, LAUNCHES)
first_execution(2**22, 32)

print("\nFinalizing launches of three kernels, with nothing cached")
nonce = time.time_ns() % 10**9
for launches in 10_000, 100_000:
    fresh = cl.Program(context, SOURCE.replace("0.5f", f"0.5{nonce}{launches}f")).build()
    kernels = [fresh.stencil, fresh.blend, fresh.wave]
    cb, pair = cmdbuf.CommandBuffer(queue), [floats(66), floats(66)]
    for choice in np.random.default_rng(0).integers(3, size=launches):
        cb.nd_range_kernel(kernels[choice], (64,), None, *pair)
        pair.reverse()
    start = time.perf_counter()
    cb.finalize(optimize=True)
    middle = time.perf_counter()
    cb.enqueue().wait()
    print(f"  {launches:,}: {middle - start:.2f} s; first run {time.perf_counter() - middle:.2f} s")
