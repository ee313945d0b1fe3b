"""Native calls within jitted functions. Run by test_tracking.py."""

import ctypes
import gc
import random
import re
import signal
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_float, c_int, c_void_p
from functools import reduce

import numpy as np
import pyopencl as cl
import pyopencl.array as cla
import pytest
from jit_support import both_ways, floats
from native_support import BYTES, LOADER, READ_WRITE, SOURCE, call, enqueue, sizes
from support import make_queue

import cmdbuf
from cmdbuf.frontends.jit.function import traces_of
from cmdbuf.frontends.jit.segment import Segment
from cmdbuf.frontends.native import convoy, sites
from cmdbuf.frontends.native.lessons import Lesson
from cmdbuf.frontends.native.parts import joined

f32 = np.float32
WAYS = "twice", "once", "idle", "scratch", "half", "steered", "waited", "by a worker", "refused"


@pytest.fixture(autouse=True)
def no_collector():
    """An earlier test's finalizer may call the driver, which would cut a recording short."""
    gc.disable()
    yield
    gc.enable()


class Library:
    """`apply` is a function of ctypes, so a trace sees nothing of its `way` and its `factor`."""

    def __init__(self, queue, way="twice"):
        self.way, self.factor, self.calls, self.queue = way, 0.5, 0, queue.int_ptr
        source = byref(ctypes.c_char_p(SOURCE))
        self.program = call("CreateProgramWithSource", queue.context, 1, source, 0, 0)
        self.build()
        self.context = queue.context.int_ptr
        self.apply = ctypes.CFUNCTYPE(c_int, c_void_p, c_void_p)(self._apply)

    def build(self, options=b""):
        call("BuildProgram", self.program, 0, 0, options, 0, 0)

    def meanwhile(self):
        pass

    def _launch(self, out, x, size=8, local=0, event=0):
        kernel = call("CreateKernel", self.program, b"axpb", 0)
        for index, value in enumerate([c_void_p(out), c_void_p(x), c_float(self.factor)]):
            call("SetKernelArg", kernel, index, ctypes.sizeof(value), byref(value))
        given = c_void_p(self.queue), c_void_p(kernel), 1, None, sizes(size), local or None
        code = LOADER.clEnqueueNDRangeKernel(*given, 0, None, event or None)
        call("ReleaseKernel", kernel)
        return code

    def _apply(self, out, x):
        self.calls += 1
        self.meanwhile()
        way, queue = self.way, self.queue
        if way == "scratch":
            scratch = call("CreateBuffer", self.context, READ_WRITE, BYTES, 0, 0)
            pattern = byref(c_float(self.factor))
            call("EnqueueFillBuffer", queue, scratch, pattern, 4, 0, BYTES, 0, 0, 0)
            call("EnqueueCopyBuffer", queue, x, scratch, 0, 16, 16, 0, 0, 0)
            self._launch(out, scratch)
            return call("ReleaseMemObject", scratch)
        if way == "idle":
            return 0
        self._launch(out, x, size=4 if way == "half" else 8)
        if way == "steered":
            enqueue("ReadBuffer", queue, out, 1, 0, 4, byref(first := c_float()))
            return self._launch(out, out) if int(first.value * 64) % 2 else 0
        if way == "waited":
            self._launch(out, out, event=byref(event := c_void_p()))
            return call("WaitForEvents", 1, byref(event))
        if way == "by a worker":
            with ThreadPoolExecutor() as worker:
                return worker.submit(self._launch, out, out).result()
        if way == "refused":
            return self._launch(out, out, local=sizes(1 << 20))
        return self._launch(out, out) if way == "twice" else 0


def together(step):
    """How many commands its latest convoy had, and how many they were merged to."""
    found = re.findall(r"they are (\d+) command\(s\)(?:, merged to (\d+))?", step.explain())
    return tuple(int(each or 0) for each in found[-1])


