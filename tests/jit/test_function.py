"""A jitted function does what the function does: its device work."""

import gc
import threading
import time
import types
from itertools import pairwise

import numpy as np
import pyopencl as cl
import pyopencl.array as cla
import pytest
from jit_support import attempt, both_ways, floats
from pyopencl import clmath, clrandom, tools
from pyopencl.elementwise import ElementwiseKernel
from pyopencl.reduction import ReductionKernel
from pyopencl.scan import InclusiveScanKernel
from support import N, download, i32, make_queue, zeros

import cmdbuf
from cmdbuf.jit.runtime import segment
from cmdbuf.jit.trace import recorder
from cmdbuf.opencl import background

f32 = np.float32


def is_all_recorded(step, traces=3):
    return step.stats.traces <= traces < step.stats.replays and "Calls Python" not in step.explain(
        verbose=True
    )


OPERATIONS = {
    "arithmetic": lambda x, y, t: (x * t + y) / (t + 2) - t * -x + 1 / (y + 1) - (t - x),
    "powers": lambda x, y, t: abs(x) ** t + (t + 1) ** y + x**y,
    "comparisons": lambda x, y, t: (x > t, x <= y, (x == t) | (y != 2), ~(x >= t) & (x < y)),
    "clmath": lambda x, y, t: clmath.sin(x * t) + clmath.sqrt(y) * clmath.fmod(x, y + 1),
    "choices": lambda x, y, t: cla.if_positive(x - t, cla.maximum(x, y), cla.minimum(x, t)),
    "reductions": lambda x, y, t: (cla.sum(x * t), cla.dot(x, y), cla.max(y), (x > t).any()),
    "types": lambda x, y, t: (x * t).astype(i32) * 3 + x.view(i32) + (y * t).astype(f32),
    "shapes": lambda x, y, t: ((x * t).reshape(2, 4).T, y.reshape(-1, 2)[1] * t, x[2:5] + y[:3]),
    "makers": lambda x, y, t: (cla.zeros_like(x), cla.zeros(x.queue, (2, 3), f32) + t, y.copy()),
    "ranges": lambda x, y, t: cla.arange(x.queue, 8, dtype=f32) + cla.empty_like(x).fill(t),
    "joins": lambda x, y, t: (cla.concatenate([x, y * t]), cla.stack([x, y])),
    "takes": lambda x, y, t: (x * t)[cla.arange(x.queue, 3, dtype=i32)],
    "identity": lambda x, y, t: (x, +y, x.real, y.with_queue(y.queue), x * t),
}


@pytest.mark.parametrize("name", OPERATIONS)
def test_array_operations_with_a_changing_number(name, queue):
    def program(jit):
        step = jit(OPERATIONS[name])
        for n in range(8):
            yield step(floats(queue) + n, floats(queue, range(8, 0, -1)), f32(0.5 + n))

    (step,) = both_ways(program)
    assert is_all_recorded(step), step.explain(verbose=True)


def test_the_special_cases_of_zero_and_one_are_met_on_their_call(queue, doubles):
    def program(jit):
        step = jit(lambda x, t: (x.astype(i32) + t, x / t if t else x))
        for t in 3.0, 2.0, 1.0, 0.0, -0.0, 1.0, 2.0, 0.0, 2, True, 1j, 2j, f32(2):
            yield attempt(step, floats(queue), t)

    assert both_ways(program)[0].stats.replays >= 4


@pytest.mark.parametrize("allocator", ["default", "pool", "function"])
def test_results_stay_valid(allocator, queue):
    def program(jit):
        pool = tools.MemoryPool(tools.ImmediateAllocator(queue))
        allocate = {"default": None, "pool": pool, "function": lambda size: pool(size)}[allocator]
        step = jit(lambda x: (x + x) * x - x)
        results = [cla.to_device(queue, np.linspace(0, 1, 100, dtype=f32), allocator=allocate)]
        for _ in range(10):
            results.append(step(results[-1]))
        yield results, [each.allocator is allocate for each in results]

    assert is_all_recorded(*both_ways(program))


def test_traces_go_by_shape_dtype_layout_and_aliasing(queue):
    def program(jit):
        @jit
        def step(a, b):
            a += a
            return a + b

        for _ in range(3):
            x, y, whole = floats(queue), floats(queue), floats(queue, range(16))
            yield step(x, y), step(x, x), step(x, x[:]), x, y
            yield step(whole[:8], whole[8:]), step(whole[8:], whole[:8]), whole
            yield step(x.astype(i32), y.astype(i32)), step(x[:4], y[:4])
            yield step(x.reshape(2, 4).T, y.reshape(2, 4).T), attempt(step, x[::2], y[::2])

    assert both_ways(program, optimize=True, strict=False)[0].stats.replays >= 14


