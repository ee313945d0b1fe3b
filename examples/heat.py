"""A 2-D heat solver: the usual PyOpenCL loop, the same loop replayed and merged, and numpy."""

import time

import numpy as np
import pyopencl as cl

import cmdbuf

SIDE, STEPS, RATE = 24, 4000, np.float32(0.2)
SOURCE = """
kernel void diffuse(global float *next, global const float *now, float rate) {
    int width = get_global_size(0) + 2;
    int at = (get_global_id(1) + 1) * width + get_global_id(0) + 1;
    float around = now[at - 1] + now[at + 1] + now[at - width] + now[at + width];
    next[at] = now[at] + rate * (around - 4 * now[at]);
}
"""

context = cl.create_some_context(interactive=False)
queue = cl.CommandQueue(context)
program = cl.Program(context, SOURCE).build()
diffuse = program.diffuse

start = np.zeros((SIDE + 2, SIDE + 2), np.float32)
start[0] = 100  # one hot edge
a, b = (cl.Buffer(context, cl.mem_flags.READ_WRITE, start.nbytes) for _ in range(2))


def two_steps():
    diffuse(queue, (SIDE, SIDE), None, b, a, RATE)
    diffuse(queue, (SIDE, SIDE), None, a, b, RATE)


def eager():
    for _ in range(STEPS // 2):
        two_steps()


def solve(run):
    """The temperatures after `run`, and its best time of three."""
    seconds = []
    for _ in range(3):
        for grid in a, b:
            cl.enqueue_copy(queue, grid, start)
        began = time.perf_counter()
        run()
        queue.finish()
        seconds.append(time.perf_counter() - began)
    result = np.empty_like(start)
    cl.enqueue_copy(queue, result, a)
    return result, min(seconds)


expected = start.astype(np.float64)
for _ in range(STEPS):
    around = expected[1:-1, :-2] + expected[1:-1, 2:] + expected[:-2, 1:-1] + expected[2:, 1:-1]
    expected[1:-1, 1:-1] += RATE * (around - 4 * expected[1:-1, 1:-1])

eager_result, eager_seconds = solve(eager)
times = {}
for name, optimize in ("replayed", False), ("merged", True):
    cb = cmdbuf.capture_step(two_steps, queue, optimize=optimize)
    result, times[name] = solve(lambda cb=cb: cb.enqueue(repeat=STEPS // 2))
    np.testing.assert_array_equal(result, eager_result)
np.testing.assert_allclose(eager_result, expected, atol=0.01)

print(f"{STEPS} steps of a {SIDE} x {SIDE} plate on {queue.device.name}")
print(f"PyOpenCL loop {eager_seconds * 1e3:8.1f} ms")
for name, seconds in times.items():
    print(f"{name:13} {seconds * 1e3:8.1f} ms, {eager_seconds / seconds:.1f}x faster")
print(cb.optimization_report())
print("The results are identical, and match numpy.")
