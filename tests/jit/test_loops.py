"""scan, while_loop and enqueue(until=), against the Python loops that they stand for."""

import gc
import signal
import threading
import traceback
import types
from collections import namedtuple

import numpy as np
import pyopencl as cl
import pyopencl.array as cla
import pytest
from jit_support import floats, observed
from pyopencl import clrandom, tools
from support import Kernels, download, eventually, i32, refused, zeros

import cmdbuf
from cmdbuf.errors import Code
from cmdbuf.jit.codegen import batch
from cmdbuf.jit.loops import pacing
from cmdbuf.jit.passes.memoizing import Memoized
from cmdbuf.jit.runtime import segment
from cmdbuf.jit.runtime.segment import Segment
from cmdbuf.jit.scan import api
from cmdbuf.opencl import background
from cmdbuf.replay.merging import Merging

f32 = np.float32
COUNT = "kernel void count(global int *n, global int *flag, int to) { flag[0] = ++n[0] >= to; }"


def looped(body, state, xs):
    ys = []
    for x in xs:
        state, y = body(state, x)
        ys.append(y.get() if isinstance(y, cla.Array) else y)
    return state, np.array(ys)


@pytest.mark.parametrize("optimize", [False, True])
@pytest.mark.parametrize("kind", ["device", "numpy", "range", "none"])
def test_scan(kind, optimize, queue):
    table = np.linspace(0, 1, 8 * 60, dtype=f32).reshape(60, 8)
    xs = {"device": cla.to_device(queue, table), "numpy": table[:, 0], "range": range(5, 125, 2)}

    @cmdbuf.jit
    def body(state, x):
        t, a, b = state
        push = x if kind == "device" else f32(t if x is None else x)
        a += b * f32(0.01)
        if int(t) % 7 == 6:
            a = a * f32(0.5)
        return (t + 1.0, b * f32(np.cos(t)) + push, a), a - b

    def start():
        return 0.5, floats(queue), floats(queue)

    given = xs.get(kind)
    wanted, rows = looped(
        body.__wrapped__, start(), [None] * 60 if given is None else [given[n] for n in range(60)]
    )
    state, ys = cmdbuf.scan(body, start(), given, 60, optimize=optimize, strict=True)
    assert observed(state) == observed(wanted)
    assert observed(ys.get()) == observed(rows)
    assert body.stats.replays >= 54


def test_scan_takes_xs_in_tuples_and_dicts(queue, submissions):
    table, Pair = np.linspace(0, 1, 8 * 60, dtype=f32).reshape(60, 8), namedtuple("Pair", "n rate")
    xs = {"row": cla.to_device(queue, table), "rest": (Pair(range(60), table[:, 1]), None)}

    def body(x, given):
        (pair, nothing), row = given["rest"], given["row"]
        return x * pair.rate + row, (pair.n, nothing)

    rows = [{"row": xs["row"][n], "rest": (Pair(n, table[n, 1]), None)} for n in range(60)]
    wanted, _ = looped(body, floats(queue), rows)
    last, (numbers, _) = cmdbuf.scan(body, floats(queue), xs)
    assert observed(last) == observed(wanted) and numbers.tolist() == list(range(60))
    assert max(submissions) > 16
    with refused(Code.INVALID_VALUE, "60, but xs has 3 items"):
        cmdbuf.scan(body, last, (range(60), [1, 2, 3]))


@pytest.mark.parametrize("has_output", [False, True])
def test_a_later_scan_replays_its_first_step_too(queue, has_output):
    @cmdbuf.jit
    def body(x, _):
        return x + f32(1), x if has_output else None

    for _ in range(3):
        before = body.stats.replays
        last, ys = cmdbuf.scan(body, floats(queue), length=20)
    assert body.stats.replays - before == 20 and last.get()[0] == 20
    assert ys.get()[:, 0].tolist() == list(range(20)) if has_output else ys is None


def test_scan_stacks_each_part_where_it_was_made(queue):
    def body(x, n):
        return x + f32(1), {"sum": cla.sum(x), "rest": (n / 2, np.full(2, n), None)}

    _, ys = cmdbuf.scan(body, floats(queue), range(20))
    assert ys["sum"].get().tolist() == [28 + 8 * n for n in range(20)]
    halves, pairs, nothing = ys["rest"]
    assert (halves.tolist(), pairs.shape, nothing) == ([n / 2 for n in range(20)], (20, 2), None)
    assert cmdbuf.scan(body, 3, range(0)) == (3, None)


