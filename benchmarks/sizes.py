"""Jobs on arrays of many sizes, against plain PyOpenCL, JAX, and a copy of as many bytes.

Name jobs as arguments to run only those. Given FILE.svg, it goes from 10^3 to 10^7 items instead,
and draws the README's chart.
"""

import importlib.util
import statistics
import sys
from functools import partial

import pyopencl as cl
import pyopencl.array as cla
from harness import context, queue, race, repeated
from sized_jobs import JOBS

import cmdbuf

is_gpu = queue.device.type & cl.device_type.GPU
jax = is_gpu and importlib.util.find_spec("jax") and importlib.import_module("jax")
if jax:
    jax.config.update("jax_enable_x64", True)
FORMS = "called", "whole loop"
PLAIN_STEPS = 30 if is_gpu else 3  # in a round
CHART_SIZES = [10**power for power in range(3, 8)]


def taken(steps, step, state):
    for _ in range(steps):
        state = step(state)
    return state


def as_bytes(state):
    parts = state if type(state) is tuple else (state,)
    return [each.get().tobytes() if type(each) is cla.Array else each for each in parts]


def ours(job, n, steps):
    """Return the entrants in PyOpenCL, once they have merged and have given the same bits."""
    entrants = {}
    for name in ("PyOpenCL", *FORMS):
        step, start = job.ours(n)
        loop = cmdbuf.jit(taken, optimize=True) if name == "whole loop" else taken
        step = cmdbuf.jit(step, optimize=True) if name == "called" else step
        entrants[name] = partial(loop, step=step, state=start)
    for _ in range(3):
        wanted, *others = (as_bytes(each(PLAIN_STEPS)) for each in entrants.values())
        assert all(each == wanted for each in others)
    plain = partial(entrants.pop("PyOpenCL"), PLAIN_STEPS)
    entrants = {name: partial(each, steps) for name, each in entrants.items()}
    for work in [*entrants.values()] * 2:
        work()
    return {"PyOpenCL": plain, **entrants}


def theirs(job, n, steps):
    step, start = job.in_jax(n, jax)
    start, called = jax.device_put(start), jax.jit(step)
    loop = jax.jit(lambda state: jax.lax.fori_loop(0, steps, lambda _, s: step(s), state))
    return {
        "JAX, called": lambda: jax.block_until_ready(taken(steps, called, start)),
        "JAX, whole loop": lambda: jax.block_until_ready(loop(start)),
    }


def copying(size, steps):
    source, dest = (cl.Buffer(context, cl.mem_flags.READ_WRITE, size // 2) for _ in range(2))
    return repeated(steps, partial(cl.enqueue_copy, queue, dest, source))


def measure(name, n):
    job, is_large = JOBS[name], n >= 10**6
    steps = (200 if is_large else 2000) if is_gpu else (20 if is_large else 200)
    entrants = ours(job, n, steps) | (theirs(job, n, steps) if jax else {})
    if is_large:
        entrants["copy"] = copying(n * job.least_bytes, steps)
    per = dict.fromkeys(entrants, steps) | {"PyOpenCL": PLAIN_STEPS}
    return race(f"{name}, {n:,} items, a step", entrants, per, rounds=5)


def table(names):
    races = [measure(name, n) for name in names for n in JOBS[name].sizes]
    for form in FORMS:
        for rival in ["PyOpenCL", *[f"JAX, {form}"] * bool(jax)]:
            gains = [each[rival] / each[form] for each in races]
            mean = statistics.geometric_mean(gains)
            print(f"{form} against {rival}: geometric mean {mean:.2f}x, worst {min(gains):.2f}x")


def gains_by_size(names):
    """Return how many times faster than plain PyOpenCL each is, in geometric mean over the jobs."""
    gains = {}
    for n in CHART_SIZES:
        races = [measure(name, n) for name in names]
        for entrant in (each for each in races[0] if each != "copy"):
            mean = statistics.geometric_mean(each["PyOpenCL"] / each[entrant] for each in races)
            gains.setdefault(entrant, []).append(mean)
    print(gains)
    return gains


names = [each for each in JOBS if each in sys.argv] or list(JOBS)
if paths := [each for each in sys.argv if each.endswith(".svg")]:
    gains = gains_by_size(names)
    importlib.import_module("chart").draw(CHART_SIZES, gains, queue.device.name, *paths)
else:
    table(names)
