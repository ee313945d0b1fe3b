"""examples/jit/splitstep.py: pyvkfft and pyopencl.array in one step, at 4,096 points."""

import runpy
from pathlib import Path

import numpy as np
import pyopencl as cl
import pyopencl.array as cla
from harness import race, stepping

import cmdbuf

STEPS = 200
example = runpy.run_path(str(Path(__file__).parents[1] / "examples/jit/splitstep.py"))
queue, plain, results = example["queue"], example["step"].__wrapped__, set()
pool = cl.tools.MemoryPool(cl.tools.ImmediateAllocator(queue))


def solver(step, allocator=None):
    start = cla.to_device(queue, example["u0"].astype(np.complex64), allocator=allocator)
    return stepping(STEPS, step, start, results)


entrants = {
    "jit, merged": solver(cmdbuf.jit(plain, optimize=True)),
    "jit, merged, with a MemoryPool": solver(cmdbuf.jit(plain, optimize=True), pool),
    "jit, not merged": solver(cmdbuf.jit(plain, optimize=False)),
    "PyOpenCL": solver(plain),
    "PyOpenCL, with a MemoryPool": solver(plain, pool),
}
assert len(results) == 1
race("A split step", entrants, STEPS, rounds=9)
