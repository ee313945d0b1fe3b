"""The second defence: a merged launch is trusted only once it has given the commands' bits."""

import gc
import weakref

import numpy as np
import pyopencl as cl
import pytest
from support import (
    Kernels,
    N,
    both_ways,
    eventually,
    finish,
    holds,
    i32,
    is_rusticl,
    large,
    make_queue,
    run,
    upload,
    zeros,
)

import cmdbuf
from cmdbuf import CommandBuffer, Series, capture
from cmdbuf.buffer import executable_of
from cmdbuf.jit.runtime import segment
from cmdbuf.opencl import background
from cmdbuf.optimize import calls, copies
from cmdbuf.optimize.runs import Run
from cmdbuf.replay import pending

# What each does to the source of a merged kernel.
SABOTAGE = {
    "an item is skipped": ("items - first);", "items - 1 - first);"),
    "only long batches go wrong": ("for (; batch", "for (batch -= batch > 40; batch"),
}


@pytest.fixture
def sabotage(monkeypatch, generator):
    def install(name):
        program = calls.program
        monkeypatch.setattr(calls, "program", lambda *a: program(*a).replace(*SABOTAGE[name]))

    return install


def adding(queue, kernels, data, count=N, **options):
    cb = CommandBuffer(queue, **options)
    for value in 1, 2:
        cb.nd_range_kernel(kernels.add, (count,), None, data, i32(value))
        cb.barrier()
    cb.finalize(optimize=True)
    assert cb.optimization_report().launches == 1
    return cb


def trusted_batch(cb):
    cb.finish()
    cb.optimization_report()
    table = executable_of(cb, "test").merging.merged
    return table and table.batch


@pytest.mark.parametrize("name", SABOTAGE)
def test_a_broken_generator_gives_a_warning_and_the_right_answer(
    any_queue, queue, kernels, sabotage, name
):
    sabotage(name)
    data = zeros(queue)
    cb = adding(any_queue, kernels, data)
    with pytest.warns(RuntimeWarning, match="gave other bits"):
        for repeat in 1, 3, 60, 60:
            run(cb, repeat=repeat)
    holds(queue, data, 3 * 124)
    assert cb.optimization_report().launches == 2
    assert "gave other bits" in str(cb.optimization_report())


def test_the_body_of_a_repeat_is_checked_too(queue, kernels, sabotage):
    data, inner = zeros(queue), CommandBuffer(queue)
    inner.nd_range_kernel(kernels.add, (N,), None, data, i32(1))
    inner.finalize()
    sabotage("only long batches go wrong")
    with capture(queue, optimize=True) as cb:
        inner.enqueue(repeat=50)
    with pytest.warns(RuntimeWarning, match="gave other bits"):
        run(cb, repeat=3)
    holds(queue, data, 200)


def test_a_difference_in_the_last_byte_of_a_large_buffer_is_found(queue, kernels, sabotage):
    sabotage("an item is skipped")
    count = large(queue.device) + 3
    data = zeros(queue, 2**19)
    cb = adding(queue, kernels, data, count)
    with pytest.warns(RuntimeWarning, match="gave other bits"):
        run(cb)
        run(cb)
    holds(queue, data, 6 * (np.arange(2**19) < count))


def test_no_batch_is_longer_than_one_that_has_passed(queue, kernels):
    data, values = zeros(queue), np.arange(500, dtype=i32)
    cb = CommandBuffer(queue)
    cb.nd_range_kernel(kernels.add, (N,), None, data, Series(values))
    cb.finalize(optimize=True)
    assert trusted_batch(cb) is None
    batches = []
    for repeat in 1, 1, 10, 15, 100, 5:
        run(cb, repeat=repeat)
        batches.append(trusted_batch(cb))
    assert batches == [1, 1, 10, 10, 100, 100]
    holds(queue, data, values[:132].sum())


def test_the_check_sees_the_data_of_the_run_and_not_of_finalize(queue, gate):
    source = """kernel void pick(global int *to, global const int *from, global const int *at)
    { int i = get_global_id(0); to[i] += from[at[i] % 64]; }"""
    program = Kernels(queue.context, source)
    pick, to, cb = program.pick, zeros(queue), CommandBuffer(queue)
    values, at = upload(queue, np.arange(N, dtype=i32)), zeros(queue)
    for _ in range(2):
        cb.nd_range_kernel(pick, (N,), None, to, values, at)
    cb.finalize(optimize=True)
    filled = cl.enqueue_fill_buffer(queue, at, i32(5), 0, 4 * N, wait_for=[gate])
    submissions = [cb.enqueue(repeat=3), cb.enqueue()]
    if queue.device.platform.name != "Oclgrind":  # where asking blocks behind the gate
        assert cb.in_flight == submissions
    gate.set_status(0)
    filled.wait()
    assert trusted_batch(cb) == 3
    holds(queue, to, 40)


