"""cmdbuf.jit with its default settings, on programs as they are written and over whole runs.

Name some of its parts as arguments to run only those. JOBS_SMALL=1 shrinks field.py for a CPU.
"""

import json
import statistics
import subprocess
import sys
import time
import warnings
from unittest.mock import patch

import field
import pyopencl as cl
from harness import context, queue, race
from jobs import JOBS

import cmdbuf
from cmdbuf.opencl import background

CALLS, PLAIN_CALLS = 10_000, 1000
FIRST_FEW = 3
warnings.simplefilter("ignore", UserWarning)  # of looking a kernel up again


class TidiedProgram(cl.Program):
    """Looks each kernel up once, as a careful user would."""

    def __getattr__(self, name):
        return vars(self).setdefault(name, super().__getattr__(name))


def summary(title, ratios):
    print(f"  {title:44}{statistics.geometric_mean(ratios):10.2f}x{min(ratios):9.2f}x")


def made(make, program=cl.Program):
    """A program's step and result, and the queue that it has made."""
    queues, real = [], cl.CommandQueue

    def new_queue(*args, **keywords):
        queues.append(real(*args, **keywords))
        return queues[-1]

    with patch("pyopencl.Program", program), patch("pyopencl.CommandQueue", new_queue):
        return *make(context), queues[0]


def stepping(steps, step, _result, own_queue):
    def run():
        for _ in range(steps):
            step()
        own_queue.finish()

    return run


def field_programs(steps=100):
    over_written, over_tidied = [], []
    for name, make in field.JOBS.items():
        step, *rest = made(make)
        versions = {"jit": (jitted := cmdbuf.jit(step), *rest), "as written": made(make)}
        versions["tidied"] = made(make, TidiedProgram)
        entrants = {key: stepping(steps, *each) for key, each in versions.items()}
        for _ in range(20):  # until it is hot
            for run in entrants.values():
                run()
            background.wait_for_all()
        times = race(f"{name}, a step", entrants, steps, rounds=9)
        print(f"  {jitted.stats}")
        assert len({result().tobytes() for _, result, _ in versions.values()}) == 1
        over_written.append(times["as written"] / times["jit"])
        over_tidied.append(times["tidied"] / times["jit"])
    print("\nGeometric means, and the worst program")
    summary("as written over jit", over_written)
    summary("tidied over jit", over_tidied)


def seconds_of(job, calls):
    """The time of a whole run, and that of its longest call after the first few."""
    step, state = job
    start, marks = time.perf_counter(), []
    for n in range(calls):
        state = step(state, n)
        marks.append(time.perf_counter())
    queue.finish()
    late = marks[FIRST_FEW - 1 :]
    return time.perf_counter() - start, max(map(float.__sub__, late[1:], late), default=0)


def one_process(name):
    plain = JOBS[name](lambda function: function)
    seconds_of(plain, FIRST_FEW)  # PyOpenCL builds its kernels, with or without the decorator
    before, _ = seconds_of(plain, PLAIN_CALLS // 2)
    jitted, longest = seconds_of(JOBS[name](cmdbuf.jit), CALLS)
    after, _ = seconds_of(plain, PLAIN_CALLS // 2)
    print(json.dumps([(before + after) * CALLS / PLAIN_CALLS, jitted, longest]))


def whole_runs(processes=3):
    print(f"\n{CALLS:,} calls in a later process: plain and jit in s, and the longest call in ms")
    ratios = []
    for name in JOBS:
        command = [sys.executable, __file__, "--one", name]
        outputs = [subprocess.check_output(command, text=True) for _ in range(1 + processes)]
        runs = [json.loads(each.splitlines()[-1]) for each in outputs]
        plain, jitted, longest = map(statistics.median, zip(*runs[1:], strict=True))
        ratios.append(statistics.median(each[0] / each[1] for each in runs[1:]))
        first = f"first process {runs[0][0] / runs[0][1]:.2f}x, {runs[0][2] * 1e3:.0f} ms"
        figures = f"{plain:8.2f}{jitted:8.2f}{ratios[-1]:8.2f}x{longest * 1e3:6.0f} ms"
        print(f"  {name:16}{figures}   ({first})", flush=True)
    summary("plain over jit: geometric mean, and the worst", ratios)


if "--one" in sys.argv:
    one_process(sys.argv[-1])
else:
    for part in field_programs, whole_runs:
        if part.__name__ in sys.argv or len(sys.argv) == 1:
            part()
