"""Loops within a jitted function: jitted against undecorated, with the steps taken in batches."""

import contextlib
import gc
import io
import itertools
import math
import re
import signal
import sys
import threading
import traceback
import tracemalloc
import types
import warnings
import weakref

import numpy as np
import pyopencl as cl
import pyopencl.array as cla
import pytest
from jit_support import attempt, both_ways, floats
from tqdm import tqdm, trange

import cmdbuf
from cmdbuf.jit import budget, cache
from cmdbuf.jit.codegen import batch
from cmdbuf.jit.function import cache_of
from cmdbuf.jit.trace import clock

f32 = np.float32


def batched(function):
    """Return how many of its loops' steps have been taken in batches."""
    counts = re.findall(r"Has taken ([\d,]+) steps in batches", function.explain(verbose=True))
    return sum(int(each.replace(",", "")) for each in counts)


def traces(function):
    return [len(each.cache.kept) for each in cache_of(function).loops.values()]


def quiet(bar):
    return lambda *given: bar(*given, file=io.StringIO())


def pairs(items):
    return ((each, 1) for each in items)


def over_range(x, n):
    for k in range(3, 2 * n, 2):
        x = x * f32(0.5) + f32(k)
    return x, k


def over_list(x, n):
    for rate in [k / 7 for k in range(n)]:
        x = x * f32(0.5) + f32(rate)
    return x, rate


def over_array(x, n):
    for rate in np.linspace(0, 1, n, dtype=f32):
        x += rate
    return x, rate


def over_rows(x, n):
    for row in cla.to_device(x.queue, np.arange(8 * n, dtype=f32).reshape(n, 8)):
        x = x * f32(0.5) + row
    return x, row


def over_nested_calls(x, n):
    for k, (a, b) in enumerate(zip(range(n), np.arange(n) / 3, strict=True), start=5):
        x = x * f32(0.5) + f32(a * b + k)
    return x, k, a, b


def backwards(x, n):
    for k in reversed(range(3 * n)):
        x = x * f32(0.5) + f32(k)
    return x, k


def over_a_bar(x, n):
    for k, rate in enumerate(bar := quiet(tqdm)(np.arange(n) / 3)):
        x = x * f32(0.5) + f32(rate + k)
    return x, bar.n, bar.disable


def leaves_a_bar(x, n):
    for k in (bar := quiet(trange)(2 * n)):
        x = x + f32(1)
        if k == n:
            break
    return x, bar.n, bar.disable


def counts_up(x, n):
    for k in itertools.count(2):
        x = x + f32(1)
        if k > n:
            return x, k
    return None


def until_a_time(x, n):
    t = 0.0
    while t < n / 10:
        x, t = x * f32(0.5) + f32(t), t + 0.1
    else:
        t = -t
    return x, t


def skips_and_saves(x, n):
    frames, times = [], []
    for k in range(n):
        x = x + f32(1)
        times.append(k / 2)
        if k % 40:
            continue
        frames.append(x.get())
    return x, frames, times


def rotates(x, n):
    old, now, new = x.copy(), x + f32(1), cla.empty_like(x)
    for _ in range(n):
        new[:] = now + now - old
        old, now, new = now, new, old
    return old, now, new


def nests(x, n):
    sums = []
    for outer in range(3):
        for _ in range(2):
            for inner in range(n):
                y: cla.Array = x * f32(0.5)
                x = y + f32(inner + outer)
        sums.append(cla.sum(x).get())
    return x, sums


def nests_two_long_loops(x, n):
    for outer in range(70):
        for inner in range(n):
            if inner > 90 + outer:
                break
            x = x + f32(1)
        else:
            x = x * f32(0.5)
    return x, inner


def shares_with_a_lambda(x, n):
    scaled = lambda by: x * f32(by)  # noqa: E731
    for k in range(n):
        x = scaled(0.5) + f32(k)
    return x, scaled(2)


def in_a_helper(x, n):
    return over_range(x + f32(1), n), until_a_time(x, n)


def appends_to_its_list(x, n):
    work = list(range(n))
    for k in work:
        x = x + f32(k)
        if k == 70:
            work.append(-1)
    return x, work


LOOPS = [
    *(over_range, over_list, over_array, over_rows, over_nested_calls, backwards, over_a_bar),
    *(leaves_a_bar, counts_up, until_a_time, skips_and_saves, rotates, nests, nests_two_long_loops),
    *(shares_with_a_lambda, in_a_helper, appends_to_its_list),
]


