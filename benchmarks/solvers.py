"""Whole solvers that read their scalars with `get()`. Each gives a function and its argument."""

import numpy as np
import pyopencl as cl
import pyopencl.array as cla

SOURCE = """
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
kernel void product(global const int *columns, global const double *values,
                    global const double *x, global double *y) {
    int row = get_global_id(0);
    double sum = 0;
    for (int at = 5 * row; at < 5 * row + 5; at++) sum += values[at] * x[columns[at]];
    y[row] = sum;
}
kernel void advance(global const double *u, global double *out, double ratio, int n) {
    int i = get_global_id(0);
    double left = u[(i + n - 1) % n], right = u[(i + 1) % n];
    out[i] = 0.5 * (left + right) - 0.25 * ratio * (right * right - left * left);
}
kernel void relax(global const float *u, global float *out, int n) {
    int i = get_global_id(0);
    out[i] = i == 0 || i == n - 1 ? u[i] : 0.5f * (u[i - 1] + u[i + 1]);
}"""


def _kernel(queue, name):
    return cl.Kernel(cl.Program(queue.context, SOURCE).build(), name)


def _operator(queue, side, drift=0.0):
    """Return the product with a periodic five-point matrix, and a right-hand side."""
    size, product = side * side, _kernel(queue, "product")
    neighbours = (np.arange(size)[:, None] + [0, -side, -1, 1, side]) % size
    columns = cla.to_device(queue, neighbours.astype(np.int32))
    values = cla.to_device(queue, np.tile([4.001, -1, -1 - drift, -1 + drift, -1], (size, 1)))

    def times(x):
        y = cla.empty_like(x)
        product(queue, x.shape, None, columns.data, values.data, x.data, y.data)
        return y

    return times, cla.to_device(queue, np.random.default_rng(0).standard_normal(size))


def conjugate_gradients(queue, side=100):
    times, b = _operator(queue, side)

    def solve(b):
        x, r, p, rs = cla.zeros_like(b), b.copy(), b.copy(), cla.dot(b, b).get()
        for steps in range(1, 2000):  # noqa: B007
            ap = times(p)
            alpha = rs / cla.dot(p, ap).get()
            x += alpha * p
            r -= alpha * ap
            new = cla.dot(r, r).get()
            if np.sqrt(new) < 1e-9:
                break
            p, rs = r + (new / rs) * p, new
        return steps, x

    return solve, b


def conjugate_gradients_step(queue, side=100):
    """Return one step of the same, and the state that it starts from."""
    times, b = _operator(queue, side)

    def step(x, r, p, rs):
        ap = times(p)
        alpha = rs / cla.dot(p, ap).get()
        x, r = x + alpha * p, r - alpha * ap
        new = cla.dot(r, r).get()
        return x, r, r + (new / rs) * p, new

    return step, (cla.zeros_like(b), b, b.copy(), cla.dot(b, b).get())


def bicgstab(queue, side=100):
    times, b = _operator(queue, side, drift=0.1)

    def solve(b):
        x, r, p, shadow, residuals = cla.zeros_like(b), b.copy(), b.copy(), b.copy(), []
        rho = float(cla.dot(shadow, r).get())
        while rho:
            v = times(p)
            alpha = rho / float(cla.dot(shadow, v).get())
            s = r - alpha * v
            t = times(s)
            omega = float(cla.dot(t, s).get() / cla.dot(t, t).get())
            x, r = x + alpha * p + omega * s, s - omega * t
            residual = np.sqrt(cla.dot(r, r).get())
            residuals.append(residual)
            if residual < 1e-8:
                break
            before, rho = rho, float(cla.dot(shadow, r).get())
            p = r + (rho / before) * (alpha / omega) * (p - omega * v)
        return len(residuals), x, residuals

    return solve, b


def burgers(queue, size=4096, end=0.4, frames_every=250):
    advance = _kernel(queue, "advance")

    def solve(start):
        u, new, t, steps, frames = start.copy(), cla.empty_like(start), 0.0, 0, []
        while t < end:
            h = min(0.8 / size / cla.max(abs(u)).get(), end - t)
            advance(queue, u.shape, None, u.data, new.data, np.float64(h * size), np.int32(size))
            u, new, t, steps = new, u, t + h, steps + 1
            if steps % frames_every == 0:
                frames.append(u.get())
        return steps, u, frames

    return solve, cla.to_device(queue, 0.2 + np.sin(np.arange(size) * 2 * np.pi / size))


def jacobi(queue, size=2048):
    relax = _kernel(queue, "relax")

    def solve(start):
        u, new, change, steps = start.copy(), cla.empty_like(start), 1.0, 0
        while change > 2e-4:
            relax(queue, u.shape, None, u.data, new.data, np.int32(size))
            change = cla.max(abs(new - u)).get()
            u, new = new, u
            steps += 1
        return steps, u, change

    return solve, cla.to_device(queue, np.float32(np.arange(size) == 0))


SOLVERS = {each.__name__: each for each in (conjugate_gradients, bicgstab, burgers, jacobi)}