def test_scan_stacks_any_array_that_is_in_c_order(queue, submissions):
    square = floats(queue, range(16)).reshape(4, 4)
    _, corners = cmdbuf.scan(lambda x, _: (x + f32(1), x[1:2, 0]), square, length=99)
    assert corners.get().tolist() == [[4 + n] for n in range(99)]
    _, rows = cmdbuf.scan(lambda x, _: (x + f32(1), x[1]), square, length=99)
    assert rows.get().tolist() == [list(range(4 + n, 8 + n)) for n in range(99)]
    assert max(submissions) > 16
    with refused(Code.INVALID_VALUE, "C order"):
        cmdbuf.scan(lambda x, n: (x, x.T if n > 5 else x), square, range(9))


def test_scan_submits_many_steps_at_once_in_bounded_memory(queue, submissions):
    pool = tools.MemoryPool(tools.ImmediateAllocator(queue))
    first = cla.to_device(queue, np.zeros(4, i32), allocator=pool)
    last, _ = cmdbuf.scan(lambda x, n: (x + i32(n), None), first, range(1, 2000))
    assert (first.get()[0], last.get()[0]) == (0, sum(range(2000)))
    assert len(submissions) < 20
    assert pool.active_blocks + pool.held_blocks < 8


def test_scan_with_a_body_that_keeps_arrays_and_draws_numbers(queue, context):
    def run(loop):
        rng, world = clrandom.PhiloxGenerator(context, seed=3), types.SimpleNamespace(kept=[])

        def body(x, n):
            if n % 9 == 8:
                world.kept.append(x)
            return x + rng.normal(queue, 8, f32), n

        return loop(body, floats(queue), range(50)), world, rng.counter

    assert observed(run(cmdbuf.scan)) == observed(run(looped))