def test_without_memory_for_the_copies_it_runs_plain(queue, kernels, monkeypatch):
    monkeypatch.setattr(copies, "_SHARE_OF_MEMORY", queue.device.global_mem_size)
    data = zeros(queue)
    cb = adding(queue, kernels, data)
    with pytest.warns(RuntimeWarning, match="cannot spare the 256 bytes"):
        run(cb, repeat=5)
    holds(queue, data, 15)
    assert "cannot spare" in str(cb.optimization_report())


def test_a_buffer_that_kernels_may_only_write_is_compared(queue, kernels):
    out, cb = upload(queue, np.zeros(2, i32), cl.mem_flags.WRITE_ONLY), CommandBuffer(queue)
    for value in 1, 2:
        cb.nd_range_kernel(kernels.wide, (1,), None, out, np.int64(value))
    cb.finalize(optimize=True)
    run(cb)
    assert trusted_batch(cb) == 1
    holds(queue, out, 2, np.int64)


@pytest.mark.parametrize(("items", "launches", "repeat"), [(256, 2, 300), (256, 600, 1)])
def test_loops_stay_within_what_the_driver_runs(queue, kernels, items, launches, repeat):
    def record(cb, data):
        for _ in range(launches):
            cb.nd_range_kernel(add, (items,), None, data, i32(1))

    add = kernels.add
    most = 9 if is_rusticl(queue) else 6
    assert both_ways(queue, [np.zeros(items, i32)], record, repeat).launches <= most


@pytest.mark.parametrize("call", ["max({}, x)", "({}) % 7"])
def test_a_call_on_a_value_from_one_of_two_branches(queue, call):
    """Intel's compiler crashes if it vectorizes the loop around it."""
    source = f"""kernel void k(global int *a, global const int *b, int s) {{
        int i = get_global_id(0), x = a[i];
        a[i] = {call.format("x > 9 ? s : b[i]")};
    }}"""
    program = Kernels(queue.context, source)

    def record(cb, *buffers):
        for _ in range(2):
            cb.nd_range_kernel(program.k, (N,), None, *buffers, i32(40))

    assert both_ways(queue, [np.arange(N, dtype=i32), np.full(N, 12, i32)], record).launches == 1


def test_a_switch_that_falls_through(queue):
    source = """kernel void k(global ulong *a, global const ulong *b) {
        long i = get_global_id(0);
        switch (i & 3) { case 1: a[i] = min(i + b[i], a[i]); case 2: a[i] = min(i + b[i], a[i]); }
    }"""
    program = Kernels(queue.context, source)
    kernel = program.k

    def record(cb, *buffers):
        for _ in range(2):
            cb.nd_range_kernel(kernel, (N,), None, *buffers)

    report = both_ways(queue, [np.full(N, 50, "u8"), np.arange(N, dtype="u8")], record)
    assert report.launches == (2 if queue.device.platform.name == "Intel(R) OpenCL" else 1)


@pytest.fixture
def hot(monkeypatch):
    """Give a function that calls a jitted step until it merges, and returns the bytes copied."""
    sizes, new_buffer = [], copies.new_buffer
    monkeypatch.setattr(copies, "new_buffer", lambda n, on: sizes.append(n) or new_buffer(n, on))
    monkeypatch.setattr(copies, "MOST_SPARSE_BYTES", 2**20)
    monkeypatch.setattr(segment, "COMMANDS_WORTH_A_MERGE", 4)
    monkeypatch.setattr(segment, "_COMMANDS_BETWEEN_LOOKS", 0)

    def heat(step, queue):
        for _ in range(8):
            step()
            cl.enqueue_marker(queue).wait()
            background.wait_for_all()
        return sum(sizes)

    return heat


@pytest.mark.parametrize("optimize", [None, True])
def test_a_large_buffer_is_copied_for_a_few_writes_only_on_request(queue, kernels, hot, optimize):
    source = "kernel void hit(global int *bins, global int *at) { bins[at[get_global_id(0)]]++; }"
    program, places = Kernels(queue.context, source), np.arange(N, dtype=i32) * 2**13
    hit, add = program.hit, kernels.add
    bins, at, small = zeros(queue, 2**19), upload(queue, places), zeros(queue)

    @cmdbuf.jit(optimize=optimize, strict=True)
    def step():
        for _ in range(2):
            hit(queue, (N,), None, bins, at)
        for _ in range(2):
            add(queue, (N,), None, small, i32(1))

    assert (hot(step, queue) > bins.size) == bool(optimize)
    holds(queue, bins, 16 * np.isin(np.arange(2**19), places))
    holds(queue, small, 16)
    assert f"merged to {1 if optimize else 3}" in step.explain(verbose=True)
    assert optimize or "a little of a large buffer" in step.explain(verbose=True)


def test_a_large_buffer_of_which_little_is_read_is_not_copied(queue, hot):
    source = """kernel void look(global int *to, global int *table, global int *at)
    { int i = get_global_id(0); to[i] += table[at[i]]; }"""
    program, places = Kernels(queue.context, source), np.arange(N, dtype=i32) * 2**13
    look, to = program.look, zeros(queue)
    table, at = upload(queue, np.arange(2**19, dtype=i32)), upload(queue, places)
    step = cmdbuf.jit(lambda: [look(queue, (N,), None, to, table, at) for _ in range(2)] and None)
    assert 0 < hot(step, queue) < table.size
    holds(queue, to, 16 * places)
    assert "merged to 1" in step.explain(verbose=True)


