"""Real PyOpenCL packages: a captured or jitted step against as many eager ones, bit for bit."""

import importlib
import textwrap

import numpy as np
import published
import pyopencl as cl
import pyopencl.array as cl_array
import pyopencl.tools
import pytest
from jit_support import both_ways, floats
from pyopencl import clmath
from pyopencl.clrandom import PhiloxGenerator
from pyopencl.scan import InclusiveScanKernel
from support import ROOT, python, script

import cmdbuf

STEPS = 8
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


@pytest.fixture(params=[False, True], ids=["plain", "optimized"])
def optimize(request):
    return request.param


def check_against_eager(queue, make, optimize, **options):
    """`make()` returns a step, and a function that reads its state."""
    step, read = make()
    start = read()
    for _ in range(STEPS):
        step()
    expected = read()
    assert np.isfinite(expected).all()
    assert not np.array_equal(start, expected)
    step, read = make()
    cb = cmdbuf.capture_step(step, getattr(step, "queue", queue), optimize=optimize, **options)
    cb.enqueue(repeat=STEPS - 3).wait()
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


def test_loopy_with_types_that_it_finds_at_each_call(queue):
    import loopy

    kernel = loopy.make_kernel("{[i]: 0 <= i < n}", "x[i] = x[i] * x[i]", lang_version=(2018, 2))
    executor = kernel.executor(queue.context)

    def make():
        x = cl_array.to_device(queue, 1 - noise(64) / 1e6)
        return lambda: executor(queue, x=x), x.get

    check_against_eager(queue, make, False)


def test_reiknas_slices(queue, doubles):
    from reikna.cluda import ocl_api

    thread = ocl_api().Thread(queue)

    def make():
        x = thread.to_device(noise(32).reshape(4, 8))

        def step():
            x[0] = x[1]
            x[:] = x * 0.9

        return step, x.get

    check_against_eager(queue, make, False)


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
    check_against_eager(queue, lambda: published.grunnur(queue), optimize, assume_repeats=True)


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


@pytest.mark.parametrize("make", published.STEPS, ids=lambda make: make.__name__)
def test_a_jitted_step(queue, make, doubles):
    pytest.importorskip(published.STEPS[make])
    if "compyle" in make.__name__ and "Intel" in queue.device.platform.name:
        pytest.skip("this driver does not build compyle's kernels")
    results = []
    for decorate in (lambda step: step), cmdbuf.jit(strict=True):
        step, read = make(queue)
        step = decorate(step)
        for _ in range(16):
            step()
        results.append(read())
    assert np.isfinite(results[0]).all() and results[0].any()
    assert results[0].tobytes() == results[1].tobytes()
    assert step.stats.replays >= 10, step.explain(verbose=True)
    assert make not in (published.scans, published.sorts) or "Calls Python" not in step.explain(
        verbose=True
    )
    if make in (published.loopy, published.reikna):  # their first trace fills their caches
        assert "Calls Python" not in step.explain(verbose=True).split("\n\n")[-1], step.explain(
            verbose=True
        )


@pytest.fixture
def installed(tmp_path, monkeypatch, request):
    """Makes a package of some source, and imports it."""

    def install(source):
        name, folder = f"package_{request.node.name}", tmp_path / "site-packages"
        folder.mkdir()
        (folder / f"{name}.py").write_text(f"import pyopencl.array\n{textwrap.dedent(source)}")
        monkeypatch.syspath_prepend(folder)
        return importlib.import_module(name)

    return install


def test_jit_follows_a_package_that_is_built_on_pyopencl(queue, installed):
    package = installed("""
        class Optimizer:
            rate = 1.0
            def update(self, x):
                self.rate *= 0.5
                return x - self.rate * x
    """)

    def program(jit):
        optimizer, x = package.Optimizer(), floats(queue)
        step = jit(lambda x: optimizer.update(x + 1))
        for _ in range(8):
            yield (x := step(x)), optimizer

    (step,) = both_ways(program)
    assert step.stats.replays >= 5 and "Calls Python" not in step.explain(verbose=True)