def test_what_depends_on_a_remainder_is_looked_up(queue, submissions, monkeypatch):
    groups, memoized = [], batch.memoized
    monkeypatch.setattr(batch, "memoized", lambda *a: groups.extend(memoized(*a)) or memoized(*a))
    rows = np.arange(70, dtype=np.int32)
    on_device = cla.to_device(queue, rows)

    def body(total, step, rows=on_device):
        start = step * 10 % 70
        return total * 3 + rows[start : start + 10] * (start // 10 + 2) + (step + 2), None

    expected = np.zeros(10, np.int32)
    for step in range(300):
        expected, _ = body(expected, step, rows)
    last, _ = cmdbuf.scan(body, cla.zeros(queue, 10, np.int32), range(300), strict=True)
    np.testing.assert_array_equal(last.get(), expected)
    assert any(isinstance(each, Memoized) for each in groups) and len(submissions) < 100


def test_an_error_in_scan_comes_after_the_steps_before_it(queue):
    def body(x, n):
        x += f32(1)
        return x, 1 / (n - 40)

    with pytest.raises(ZeroDivisionError):
        cmdbuf.scan(body, x := floats(queue), range(100))
    assert x.get()[0] == 41
    with refused(Code.INVALID_VALUE, "step 5 of scan"):
        cmdbuf.scan(lambda x, n: (x, x[: 2 + n // 5]), x, range(9))
    with refused(Code.INVALID_VALUE, "xs had 2 items"):
        cmdbuf.scan(lambda work, _: (work, work.append(0)), work := [1, 2], work)
    for arguments in (None, None), (range(3), 4), (5, None):
        with refused(Code.INVALID_VALUE):
            cmdbuf.scan(body, x, *arguments)


@pytest.mark.parametrize("optimize", [False, True])
@pytest.mark.parametrize("answer", ["device", "read", "host", "float"])
def test_while_loop_stops_on_the_right_step(answer, optimize, queue):
    @cmdbuf.jit
    def body(state):
        n, x, total = state
        total += x
        return n + 1, x + f32(1), total

    for stop, most in (0, None), (1, None), (2, 9), (37, None), (150, 151), (150, 90):
        cond = {
            "device": lambda state, stop=stop: cla.min(state[1]) < f32(stop),
            "read": lambda state, stop=stop: cla.min(state[1]).get() < stop,
            "host": lambda state, stop=stop: state[0] < stop,
            "float": lambda state, stop=stop: -(state[1][:1] - f32(stop)),
        }[answer]
        start = 0, floats(queue), cla.zeros(queue, 8, f32)
        n, x, total = cmdbuf.while_loop(cond, body, start, most, optimize=optimize, strict=True)
        assert n == x.get()[0] == min(stop, most or stop)
        assert total is start[2]
        assert total.get()[0] == sum(range(n))
    assert body.stats.calls == 274 + 6
    assert body.stats.replays > 260


def test_while_loop_makes_no_store_of_a_step_that_it_does_not_take(queue):
    log = []

    def body(x):
        log.append(len(log))
        return x + f32(1)

    x = cmdbuf.while_loop(lambda x: cla.min(x) < f32(30), body, floats(queue))
    assert (x.get()[0], log) == (30, list(range(30)))
    with refused(Code.INVALID_VALUE, "shape"):
        cmdbuf.while_loop(lambda x: x, body, x)


def test_while_loop_does_little_for_steps_that_it_does_not_take(queue, monkeypatch):
    def body(state):
        x, points = state
        return x + f32(np.ones(points).mean()), min(2 * points, 2**22)

    monkeypatch.setattr(batch, "_SECONDS_TO_PLAN", 0.001)
    counts, submit = [], Segment.submit_many
    monkeypatch.setattr(Segment, "submit_many", lambda *a: counts.append(a[2]) or submit(*a))
    x, points = cmdbuf.while_loop(lambda state: state[0] < f32(10), body, (floats(queue, [0]), 1))
    assert (x.get()[0], points) == (10, 2**10)
    assert 0 < max(counts) < 25


Pair = namedtuple("Pair", "x n")
SIZES = {(1, 2): 3}


class Steps:
    """Each takes `x`, which counts the steps on the device, and the rest of the state."""

    def __init__(self, queue, rng):
        self.f, self.g, self.t = floats(queue), floats(queue, range(1, 9)), 0.0
        self.table, self.log, self.other = {"n": 0}, [], self
        self.front, self.back = [0], [1]
        self.rng, rng.counter[:] = rng, [0] * 4

    def passes_on(self, x, a, b, n):
        return a, b, n

    def counts(self, x, a, b, n):
        return a + x, b, n + 1

    def swaps(self, x, a, b, n):
        a += b
        return b, a, n

    def leapfrog(self, x, a, b, n):
        return a - b + x, a, n

    def gives_one_array_twice(self, x, a, b, n):
        return (both := a + b), both, n

    def nests(self, x, a, b, n):
        pair = n["pair"] if isinstance(n, dict) else Pair(a, n)
        return pair.x + x, b, {"pair": Pair(a[:], pair[-1] + 1), "box": [a]}

    def stores_arrays(self, x, a, b, n):
        self.f, self.g = self.g + x, self.f
        self.table["n"] += 1
        return a, b, n

    def swaps_attributes(self, x, a, b, n):
        self.f += self.g
        self.f, self.g = self.g, self.f
        return a, b, n

    def feeds_the_time(self, x, a, b, n):
        self.t += 0.25
        return a * f32(np.cos(self.t)) + b, b, n

    def logs(self, x, a, b, n):
        self.log.append((n, np.full(2, 1.5)))
        self.log.append([n])
        return a, b, n + 2

    def draws(self, x, a, b, n):
        return a + self.rng.uniform(x.queue, 8, f32), b, n

    def turns_late(self, x, a, b, n):
        return (a + x if n < 30 else a - x), b, n + 1

    def reads_by_another_name(self, x, a, b, n):
        self.t = self.other.t + 1
        return a + f32(self.t + 1), b, n

    def reads_its_log(self, x, a, b, n):
        self.log.append(len(self.log))
        return a, b, n

    def reads_the_other_log(self, x, a, b, n):
        self.front.append(self.back[-1] + 1)
        self.front, self.back = self.back, self.front
        return a, b, n

    def swaps_its_logs(self, x, a, b, n):
        self.front.append(n)
        self.front, self.back = self.back, self.front
        return a, b, n + 1

    def mixes_keys(self, x, a, b, n):
        self.front[np.int64(0)] = n + SIZES[1, 2]
        return a, b, n + 1

    def keeps_all(self, x, a, b, n):
        return a + x, b, (a, n)

    def picks(self, x, a, b, n):
        n, both = n if isinstance(n, tuple) else (n, [a, b])
        return a, b, (n + 1, [both[n % 2] + x, both[0]])


REPEATING = ["passes_on", "counts", "swaps", "leapfrog", "gives_one_array_twice", "nests"]
REPEATING += ["stores_arrays", "swaps_attributes"]
CHANGING = ["feeds_the_time", "logs", "draws", "turns_late", "swaps_its_logs", "mixes_keys"]
CHANGING += ["reads_by_another_name"]
IRREGULAR = ["reads_its_log", "reads_the_other_log", "keeps_all", "picks"]


@pytest.fixture
def submissions(monkeypatch):
    """How many executions each was asked for."""
    counts, run = [], Segment._run
    monkeypatch.setattr(Segment, "_run", lambda *a: counts.append(a[3]) or run(*a))
    monkeypatch.setattr(pacing, "SECONDS_AHEAD", 1000)
    monkeypatch.setattr(batch, "_SECONDS_TO_PLAN", 1000)
    return counts


@pytest.mark.parametrize("loop", ["scan", "while_loop"])
@pytest.mark.parametrize("name", REPEATING + CHANGING + IRREGULAR)
def test_a_loop_may_end_on_any_step(name, loop, queue, submissions, monkeypatch):
    monkeypatch.setattr(segment, "COMMANDS_WORTH_A_MERGE", 10**6)

    def run(steps, is_plain):
        world, last = Steps(queue, rng), floats(queue, [steps])
        state = first = floats(queue, [0] * 8), floats(queue), floats(queue, range(2, 10)), 0
        step = getattr(world, name)

        def body(state):
            return state[0] + f32(1), *step(*state)

        if is_plain:
            for _ in range(steps):
                state = body(state)
        elif loop == "scan":
            state, _ = cmdbuf.scan(lambda state, _: (body(state), None), state, length=steps)
        else:
            state = cmdbuf.while_loop(lambda state: state[0][:1] < last, body, state)
        return observed((first, state, world))

    rng = clrandom.PhiloxGenerator(queue.context, seed=1)
    for steps in 9, *range(1, 16), 100:
        submissions.clear()
        assert run(steps, is_plain=False) == run(steps, is_plain=True), steps
    assert (max(submissions, default=1) > 16) == (name not in IRREGULAR)
    if loop == "while_loop" and name in REPEATING:
        assert len(submissions) <= 4
        assert submissions[-1] > 100


@pytest.mark.filterwarnings("error:Command queue used after exit")
def test_a_loop_leaves_the_queue_of_an_earlier_one_alone(context, submissions):
    for _ in range(2):
        with cl.CommandQueue(context) as queue:
            submissions.clear()
            x, _ = cmdbuf.scan(lambda x, _: (x + f32(1), None), floats(queue), length=99)
            assert x.get()[0] == 99
            assert max(submissions) > 16


def test_while_loop_is_merged_on_its_way(queue, monkeypatch, submissions):
    monkeypatch.setattr(segment, "COMMANDS_WORTH_A_MERGE", 90)
    merged, merge = [], Merging.merge
    monkeypatch.setattr(Merging, "merge", lambda it: merged.append(it.optimizer) or merge(it))
    x = cmdbuf.while_loop(lambda x: x < f32(200), lambda x: x + f32(1), floats(queue, [0]))
    assert x.get()[0] == 200
    background.wait_for_all()
    assert any(merged)
    assert len(submissions) < 16


def test_a_signals_handler_finds_a_loop_between_two_steps(queue, submissions):
    world, seen = types.SimpleNamespace(x=cla.zeros(queue, 1, i32), count=0, limit=2**30), []

    def body(_):
        world.x, world.count = world.x + i32(1), world.count + 1

    def handler(number, frame):
        seen.append((world.x.get()[0], world.count))
        world.limit = 0

    before = signal.signal(signal.SIGUSR1, handler)
    cmdbuf.while_loop(lambda _: world.x < i32(world.limit), body, None, 5, optimize=False)

    def ring():
        try:
            eventually(lambda: max(submissions) > 16)
        finally:
            signal.raise_signal(signal.SIGUSR1)

    threading.Thread(target=ring).start()
    cmdbuf.while_loop(lambda _: world.x < i32(world.limit), body, None, 10**9, optimize=False)
    signal.signal(signal.SIGUSR1, before)
    assert seen == [(world.count, world.count)] and max(submissions) > 16


@pytest.mark.parametrize("loop", ["scan", "while_loop", "until"])
def test_ctrl_c_stops_a_loop(loop, queue, kernels):
    x, flag, cb = cla.zeros(queue, 1, i32), zeros(queue), cmdbuf.CommandBuffer(queue)
    cb.nd_range_kernel(kernels.add, (1,), None, x.data, i32(1))
    cb.finalize()

    def body(x):
        x += i32(1)
        return x

    run = {
        "scan": lambda n: cmdbuf.scan(lambda x, _: (body(x), None), x, length=n),
        "while_loop": lambda n: cmdbuf.while_loop(lambda x: x > i32(-1), body, x, n),
        "until": lambda n: cb.enqueue(repeat=n, until=flag),
    }[loop]
    run(5)
    gc.collect()  # Python drops a Ctrl-C that lands in the finalizer of an earlier test's object
    threading.Timer(0.3, signal.raise_signal, [signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        run(10**9)
    before = x.get()[0]
    run(5)
    assert x.get()[0] == before + 5 > 10


def test_ctrl_c_leaves_the_host_level_with_the_device(queue):
    world, x = types.SimpleNamespace(count=0), cla.zeros(queue, 1, i32)

    def body(x, _):
        x += i32(1)
        world.count += 1
        return x, None

    cmdbuf.scan(body, x, length=5, optimize=False)
    for delay in np.linspace(0.02, 0.05, 8):
        threading.Timer(delay, signal.raise_signal, [signal.SIGINT]).start()
        with pytest.raises(KeyboardInterrupt):
            cmdbuf.scan(body, x, length=10**9, optimize=False)
        assert x.get()[0] == world.count


def test_a_loop_within_a_jitted_function(queue):
    @cmdbuf.jit(strict=True)
    def epoch(x, by):
        return cmdbuf.scan(lambda x, _: (x + by, None), x, length=10)[0]

    assert [epoch(floats(queue), f32(n)).get()[0] for n in range(1, 5)] == [10, 20, 30, 40]
    assert epoch.stats.replays == 3


def test_a_progress_bar(queue, capsys, monkeypatch):
    monkeypatch.setattr(api, "_QUIET_SECONDS", 0)
    cmdbuf.scan(lambda x, _: (x + x, None), floats(queue), length=30, progress=True)
    assert "30/30" in capsys.readouterr().err


def counting(queue, to, optimize=False):
    n, flag = zeros(queue, 1), cla.zeros(queue, 3, i32)
    queue.finish()
    cb, program = cmdbuf.CommandBuffer(queue), Kernels(queue.context, COUNT)
    cb.nd_range_kernel(program.count, (1,), None, n, flag.data, to)
    cb.finalize(optimize)
    return cb, n, flag, program


@pytest.mark.parametrize("optimize", [False, True])
def test_until(optimize, any_queue):
    cb, n, flag, _program = counting(any_queue, i32(40), optimize)
    assert cb.enqueue(repeat=3).executions == 3
    assert cb.enqueue(repeat=10, until=flag).executions == 10
    assert cb.enqueue(repeat=12, until=flag[1:]).executions == 12
    assert cb.enqueue(repeat=10_000, until=flag.data).executions == 15
    assert cb.enqueue(repeat=10_000, until=flag[0]).executions == 1
    assert download(any_queue, n)[0] == 41
    with refused(Code.INVALID_MEM_OBJECT, "until"):
        cb.enqueue(until=np.zeros(1))


def test_until_behind_a_gate_and_with_a_series(queue, gate, device):
    cb, n, flag, _program = counting(queue, cmdbuf.Series(np.array([9, 9, 0, 9, 0, 9], i32)))
    with refused(Code.INVALID_OPERATION, "user event"):
        cb.enqueue(repeat=2, wait_for=[gate], until=flag)
    assert [cb.enqueue(repeat=k, until=flag).executions for k in (6, 3)] == [3, 2]
    if device.platform.name == "Oclgrind":
        pytest.skip("the device runs work only when it is waited for")
    cb, n, flag, _program = counting(queue, i32(25))
    with refused(Code.INVALID_OPERATION, "user event"):
        cb.enqueue(wait_for=[gate], until=flag, events=True)
    done = cb.enqueue(repeat=1000, wait_for=[gate], until=flag)
    assert not done.done
    gate.set_status(cl.command_execution_status.COMPLETE)
    assert done.executions == download(queue, n)[0] == 25


@pytest.mark.parametrize(("own", "given"), [(True, None), (True, False), (False, None)])
def test_a_jitted_body_lends_its_options_and_explains_the_loop(queue, own, given):
    @cmdbuf.jit(optimize=own)
    def body(x, _):
        return (x + 1) * 3, None

    last, _ = cmdbuf.scan(body, cla.zeros(queue, 8, np.int32), length=9, optimize=given)
    assert last.get().tolist() == [sum(3**n for n in range(1, 10))] * 8
    assert "Launches 2 command(s)" in body.explain(verbose=True)
    assert ("merged to 1" in body.explain(verbose=True)) == (own and given is None)


def never(*_):
    pytest.fail("it was called")


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"body": 3}, "body is 3"),
        ({"body": lambda state: never()}, "body has to take the state and an item"),
        ({"body": cmdbuf.jit(lambda state, x, more: never())}, "body has to take"),
        ({"xs": None}, "needs xs or a length"),
        ({"xs": iter([1])}, "xs must be"),
        ({"xs": "ab"}, "xs must be"),
        ({"xs": np.array(1.0)}, "xs must be"),
        ({"xs": range(2**70)}, "more than"),
        ({"length": 4}, "xs has 3 items"),
        ({"xs": None, "length": -1}, "length"),
        ({"xs": None, "length": 2.5}, "length"),
        ({"optimize": np.ones(2)}, "optimize"),
        ({"strict": np.ones(2)}, "strict"),
        ({"progress": np.ones(2)}, "progress"),
    ],
)
def test_scan_refuses_bad_arguments_before_any_step(given, message):
    with refused(Code.INVALID_VALUE, message):
        cmdbuf.scan(**{"body": never, "state": 0, "xs": range(3)} | given)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"cond": True}, "cond is True"),
        ({"body": None}, "body is None"),
        ({"cond": lambda: never()}, "cond has to take the state"),
        ({"body": lambda state, x: never()}, "body has to take the state"),
        ({"max_steps": -1}, "max_steps"),
        ({"max_steps": 1e3}, "max_steps"),
        ({"progress": np.ones(2)}, "progress"),
        ({"cond": lambda _: np.ones(2) > 0}, r"shape \(2,\)"),
        ({"cond": lambda _: np.ones(0)}, r"shape \(0,\)"),
    ],
)
def test_while_loop_refuses_bad_arguments_before_any_step(given, message):
    with refused(Code.INVALID_VALUE, message):
        cmdbuf.while_loop(**{"cond": never, "body": never, "state": 0} | given)