@pytest.mark.parametrize("optimize", [False, True])
@pytest.mark.parametrize("loop", LOOPS)
def test_a_loop_is_taken_in_batches(queue, loop, optimize):
    def program(jit):
        solve = jit(loop)
        for n in 100, 131, 90, 100:
            yield solve(floats(queue), n)

    (solve,) = both_ways(program, optimize=optimize)
    assert batched(solve) > 250


def test_another_length_needs_no_new_trace(queue):
    @cmdbuf.jit
    def solve(x, n):
        for k in range(1, 2 * n, 2):
            x = x + f32(k)
        return x, k

    solve(floats(queue), 100)
    before = solve.stats.traces, traces(solve)
    for n in 1000, 65, 3, 20_000:
        assert solve(floats(queue), n)[1] == 2 * n - 1
    assert (solve.stats.traces, traces(solve)) == before == (1, [1])


def test_a_function_that_each_call_defines_needs_no_new_trace(queue):
    @cmdbuf.jit
    def solve(x):
        def halved(x):
            return x * f32(0.5)

        for _ in range(200):
            x, last = halved(x), lambda: None
        return last.__qualname__

    assert {solve(floats(queue)) for _ in range(4)} == {solve.__wrapped__(floats(queue))}
    assert traces(solve) == [1]


def test_a_plan_ends_once_it_has_taken_its_time(queue, monkeypatch):
    monkeypatch.setattr(batch, "_SECONDS_TO_PLAN", -1)

    def squares(x):
        m = 3
        for _ in range(100):
            x, m = x + f32(1), m * m  # which no memory would hold after 64 steps
            if x[:1].get() > 12:
                return m.bit_length()
        return None

    (solve,) = both_ways(lambda jit: [jit(squares)(floats(queue))])
    assert batched(solve)


def test_a_short_loop_is_unrolled(queue):
    solve = cmdbuf.jit(lambda x, n: over_range(x, n))
    for _ in range(3):
        solve(floats(queue), 9)
    assert "Launches 16 command(s)" in solve.explain(verbose=True) and not cache_of(solve).loops


def test_a_while_that_proves_short_is_unrolled(queue):
    def program(jit):
        @jit
        def step(x, end):
            t = 0.0
            while t < end:
                x, t = x + f32(1), t + 0.25
            return x

        yield from (step(floats(queue), 1.0) for _ in range(20))

    (step,) = both_ways(program)
    assert "Launches 4 command(s)" in step.explain(
        verbose=True
    ) and "Calls Python" not in step.explain(verbose=True)


class Restarting:
    """An iterator that begins again whenever `iter` is called on it."""

    def __iter__(self):
        self.at = 0
        return self

    def __next__(self):
        self.at += 1
        if self.at > 100:
            raise StopIteration
        return self.at, 0


def changes_its_list(x, rates):
    for k, rate in enumerate(rates):
        x = x + f32(rate)
        rates[-1] = k / 2
    return x, rates


def over_any(x, items):
    for a, b in items:
        x = x + f32(a - b)
    return x


def takes_two_at_once(x, items):
    for a, b in zip(items, items, strict=False):
        x = x + f32(a * b)
    return x


def test_an_iterator_that_cannot_be_foreseen_is_taken_item_by_item(queue):
    def program(jit):
        for function, make in [
            (over_any, Restarting),
            (over_any, lambda: pairs(range(100))),
            (over_any, lambda: dict.fromkeys(range(300), 1).items()),
            (takes_two_at_once, lambda: iter(range(201))),
            (changes_its_list, lambda: [0.5] * 100),
        ]:
            solve = jit(function)
            yield from (solve(floats(queue), make()) for _ in range(3))

    for each in both_ways(program):
        assert cache_of(each).loops


def test_an_error_leaves_the_variables_as_the_step_had_them(queue):
    def divide(x, n, seen):
        try:
            for k in range(200):
                x = x + f32(1)
                before = k
                x = x * f32(1 / (n - k))
                after = k
        except ZeroDivisionError:
            seen.append((x, before, after))
            raise
        finally:
            seen.append(k)

    def program(jit):
        solve = jit(divide)
        for n in 150, 500, 99, 0:
            error = attempt(solve, floats(queue), n, seen := [])
            frames = traceback.extract_tb(error.__traceback__) if error else ()
            yield (
                error,
                seen,
                [(each.name, each.lineno) for each in frames if each.filename == __file__],
            )

    (solve,) = both_ways(program, strict=False)
    assert batched(solve) > 300