def test_jit_calls_a_package_that_is_slower_followed(queue, installed):
    package = installed("""
        import time
        def update(x):
            time.time(), time.time(), time.time(), time.time(), time.time()
            return x + 1
    """)

    def program(jit):
        step, x = jit(lambda x: package.update(2 * x)), floats(queue)
        for _ in range(8):
            yield (x := step(x))

    (step,) = both_ways(program)
    assert step.stats.replays >= 5 and step.explain(verbose=True).count("Calls Python") == 1
    assert f"It calls {package.__name__}, which" in step.explain(verbose=True)


def test_jit_calls_a_package_that_cannot_be_traced(queue, installed):
    package = installed("""
        def update(x):
            try:
                return x + int("one")
            except ValueError:
                return x + 1
    """)

    def program(jit):
        step, x = jit(lambda x: package.update(2 * x)), floats(queue)
        for _ in range(12):
            yield (x := step(x))

    (step,) = both_ways(program)
    assert step.stats.replays >= 5 and step.explain(verbose=True).count("Calls Python") == 1


def test_jit_follows_a_pool_that_takes_memory_back_by_a_finalizer(queue, installed):
    package = installed("""
        import weakref
        class Tensor:
            def __init__(self, like, free):
                self.free, self.data = free, free.pop() if free else pyopencl.array.empty_like(like)
                weakref.finalize(self, free.append, self.data)
            def __add__(self, other):
                result = Tensor(self.data, self.free)
                result.data[:] = 0.5 * self.data + 0.25 * other.data + 1
                return result
    """)

    def program(jit):
        step, x = jit(lambda x: (x + x) + (x + (x + x))), package.Tensor(floats(queue), [])
        x.data.fill(1)
        for _ in range(24):
            x = step(x)
            yield x.data.get(), len(x.free)

    (step,) = both_ways(program)
    assert step.stats.replays >= 16, step.explain(verbose=True)


def test_a_handle_within_a_loops_step(queue):
    def body(x, _):
        y = x + 1
        assert y.data.int_ptr != x.data.int_ptr
        return y, None

    last, _ = cmdbuf.scan(body, floats(queue), length=200)
    assert (last.get() == np.arange(8) + 200).all()


def test_the_split_step_example_with_pyvkfft():
    pytest.importorskip("pyvkfft")
    output = python(ROOT / "examples/jit/splitstep.py")
    assert "agrees with numpy" in output and "499 replays" in output


@pytest.mark.parametrize("name", ["pyvkfft", "pyclblast", "tinygrad"])
def test_a_captured_c_library(name, layered_loaders):
    pytest.importorskip(name)
    body = f"""
        import published
        (eager, expected), (step, read) = (published.{name}(queue) for _ in range(2))
        for _ in range(8):
            eager()
        cb = cmdbuf.capture_step(step, getattr(step, 'queue', queue), assume_repeats=True)
        cb.enqueue(repeat=5).wait()
        print(read().tobytes() == expected().tobytes())
    """
    track = "import cmdbuf; cmdbuf.track_native_calls()\n"
    assert python("-c", track + script(body)).endswith("True\n")


def test_pyopencls_algorithms_on_data_that_changes(queue):
    from pyopencl import algorithm

    source = """void generate(LIST_ARG_DECL USER_ARG_DECL index_type i) {
        for (int n = 0; n < keys[i] % 4; n++) APPEND_found(keys[i]);
    }"""
    build = algorithm.ListOfListsBuilder(queue.context, [("found", np.int32)], source, "int *keys")
    sort = algorithm.KeyValueSorter(queue.context)

    def program(jit):
        @jit
        def step(keys, least):
            large, count, _ = algorithm.copy_if(keys, "ary[i] > least", [("least", least)])
            distinct, kinds, _ = algorithm.unique(keys)
            lists, _ = build(queue, len(keys), keys.data)
            starts, values, _ = sort(queue, keys, keys * 2, 50, starts_dtype=np.int32)
            kept = large[: int(count.get())], distinct[: int(kinds.get())]
            return kept, lists["found"].lists, starts, values

        for seed in range(40):
            keys = (published.noise(200, seed=seed) * 50).astype(np.int32)
            yield step(cl_array.to_device(queue, keys), np.int32(seed))

    (step,) = both_ways(program)
    assert step.stats.replays >= 25, step.explain(verbose=True)
