"""The jobs of sizes.py, in PyOpenCL and in JAX. Each form gives a step and its first state."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pyopencl as cl
import pyopencl.array as cla
import pyopencl.clmath as clm
import solvers
from harness import context, queue
from pyopencl.clrandom import PhiloxGenerator

f4, DT = np.float32, 0.01
SOURCE = """
#define CELL int j = get_global_id(0), i = get_global_id(1), k = i * n + j
kernel void update_h(global float *ez, global float *hx, global float *hy, int n) {
    CELL;
    if (j < n - 1) hx[k] -= 0.5f * (ez[k + 1] - ez[k]);
    if (i < n - 1) hy[k] += 0.5f * (ez[k + n] - ez[k]);
}
kernel void update_e(global float *ez, global float *hx, global float *hy, int n) {
    CELL;
    if (i > 0 && j > 0 && i < n - 1 && j < n - 1)
        ez[k] += 0.5f * ((hy[k] - hy[k - n]) - (hx[k] - hx[k - 1]));
}
kernel void laplacian(global const double *x, global double *y, int n) {
    int i = get_global_id(0);
    y[i] = 2 * x[i] - (i > 0 ? x[i - 1] : 0) - (i < n - 1 ? x[i + 1] : 0);
}"""


class Job(NamedTuple):
    ours: Callable  # of the number of items
    in_jax: Callable  # of that and the module `jax`
    sizes: tuple[int, int]
    least_bytes: int  # for an item: its state in and out, and in again after each reduction


def kernel(source, name):
    return cl.Kernel(cl.Program(context, source).build(), name)


def waves(n, dtype=f4):
    return (1 + np.sin(np.arange(n) / 7)).astype(dtype)


def duffing(cos):
    def slope(t, x, v):
        return v, -0.2 * v + x - x * x * x + 0.3 * cos(1.2 * t)

    def step(state):
        t, x, v = state
        a, b = slope(t, x, v)
        c, d = slope(t + DT / 2, x + DT / 2 * a, v + DT / 2 * b)
        e, f = slope(t + DT / 2, x + DT / 2 * c, v + DT / 2 * d)
        g, h = slope(t + DT, x + DT * e, v + DT * f)
        return t + DT, x + DT / 6 * (a + 2 * c + 2 * e + g), v + DT / 6 * (b + 2 * d + 2 * f + h)

    return step


def rk4(n):
    x = cla.to_device(queue, np.linspace(-1, 1, n))
    return duffing(np.cos), (0.0, x, cla.zeros_like(x))


def rk4_in_jax(n, jax):
    return duffing(jax.numpy.cos), (0.0, np.linspace(-1, 1, n), np.zeros(n))


def diffused(u):
    return u[1:-1] + f4(0.2) * (u[2:] - 2 * u[1:-1] + u[:-2])


def sliced(n):
    def step(u):
        v = u.copy()
        v[1:-1] = diffused(u)
        return v

    return step, cla.to_device(queue, waves(n))


def sliced_in_jax(n, _):
    return lambda u: u.at[1:-1].set(diffused(u)), waves(n)


def langevin(n):
    generator = PhiloxGenerator(context, seed=1)
    return lambda x: x - DT * x + 0.1 * generator.normal(queue, n, f4), cla.zeros(queue, n, f4)


def langevin_in_jax(n, jax):
    def step(state):
        (key, now), x = jax.random.split(state[0]), state[1]
        return key, x - DT * x + 0.1 * jax.random.normal(now, (n,), f4)

    return step, (jax.random.key(1), np.zeros(n, f4))


def normalized(maths, reductions):
    def step(x):
        e = maths.exp(x - reductions.max(x))
        p = e / reductions.sum(e)
        y = x * f4(0.99) + p
        return y / maths.sqrt(reductions.sum(y * y))

    return step


def softmax(n):
    return normalized(clm, cla), cla.to_device(queue, waves(n))


def softmax_in_jax(n, jax):
    return normalized(jax.numpy, jax.numpy), waves(n)


def cfl(n):
    advance = kernel(solvers.SOURCE, "advance")

    def step(state):
        t, u, out = state
        dt = min(0.8 / n / cla.max(abs(u)).get(), 1e9 - t)
        advance(queue, u.shape, None, u.data, out.data, np.float64(dt * n), np.int32(n))
        return t + dt, out, u

    u = cla.to_device(queue, 0.2 + np.sin(np.arange(n) / 163))
    return step, (0.0, u, cla.zeros_like(u))


def cfl_in_jax(n, jax):
    def step(state):
        t, u = state
        dt = jax.numpy.minimum(0.8 / n / abs(u).max(), 1e9 - t)
        left, right = jax.numpy.roll(u, 1), jax.numpy.roll(u, -1)
        return t + dt, 0.5 * (left + right) - 0.25 * dt * n * (right * right - left * left)

    return step, (0.0, 0.2 + np.sin(np.arange(n) / 163))


def fdtd(n):
    side, updates = math.isqrt(n), [kernel(SOURCE, f"update_{each}") for each in "he"]

    def step(fields):
        ez, hx, hy = fields
        for update in updates:
            update(queue, (side, side), None, ez.data, hx.data, hy.data, np.int32(side))
        return fields

    return step, tuple(cla.to_device(queue, waves(side**2)) for _ in range(3))


def fdtd_in_jax(n, _):
    def step(fields):
        ez, hx, hy = fields
        hx = hx.at[:, :-1].add(-0.5 * (ez[:, 1:] - ez[:, :-1]))
        hy = hy.at[:-1].add(0.5 * (ez[1:] - ez[:-1]))
        curl = (hy[1:-1, 1:-1] - hy[:-2, 1:-1]) - (hx[1:-1, 1:-1] - hx[1:-1, :-2])
        return ez.at[1:-1, 1:-1].add(0.5 * curl), hx, hy

    side = math.isqrt(n)
    return step, (waves(side**2).reshape(side, side),) * 3


def conjugate_gradients(matvec, dot):
    def step(state):
        x, r, p, rs = state
        ap = matvec(p)
        alpha = rs / dot(p, ap)
        x, r = x + alpha * p, r - alpha * ap
        new = dot(r, r)
        return x, r, r + new / rs * p, new

    return step


def cg(n):
    laplacian, b = kernel(SOURCE, "laplacian"), cla.to_device(queue, waves(n, float))

    def matvec(x):
        y = cla.empty_like(x)
        laplacian(queue, x.shape, None, x.data, y.data, np.int32(n))
        return y

    return conjugate_gradients(matvec, cla.dot), (cla.zeros_like(b), b, b.copy(), cla.dot(b, b))


def cg_in_jax(n, jax):
    def matvec(x):
        return 2 * x - jax.numpy.pad(x[:-1], (1, 0)) - jax.numpy.pad(x[1:], (0, 1))

    b = waves(n, float)
    return conjugate_gradients(matvec, jax.numpy.dot), (0 * b, b, b, b @ b)


JOBS = {
    "rk4": Job(rk4, rk4_in_jax, (2**16, 2**23), 32),
    "sliced": Job(sliced, sliced_in_jax, (100_000, 2**24), 8),
    "langevin": Job(langevin, langevin_in_jax, (100_000, 2**23), 8),
    "softmax": Job(softmax, softmax_in_jax, (50_000, 2**23), 20),
    "cfl": Job(cfl, cfl_in_jax, (100_000, 2**23), 24),
    "fdtd": Job(fdtd, fdtd_in_jax, (2**18, 2**24), 24),
    "cg": Job(cg, cg_in_jax, (100_000, 2**22), 72),
}
