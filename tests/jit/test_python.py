"""A jitted function does what the function does: its host work. PYTEST_DONT_REWRITE

pytest would otherwise rewrite the assertions, and a step that has one would not match its source.
"""

import _thread
import contextlib
import dataclasses
import functools
import gc
import linecache
import math
import runpy
import signal
import sys
import threading
import traceback
import types
import warnings
import weakref
from collections import deque, namedtuple

import numpy as np
import pyopencl.array as cla
import pytest
from jit_support import attempt, both_ways, floats
from support import refused

import cmdbuf
from cmdbuf.errors import Code
from cmdbuf.jit.function import cache_of
from cmdbuf.jit.interpret import source as sources
from cmdbuf.jit.trace import recorder

f32 = np.float32
Pair = namedtuple("Pair", "x n")
RATE = 1.0


class Base:
    made = 0

    def __init__(self, x, n=1):
        self.x, self.__n = x, n

    def __add__(self, other):
        return type(self)(self.x + other.x, self.n + other.n)

    def __rmul__(self, factor):
        return Base(self.x * f32(factor))

    def __getitem__(self, key):
        return self.x[key]

    @property
    def n(self):
        return self.__n

    @n.setter
    def n(self, value):
        self.__n = value % 5

    def scaled(self, by=2, *, shift=0):
        return self.x * f32(by) + f32(shift + self.n)

    @classmethod
    def of(cls, x):
        cls.made += 1
        return cls(x)

    @staticmethod
    def twice(x):
        return x + x


class Derived(Base):
    def __init__(self, x, n=2):
        super().__init__(x, n)

    def scaled(self, *args, **keywords):
        return super().scaled(*args, **keywords) + self.x


@dataclasses.dataclass
class Record:
    x: object
    n: int


def closures(x, n):
    total = 0

    def add(k, by=x):
        nonlocal total
        total += k
        return by + f32(total)

    return add(n), add(2), (lambda: total)(), sorted([3, n, 1], key=lambda k: -k * total)


def containers(x, n):
    first, *rest, last = [x + f32(k) for k in range(1, 5)]
    table = {"a": first, **dict(b=n), **{k: v for k, v in zip("cd", rest, strict=True)}}  # noqa: C408, C416
    table["e"] = rest[::-1] + [last] * 2
    del table["a"]
    table["self"] = table
    return table, {n, 1}, f"{n:03d}|{n / 3:.2f}|{'q'!r}", len(rest), "b" in table


def loops(x, n):
    for k, (a, b) in enumerate(zip(reversed(range(4)), (x, x + x, x), strict=False), 1):
        if a == 2:
            continue
        x = x + b * f32(k)
    else:
        k = -1
    while (k := k + 1) < 5:
        if k == 3 and n > 5:
            break
    return x, k, sum(x * f32(j) for j in range(1, 4)), any(j > n for j in (1, 2)), 0 < n <= 4


def classes(x, n):
    a, b = Base(x, n), Derived.of(x + x)
    a.n += 3
    c = 2 * (b + a)
    named = Pair(a.twice(x), n=n)
    return (
        c,
        c[2:4],
        b.scaled(n, shift=1),
        named,
        named.x + named[0],
        Record(x, n),
        isinstance(b, Base),
    )


def numbers(x, n):
    table = np.arange(20.0) * n
    t = math.exp(-n / 7) + np.sqrt(table[n]) + max(n, 3) + divmod(n, 3)[1] + (-2) ** (n - 4)
    return x * f32(t), t, round(t, 2), table[2:4].sum(), n if n % 2 else None, not n


def exceptions(x, n):
    notes = []
    with contextlib.suppress(KeyError), np.errstate(all="ignore"):
        try:
            x += f32(1)
            notes.append(1 / (n - 5))
            assert n != 6, f"not {n}"
        except ZeroDivisionError as error:
            notes.append(str(error))
        else:
            notes.append({k: k for k in range(9)}[n + 1 if n < 12 else 0])
        finally:
            x += x
    return notes


def imports(x, n):
    import os.path
    from math import floor as down

    return functools.partial(Base(x).scaled, shift=down(n / 2))(3), os.path.join("a", str(n))