@pytest.mark.parametrize(("way", "commands"), [("twice", 3), ("scratch", 4)])
def test_native_commands_join_the_launches_around_them(queue, way, commands):
    def program(jit):
        library, x = Library(queue, way), floats(queue)
        apply = library.apply

        @jit
        def step(x):
            y = x + 1
            apply(y.data.int_ptr, x.data.int_ptr)
            y *= f32(0.25)
            apply(y.data.int_ptr, y.data.int_ptr)
            return y - x

        for number in range(30):
            library.factor = 0.5 + number / 8 * (number > 3)
            yield (x := step(x)), library.calls

    (step,) = both_ways(program, optimize=True)
    assert step.stats.replays == 29 and step.explain().count("Records its") == 2
    recorded, merged = together(step)
    assert recorded == commands and merged <= (1 if way == "twice" else 3)


def test_by_default_they_join_once_the_function_is_hot(queue, monkeypatch):
    monkeypatch.setattr(sites, "_CALLS_WORTH_A_MERGE", 5)
    apply, x = Library(queue).apply, floats(queue)
    step = cmdbuf.jit(lambda: apply(x.data.int_ptr, x.data.int_ptr))
    for number in range(8):
        step()
        assert ("Records its 2" in step.explain()) == (number >= 5)
    assert together(step) == (2, 1) and np.allclose(x.get(), 2, atol=1e-3)


def test_commands_that_do_not_merge_are_left_to_the_library(queue):
    def program(jit):
        apply, x = Library(queue, "once").apply, floats(queue)
        step = jit(lambda: apply(x.data.int_ptr, x.data.int_ptr))
        for _ in range(20):
            yield step(), x

    (step,) = both_ways(program, optimize=True)
    assert "none of them merged: 1 x axpb" in step.explain()
    assert not traces_of(step).habits.live_sites


def test_one_submission_does_it_all(queue, monkeypatch):
    apply, x, submitted = Library(queue).apply, floats(queue), []
    source = "kernel void up(global float *x) { x[get_global_id(0)] += 1; }"
    up = cl.Program(queue.context, source).build().up

    @cmdbuf.jit(optimize=True)
    def step():
        up(queue, x.shape, None, x.data)
        apply(x.data.int_ptr, x.data.int_ptr)
        x.__isub__(1)

    step()
    submit = Segment.submit
    monkeypatch.setattr(Segment, "submit", lambda *given: submitted.append(1) or submit(*given))
    step()
    assert len(submitted) == 1
    assert (x.get() == ((np.arange(8) + 3) / 4 + 3) / 4).all()


def test_a_launch_that_is_refused_gives_the_library_its_code(queue):
    def program(jit):
        library, x = Library(queue), floats(queue)
        step = jit(lambda apply, x: apply(x.__iadd__(1).data.int_ptr, x.data.int_ptr))
        for library.way in "twice", "twice", "twice", "refused", "twice":
            yield step(library.apply, x), x

    assert both_ways(program, optimize=True)[0].stats.replays == 4


def test_a_result_from_before_the_call_is_right_on_another_queue(queue):
    other, size = make_queue(queue.context), 1 << 18

    def program(jit):
        library, x, large = Library(queue), floats(queue), cla.zeros(queue, size, f32)
        apply, seen = library.apply, []

        def look():
            if queue.device.platform.name == "rusticl":
                queue.flush()
            seen.append(large.get(other)[-1])

        @jit
        def step(x, large):
            large += 1
            made = large * 2
            apply(x.data.int_ptr, x.data.int_ptr)
            return made

        for number in range(8):
            library.meanwhile = look if number in (3, 4) else tuple
            made = step(x, large)
            queue.flush()
            yield made.get(other)[-1], large.get(other)[-1], seen

    assert together(both_ways(program, optimize=True)[0])[0] == 2


