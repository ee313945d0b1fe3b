"""Captured pyopencl.array code: eager, replayed, optimized, and the floor for its launches."""

from functools import partial

import numpy as np
import pyopencl as cl
import pyopencl.array as cl_array
import pyopencl.tools
from harness import ITEMS, LAUNCHES, A, B, c_loop, floats, program, queue, race, repeated

import cmdbuf
from cmdbuf.capture import tracking

STEPS = 100
pool = cl.tools.MemoryPool(cl.tools.ImmediateAllocator(queue))


def noise(count, pool):
    return cl_array.to_device(queue, np.random.default_rng(0).random(count, "f"), allocator=pool)


def arithmetic(pool):
    x, y, z = noise(1024, pool), noise(1024, pool), noise(1024, pool)

    def step():
        nonlocal x
        x *= 0.5
        x += ((x * y + z) - y * z + 1) / (y + 2) * z

    return step


def conjugate_gradients(pool):
    r = noise(4096, pool)
    x, p, rr = cl_array.zeros_like(r), r.copy(), cl_array.dot(r, r)

    def step():
        nonlocal x, r, p, rr
        ap = 2 * p
        ap[1:] -= p[:-1]
        ap[:-1] -= p[1:]
        alpha = rr / cl_array.dot(p, ap)
        x += alpha * p
        r -= alpha * ap
        new_rr = cl_array.dot(r, r)
        p *= new_rr / rr
        p += r
        rr *= 0
        rr += new_rr

    return step


def floor_of(cb):
    """The buffer's launches from a C loop, each on a kernel of its own with its arguments set."""
    launches = []
    for info in map(cb.command, cb.find()):
        if info.kernel is not None:
            kernel = info.kernel.clone()
            for index, argument in enumerate(info.args):
                kernel.set_arg(index, argument)
            launches.append((kernel, info.global_size[0], info.local_size[0]))
    return c_loop(launches * STEPS), len(launches)


for title, make in (
    ("Array arithmetic on 1,024 items", arithmetic),
    ("A conjugate-gradient step, 4,096 unknowns", conjugate_gradients),
):
    plain = cmdbuf.capture_step(make(pool), queue, mutable=True)
    merged = cmdbuf.capture_step(make(pool), queue, optimize=True)
    floor, launches = floor_of(plain)
    assert launches == plain.capacity.used_commands
    race(
        f"{title}: {launches} launches, {merged.optimization_report().launches} merged, per step",
        {
            "replay": lambda cb=plain: cb.enqueue(repeat=STEPS),
            "C loop": floor,
            "eager, with a MemoryPool": repeated(STEPS, make(pool)),
            "eager, PyOpenCL's default allocator": repeated(STEPS, make(None)),
            "optimized": lambda cb=merged: cb.enqueue(repeat=STEPS),
            "optimized, an enqueue for each step": repeated(STEPS, merged.enqueue),
        },
        STEPS,
        rounds=15,
    )
    proved, assumed = (partial(cmdbuf.capture_step, assume_repeats=each) for each in (False, True))
    race(
        "Capturing it",
        {"assume_repeats": partial(assumed, step := make(pool), queue)}
        | {"with the proof": partial(proved, step, queue)},
        1,
        rounds=5,
    )
    race(
        "One merged step to an enqueue",
        {
            name: repeated(STEPS, record(make(pool), queue, optimize=True).enqueue)
            for name, record in (("assume_repeats", assumed), ("constants read again", proved))
        },
        STEPS,
    )

table, target = np.ones(1 << 18, "f"), noise(1 << 18, None)
race(
    "An upload of 1 MB that is not live, one to an enqueue",
    {
        name: repeated(10, record(lambda: target.set(table), queue).enqueue)
        for name, record in (("assume_repeats", assumed), ("its bytes compared", proved))
    },
    10,
)

kernel, x = program.axpb, floats(ITEMS)
launch = repeated(LAUNCHES, lambda: kernel(queue, (ITEMS,), None, x, A, B))


def tracked():
    cmdbuf.track_arguments()
    launch()
    # Users cannot turn tracking off, but taking turns needs it.
    tracking._setters.release(cmdbuf.track_arguments)
    tracking._is_permanent = False


race("An eager launch", {"as usual": launch, "with track_arguments()": tracked}, LAUNCHES)