@pytest.mark.parametrize("at", [0, 1, 30])
@pytest.mark.parametrize("result", [None, (1, 2, 3), "ab"])
def test_scan_refuses_a_result_that_is_no_pair_on_its_step(queue, result, at):
    def body(x, n):
        x += f32(1)
        return result if n == at else (x, None)

    with refused(Code.INVALID_VALUE, "has to return a pair"):
        cmdbuf.scan(body, x := floats(queue), range(50))
    assert x.get()[0] == at + 1


@pytest.mark.parametrize(
    ("first", "later"),
    [
        (0.5, "diverged"),
        (1, 1.5),
        (None, 1),
        (1, None),
        (f32(1), np.float64(1)),
        (np.zeros(2), np.zeros(3)),
        (np.zeros(2, i32), np.zeros(2, f32)),
        ((1, 2), (1,)),
        ({"a": 1}, {"b": 1}),
    ],
    ids=repr,
)
def test_scan_refuses_an_output_unlike_the_first_on_its_step(queue, first, later):
    def body(x, n):
        x += f32(1)
        return x, first if n < 30 else later

    with refused(Code.INVALID_VALUE, "step 30 of scan"):
        cmdbuf.scan(body, x := floats(queue), range(50))
    assert x.get()[0] == 31


@pytest.mark.parametrize("outputs", [[1, 2**70, -1], [1, 2**63, -1], ["a", "b\0"], [{1}, {2}]])
def test_scan_keeps_host_outputs_that_no_dtype_holds(outputs):
    _, stacked = cmdbuf.scan(lambda state, x: (state, x), None, outputs)
    assert stacked.dtype == object and stacked.tolist() == outputs


def test_while_loop_refuses_a_later_answer_of_several_elements(queue):
    def cond(state):
        n, x = state
        return (x if n == 20 else x[:1]) > f32(-1)

    with refused(Code.INVALID_VALUE, r"shape \(8,\)"):
        cmdbuf.while_loop(cond, lambda state: (state[0] + 1, state[1]), (0, floats(queue)), 50)


def test_a_traceback_ends_at_the_bodys_own_line(queue):
    def body(x, n):
        x += i32(1 // (70 - n))
        return x, None

    with pytest.raises(ZeroDivisionError) as caught:
        cmdbuf.scan(body, cla.zeros(queue, 1, i32), range(100))
    last = traceback.extract_tb(caught.tb)[-1]
    assert (last.name, last.lineno) == ("body", body.__code__.co_firstlineno + 1)