@pytest.mark.parametrize("merges", [False, True])
def test_random_steps_of_a_library_that_changes_its_ways(queue, merges, request, monkeypatch):
    if not merges:  # which is quicker
        monkeypatch.setattr("cmdbuf.frontends.jit.segment.may_merge", lambda optimize: False)
    monkeypatch.setattr(convoy, "_REVIEWED_AFTER", -1)
    joined = 0
    for seed in range(300 if request.config.getoption("--long") else 3 if merges else 15):

        def program(jit, seed=seed):
            chance, library = random.Random(seed), Library(queue)
            apply, pool = library.apply, cl.tools.MemoryPool(cl.tools.ImmediateAllocator(queue))
            plan = [[chance.randrange(n) for n in (7, 3, 3)] for _ in range(chance.randint(3, 9))]

            @jit
            def step(fields, t):
                codes = []
                for kind, a, b in plan:
                    if kind < 3:
                        codes.append(apply(fields[a].data.int_ptr, fields[b].data.int_ptr))
                    elif kind == 3:
                        fields[a] = f32(0.25) * fields[a] + f32(t) * fields[b]
                    elif kind == 4:
                        fields[a] *= f32(0.75)
                    elif kind == 5 and t > 0.5:
                        fields[a], fields[b] = fields[b], fields[a]
                    elif kind == 6 and a == b:
                        codes.append(fields[a].get()[0])
                return codes

            def new():
                whole = cla.to_device(queue, np.arange(16, dtype=f32))
                part = cla.Array(queue, 8, f32, data=whole.data.get_sub_region(0, BYTES))
                part.whole = whole.data
                pooled = cla.to_device(queue, np.ones(8, f32), allocator=pool)
                return chance.choice([floats(queue), floats(queue), pooled, part])

            fields = [floats(queue) for _ in range(3)]
            for number in range(30):
                match chance.randrange(12):
                    case 0:
                        library.way = chance.choice(WAYS)
                    case 1:
                        library.factor = chance.random()
                    case 2:
                        fields[chance.randrange(3)] = chance.choice([new(), fields[0]])
                yield step(fields, number % 8 / 8), [each.get() for each in fields], library.calls

        joined += "they are" in both_ways(program, optimize=True)[0].explain()
    assert joined >= 2


def test_threads_share_a_queue(queue):
    if queue.device.platform.name == "Oclgrind":
        pytest.skip("the driver is not thread-safe")

    def solve(jit):
        apply, x = Library(queue).apply, floats(queue)
        step = jit(lambda x: apply(x.data.int_ptr, (y := x.copy()).data.int_ptr) or x - y)
        return lambda: reduce(lambda x, _: step(x), range(200), x).get()

    expected = solve(lambda function: function)()
    with ThreadPoolExecutor(3) as threads:
        for each in [threads.submit(solve(cmdbuf.jit(optimize=True))) for _ in range(3)]:
            assert (each.result() == expected).all()


def interrupt_departures(monkeypatch, count):
    """As Ctrl-C does when it is pressed again, and so is not put off. The convoy stays open."""
    left = list(range(count))

    def interrupted(*given):
        if not left:
            return joined(*given)
        raise KeyboardInterrupt(left.pop())

    monkeypatch.setattr(convoy, "joined", interrupted)


def test_ctrl_c_loses_no_command_that_was_held_back(queue, monkeypatch):
    apply, x = Library(queue, "once").apply, floats(queue)
    step = cmdbuf.jit(lambda: apply(x.__iadd__(2).data.int_ptr, x.data.int_ptr), optimize=True)
    step()
    interrupt_departures(monkeypatch, 1)
    with pytest.raises(KeyboardInterrupt):
        step()
    assert (x.get() == (np.arange(8) / 2 + 4) / 2 + 1).all()


def test_ctrl_c_fails_no_call_of_the_library(queue, monkeypatch):
    apply, x, first = Library(queue, "once").apply, floats(queue), c_float()
    step = cmdbuf.jit(lambda: apply(x.data.int_ptr, x.data.int_ptr), optimize=True)
    step()
    interrupt_departures(monkeypatch, 2)
    with pytest.raises(KeyboardInterrupt):
        step()
    with pytest.raises(KeyboardInterrupt):
        call("EnqueueReadBuffer", queue, x.data, 1, 0, 4, byref(first), 0, 0, 0)
    assert first.value == x.get()[0] == 1.5


