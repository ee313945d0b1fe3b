"""Steps of published packages, as their users write them, for tests and for a benchmark.

Each function takes a queue, and returns a step and a function that reads its results. A step that
uses another queue has it as `queue`.
"""

from ctypes import c_void_p, cast
from itertools import cycle

import numpy as np
import pyopencl as cl
import pyopencl.array as cla


def noise(*shape, dtype=np.float32, seed=0):
    return np.random.default_rng(seed).random(shape).astype(dtype)


def scans(queue):
    """A scan and two reductions, 20,000 items"""
    from pyopencl.scan import InclusiveScanKernel

    running = InclusiveScanKernel(queue.context, np.float32, "a + b", neutral="0")
    x, y = (cla.to_device(queue, noise(20_000)) for _ in range(2))

    def step():
        running(x, y)
        x[:] = y / cla.max(y) + x / cla.dot(x, x)

    return step, x.get


def sorts(queue):
    """A radix sort of 1,024 keys"""
    from pyopencl.algorithm import RadixSort

    sort = RadixSort(queue.context, "int *keys", "keys[i]", ["keys"])
    keys = cla.to_device(queue, (noise(1024) * 65536).astype(np.int32))

    def step():
        (in_order,), _ = sort(keys, key_bits=16)
        keys[:] = (in_order * 31421 + keys) & 65535

    return step, keys.get


def bitonic_sorts(queue):
    """A bitonic sort of 4,096 keys"""
    from pyopencl.bitonic_sort import BitonicSort

    sort, keys = BitonicSort(queue.context), cla.to_device(queue, noise(4096))

    def step():
        keys[:] = 3.9 * keys * (1 - keys)
        sort(keys)

    return step, keys.get


def loopy(queue):
    """Three kernels with a temporary, 4,096 items"""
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
    executor = lp.set_temporary_address_space(kernel, "flux", "global").executor(queue.context)
    x = cla.to_device(queue, noise(4096))
    return lambda: executor(queue, x=x), x.get


def reikna(queue):
    """An FFT and its inverse, 64 x 64"""
    from reikna.cluda import ocl_api
    from reikna.fft import FFT

    thread = ocl_api().Thread(queue)
    x = thread.to_device(noise(64, 64, dtype=np.complex64))
    fft, spectrum = FFT(x).compile(thread), thread.empty_like(x)
    return lambda: (fft(spectrum, x), fft(x, spectrum, inverse=True)), x.get


def grunnur(queue):
    """Three launches of a kernel, on its own queue"""
    import grunnur as gr

    context = gr.Context.from_backend_contexts([queue.context])
    own_queue = gr.Queue(context.device)
    source = """
    KERNEL void damp(GLOBAL_MEM float *x, float k) {
        const SIZE_T i = get_global_id(0);
        x[i] = x[i] * (1 - x[i]) * k;
    }"""
    damp = (program := gr.Program([context.device], source)).kernel.damp
    x = gr.Array.from_host(own_queue, noise(4096))

    def step(_kept=program):
        for k in 3.7, 3.8, 3.9:
            damp(own_queue, [4096], None, x, np.float32(k))

    step.queue = own_queue._queue_adapter._pyopencl_queue
    return step, lambda: x.get(own_queue)


def _compyle_particles(queue):
    from compyle import opencl
    from compyle.api import Elementwise, annotate, wrap

    opencl.set_context(queue.context)
    opencl.set_queue(queue)

    @annotate(i="int", floatp="x, v", dt="float")
    def kick(i, x, v, dt):
        v[i] -= dt * x[i]

    @annotate(i="int", floatp="x, v", dt="float")
    def drift(i, x, v, dt):
        x[i] += dt * v[i]

    x, v = wrap(noise(10_000), noise(10_000), backend="opencl")
    kick, drift = (Elementwise(each, backend="opencl") for each in (kick, drift))
    return lambda: (kick(x, v, 0.005), drift(x, v, 0.01), kick(x, v, 0.005)), x


