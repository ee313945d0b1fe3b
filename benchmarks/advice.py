"""What `python -m cmdbuf profile` advises and costs, against what the decorator then gains.

Each program runs in three new processes: plain, profiled, and with its loop's function decorated.
JOBS_SMALL=1 shrinks field.py for a CPU.
"""

import importlib
import os
import re
import statistics
import subprocess
import sys
import time
import warnings
from pathlib import Path

import field
import numpy as np
import pyopencl as cl

import cmdbuf

SECONDS, ROUNDS = 3, 3  # of a plain run
EXAMPLES = Path(__file__).parents[1] / "examples/jit"
context = cl.create_some_context(interactive=False)
HEAVY = """kernel void heavy(global float *x) {
    float y = x[get_global_id(0)];
    for (int i = 0; i < 200; i++) y = sin(y);
    x[get_global_id(0)] = y;
}"""


def heavy(context, items, terms):
    queue, kernel = cl.CommandQueue(context), cl.Program(context, HEAVY).build().heavy
    data = field.upload(context, np.ones(items, np.float32))

    def step():
        kernel(queue, (items,), None, data)
        return sum(map(np.sqrt, range(terms)))

    return step, lambda: field.download(queue, data, np.float32)


JOBS = field.JOBS | {
    "long kernels": lambda context: heavy(context, 20_000, 0),
    "mostly Python": lambda context: heavy(context, 1, 1000),
}


def looping(name):
    """Return a function of a number of steps that has the program's loop, and one that waits."""
    if name not in JOBS:
        sys.path.insert(0, str(EXAMPLES))
        os.environ["CMDBUF_DISABLE_JIT"] = "1"  # for the decorator that the example has
        solve = importlib.import_module(name).solve
        del os.environ["CMDBUF_DISABLE_JIT"]
        return solve, lambda: None
    step, result = JOBS[name](context)

    def solve(steps):
        for _ in range(steps):
            step()

    return solve, result


def one_process(name, count, is_jitted):
    """Print the time of `count` solves of 200 steps, or with no count of about SECONDS' worth."""
    warnings.simplefilter("ignore")
    solve, wait = looping(name)
    solve(3), wait()
    solve, done, start = cmdbuf.jit(solve) if is_jitted else solve, 0, time.perf_counter()
    while done < count or (not count and time.perf_counter() - start < SECONDS):
        solve(200), wait()
        done += 1
    print("took", time.perf_counter() - start, done)


def measured(*arguments):
    output = subprocess.check_output([sys.executable, *map(str, arguments)], text=True)
    seconds, count = re.search(r"took (\S+) (\d+)", output).groups()
    return float(seconds), count, " ".join(output.split())


def main():
    print(f"{'program':16}{'profiled':>10}{'decorated':>11}  advice")
    examples = sorted(each.stem for each in EXAMPLES.glob("*.py") if each.stem != "splitstep")
    for name in sys.argv[1:] or [*JOBS, *examples]:
        one = __file__, "--one", name
        measured(*one, 2, 1)  # which fills the drivers' caches
        ratios = []
        for _ in range(ROUNDS):
            plain, count, _ = measured(*one, 0, 0)
            profiled, _, output = measured("-m", "cmdbuf", "profile", *one, count, 0)
            ratios.append((profiled / plain, plain / measured(*one, count, 1)[0]))
        cost, gain = map(statistics.median, zip(*ratios, strict=True))
        advice = "none" if "nothing to gain" in output else "decorate"
        advice += " the step" * ("which has this loop" not in output and advice != "none")
        advice += ", but build once" * ("generators once" in output)
        advice += ", small gain" * ("small gain" in output)
        print(f"{name:16}{cost:9.2f}x{gain:10.2f}x  {advice}", flush=True)


if sys.argv[1:2] == ["--one"]:
    one_process(sys.argv[2], *map(int, sys.argv[3:]))
else:
    main()