def test_sub_buffers_that_overlap(queue, kernels, device):
    def program(jit):
        add, blend, gap = kernels.add, kernels.blend, max(device.mem_base_addr_align // 8, 4 * N)

        @jit
        def step(a, b, out):
            add(queue, (N,), None, a, i32(1))
            blend(queue, (N,), None, out, b)

        whole, other, out = zeros(queue, gap), zeros(queue, gap), zeros(queue)
        for n in range(9):
            second = (other, whole, whole)[n % 3].get_sub_region(gap * (n % 3 == 2), 4 * N)
            step(whole.get_sub_region(0, 4 * N), second, out)
            yield download(queue, out)

    assert is_all_recorded(*both_ways(program, optimize=True), traces=4)


def test_numbers_are_traced_into_slices(queue):
    def program(jit):
        data, out = floats(queue, range(64)), floats(queue, [0] * 64)

        @jit
        def step(n):
            out[n : n + 4] = data[2 * n : 2 * n + 4] + data[:4]
            return data[n]

        for n in range(25):
            yield step(n), out

    assert is_all_recorded(*both_ways(program))


def test_numbers_are_traced_into_sizes(queue, kernels):
    def program(jit):
        data, counts, add = floats(queue, range(64)), zeros(queue), kernels.add

        @jit
        def step(n):
            add(queue, (n,), None, counts, i32(n))
            return data[:n] + data[:n]

        for n in range(1, 64):
            yield step(n), download(queue, counts)

    assert both_ways(program)[0].stats.replays > 40


@pytest.mark.parametrize("kind", [clrandom.PhiloxGenerator, clrandom.ThreefryGenerator])
def test_random_numbers(kind, queue, context):
    if kind is clrandom.ThreefryGenerator and queue.device.platform.name == "Oclgrind":
        pytest.skip("the device cannot make PyOpenCL's Threefry kernels")

    def program(jit):
        @jit
        def step(rng):
            return rng.normal(queue, 50, f32), rng.uniform(queue, 7, f32, a=f32(-1), b=f32(2))

        rng = kind(context, seed=1)
        for n in range(40):
            yield step(rng), rng.counter
            if n == 10:
                rng.counter[:2] = rng.counter_max - 200, rng.counter_max - 1
            if n % 9 == 0:
                yield rng.uniform(queue, 3, f32)
            if n == 25:
                rng = kind(context, seed=2)

    (step,) = both_ways(program)
    assert is_all_recorded(step, traces=8), step.explain(verbose=True)


def test_the_default_generator_moves_on(queue):
    step = cmdbuf.jit(lambda: clrandom.rand(queue, 4, f32), strict=True)
    assert len({step().get().tobytes() for _ in range(10)}) == 10
    assert is_all_recorded(step)


def test_generated_kernels(queue, context):
    twice = ElementwiseKernel(context, "int *a, int k", "a[i] = 2 * a[i] + k")
    total = ReductionKernel(context, i32, "0", "a+b", "x[i] + k", "__global int *x, int k")
    running = InclusiveScanKernel(context, i32, "a+b", neutral="0")

    def program(jit):
        @jit
        def step(x, n):
            twice(x, n)
            twice(x, 1, slice=slice(2, 6))
            return total(x, i32(n)), running(x.copy())

        x = cla.arange(queue, 3000, dtype=i32)
        for n in range(8):
            yield step(x, n), x

    assert is_all_recorded(*both_ways(program))


def test_reads_host_work_uploads_and_a_branch(queue):
    def program(jit):
        log = []

        @jit
        def step(x, frame):
            y = x + cla.to_device(queue, frame[::-1].copy())
            x += y
            log.append(largest := float(cla.max(y).get()))
            if largest > 500:
                x *= f32(1 / largest)
                return "scaled", y
            y.set(np.sort(y.get()) / 2)
            return "grown", y + x

        x = floats(queue)
        for n in range(40):
            yield step(x, np.full(8, n % 5, f32)), x, log

    (step,) = both_ways(program)
    assert step.stats.traces == 2


def test_a_loop_that_stops_on_what_it_reads_is_traced_for_a_few_laps(queue):
    def program(jit):
        @jit
        def halve(x, limit):
            x, previous = x.copy(), x
            for count in range(10**30):  # noqa: B007
                if cla.max(x).get() < limit:
                    break
                x *= f32(0.5)
                x, previous = x + previous * f32(0.01), x
            return x, previous, count

        for n in 9, 30, 7, 20, 12, 25:
            yield halve(floats(queue), 0.5**n)

    (halve,) = both_ways(program)
    assert halve.stats.replays >= 4
    assert halve.explain(verbose=True).count("Calls Python") < 8


def test_a_loop_that_is_too_long_to_unroll(queue, monkeypatch):
    monkeypatch.setattr(recorder, "MAX_OPERATIONS", 5000)

    @cmdbuf.jit(strict=True)
    def run(x):
        for n in range(1, 300):
            x = x + f32(n)
        return x

    assert [run(floats(queue)).get()[1] for _ in range(3)] == [1 + sum(range(300))] * 3
    assert run.stats.replays == 2


def test_a_temporary_that_only_some_calls_let_out(queue, context):
    kept, other = [], make_queue(context)

    def program(jit):
        @jit
        def step(x, n):
            y = x + x
            total = cla.sum(y).get()
            if n % 3 == 1:
                kept.append(y)
            return (y.with_queue(other) if n % 3 == 2 else y) + total[()]

        for n in range(30):
            yield step(floats(queue) + f32(n), n), kept[-(n // 3) :] if n > 3 else None

    assert both_ways(program)[0].stats.replays >= 20
    assert len({each.data.int_ptr for each in kept}) == len(kept)


def test_raw_buffers_copies_and_fills(queue, kernels, context):
    def program(jit):
        reverse, a, host = kernels.reverse, zeros(queue), np.zeros(N, i32)

        @jit
        def step(n):
            spare = cl.Buffer(context, cl.mem_flags.READ_WRITE, a.size)
            cl.enqueue_fill_buffer(queue, spare, i32(n), 0, spare.size)
            cl.enqueue_copy(queue, spare, a, byte_count=64, src_offset=4 * (n % 7), dst_offset=8)
            reverse(queue, (2,), (N // 2,), spare, cl.LocalMemory(4 * N), g_times_l=True)
            kernels.program.add(queue, (4,), None, spare, i32(3), global_offset=(9,)).wait()
            cl.enqueue_copy(queue, a, spare)
            cl.enqueue_copy(queue, host, a)

        for n in range(20):
            step(n)
            yield host

    with pytest.warns(cl.RepeatedKernelRetrieval):
        assert both_ways(program)[0].stats.replays >= 12


def test_transfers_that_do_not_block_and_a_list_of_events(queue, kernels):
    def program(jit):
        a, host, add = zeros(queue), np.zeros(N, i32), kernels.add
        world = types.SimpleNamespace(events=[cl.enqueue_marker(queue)])

        @jit
        def step(n):
            host[:] = n
            cl.enqueue_copy(queue, a, host, is_blocking=False)  # its event waits as it is dropped
            host[:] = -1
            add(queue, (N,), None, a, i32(1), wait_for=world.events)
            cl.enqueue_copy(queue, host, a, is_blocking=False)
            return host[0]

        for n in range(9):
            yield step(n), world

    assert both_ways(program)[0].stats.replays >= 7


def test_a_kernel_keeps_its_arguments_and_may_get_new_types(queue, kernels):
    def program(jit):
        add, a, b = kernels.add, zeros(queue), zeros(queue)
        step = jit(lambda target, n: add(queue, (N,), None, target, n))
        for n in range(12):
            step((a, b)[n % 2], f32(n) if n > 3 else i32(n))
            cl.enqueue_nd_range_kernel(queue, add, (N,), None)
            yield download(queue, a), download(queue, b)
            if n == 7:
                add.set_scalar_arg_dtypes([None, f32])

    assert both_ways(program)[0].stats.replays >= 6


def test_several_queues(queue, any_queue):
    def program(jit):
        @jit
        def step(x):
            y = (x + x).with_queue(any_queue)
            return ((y * y).with_queue(queue) - x) / x

        x = floats(queue, np.linspace(0.1, 0.6, 8))
        for _ in range(8):
            yield (x := step(x))

    assert both_ways(program)[0].stats.replays >= 6


def test_a_replay_waits_for_its_inputs_and_gives_its_outputs_an_event(queue, context, gate, device):
    if device.platform.name == "Oclgrind":
        pytest.skip("the device runs work only when it is waited for")
    other = make_queue(context)

    @cmdbuf.jit(strict=True)
    def step(x, total):
        total += x
        return x + x

    for _ in range(3):
        step(floats(queue), floats(queue))
    x, total, source = floats(queue, [0] * 8), floats(queue, [1] * 8), floats(queue)
    x.add_event(cl.enqueue_copy(other, x.data, source.data, wait_for=[gate]))
    other.flush()
    doubled = step(x, total)
    threading.Timer(0.1, gate.set_status, [0]).start()
    assert total.get(make_queue(context)).tolist() == list(range(1, 9))
    assert doubled.get(make_queue(context)).tolist() == list(range(0, 16, 2))
    assert step.stats.replays == 3


def test_an_event_that_is_profiled_is_the_commands_own(context, kernels):
    queue, add = make_queue(context, profiling=True), kernels.add
    a = zeros(queue)

    @cmdbuf.jit(strict=True, optimize=True)
    def step():
        return [add(queue, (N,), None, a, i32(1)) for _ in range(2)]

    events = [each for _ in range(4) for each in step()]
    cl.wait_for_events(events)
    assert len({each.int_ptr for each in events}) == 8 and step.stats.replays == 3
    assert all(one.profile.end <= other.profile.start for one, other in pairwise(events))
    arithmetic = cmdbuf.jit(lambda x: x + x, strict=True)
    assert [arithmetic(floats(queue)).get()[1] for _ in range(9)] == [2] * 9
    assert is_all_recorded(arithmetic)


def test_shared_virtual_memory(queue, svm):
    def program(jit):
        allocate = tools.SVMAllocator(queue.context, queue=queue)
        # A type of its own: on NVIDIA, a kernel that has had SVM cannot go back to buffers.
        step, x = (
            jit(lambda x: x + x),
            cla.to_device(queue, np.ones(8, np.int16), allocator=allocate),
        )
        for _ in range(6):
            yield (x := step(x))

    assert both_ways(program)[0].stats.replays >= 3


def test_threads(context, device):
    if device.platform.name == "Oclgrind":
        pytest.skip("the driver is not thread-safe")
    step, failures = cmdbuf.jit(lambda x, n: (x + n) + x, strict=True), []
    queues = [make_queue(context) for _ in range(2)]
    for queue in queues * 3:  # PyOpenCL's own kernels are not safe to share until they are replayed
        step(cla.zeros(queue, 4, i32), i32(len(failures) + step.stats.calls + 1))

    def work(queue, n):
        x = cla.to_device(queue, np.full(4, n, i32))
        for k in range(1, 100):
            if step(x, i32(k)).get()[0] != 2 * n + k:
                failures.append((n, k))
            time.sleep(0)

    threads = [threading.Thread(target=work, args=(queues[n % 2], n)) for n in range(4)]
    for each in threads:
        each.start()
    for each in threads:
        each.join()
    assert not failures
    assert step.stats.replays > 390


def test_a_capture_sees_the_work_of_a_jitted_function(queue):
    x = floats(queue)
    step = cmdbuf.jit(lambda: x.__iadd__(f32(1)))
    for _ in range(3):
        step()
    cmdbuf.capture_step(step, queue).enqueue(repeat=4).wait()
    assert x.get()[0] == 10


def test_a_hot_function_is_merged(queue, kernels, monkeypatch):
    monkeypatch.setattr(segment, "COMMANDS_WORTH_A_MERGE", 40)
    monkeypatch.setattr(segment, "_COMMANDS_BETWEEN_LOOKS", 0)
    add, a = kernels.add, zeros(queue)

    @cmdbuf.jit
    def step(n):
        for _ in range(4):
            add(queue, (N,), None, a, i32(n))

    for n in range(30):
        step(n)
        background.wait_for_all()
        assert ("merged to 1" in step.explain(verbose=True)) == (n > 12)
    assert download(queue, a)[0] == 4 * sum(range(30))


def test_nothing_of_a_call_is_kept(queue):
    pool = tools.MemoryPool(tools.ImmediateAllocator(queue))
    step = cmdbuf.jit(lambda x: (x + x) * cla.sum(x).get()[()] + x, strict=True)
    gc.disable()
    try:
        for _ in range(4):
            step(cla.to_device(queue, np.ones(8, f32), allocator=pool))
            assert pool.active_blocks == 0
    finally:
        gc.enable()
    assert step.stats.replays == 3
