"""Steps of published packages, captured: how many launches merging leaves, and what it gains."""

import warnings
from functools import partial

import numpy as np
import pyopencl.array as cla
from harness import context, queue, race, repeated

import cmdbuf

STEPS = 100


def noise(*shape, dtype=np.float32):
    return np.random.default_rng(0).random(shape).astype(dtype)


def scans_and_reductions():
    from pyopencl.scan import InclusiveScanKernel

    running = InclusiveScanKernel(context, np.float32, "a + b", neutral="0")
    x, y = (cla.to_device(queue, noise(20_000)) for _ in range(2))

    def step():
        running(x, y)
        x[:] = y / cla.max(y) + x / cla.dot(x, x)

    return step, x.get


def loopy():
    import loopy as lp

    kernel = lp.make_kernel(
        "{[i, j, k]: 0 <= i, j, k < 4096}",
        """
        <> flux[i] = 0.25f * (x[(i + 1) % 4096] - x[i]) {id=first}
        ... gbarrier {id=one, dep=first}
        x[j] = x[j] + flux[j] - flux[(j + 4095) % 4096] {id=second, dep=one}
        ... gbarrier {id=two, dep=second}
        x[k] = 0.999f * x[k] {dep=two}
        """,
        [lp.GlobalArg("x", np.float32, shape=(4096,))],
        lang_version=(2018, 2),
    )
    for name in "ijk":
        kernel = lp.split_iname(kernel, name, 128, outer_tag="g.0", inner_tag="l.0")
    executor = lp.set_temporary_address_space(kernel, "flux", "global").executor(context)
    x = cla.to_device(queue, noise(4096))
    return partial(executor, queue, x=x), x.get


def reikna():
    from reikna.cluda import ocl_api
    from reikna.fft import FFT

    thread = ocl_api().Thread(queue)
    x = thread.to_device(noise(64, 64, dtype=np.complex64))
    fft, spectrum = FFT(x).compile(thread), thread.empty_like(x)
    return lambda: (fft(spectrum, x), fft(x, spectrum, inverse=True)), x.get


def compyle():
    from compyle import opencl
    from compyle.api import Elementwise, annotate, wrap

    opencl.set_context(context)
    opencl.set_queue(queue)

    @annotate(i="int", floatp="x, v", dt="float")
    def kick(i, x, v, dt):
        v[i] -= dt * x[i]

    @annotate(i="int", floatp="x, v", dt="float")
    def drift(i, x, v, dt):
        x[i] += dt * v[i]

    x, v = wrap(noise(10_000), noise(10_000), backend="opencl")
    kick, drift = (Elementwise(each, backend="opencl") for each in (kick, drift))
    return lambda: (kick(x, v, 0.005), drift(x, v, 0.01), kick(x, v, 0.005)), x.get


warnings.simplefilter("ignore", UserWarning)
for package in scans_and_reductions, loopy, reikna, compyle:
    entrants, results = {}, []
    for name, optimize in ("plain", False), ("merged", True):
        step, read = package()
        cb = cmdbuf.capture_step(step, queue, optimize=optimize)
        for _ in range(4):  # its checks
            cb.enqueue(repeat=STEPS).wait()
        entrants = {name: partial(cb.enqueue, repeat=STEPS)} | entrants
        results.append(read().tobytes())
    assert results[0] == results[1]
    entrants["eager"] = repeated(STEPS, step)
    race(f"{package.__name__}: {cb.optimization_report()}", entrants, STEPS, rounds=7)
