"""find_races() on 100,000 commands of several shapes."""

import random
import time

import numpy as np
import pyopencl as cl
from harness import A, context, floats, program

import cmdbuf

COUNT = 100_000
queue = cl.CommandQueue(
    context, properties=cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE
)
kernel, choose = program.axpb, random.Random(0)


def chains(cb):
    buffers, latest = [floats(16) for _ in range(1000)], {}
    for number in range(COUNT):
        x, scalar = choose.choice(buffers), np.float32(number)
        latest[x] = [cb.nd_range_kernel(kernel, (16,), None, x, A, scalar, wait_for=latest.get(x))]


def slices(cb):
    x = floats(COUNT)
    for number in range(COUNT):
        cb.fill_buffer(x, A, 4 * number, 4)


def scatter_then_read(cb):
    x, y = floats(COUNT // 2), floats(COUNT)
    for number in range(COUNT // 2):
        cb.fill_buffer(x, A, 4 * number, 4)
    cb.barrier()
    for number in range(COUNT // 2):
        cb.copy_buffer(y, x, 4, 0, 4 * number)


for record in chains, slices, scatter_then_read:
    cb = cmdbuf.CommandBuffer(queue)
    record(cb)
    start = time.perf_counter()
    races = cb.find_races()
    print(f"  {record.__name__}: {len(races)} races in {time.perf_counter() - start:.1f} s")