def test_an_event_that_the_library_is_given_is_a_real_one(queue):
    class Handle:
        from_param = staticmethod(lambda event: c_void_p(event.int_ptr))

    apply, x, statuses = Library(queue).apply, floats(queue), []

    def apply_and_ask(event):
        apply(x.data.int_ptr, x.data.int_ptr)
        statuses.append(cl.Event.from_int_ptr(event).command_execution_status)

    kept = ctypes.CFUNCTYPE(None, c_void_p)(apply_and_ask)
    (native := ctypes.CFUNCTYPE(None)(ctypes.cast(kept, c_void_p).value)).argtypes = [Handle]
    step = cmdbuf.jit(lambda: native(x.__iadd__(1).events[-1]), optimize=True)
    for _ in range(4):
        step(), queue.finish()
    cl.enqueue_barrier(queue, [gate := cl.UserEvent(queue.context)])
    step()
    gate.set_status(cl.command_execution_status.COMPLETE)
    queue.finish()
    assert statuses[-1] > 0 and "Records its 2" in step.explain()


@pytest.mark.parametrize("way", ["once", "twice"])
@pytest.mark.parametrize("within_its_call", [False, True])
def test_a_library_builds_its_program_again(queue, way, within_its_call):
    def program(jit):
        library, x = Library(queue, way), floats(queue)
        step = jit(lambda apply: apply(x.data.int_ptr, x.data.int_ptr) or x.copy())

        def rebuild():
            cl.enqueue_marker(queue).wait()
            library.build(b"-DOFFSET=%d" % number)

        for number in range(12):
            library.meanwhile = rebuild if within_its_call and number in (5, 7) else tuple
            if not within_its_call and number in (5, 7):
                rebuild()
            yield step(library.apply)

    assert "Records its" in both_ways(program, optimize=True)[0].explain()


def test_a_library_that_keeps_building_its_program_is_left_alone(queue):
    def program(jit):
        library, x = Library(queue), floats(queue)
        apply = library.apply
        step = jit(lambda: apply(x.data.int_ptr, x.data.int_ptr))
        for number in range(20):
            yield step(), x
            cl.enqueue_marker(queue).wait()
            library.build(b"-DOFFSET=%d" % (number % 2))

    assert "programs keep changing" in both_ways(program, optimize=True)[0].explain()


def test_the_collector_runs_no_finalizer_within_a_call_of_the_library(queue, monkeypatch):
    library, x, was_collecting = Library(queue, "steered"), floats(queue), []
    for owner, name in (convoy._Convoy, "depart"), (Lesson, "hear"):
        inner = getattr(owner, name)

        def spy(*given, inner=inner, name=name):
            was_collecting.append((name, gc.isenabled()))
            return inner(*given)

        monkeypatch.setattr(owner, name, spy)
    step = cmdbuf.jit(lambda apply: apply(x.data.int_ptr, x.data.int_ptr), optimize=True)
    for _ in range(3):
        step(library.apply)
    assert set(was_collecting) == {("hear", False), ("depart", False)} and gc.isenabled()


@pytest.mark.parametrize("way", ["twice", "steered"])
def test_a_signals_handler_finds_all_that_the_library_has_enqueued(queue, way, monkeypatch):
    def program(jit):
        library, x, seen = Library(queue, way), floats(queue), []
        step = jit(lambda apply: apply(x.data.int_ptr, x.data.int_ptr))
        step(library.apply)
        signal.signal(signal.SIGUSR1, lambda *_: seen.append(x.get()))
        step(library.apply)
        if not seen:  # nothing departs without the decorator
            signalled()
        yield seen

    def signalled(*given):
        signal.raise_signal(signal.SIGUSR1)
        return given and joined(*given)

    signalled.__code__ = signalled.__code__.replace(co_filename=convoy.__file__)  # as if ours
    monkeypatch.setattr(convoy, "joined", signalled)
    assert "they are" in both_ways(program, optimize=True)[0].explain()
    signal.signal(signal.SIGUSR1, signal.SIG_DFL)