def compyle(queue):
    """A leapfrog step, 10,000 particles"""
    leapfrog, x = _compyle_particles(queue)
    return leapfrog, x.get


def compyle_reduction(queue):
    """The same, and a `Reduction` that is read"""
    from compyle.api import Reduction

    leapfrog, x = _compyle_particles(queue)
    total, totals = Reduction("a + b", dtype_out=np.float32, backend="opencl"), []

    def step():
        leapfrog()
        totals.append(total(x))

    return step, lambda: np.float32([*x.get(), *totals])


def nengo_ocl(queue):
    """`Simulator.step`, two ensembles, on its own queue"""
    import nengo
    from nengo_ocl import Simulator

    nengo.rc["decoder_cache"]["enabled"] = "False"  # other environments would share it
    with nengo.Network(seed=1) as model:
        a, b = nengo.Ensemble(40, 1), nengo.Ensemble(40, 1)
        nengo.Connection(nengo.Node(0.5), a)
        nengo.Connection(a, b, function=lambda x: x * x)
        probe = nengo.Probe(b, synapse=0.01)
    simulator = Simulator(model, context=queue.context, progress_bar=False)
    return simulator.step, lambda: np.array(simulator.data[probe])


def pyvkfft(queue):
    """An FFT, a filter and the inverse, 4,096 points"""
    from pyvkfft.opencl import VkFFTApp

    x = cla.to_device(queue, noise(4096, dtype=np.complex64))
    turn = cla.to_device(queue, np.exp(1j * noise(4096, seed=1)).astype(np.complex64))
    app = VkFFTApp(x.shape, x.dtype, queue)

    def step():
        app.fft(x)
        x.__imul__(turn)
        app.ifft(x)

    return step, x.get


def pyclblast(queue):
    """Power iteration with `gemv` and `nrm2`, 64 x 64"""
    import pyclblast as blas

    matrix, x = cla.to_device(queue, noise(64, 64)), cla.to_device(queue, noise(64))
    y, norm = cla.zeros_like(x), cla.zeros(queue, (1, 1), np.float32)

    def step():
        blas.gemv(queue, 64, 64, matrix, x, y, a_ld=64)
        blas.nrm2(queue, 64, y, norm)
        x[:] = y / norm[0, 0] + 0.01 * x

    return step, x.get


def tinygrad(queue):
    """Two products of 16 x 16 matrices, without `TinyJit`"""
    from tinygrad import Device, Tensor

    w, x = (Tensor(noise(16, 16, seed=seed), device="CL").realize() for seed in (0, 1))

    def step():
        hidden = (x @ w).tanh().realize()
        w.assign(0.9 * w + 0.01 * (hidden @ x)).realize()

    step.queue = cl.CommandQueue.from_int_ptr(cast(Device["CL"].queue, c_void_p).value)
    return step, w.numpy


def pyFAI(queue):
    """`integrate1d` of new 128 x 128 frames, on its own queue"""
    import pyFAI as fai
    from pyFAI.detectors import Detector

    detector = Detector(1e-4, 1e-4, max_shape=(128, 128))
    integrator = fai.load({"detector": detector, "dist": 0.1, "wavelength": 1e-10})
    frames, profiles = cycle([noise(128, 128, seed=seed) for seed in range(5)]), []
    method = "bbox", "csr", "opencl"

    def step():
        result = integrator.integrate1d(next(frames), 50, method=method, unit="2th_deg")
        assert result.method.impl_lower == "opencl"
        profiles.append(result.intensity)

    return step, lambda: np.array(profiles)


# With the distribution that each needs.
STEPS = {
    **dict.fromkeys([scans, sorts, bitonic_sorts], "pyopencl"),
    **{each: each.__name__ for each in (loopy, reikna, grunnur, compyle)},
    compyle_reduction: "compyle",
    **{each: each.__name__ for each in (nengo_ocl, pyvkfft, pyclblast, tinygrad, pyFAI)},
}