def test_a_variable_with_no_value_is_an_unbound_local(queue):
    def late(x):
        for k in range(100):
            x = x + f32(1)
            if k == 80:
                x = x + other  # noqa: F821
            if k == 90:
                other = x  # noqa: F841

    both_ways(lambda jit: [attempt(jit(late), floats(queue))], strict=False)


def test_work_that_cannot_be_traced_leaves_the_loop_its_driver(queue, monkeypatch):
    monkeypatch.setattr(cache, "_LONG_LOOP", 0)

    @cmdbuf.jit
    def solve(x):
        try:
            int("no number")
        except ValueError as error:
            text = str(error)
        return over_range(x, 200)[0], text

    with pytest.warns(RuntimeWarning, match="plain Python"):
        results = [solve(floats(queue))[0].get().tolist() for _ in range(8)]
    assert results == [over_range(floats(queue), 200)[0].get().tolist()] * 8
    assert batched(solve) > 8 * 190


def test_a_loop_with_no_time_to_trace_is_plain(queue, monkeypatch):
    monkeypatch.setattr(budget, "_FREE_SECONDS", 0.011)
    monkeypatch.setattr(budget, "_SHARE_OF_PLAIN", 0)
    monkeypatch.setattr(clock, "_LONGEST_OPERATION", 1)
    monkeypatch.setattr(clock, "perf_counter", itertools.count(0, 0.001).__next__)
    (solve,) = both_ways(lambda jit: [jit(rotates)(floats(queue), 500)], strict=False)
    assert not batched(solve) and traces(solve) == [0]


def test_a_branch_with_no_time_to_trace_is_not_tried_again_and_again(queue, monkeypatch):
    def solve(x, every):
        for _ in range(400):
            x += f32(1)
            if cla.max(x).get() >= every:
                x *= f32(0)
        return x.get().tolist()

    jitted, limit = cmdbuf.jit(solve, optimize=False), np.array(1000, f32)
    jitted(floats(queue, [0]), limit)
    before = sum(traces(jitted))
    assert batched(jitted)
    monkeypatch.setattr(budget.Budget, "earn", lambda *_: None)
    jitted._dispatcher.policy.charge(10**6)
    limit[()] = 20
    assert jitted(floats(queue, [0]), limit) == solve(floats(queue, [0]), limit)
    assert sum(traces(jitted)) == before + 1


def test_a_loop_behind_a_user_event_does_not_wait_for_it(queue, gate):
    @cmdbuf.jit
    def solve(x):
        for _ in range(300):
            x += f32(1)

    solve(x := floats(queue))
    cl.enqueue_marker(queue, [gate])
    solve(x)
    gate.set_status(cl.command_execution_status.COMPLETE)
    assert x.get()[0] == 600


def test_an_object_lives_until_its_variable_is_assigned_again(queue):
    class Noisy:
        def __init__(self, log):
            self.log = log

        def __del__(self):
            self.log.append("freed")

    def program(jit):
        @jit
        def solve(x, log):
            for k in range(70):
                log.append(k)
                kept = Noisy(log)  # noqa: F841
                x = x + f32(1)
            log.append("end")
            return x

        yield solve(floats(queue), log := []), log

    both_ways(program)


def test_a_loop_keeps_nothing_alive(queue):
    solve, gc_was_on = cmdbuf.jit(skips_and_saves), gc.isenabled()
    gc.disable()
    try:
        for _ in range(3):
            given = weakref.ref(x := floats(queue))
            result = weakref.ref(solve(x, 100)[0])
            del x
            assert given() is result() is None
    finally:
        if gc_was_on:
            gc.enable()


def test_memory_stays_flat(queue):
    @cmdbuf.jit(optimize=True)
    def solve(x, n):
        for _ in range(n):
            x = x + f32(1)
        return x

    peaks = []
    for n in 100, 50_000, 50_000, 200_000:
        tracemalloc.start()
        assert solve(floats(queue, [0]), n).get() == n
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[3] < 1.5 * peaks[2] + 2**22


