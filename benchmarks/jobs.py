"""The jobs of jit.py and loops.py. Each takes a decorator for its step."""

import inspect
import runpy
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
import pyopencl as cl
import pyopencl.array as cla
import solvers
from harness import context, queue

import cmdbuf

EXAMPLES = Path(__file__).parents[1] / "examples/jit"


class Job(NamedTuple):
    step: Callable  # from a state and the step's number to the next state
    start: Any

    def __call__(self, steps):
        step, state = self
        for n in range(steps):
            state = step(state, n)

    def scanned(self, steps):
        cmdbuf.scan(self.body, self.start, range(steps), optimize=True)

    def decorated_whole(self):
        """Return a jitted function that takes a number of steps by a loop of its own."""
        step, start = self

        @cmdbuf.jit(optimize=True)
        def solve(steps):
            state = start
            for n in range(steps):
                state = step(state, n)
            return state

        return solve

    def body(self, state, n):
        return self.step(state, n), None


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


def rk4(jit, size=1024):
    step, x = example("rk4", jit)["rk4_step"], np.linspace(-1, 1, size)
    return Job(
        lambda s, n: step(0.01 * n, *s), (cla.to_device(queue, x), cla.zeros(queue, size, float))
    )


def fdtd(size):
    def job(jit):
        names = example("fdtd", jit)
        names["NX"] = names["NY"] = size
        step, fields = names["step"], [cla.zeros(queue, (size, size), np.float32) for _ in range(3)]
        trace = cla.zeros(queue, 10_000, np.float32)  # an item for each step of the longest run
        return Job(lambda _, n: step(*fields, trace, n), None)

    return job


def lbm(jit):
    lattice = example("lbm", jit)["Lattice"]()
    return Job(lambda _, n: lattice.step(), None)


def langevin(jit):
    names = example("langevin", jit)
    step, x = names["step"], cla.zeros(queue, 2048, np.float32)
    rng = names["PhiloxGenerator"](context, seed=1)
    return Job(lambda _, n: step(x, rng), None)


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

    return Job(lambda s, n: step(*s), (cla.zeros_like(b), b, b.copy(), cla.dot(b, b)))


def mlp(jit):
    """With its data on the device."""
    names = example("mlp")
    train_step, (xs, ys) = names["train_step"], (cla.to_device(queue, names[n]) for n in "XY")
    weights = [cla.to_device(queue, each) for each in names["W0"]]
    m, v = ([cla.zeros_like(each) for each in weights] for _ in range(2))

    @jit
    def step(t):
        start = (t - 1) * 32 % 512
        xb = xs[start : start + 32] * np.float32(1)  # gemm takes no offset
        return train_step(weights, m, v, xb, ys[start : start + 32], t)

    return Job(lambda _, n: step(n + 1), None)


def cfl(jit, size=1024):
    """Burgers' equation, whose time step comes from a maximum that the host reads."""
    advance = cl.Program(context, solvers.SOURCE).build().advance

    @jit
    def step(t, u):
        dt = min(0.8 / size / cla.max(abs(u)).get(), 1e9 - t)
        out = cla.empty_like(u)
        advance(queue, u.shape, None, u.data, out.data, np.float64(dt * size), np.int32(size))
        return t + dt, out

    start = cla.to_device(queue, 0.2 + np.sin(np.arange(size) / 163))
    return Job(lambda s, n: step(*s), (0.0, start))


JOBS = {"rk4": rk4, "fdtd, 64": fdtd(64), "fdtd, 256": fdtd(256), "lbm": lbm}
JOBS |= {"langevin": langevin, "cg": cg, "mlp": mlp, "cfl": cfl}
