"""Time and memory as buffers and runs get long. Linux only, for its reading of resident memory."""

import resource
import time
from pathlib import Path

import numpy as np
import pyopencl.array as cla
from harness import A, floats, program, queue

import cmdbuf

kernel, x = program.axpb, floats(1)


def resident():
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()


def life(count):
    before, times = resident(), [time.perf_counter()]
    cb = cmdbuf.CommandBuffer(queue)
    for number in range(count):
        cb.nd_range_kernel(kernel, (1,), None, x, A, np.float32(number))
    times.append(time.perf_counter())
    cb.finalize()
    times.append(time.perf_counter())
    size = (resident() - before) / count
    cb.release()
    times.append(time.perf_counter())
    record, finalize, release = np.diff(times) * 1e6 / count
    print(f"  {count:9,}: {record:.1f} + {finalize:.1f} + {release:.2f} us, {size:.0f} bytes")


@cmdbuf.jit
def solve(u, steps, reads):
    total = 0.0
    for _ in range(steps):
        u = u * A + A
        if reads:
            total += float(u[0].get())
    return total


print("\nGrowth of resident memory over 10,000,000 steps of a jitted function's loop")
for reads in False, True:
    start = cla.zeros(queue, 64, np.float32)
    for steps in 10**5, 10**5, 10**5, 10**7:
        before = resident()
        solve(start, steps, reads)
        queue.finish()
    print(f"  with {'a' if reads else 'no'} read: {(resident() - before) / 1e6:.1f} MB")

cb = cmdbuf.CommandBuffer(queue)
cb.nd_range_kernel(kernel, (1,), None, x, A, A)
cb.finalize()
cb.enqueue(repeat=50_000).wait()
print("\nGrowth of resident memory over 1,000,000 replays")
before = resident()
cb.enqueue(repeat=1_000_000).wait()
print(f"  in one enqueue: {(resident() - before) / 1e6:.1f} MB")
for number in range(1_000_000):
    done = cb.enqueue()
    if number % 1000 == 999:
        done.wait()
print(f"  and then in an enqueue each: {(resident() - before) / 1e6:.1f} MB")

print("\nPer command: record + finalize + release, and memory")
life(100_000)
life(1_000_000)
