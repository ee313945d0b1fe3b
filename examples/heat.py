"""A 2-D heat solver in ordinary PyOpenCL, run as it is and then through `cmdbuf.jit`."""

import time
import warnings

import numpy as np
import pyopencl as cl
import pyopencl.array as cla

import cmdbuf

SIDE, RATE, TOLERANCE = 24, np.float32(0.02), 1e-4
SOURCE = """
kernel void diffuse(global float *next, global const float *now, float rate) {
    int width = get_global_size(0) + 2;
    int at = (get_global_id(1) + 1) * width + get_global_id(0) + 1;
    float around = now[at - 1] + now[at + 1] + now[at - width] + now[at + width];
    next[at] = now[at] + rate * (around - 4 * now[at]);
}
"""
warnings.simplefilter("ignore", cl.CompilerWarning)  # Intel's compiler logs every build

context = cl.create_some_context(interactive=False)
queue = cl.CommandQueue(context)
diffuse = cl.Program(context, SOURCE).build().diffuse


def solve(start):
    """Return the steady temperatures, and the number of steps that they took."""
    now, before, steps = start.copy(), start.copy(), 0
    while True:
        now, before, steps = before, now, steps + 1
        diffuse(queue, (SIDE, SIDE), None, now.data, before.data, RATE)
        if cla.max(abs(now - before)).get() < TOLERANCE:
            return now.get(), steps


def timed(solver):
    """Return a solver's result, and its best time of three."""
    seconds = []
    for _ in range(3):
        began = time.perf_counter()
        result = solver(cla.to_device(queue, plate))
        seconds.append(time.perf_counter() - began)
    return result, min(seconds)


plate = np.zeros((SIDE + 2, SIDE + 2), np.float32)
plate[0] = 100  # one hot edge
jitted = cmdbuf.jit(solve)
(plain_result, steps), plain_seconds = timed(solve)
(result, jitted_steps), seconds = timed(jitted)

expected = plate.astype(np.float64)
for _ in range(steps):
    around = expected[1:-1, :-2] + expected[1:-1, 2:] + expected[:-2, 1:-1] + expected[2:, 1:-1]
    expected[1:-1, 1:-1] += RATE * (around - 4 * expected[1:-1, 1:-1])
assert jitted_steps == steps and result.tobytes() == plain_result.tobytes()
np.testing.assert_allclose(result, expected, atol=0.01)

print(f"{steps:,} steps of a {SIDE} x {SIDE} plate on {queue.device.name}")
print(f"PyOpenCL   {plain_seconds * 1e3:8.1f} ms")
print(f"cmdbuf.jit {seconds * 1e3:8.1f} ms, {plain_seconds / seconds:.1f} times faster")
print("The results are identical, and match numpy.\n")
print(jitted.explain())
