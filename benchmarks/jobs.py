"""The jobs of jit.py. Each takes a decorator, and returns `run(steps)`, which calls its step."""

import inspect
import runpy
import warnings
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pyopencl as cl
import pyopencl.array as cla
from harness import context, queue

EXAMPLES = Path(__file__).parents[1] / "examples/jit"


def example(name, decorator=lambda function: function):
    """Its globals. It uses the benchmark's queue, and that decorator."""
    with (
        patch("cmdbuf.jit", decorator),
        patch("pyopencl.create_some_context", lambda interactive: context),
        warnings.catch_warnings(action="ignore"),
    ):
        names = inspect.unwrap(runpy.run_path(str(EXAMPLES / f"{name}.py"))["solve"]).__globals__
    names["queue"] = queue
    return names


def rk4(jit):
    names = example("rk4", jit)
    step, start = (
        names["rk4_step"],
        (cla.to_device(queue, names["x0"]), cla.zeros(queue, 1024, float)),
    )

    def run(steps):
        x, v = start
        for n in range(steps):
            x, v = step(0.01 * n, x, v)

    return run


def fdtd(size):
    def job(jit):
        names = example("fdtd", jit)
        names["NX"] = names["NY"] = size
        step, fields = names["step"], [cla.zeros(queue, (size, size), np.float32) for _ in range(3)]
        trace = cla.zeros(queue, 1000, np.float32)

        def run(steps):
            for n in range(steps):
                step(*fields, trace, n)

        return run

    return job


def lbm(jit):
    lattice = example("lbm", jit)["Lattice"]()

    def run(steps):
        for _ in range(steps):
            lattice.step()

    return run


def langevin(jit):
    names = example("langevin", jit)
    step, x = names["step"], cla.zeros(queue, 2048, np.float32)
    rng = names["PhiloxGenerator"](context, seed=1)

    def run(steps):
        for _ in range(steps):
            step(x, rng)

    return run


def cg(jit):
    """With its scalars on the device."""
    names = example("cg")
    matvec, b = names["matvec"], cla.to_device(queue, names["b_host"])

    @jit
    def step(x, r, p, rs):
        ap = matvec(p)
        alpha = rs / cla.dot(p, ap)
        x, r = x + alpha * p, r - alpha * ap
        rs_new = cla.dot(r, r)
        return x, r, r + rs_new / rs * p, rs_new

    def run(steps):
        state = cla.zeros_like(b), b, b, cla.dot(b, b)
        for _ in range(steps):
            state = step(*state)

    return run


def mlp(jit):
    """With its data on the device."""
    names = example("mlp")
    train_step, (xs, ys) = names["train_step"], (cla.to_device(queue, names[n]) for n in "XY")
    weights = [cla.to_device(queue, each) for each in names["W0"]]
    m, v = ([cla.zeros_like(each) for each in weights] for _ in range(2))

    @jit
    def step(t):
        start = (t - 1) * 32 % 512
        batch = (
            xs[start : start + 32] * np.float32(1),
            ys[start : start + 32],
        )  # gemm takes no offset
        return train_step(weights, m, v, *batch, t)

    def run(steps):
        for t in range(1, steps + 1):
            step(t)

    return run


def cfl(jit):
    """Burgers' equation, whose time step comes from a maximum that the host reads."""
    source = """kernel void advance(global const double *u, global double *out, double ratio) {
        int i = get_global_id(0), n = get_global_size(0);
        double l = u[(i + n - 1) % n], r = u[(i + 1) % n];
        out[i] = 0.5 * (l + r) - 0.25 * ratio * (r * r - l * l);
    }"""
    advance = cl.Program(context, source).build().advance
    start = cla.to_device(queue, 0.2 + np.sin(np.arange(1024) / 163))

    @jit
    def step(t, u):
        dt = min(0.8 / 1024 / cla.max(abs(u)).get(), 1e9 - t)
        out = cla.empty_like(u)
        advance(queue, u.shape, None, u.data, out.data, np.float64(dt * 1024))
        return t + dt, out

    def run(steps):
        state = 0.0, start
        for _ in range(steps):
            state = step(*state)

    return run


JOBS = {"rk4": rk4, "fdtd, 64": fdtd(64), "fdtd, 256": fdtd(256), "lbm": lbm}
JOBS |= {"langevin": langevin, "cg": cg, "mlp": mlp, "cfl": cfl}
