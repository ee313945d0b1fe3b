"""cmdbuf.jit against the undecorated step, and on NVIDIA's GPUs against jax.jit.

Name some of its parts as arguments to run only those.
"""

import importlib.util
import statistics
import sys
import warnings
from functools import partial
from unittest.mock import patch

import pyopencl as cl
import pyopencl.array as cla
from harness import queue, race, repeated
from jobs import JOBS, example

import cmdbuf
from cmdbuf.jit.runtime.segment import Segment

STEPS = 150
has_jax = "NVIDIA" in queue.device.platform.name and importlib.util.find_spec("jax")


def undecorated(function):
    return function


def called_steps():
    ratios = {}
    for name, job in JOBS.items():
        runs = {"jit, merged": job(cmdbuf.jit(optimize=True, strict=True))}
        runs |= {
            "jit, not merged": job(cmdbuf.jit(optimize=False, strict=True)),
            "PyOpenCL": job(undecorated),
        }
        if has_jax:
            runs["jax.jit"] = importlib.import_module("jax_jobs").called(name)
        entrants = {key: partial(run, STEPS) for key, run in runs.items()}
        times = race(f"{name}, a called step", entrants, STEPS, rounds=9)
        for theirs in list(times)[2:]:
            for ours in list(times)[:2]:
                ratios.setdefault(f"{theirs} over {ours}", []).append(times[theirs] / times[ours])
    print("\nGeometric means, and the worst job")
    for name, each in ratios.items():
        print(f"  {name:44}{statistics.geometric_mean(each):10.2f}x{min(each):9.2f}x")


def scanned_rk4(steps=4000):
    names = example("rk4")
    start = 0.0, cla.to_device(queue, names["x0"]), cla.zeros(queue, 1024, float)

    def body(state, _):
        t, x, v = state
        return (t + 0.01, *names["rk4_step"](t, x, v)), None

    run = partial(cmdbuf.scan, body, start, length=steps, optimize=True)

    def tape_alone():
        with patch.object(
            Segment, "submit_many", lambda _, stream, count, awaited: (marker, count)
        ):
            run()

    marker = cl.enqueue_marker(queue)
    entrants = {"to completion": run, "its Python alone, with nothing submitted": tape_alone}
    race("scan of rk4, a step", entrants, steps, rounds=9)


def fall_back():
    x = cla.zeros(queue, 64, "f")

    def step(x):
        return locals() if x is None else x + x  # which cannot be traced

    with warnings.catch_warnings(action="ignore"):
        (jitted := cmdbuf.jit(step))(x)
    assert not jitted.stats.replays and "plain Python" in jitted.explain(verbose=True)
    entrants = {"undecorated": partial(step, x), "jit": partial(jitted, x)}
    race("One launch that falls back", {k: repeated(500, v) for k, v in entrants.items()}, 500)


def whole_programs():
    for name in "rk4", "fdtd", "cg", "langevin", "mlp", "lbm", "video":
        fresh = [example(name, cmdbuf.jit)["solve"] for _ in range(6)]
        entrants = {"undecorated": example(name)["solve"], "jit": lambda f=fresh: f.pop()()}
        race(f"All of {name}.py, tracing included, in ms", entrants, 1000, rounds=5)


for part in called_steps, scanned_rk4, fall_back, whole_programs:
    if part.__name__ in sys.argv or len(sys.argv) == 1:
        part()
