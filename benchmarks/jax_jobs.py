"""The jobs of jobs.py as JAX's users would write them: a step, and its first state."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

jax.config.update("jax_enable_x64", True)
f4, rng, dt = np.float32, np.random.default_rng(0), 0.01


def rhs(t, x, v):
    return v, -0.2 * v + x - x * x * x + 0.3 * jnp.cos(1.2 * t)


def rk4(s):
    t, x, v = s
    a, b = rhs(t, x, v)
    c, d = rhs(t + dt / 2, x + dt / 2 * a, v + dt / 2 * b)
    e, f = rhs(t + dt / 2, x + dt / 2 * c, v + dt / 2 * d)
    g, h = rhs(t + dt, x + dt * e, v + dt * f)
    return t + dt, x + dt / 6 * (a + 2 * c + 2 * e + g), v + dt / 6 * (b + 2 * d + 2 * f + h)


def fdtd(s):
    n, ez, hx, hy, trace = s
    hx = hx.at[:, :-1].add(-0.5 * (ez[:, 1:] - ez[:, :-1]))
    hy = hy.at[:-1].add(0.5 * (ez[1:] - ez[:-1]))
    ez = ez.at[1:-1, 1:-1].add(
        0.5 * ((hy[1:-1, 1:-1] - hy[:-2, 1:-1]) - (hx[1:-1, 1:-1] - hx[1:-1, :-2]))
    )
    ez = ez.at[20, 20].add((jnp.exp(-(((n - 30) / 10) ** 2)) + 0.1 * jnp.sin(0.2 * n)).astype(f4))
    return n + 1, ez, hx, hy, trace.at[n].set(ez[40, 45])


CX, CY = np.array([0, 1, 0, -1, 0, 1, -1, -1, 1]), np.array([0, 0, 1, 0, -1, 1, 1, -1, -1])
W = np.array([4 / 9] + [1 / 9] * 4 + [1 / 36] * 4, f4)


def lbm(f):
    cx, cy = CX.astype(f4)[:, None, None], CY.astype(f4)[:, None, None]
    r = f.sum(0)
    u, v = (cx * f).sum(0) / r, (cy * f).sum(0) / r
    cu = 3 * (cx * u + cy * v)
    f = f + 1.9 * (W[:, None, None] * r * (1 + cu + 0.5 * cu * cu - 1.5 * (u * u + v * v)) - f)
    return jnp.stack([jnp.roll(f[q], (CY[q], CX[q]), (0, 1)) for q in range(9)])


def langevin(s):
    key, x = s
    key, now = jax.random.split(key)
    return key, x - dt * x + 0.1 * jax.random.normal(now, x.shape, f4)


# The matrix of examples/jit/cg.py, with zeros where a row has fewer than five entries.
y, x = np.divmod(np.arange(2304)[:, None], 48)
y, x = y + np.array([0, -1, 0, 0, 1]), x + np.array([0, 0, -1, 1, 0])
is_inside = (x >= 0) & (x < 48) & (y >= 0) & (y < 48)
columns, values = (
    jnp.asarray((48 * y + x) * is_inside),
    jnp.asarray(is_inside * [4.0, -1, -1, -1, -1]),
)


def cg(s):
    x, r, p, rs = s
    ap = (values * p[columns]).sum(1)
    alpha = rs / (p @ ap)
    x, r = x + alpha * p, r - alpha * ap
    new = r @ r
    return x, r, r + new / rs * p, new


X = jnp.asarray(rng.standard_normal((512, 8)), f4)
Y = jnp.sin(X[:, :1])


def mlp(s):
    t, w, m, v = s
    xb, yb = (lax.dynamic_slice_in_dim(a, (t - 1) * 32 % 512, 32) for a in (X, Y))
    g = jax.grad(lambda w: ((jnp.tanh(xb @ w[0]) @ w[1] - yb) ** 2).mean())(w)
    m, v = (
        [0.9 * a + 0.1 * b for a, b in zip(m, g, strict=True)],
        [0.999 * a + 0.001 * b * b for a, b in zip(v, g, strict=True)],
    )
    return (
        t + 1,
        [
            a
            - 0.01
            * (b / (1 - 0.9**t).astype(f4))
            / (jnp.sqrt(c / (1 - 0.999**t).astype(f4)) + 1e-8)
            for a, b, c in zip(w, m, v, strict=True)
        ],
        m,
        v,
    )


def cfl(s):
    t, u = s
    step = jnp.minimum(0.8 / u.size / abs(u).max(), 1e9 - t)
    left, r = jnp.roll(u, 1), jnp.roll(u, -1)
    return t + step, 0.5 * (left + r) - 0.25 * step * u.size * (r * r - left * left)


def grid(n):
    return (0, *[np.zeros((n, n), f4)] * 3, np.zeros(4000, f4))


b = np.random.default_rng(0).standard_normal(2304)
w0 = [rng.standard_normal(s).astype(f4) * 0.3 for s in ((8, 32), (32, 1))]
JOBS = {
    "rk4": (rk4, (0.0, np.linspace(-1, 1, 1024), np.zeros(1024))),
    "fdtd_64": (fdtd, grid(64)),
    "fdtd_256": (fdtd, grid(256)),
    "lbm": (lbm, np.tile(W[:, None, None], (1, 32, 32))),
    "langevin": (langevin, (jax.random.key(1), np.zeros(2048, f4))),
    "cg": (cg, (0 * b, b, b, b @ b)),
    "mlp": (mlp, (1, w0, [0 * w for w in w0], [0 * w for w in w0])),
    "cfl": (cfl, (0.0, 0.2 + np.sin(np.arange(1024) / 163))),
    "cfl_100000": (cfl, (0.0, 0.2 + np.sin(np.arange(100_000) / 163))),
}


def called(name):
    """`run(steps)`, which calls the jitted step from Python."""
    step, start = JOBS[name.replace(", ", "_")]
    step, start = jax.jit(step), jax.device_put(start)

    def run(steps):
        state = start
        for _ in range(steps):
            state = step(state)
        jax.block_until_ready(state)

    return run


def whole_loop(name, steps):
    step, start = JOBS[name.replace(", ", "_")]
    return _ready(lambda state: lax.fori_loop(0, steps, lambda _, s: step(s), state), start)


def converging(tolerance):
    return _ready(
        lambda state: lax.while_loop(lambda s: s[3] > tolerance, cg, state), JOBS["cg"][1]
    )


def _ready(loop, start):
    loop, start = jax.jit(loop), jax.device_put(start)
    return lambda: jax.block_until_ready(loop(start))