def test_a_large_element_wise_step_merges_with_one_copy(queue, kernels, hot):
    if queue.device.platform.name == "Oclgrind":
        pytest.skip("the device is too slow")
    add, data = kernels.add, zeros(queue, 2**19)
    step = cmdbuf.jit(lambda: [add(queue, (2**19,), None, data, i32(k)) for k in (1, 2)] and None)
    assert hot(step, queue) // data.size == 1
    holds(queue, data, 24)
    assert "merged to 1" in step.explain(verbose=True)


def test_a_column_of_a_large_table_is_little_of_it(queue, hot):
    source = """kernel void scale(global int *table)
    { int i = get_global_id(0); table[i * 128] = table[i * 128] * 2 + i - 1; }"""
    program, table = Kernels(queue.context, source), zeros(queue, 2**19)
    scale = program.scale
    step = cmdbuf.jit(lambda: [scale(queue, (2**12,), None, table) for _ in range(2)] and None)
    assert hot(step, queue) < table.size
    holds(queue, table, np.outer(np.arange(2**12) - 1, [2**16 - 1] + [0] * 127).ravel())
    assert "a little of a large buffer" in step.explain(verbose=True)


def test_runs_share_their_copies_whatever_the_sizes(queue, kernels, hot):
    add, apart = kernels.add, Kernels(queue.context, options=["-cl-fast-relaxed-math"]).add
    buffers = [zeros(queue, 2**14 + N * k) for k in range(4)]

    @cmdbuf.jit(strict=True)
    def step():
        for data in buffers:
            for kernel in add, add, apart:
                kernel(queue, (N,), None, data, i32(1))

    assert buffers[-1].size <= hot(step, queue) < 2 * buffers[0].size
    for data in buffers:
        holds(queue, data, 24 * (np.arange(data.size // 4) < N))
    assert "merged to 8" in step.explain(verbose=True)


@pytest.mark.parametrize("user", ["a call", "a call whose merge is timed", "a loop"])
def test_the_copies_are_freed_though_nothing_runs_after_the_check(
    queue, kernels, monkeypatch, user
):
    made, new_buffer = [], copies.new_buffer

    def noted(size, device):
        slot = new_buffer(size, device)
        made.extend([weakref.ref(slot.value.hold)] * (size == data.size))
        return slot

    monkeypatch.setattr(copies, "new_buffer", noted)
    monkeypatch.setattr(Run, "needs_timing", "timed" in user)
    add, data = kernels.add, zeros(queue)

    @cmdbuf.jit(optimize=True, strict=True)
    def step(data, k):
        for _ in range(2):
            add(queue, (N,), None, data, i32(k))
        return data, None

    gc.disable()
    try:
        if user == "a loop":
            cmdbuf.scan(step, data, range(200))
        else:
            step(data, 1), step(data, 1)
        finish(queue)
        assert made and [each() for each in made] == [None] * len(made)
    finally:
        gc.enable()
    holds(queue, data, 199 * 200 if user == "a loop" else 4)
    assert "merged to 1" in step.explain(verbose=True)


def test_a_command_buffer_does_not_wait_for_its_check(queue, kernels, monkeypatch):
    monkeypatch.setattr(Run, "needs_timing", True)
    cb = adding(queue, kernels, zeros(queue))
    run(cb)
    assert executable_of(cb, "test").merging.check.benchmarks
    assert trusted_batch(cb) == 1


@pytest.mark.filterwarnings("error")
def test_a_default_merge_that_fails_its_check_is_only_reported(queue, kernels, hot, sabotage):
    sabotage("an item is skipped")
    add, data = kernels.add, zeros(queue)
    step = cmdbuf.jit(lambda: [add(queue, (N,), None, data, i32(k)) for k in (1, 2)] and None)
    hot(step, queue)
    holds(queue, data, 24)
    assert "gave other bits" in step.explain(verbose=True)


@pytest.mark.parametrize("user", ["the check", "a sweep", "the next submission"])
def test_an_event_that_reads_as_complete_is_still_waited_for(queue, kernels, monkeypatch, user):
    """To ask for its status does not make what its command wrote visible."""
    if queue.device.platform.name in ("rusticl", "Oclgrind"):
        pytest.skip("the driver's clFinish would return early, or it runs nothing unless asked")
    waited, wait, data = [], cl.Event.wait, zeros(queue)
    cb = adding(queue, kernels, data)
    if user != "the check":
        run(cb)
        assert trusted_batch(cb) == 1
    monkeypatch.setattr(cl.Event, "wait", lambda it: waited.append(it.int_ptr) or wait(it))
    event = cb.enqueue().event
    eventually(lambda: event.command_execution_status == 0)
    assert event.int_ptr not in waited
    if user == "the check":
        cb.optimization_report()
    elif user == "a sweep":
        pending.sweep()
    else:
        cb.enqueue(make_queue(queue.context))
    assert event.int_ptr in waited
    cb.finish()
