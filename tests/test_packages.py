"""Real PyOpenCL packages: a captured step against as many eager ones, bit for bit."""

import numpy as np
import pyopencl as cl
import pyopencl.array as cl_array
import pyopencl.tools
import pytest
from pyopencl import clmath
from pyopencl.clrandom import PhiloxGenerator
from pyopencl.scan import InclusiveScanKernel
from support import python, script

import cmdbuf

STEPS = 8
pytestmark = pytest.mark.filterwarnings("ignore", "error::cmdbuf.CaptureWarning")


@pytest.fixture(params=[False, True], ids=["plain", "optimized"])
def optimize(request):
    return request.param


def check_against_eager(queue, make, optimize):
    """`make()` returns a step, and a function that reads its state."""
    step, read = make()
    start = read()
    for _ in range(STEPS):
        step()
    expected = read()
    assert np.isfinite(expected).all()
    assert not np.array_equal(start, expected)
    step, read = make()
    cmdbuf.capture_step(step, queue, optimize=optimize).enqueue(repeat=STEPS - 3).wait()
    assert read().tobytes() == expected.tobytes()


def noise(count, dtype=np.float32):
    return np.random.default_rng(0).random(count).astype(dtype)


@pytest.mark.parametrize("pooled", [False, True], ids=["no pool", "pool"])
def test_conjugate_gradients(queue, pooled, optimize):
    allocator = cl.tools.MemoryPool(cl.tools.ImmediateAllocator(queue)) if pooled else None

    def make():
        r = cl_array.to_device(queue, noise(300), allocator=allocator)
        x, p, rr = cl_array.zeros_like(r), r.copy(), cl_array.dot(r, r)

        def step():
            ap = 2.5 * p
            ap[1:] -= p[:-1]
            ap[:-1] -= p[1:]
            alpha = rr / cl_array.dot(p, ap)
            x[:] += alpha * p
            r[:] -= alpha * ap
            new_rr = cl_array.dot(r, r)
            p[:] = r + new_rr / rr * p
            cl.enqueue_copy(queue, rr.data, new_rr.data, byte_count=4)

        return step, x.get

    check_against_eager(queue, make, optimize)


def test_scans_reductions_and_clmath(queue, optimize):
    scan = InclusiveScanKernel(queue.context, np.float32, "a+b", neutral="0")

    def make():
        x = cl_array.to_device(queue, noise(500))

        def step():
            sums = clmath.exp(-clmath.fabs(clmath.sin(x)))
            scan(sums)
            x[:] = clmath.sqrt(sums / cl_array.max(sums)) + x / cl_array.sum(x)

        return step, x.get

    check_against_eager(queue, make, optimize)


def test_fresh_random_numbers(queue, optimize):
    def make():
        total, draw = cl_array.zeros(queue, 100, np.float32), cl_array.empty(queue, 100, np.float32)
        generator = PhiloxGenerator(queue.context, seed=1)
        return generator, total, lambda: (generator.fill_uniform(draw), total.__iadd__(draw))

    _, expected, step = make()
    for _ in range(STEPS):
        step()
    generator, total, step = make()
    cb = cmdbuf.capture_step(step, queue, varying="rng_gen_philox4x32_uniform", optimize=optimize)
    counters = generator.counter[0] + total.size * np.arange(STEPS - 3)
    cb.update(cb.find("rng_gen_philox4x32_uniform"), args={1: cmdbuf.Series(counters)})
    cb.enqueue(repeat=STEPS - 3).wait()
    assert total.get().tobytes() == expected.get().tobytes()


@pytest.mark.parametrize("pooled", [False, True], ids=["no pool", "pool"])
def test_loopy_with_a_global_temporary(queue, pooled, optimize):
    import loopy

    kernel = loopy.make_kernel(
        "{[i, j]: 0 <= i, j < 64}",
        """
        t[i] = 0.5f * x[i] {id=halve, dep=*}
        ... gbarrier {id=sync, dep=halve}
        x[j] = t[63 - j] + t[j] * t[j] {dep=sync}
        """,
        [
            loopy.GlobalArg("x", np.float32, shape=(64,)),
            loopy.TemporaryVariable(
                "t", np.float32, (64,), address_space=loopy.AddressSpace.GLOBAL
            ),
        ],
        lang_version=(2018, 2),
    )
    for name in "ij":
        kernel = loopy.split_iname(kernel, name, 16, outer_tag="g.0", inner_tag="l.0")
    executor = kernel.executor(queue.context)
    allocator = cl.tools.MemoryPool(cl.tools.ImmediateAllocator(queue)) if pooled else None

    def make():
        x = cl_array.to_device(queue, noise(64))
        return lambda: executor(queue, x=x, allocator=allocator), x.get

    check_against_eager(queue, make, optimize)


def test_reikna(queue, optimize, doubles):
    from reikna.cluda import ocl_api
    from reikna.fft import FFT

    thread = ocl_api().Thread(queue)
    fft = FFT(np.empty((16, 24), np.complex64)).compile(thread)

    def make():
        x = thread.to_device(noise(16 * 24, np.complex64).reshape(16, 24))
        spectrum = thread.empty_like(x)
        return lambda: (fft(spectrum, x), fft(x, spectrum), x.__imul__(0.003)), x.get

    check_against_eager(queue, make, optimize)


def test_grunnur(queue, optimize):
    import grunnur

    context = grunnur.Context.from_backend_contexts([queue.context])
    own_queue = grunnur.Queue(context.device)
    source = """
    KERNEL void damp(GLOBAL_MEM float *x, float k) {
        const SIZE_T i = get_global_id(0);
        x[i] = x[i] * (1 - x[i]) * k;
    }"""
    program = grunnur.Program([context.device], source)
    damp = program.kernel.damp

    def make():
        x = grunnur.Array.from_host(own_queue, noise(64))
        return lambda: damp(own_queue, [64], None, x, np.float32(3.7)), lambda: x.get(own_queue)

    check_against_eager(own_queue._queue_adapter._pyopencl_queue, make, optimize)


def test_nengo_ocl(optimize):
    body = f"""
        import nengo, nengo_ocl
        nengo.rc['decoder_cache']['enabled'] = 'False'  # other environments would share it
        cmdbuf.track_arguments()
        with nengo.Network(seed=1) as model:
            a, b = nengo.Ensemble(40, 1), nengo.Ensemble(40, 1)
            nengo.Connection(nengo.Node(0.5), a)
            nengo.Connection(a, b, function=lambda x: x * x)
            probe = nengo.Probe(b, synapse=0.01)
        eager, replayed = (nengo_ocl.Simulator(model, context=context) for _ in range(2))
        eager.run_steps(30)  # its probe buffer holds 32
        cb = cmdbuf.capture_step(replayed._plans, replayed.queue, optimize={optimize})
        cb.enqueue(repeat=27).wait()
        replayed._probe()
        assert eager.data[probe].shape == (30, 1) and eager.data[probe].any()
        print(eager.data[probe].tobytes() == replayed.data[probe].tobytes())
        eager.close(), replayed.close()
    """
    assert python("-c", script(body)).endswith("True\n")