@pytest.mark.parametrize("reads", [False, True])
def test_ctrl_c_finds_the_variables_and_the_device_in_step(queue, reads):
    @cmdbuf.jit
    def solve(x, limit, world):
        count = 0
        try:
            while count < limit:
                x, count = x + np.int32(1), count + 1
                if reads and x.get() < 0:
                    break
        finally:
            world.left = x.get(), count

    solve(cla.zeros(queue, 1, np.int32), 100, world := types.SimpleNamespace())
    gc.collect()  # Python drops a Ctrl-C that lands in the finalizer of an earlier test's object
    threading.Timer(0.3, signal.raise_signal, [signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        solve(cla.zeros(queue, 1, np.int32), 10**7, world)
    assert 10**7 > world.left[0] == world.left[1] > 0 and batched(solve) > 100


def catching_an_unbound_variable(x, n):
    seen = []
    for k in range(n):
        x = x + f32(1)
        try:
            if k in (3, 90):
                seen.append(late)  # noqa: F821
        except Exception as error:
            seen.append(error)
        if k == 5:
            late = k  # noqa: F841
    return x, seen


def catching_a_deleted_variable(x, n):
    seen, early = [], 0
    for k in range(n):
        x = x + f32(1)
        if k == 2:
            del early
        with contextlib.suppress(UnboundLocalError):
            early += k == 3
            seen.append(k)
    return x, seen


def with_a_lambda_of_an_unbound_variable(x, n):
    for k in range(n):
        x = x + f32(1)
        if k == 3:
            (lambda: late)()
    late = 1


def with_handlers_of_bound_variables(x, n):
    for _ in range(n):
        rate = f32(0.5)
    for k in range(n):
        try:
            half = x * rate
            x = half + f32(k)
        except ValueError as error:
            text = str(error)
            print(text)
    return x


@pytest.mark.filterwarnings("ignore:.* runs as plain Python")
@pytest.mark.parametrize(
    "function",
    [
        catching_an_unbound_variable,
        catching_a_deleted_variable,
        with_a_lambda_of_an_unbound_variable,
    ],
)
def test_a_variable_with_no_value_raises_the_same_error(queue, function):
    both_ways(lambda jit: [attempt(jit(function), floats(queue), 100)], strict=False)


def test_a_handler_alone_does_not_keep_a_loop_unrolled(queue):
    def program(jit):
        solve = jit(with_handlers_of_bound_variables)
        return [solve(floats(queue), 300) for _ in range(2)]

    (solve,) = both_ways(program)
    assert batched(solve) > 500 and solve.stats.replays == 1


def warned_of(function, *args):
    """Return the category and the place of each warning that a call gives."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        function(*args)
    kept = (each for each in caught if each.category is not cl.CompilerWarning)
    return [(each.category.__name__, each.filename, each.lineno) for each in kept]


@pytest.mark.parametrize("convert", [float, f32, math.fabs])
def test_each_step_warns_of_an_imaginary_part_that_it_drops(queue, convert):
    z = np.complex64(1 + 2j)

    def solve(x):
        for _ in range(100):
            x = x + f32(convert(z))

    def program(jit):
        jitted = jit(solve)
        for _ in range(2):
            yield (given := warned_of(jitted, floats(queue)))
            assert len(given) == 100

    assert both_ways(program)[0].stats.replays >= 1


def names_in_caller():
    return sorted(sys._getframe(1).f_locals)


def looking_in_for(x):
    for k in range(300):
        x = x + f32(1)
        if k == 290:
            names = names_in_caller()
    return names


def looking_in_while(x):
    k = 0
    while (k := k + 1) < 300:
        x = x + f32(1)
        if k == 290:
            names = names_in_caller()
    return names


@pytest.mark.filterwarnings("ignore:.* runs as plain Python")
@pytest.mark.parametrize("function", [looking_in_for, looking_in_while])
@pytest.mark.parametrize("launches", [True, False])
def test_a_callee_finds_only_the_functions_own_variables(queue, function, launches):
    start = floats(queue) if launches else f32(0)
    (solve,) = both_ways(lambda jit: [jit(function)(start)], strict=False)
    assert cache_of(solve).loops


@pytest.mark.parametrize("level", [1, 2, 3])
@pytest.mark.parametrize("steps", [3, 100])
def test_a_warning_names_the_frame_that_its_level_asks_for(queue, level, steps):
    def complain():
        warnings.warn("careful", UserWarning, stacklevel=level)

    def solve(x):
        for k in range(steps):
            x = x + f32(1)
            if k == steps - 2:
                complain()

    def program(jit):
        jitted = jit(solve)
        return [warned_of(jitted, floats(queue)) for _ in range(3)]

    assert both_ways(program)[0].stats.replays >= 1