@pytest.mark.parametrize(
    "function", [closures, containers, loops, classes, numbers, exceptions, imports]
)
def test_python_itself(function, queue):
    def program(jit):
        step, Base.made = jit(function), 0
        Derived.made = 0
        for n in [*range(1, 9), *range(12, 19)]:
            x = floats(queue)
            yield attempt(step, x, n), x, Derived.made

    assert both_ways(program)[0].stats.replays >= 6


def test_whatever_was_constant_is_guarded(queue, monkeypatch):
    def program(jit):
        table, weights, options = [1.0, 2.0], np.ones(3, f32), {"gain": 2}
        holder, offset = types.SimpleNamespace(inner=Base(floats(queue))), 1

        def helper(x, by=1):
            return x + f32(by)

        @jit
        def step(x, n):
            if n % 7 == 6:
                x = x + x
            pulse = 0.0 if n < 20 else math.sin(n)
            gain = f32(RATE * sum(table) * options.get("gain", 5) + offset + pulse + len(options))
            return helper(x) * gain + weights[1] + holder.inner.scaled()

        def rebind():
            nonlocal offset, helper
            offset, helper = 3, lambda x: x + x

        with monkeypatch.context() as patch:
            changes = [
                lambda: patch.setitem(globals(), "RATE", -0.5),
                lambda: table.__setitem__(0, 4.0),
                lambda: table.append(1),
                lambda: weights.fill(3),
                options.clear,
                lambda: setattr(helper, "__defaults__", (2,)),
                rebind,
                lambda: setattr(holder.inner, "n", 4),
                lambda: patch.setattr(Base, "n", property(lambda self: 9)),
                lambda: patch.setattr(Base, "scaled", lambda self: self.x),
                lambda: setattr(holder.inner, "scaled", lambda: f32(7)),
                lambda: patch.setitem(globals(), "sum", max),
                lambda: patch.setattr(math, "sin", math.cos),
            ]
            for n in range(5 * len(changes) + 5):
                if n % 5 == 4 and n // 5 < len(changes):
                    changes[n // 5]()
                yield step(floats(queue), n)

    assert both_ways(program)[0].stats.replays >= 40


def test_stores_are_seen_through_every_alias(queue, monkeypatch):
    def program(jit):
        monkeypatch.setitem(globals(), "RATE", 1.0)
        count = 0

        @jit
        def step(a, b, items, more, space):
            global RATE
            nonlocal count
            a.x, a.y = a.y, a.x + b.x
            a.t += 0.5
            items[0], RATE, count = b.t, RATE / 2, count + 1
            more.append(more[0] + more[-1])
            space["t"] += 1
            return b.x, b.t, len(items), items[-1], a.t, globals()["RATE"]

        a, b = (types.SimpleNamespace(x=floats(queue), y=floats(queue), t=0) for _ in range(2))
        for n in range(24):
            items, more = [1, 2], [3, 4]
            given = a, (a, b)[n % 2], items, (items, more)[n % 3 > 0], vars((b, a)[n % 6 < 3])
            yield step(*given), given, count

    assert both_ways(program)[0].stats.replays >= 10


def test_calls_are_made_once_and_in_order(queue, capsys):
    def program(jit):
        source, recent, rng = iter(range(30)), deque(maxlen=2), np.random.default_rng(0)

        @jit
        def step(x):
            x += f32(rng.random())
            print("before", x)
            recent.append(n := next(source))
            if n % 4 == 3:
                x += x
                print("again")
            return 10 // (n % 13 - 12)

        x = floats(queue)
        for _ in range(32):
            yield attempt(step, x), x, list(recent), capsys.readouterr().out

    assert both_ways(program)[0].stats.replays >= 24


def test_methods_lambdas_and_nesting(queue):
    def program(jit):
        grow, shrink = jit(lambda x: x + x), jit(lambda x, by=2: x / f32(by))

        class Model:
            __slots__ = ("x",)

            @jit
            def step(self, *, by):
                self.x = shrink(grow(self.x), by)

        for n in range(8):
            (model := Model()).x = floats(queue)
            model.step(by=n + 2)
            yield model.x, grow(model.x), attempt(model.step), model.step.__name__

    grow, _, step = both_ways(program)
    assert (step.stats.replays, grow.stats.replays) == (6, 7)


def test_errors_and_warnings_name_the_functions_own_line():
    @cmdbuf.jit(strict=True)
    def step(n):
        warnings.warn("careful", UserWarning, stacklevel=1)
        return 1 / n

    first = step.__wrapped__.__code__.co_firstlineno
    with pytest.warns(UserWarning, match="careful") as caught:
        error = [attempt(step, n) for n in (1, 2, 3, 0)][-1]
    assert {(each.filename, each.lineno) for each in caught} == {(__file__, first + 2)}
    assert traceback.extract_tb(error.__traceback__)[-1][:3] == (__file__, first + 3, "step")
    assert step.stats.replays == 1


def test_numpys_warnings_name_the_functions_own_line():
    step = cmdbuf.jit(lambda t: f32(t) * f32(1e30), strict=True)
    with pytest.warns(RuntimeWarning, match="overflow") as caught:
        for t in 1e20, 1.0, 1e21:
            step(t)
    place = __file__, step.__wrapped__.__code__.co_firstlineno
    assert [(each.filename, each.lineno) for each in caught] == [place] * 2
    assert step.stats.replays == 2


def suppresses(thing):
    with contextlib.suppress(KeyError):
        return {}[thing]


def cleans_up(thing):
    try:
        print(end=thing)
    finally:
        thing.n = 1


@pytest.mark.parametrize("function", [suppresses, cleans_up, lambda thing: next(iter(()))])
def test_an_exception_keeps_no_argument_alive(function):
    step = cmdbuf.jit(function)
    gc.disable()
    try:
        for _ in range(3):
            gone = weakref.ref(thing := Base(None))
            with contextlib.suppress(TypeError, StopIteration):
                step(thing)
            del thing
            assert gone() is None
    finally:
        gc.enable()


def test_a_notebook_cell(queue):
    cell = "import numpy as np\ndef step(x, t):\n    return x * np.float32(t)\n"
    linecache.cache["<cell 1>"] = len(cell), None, cell.splitlines(True), "<cell 1>"
    space = {"np": np}
    exec(compile("\n" + cell.partition("\n")[2], "<cell 1>", "exec"), space)
    step = cmdbuf.jit(space["step"], strict=True)
    assert [step(floats(queue), t).get()[1] for t in (1.0, 2.0, 3.0)] == [1, 2, 3]
    assert step.stats.replays == 2


def test_a_file_that_was_edited_is_not_trusted(tmp_path):
    (path := tmp_path / "edited.py").write_text("def step(n):\n    return n + 1\n")
    step = cmdbuf.jit(runpy.run_path(str(path))["step"])
    path.write_text("def step(n):\n    return n + 2\n")
    assert [step(1), step(1)] == [2, 2] and step.stats.replays == 1


def test_only_the_functions_own_lines_of_pyopencl_are_parsed(monkeypatch):
    monkeypatch.setattr(sources, "_definitions", {})
    monkeypatch.setattr(sources, "_parsed", None)
    code = cla.Array.__add__.__code__
    assert sources.definition_of(code, vars(cla)).body[0].lineno > code.co_firstlineno


def with_a_class(log, n):
    class Local:
        pass

    log.append(n)


def too_long(log, n):
    log.append(max([n + 1 - 1 for _ in range(20) for _ in range(100)]))


def never_the_same(log, n):
    log.append(len([0] * n))


@pytest.mark.parametrize(
    ("function", "reason", "line"),
    [
        (with_a_class, "defines a class", 1),
        (too_long, "operations", 1),
        (never_the_same, "32 traces", 1),
    ],
)
def test_a_fall_back_warns_once_and_runs_each_call_once(function, reason, line, monkeypatch):
    monkeypatch.setattr(recorder, "MAX_OPERATIONS", 1000)
    step, log = cmdbuf.jit(function), []
    with pytest.warns(RuntimeWarning, match=reason) as caught:
        for n in range(40):
            step(log, n)
    place = f"{__file__}:{function.__code__.co_firstlineno + line}"
    assert [place in str(each.message) for each in caught] == [True]
    assert log == list(range(40))
    assert place in step.explain()

    strict, log = cmdbuf.jit(function, strict=True), []
    errors = [each for n in range(40) if (each := attempt(strict, log, n))]
    assert all(isinstance(each, cmdbuf.Error) and reason in str(each) for each in errors)
    assert ["has run to its end" in str(each) for each in errors[:2]] == [True, False]
    assert log == list(range(41 - len(errors)))


def test_explain_gives_the_cause_of_each_trace(queue):
    step = cmdbuf.jit(lambda x, n: print(end="") or x * f32(n))
    for n in 1, 2, 3:
        step(floats(queue), n)
    text = step.explain(verbose=True)
    for part in "3 calls, 1 replay, 2 traces", "held: `n` is 1", "`x.shape` is (8,)", "1 x axpb":
        assert part in text
    assert f"Calls Python for print(), at {__file__}" in text


def test_only_a_function_is_taken():
    with refused(Code.INVALID_VALUE, "not 3"):
        cmdbuf.jit(3)


def built_lists(x, n):
    grid, seen, a, b = [[0, 0], [0, 0]], [], [n], [2]
    grid[n % 2][0] = n
    max(a, b).append(7)
    seen.extend(k % 2 for k in range(4) if k % 2 not in seen)
    out = x.copy()
    return grid, seen, a, b, sum(out.fill(f32(k)) + f32(1) if k else out for k in range(3))


def stops(x, n):
    source = iter(range(n))
    return [k for k in (1, 2) if n and next(source) < 9], x


def counts(x, n):
    global RATE
    RATE += 1
    read = lambda: RATE  # noqa: E731
    return read(), "many" if (x * f32(n)).get()[1] > 4 else "few"


def grows(x, n, history=[]):  # noqa: B006
    history[:] = history if n > 1 else []
    history.append(n / 2)
    return np.mean(history[-3:]), sum(history) / len(history), 2 in history


def descends(x, n):
    return x if n == 0 else descends(x + x, n - 1)


@pytest.mark.parametrize("function", [built_lists, stops, counts, grows, descends])
def test_corners_of_python(function, queue, monkeypatch):
    def program(jit):
        step = jit(function)
        monkeypatch.setitem(globals(), "RATE", 1.0)
        for n in [*range(1, 10), *range(2, 10)]:
            yield attempt(step, floats(queue), n)

    assert both_ways(program)[0].stats.replays >= 7


def test_a_dropped_result_is_dropped_at_once(tmp_path):
    def step(n):
        open(tmp_path / "n", "w").write("x" * n)  # noqa: SIM115
        return (tmp_path / "n").stat().st_size

    with warnings.catch_warnings(action="ignore", category=ResourceWarning):
        assert both_ways(lambda jit: map(jit(step), range(1, 9)))[0].stats.replays >= 6


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGUSR1])
@pytest.mark.parametrize("is_new", [False, True], ids=["replay", "trace"])
def test_a_signal_that_raises_runs_the_functions_cleanup(is_new, number, queue):
    lock, x = threading.Lock(), floats(queue)

    @cmdbuf.jit(strict=True)
    def step(x, n):
        with lock:
            x += f32(1)
            if n == 9:
                x += f32(1)

    def interrupt(frame, event, argument):
        if event == "call" and frame.f_code.co_name == ("launch" if is_new else "note"):
            sys.setprofile(None)
            _thread.interrupt_main(number)

    for n in range(4):
        step(x, n)
    before = signal.signal(number, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        sys.setprofile(interrupt)
        step(x, 9 if is_new else 5)
    signal.signal(number, before)
    assert not lock.locked()
    assert x.get()[0] in (4, 5, 6)


@pytest.mark.parametrize("has_cleanup", [False, True])
def test_a_signal_that_raises_is_met_wherever_it_lands(has_cleanup):
    lock, world = threading.Lock(), types.SimpleNamespace(t=0.5, has_rung=False)

    def plain():
        world.t = math.cos(math.cos(world.t))

    def locked():
        with lock:
            plain()

    def ring(number, frame):
        world.has_rung = True
        raise TimeoutError

    def step_until_rung():  # Python 3.13 can leave a `with` from a loop within it, unseen
        while not world.has_rung:
            step()

    step = cmdbuf.jit(locked if has_cleanup else plain, strict=True)
    for _ in range(3):
        step()
    before = signal.signal(signal.SIGALRM, ring)
    try:
        for delay in np.linspace(2e-5, 2e-4, 400):
            world.has_rung = False
            with pytest.raises(TimeoutError):
                signal.setitimer(signal.ITIMER_REAL, delay)
                step_until_rung()
            assert not lock.locked()
            assert signal.getsignal(signal.SIGALRM) is ring
    finally:
        signal.signal(signal.SIGALRM, before)
    assert step.stats.traces <= 2 < step.stats.replays


def test_an_outlined_loop_runs_its_cleanup_once_and_can_be_stopped():
    lock, log = threading.Lock(), []

    @cmdbuf.jit(strict=True)
    def spin(limit):
        n = 0
        with lock:
            try:
                while 1 / (limit - n):
                    print(end="")
                    n += 1
            finally:
                log.append(n)

    for limit in 20.0, 50.0:
        with pytest.raises(ZeroDivisionError):
            spin(limit)
    threading.Timer(0.1, signal.raise_signal, [signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        spin(-1.0)
    assert log[:2] == [20, 50] and len(log) == 3 and log[2] > 0
    assert not lock.locked()
    assert "The loop at line" in spin.explain(verbose=True)


def halved(x):
    while cla.max(x).get() > 1:
        x = x * np.float32(0.5)
    return x * np.float32(100)


def test_a_function_with_no_source_may_call_loops_that_are_outlined(queue):
    def program(jit):
        step = jit(eval("lambda x: halved(halved(halved(halved(halved(x)))))"))
        for _ in range(4):
            yield step(floats(queue) * 100)

    assert both_ways(program)[0].stats.replays >= 1


def with_a_list(x):
    history = []
    while (largest := cla.max(x).get()) > 1:
        history.append(largest)
        x = x * np.float32(0.97)
    return x, history


def with_a_log(x):
    log, count = {"largest": [], "by count": {}}, 0

    def is_done():
        return bool(log["largest"]) and log["largest"][-1] < 1

    while not is_done():
        x, count = x * np.float32(0.97), count + 1
        log["largest"].append(largest := cla.max(x).get())
        log["by count"][count] = largest
    return x, log


@pytest.mark.parametrize("function", [with_a_list, with_a_log])
def test_a_loop_that_keeps_a_history_is_closed(queue, function):
    def program(jit):
        solve = jit(function)
        for scale in range(100, 1000, 100):
            yield solve(floats(queue) * scale)

    (solve,) = both_ways(program)
    assert solve.stats.replays >= 5 and max(len(e.fragments) for e in cache_of(solve).kept) < 40


def test_many_stores_take_no_guard_for_each_pair(queue):
    def program(jit):
        @jit
        def step(particles):
            for each in particles:
                each.x += each.v

        particles = [types.SimpleNamespace(x=0.5, v=n / 4) for n in range(500)]
        for _ in range(5):
            step([*particles, particles[3]])
            yield particles

    (step,) = both_ways(program)
    assert step.stats.replays >= 2
    assert sum(len(each.guards) for each in cache_of(step).kept[-1].fragments) < 50 * 500


def test_a_function_that_keeps_too_much_across_calls_soon_falls_back(monkeypatch):
    monkeypatch.setattr(recorder, "MAX_OPERATIONS", 20_000)

    def program(jit):
        rng = np.random.default_rng(0)
        steps.append(jit(lambda: sum([rng.normal() for _ in range(50) for _ in range(100)])))
        yield steps[-1]()

    steps = []
    with pytest.raises(cmdbuf.CaptureError, match="20,000 operations"):
        both_ways(program)
    step = steps[-1]
    assert len(cache_of(step).kept[0].fragments) < 320
