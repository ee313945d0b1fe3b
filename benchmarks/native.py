"""Jitted steps that call a C library, with its commands recorded and not."""

import importlib
import importlib.util
import runpy
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pyopencl as cl
import pyopencl.array as cla

import cmdbuf
from cmdbuf.opencl import programs
from cmdbuf.opencl.queues import queue_of

cmdbuf.track_native_calls()
harness = importlib.import_module("harness")  # which makes a context
STEPS = 200


def updates():
    """Ten element-wise launches from C, between two of pyopencl.array's"""
    x = cla.zeros(harness.queue, harness.ITEMS, np.float32)
    # From source, as a C library's is. PyOpenCL's cache would make it from a binary.
    program = programs.build(queue_of(harness.queue).device, harness.SOURCE, [], cached=False)
    kernel = cl.Kernel(program, "axpb")
    kernel.set_args(x.data, harness.A, harness.B)
    launch_all = harness.c_loop([(kernel, harness.ITEMS, 0)] * 10)

    def step(x, _kept=program):
        x += 1
        launch_all()
        x *= np.float32(0.5)
        return x

    return step, x


def split_step():
    """examples/jit/splitstep.py"""
    example = runpy.run_path(str(Path(__file__).parents[1] / "examples/jit/splitstep.py"))
    start = cla.to_device(example["queue"], example["u0"].astype(np.complex64))
    return example["step"].__wrapped__, start


def solver(make, decorate, results):
    step, start = make()
    return harness.stepping(STEPS, decorate(step), start, results)


for make in [updates, split_step][: 1 + bool(importlib.util.find_spec("pyvkfft"))]:
    results, jit = set(), cmdbuf.jit(optimize=True, strict=True)
    entrants = {"jit, recorded": solver(make, jit, results)}
    with patch("cmdbuf.frontends.jit.device.native_site", None):
        entrants["jit, between segments"] = solver(make, jit, results)
    entrants["PyOpenCL"] = solver(make, lambda step: step, results)
    assert len(results) == 1
    harness.race(make.__doc__, entrants, STEPS, rounds=15)
