"""Signals, forks, failed events and long waits leave the library usable, and truthful."""

import asyncio
import dis
import inspect
import threading
from pathlib import Path

import numpy as np
import pyopencl as cl
import pytest
from support import N, counter, holds, i32, make_queue, python, refused, run, script, zeros

import cmdbuf
from cmdbuf import CommandBuffer, Series, capture
from cmdbuf.buffer import executable_of
from cmdbuf.replay import _loop, player

pytestmark = [pytest.mark.slow, pytest.mark.platform]

# Python looks for signals as a function starts, and as a native call returns, but not between a
# native __enter__ and its block. From 3.14 a profiler is told of that return too.
INTERRUPTING = """
import itertools, sys
PLACES, interruptions = ["/cmdbuf/"], []
def interrupted(work, countdown):
    def profile(frame, event, native):
        nonlocal countdown
        is_ours = any(place in frame.f_code.co_filename for place in PLACES)
        has_returned = event == "c_return" and native.__name__ != "__enter__"
        if is_ours and (event == "call" or has_returned):
            countdown -= 1
            if countdown == 0:
                raise KeyboardInterrupt
    sys.setprofile(profile)
    try:
        work()
    except KeyboardInterrupt as interruption:
        interruptions[:] = [interruption]  # as a notebook keeps it, and all of its frames
    finally:
        sys.setprofile(None)
    return countdown <= 0
sys.unraisablehook = lambda _: None  # Python drops one that lands in a finalizer
"""


def at_every_instant(body):
    """Call `attempt(interrupt)`, which `body` defines, for each instant until none is left."""
    loop = """
for instant in itertools.count(1):
    hits = []
    attempt(lambda work: hits.append(interrupted(work, instant)))
    if not hits[0]:
        break
print(instant)
"""
    assert int(python("-c", INTERRUPTING + script(body) + loop)) > 4


@pytest.mark.parametrize("queues", ["queue", "[queue, make_queue(context)]"])
def test_ctrl_c_in_an_enqueue_loses_no_execution(queues):
    at_every_instant(f"""
        import threading
        add, data, queues = kernels.add, zeros(queue), {queues}
        cb, powers = cmdbuf.CommandBuffer(queues), cmdbuf.Series(np.arange(1, 9000, dtype=i32))
        cb.nd_range_kernel(add, (N,), None, data, powers, queue=queue)
        cb.finalize()
        def attempt(interrupt):
            interrupt(lambda: cb.enqueue().wait())
            other = threading.Thread(target=lambda: cb.enqueue().wait(), daemon=True)
            other.start()
            other.join(60)
            cb.finish()
            count = cmdbuf.buffer.executable_of(cb, "").player.executions
            assert not other.is_alive() and not cb.in_flight
            holds(queue, data, count * (count + 1) // 2)
    """)


@pytest.mark.parametrize(
    "change", ["cb.update(points, args={0: b})", "cb.rebind(a, b)", "cb.rebind([a, b], [b, a])"]
)
def test_ctrl_c_in_a_change_leaves_all_of_it_or_none(change):
    at_every_instant(f"""
        add = kernels.add
        def attempt(interrupt):
            a, b, cb = zeros(queue), zeros(queue), cmdbuf.CommandBuffer(queue, mutable=True)
            points = [cb.nd_range_kernel(add, (N,), None, a, i32(1)) for _ in range(2)]
            cb.nd_range_kernel(add, (N,), None, b, i32(0))
            cb.finalize()
            cb.rebind([a, b], [b, a])
            cb.rebind([a, b], [b, a])
            interrupt(lambda: {change})
            run(cb)
            target = cb.command(points[0]).args[0]
            holds(queue, target, 2)
            holds(queue, b if target is a else a, 0)
    """)


def test_ctrl_c_in_a_record_call_records_it_or_not():
    at_every_instant("""
        add = kernels.add
        def attempt(interrupt):
            data, cb = zeros(queue), cmdbuf.CommandBuffer(queue)
            interrupt(lambda: cb.nd_range_kernel(add, (N,), None, data, i32(1)))
            last = cb.nd_range_kernel(add, (N,), None, data, i32(10), label="last")
            assert cb.command(last).label == "last"
            assert len(cb.find()) == int(last)
            run(cb)
            holds(queue, data, 9 + int(last))
    """)


def test_ctrl_c_in_finalize_can_be_followed_by_another():
    at_every_instant("""
        add = kernels.add
        def attempt(interrupt):
            data, cb = zeros(queue), cmdbuf.CommandBuffer(queue)
            cb.nd_range_kernel(add, (N,), None, data, i32(1))
            interrupt(cb.finalize)
            run(cb)
            holds(queue, data, 1)
    """)


@pytest.mark.parametrize("kind", ["block", "step"])
def test_ctrl_c_in_a_capture_leaves_pyopencl_as_it_was(kind):
    at_every_instant(f"""
        import gc
        from cmdbuf.opencl import _divert
        from cmdbuf.opencl import diversion
        from cmdbuf.capture import tracking
        data, add, lasting = zeros(queue), kernels.add, set(_divert.handlers)
        def step():
            add(queue, (N,), None, data, i32(1))
        def work():
            if {kind == "step"}:
                return cmdbuf.capture_step(step, queue)
            with cmdbuf.capture(queue):
                step()
        work()
        gc.freeze()  # a capture looks through the heap, which would take most of the time
        cmdbuf.opencl.living._frozen = tuple
        PLACES = ("/scope.py", "/diversion.py", "/tracking.py", "/hooks.py", "/contextlib.py")
        def attempt(interrupt):
            interrupt(work)
            diverted = _divert.handlers.keys() - lasting
            entries = [diversion.entry_point(each).value for each in diverted]
            assert _divert.trampoline not in entries
            assert not tracking.is_capturing() and not vars(add).get(tracking.TRACKED)
    """)


def test_ctrl_c_stops_a_long_merged_run():
    body = """
        import os, signal, threading
        data, add, cb = zeros(queue), kernels.add, cmdbuf.CommandBuffer(queue)
        for _ in range(2):
            cb.nd_range_kernel(add, (N,), None, data, i32(1))
        cb.finalize(optimize=True)
        threading.Timer(1, os.kill, (os.getpid(), signal.SIGINT)).start()
        try:
            cb.enqueue(repeat=10**15)
        except KeyboardInterrupt:
            cb.finish()
            print(download(queue, data)[0] % 2, cb.optimization_report().launches)
    """
    assert python("-c", script(body)) == "0 1\n"


def test_a_signal_handler_is_refused_its_own_buffer_and_may_use_another():
    body = """
        import signal
        (cb, data), (other, others) = (counter(queue, kernels, mutable=True) for _ in "ab")
        def handler(*_):
            for call in cb.enqueue, lambda: cb.update(cb.find(), args={1: i32(9)}):
                with refused(-59, "signal handler"):
                    call()
            other.enqueue()
            raise KeyboardInterrupt
        signal.signal(signal.SIGALRM, handler)
        signal.setitimer(signal.ITIMER_REAL, 0.3)
        with pytest.raises(KeyboardInterrupt):
            cb.enqueue(repeat=10**15)
        holds(queue, others, 1)
        holds(queue, data, cmdbuf.buffer.executable_of(cb, "").player.executions)
        print("done")
    """
    assert python("-c", script(body)) == "done\n"


def test_a_forked_child_exits_while_its_parent_has_work_in_flight():
    body = """
        import os, signal, warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        cb, data = counter(queue, kernels, 10)
        submission = cb.enqueue(repeat=300)
        submission.add_done_callback(lambda _: print("called"))
        if not (child := os.fork()):
            signal.alarm(60)
            import atexit
            atexit._run_exitfuncs()
            os._exit(len(cb.in_flight))  # some drivers cannot themselves be torn down in a child
        submission.wait()
        assert os.waitpid(child, 0)[1] == 0
        holds(queue, data, 3000)
    """
    assert python("-c", script(body)) == "called\n"


@pytest.mark.parametrize("exception", [asyncio.CancelledError, SystemExit, KeyboardInterrupt])
def test_callbacks_outlive_one_that_raises(queue, kernels, exception, caplog):
    def fail(_):
        raise exception

    called, submission = threading.Event(), counter(queue, kernels)[0].enqueue()
    submission.wait()
    submission.add_done_callback(fail)
    submission.add_done_callback(lambda _: called.set())
    assert called.wait(60)
    assert "callback raised" in caplog.text


@pytest.mark.parametrize("between", ["marker", "kernel", "submission"])
def test_a_failure_that_comes_through_another_event_runs_nothing(queue, kernels, between):
    if queue.device.platform.name == "Oclgrind" and between != "submission":
        pytest.skip(
            "the driver learns of another queue's failure only after it has run the command"
        )
    other, gate = make_queue(queue.context), cl.UserEvent(queue.context)
    (cb, data), scratch = counter(queue, kernels, 5), zeros(other)
    before = first = cl.enqueue_marker(other, [gate])
    if between == "kernel":
        before = kernels.add(other, (N,), None, scratch, i32(1), wait_for=[gate])
    elif between == "submission":
        before = counter(other, kernels)[0].enqueue(wait_for=[first])
    submission = cb.enqueue(wait_for=[before])
    gate.set_status(-5)
    with refused(-14):
        submission.wait()
    with refused(-14):
        cb.enqueue(wait_for=[before])
    holds(queue, data, 0)


def test_a_failure_passes_through_a_submission_on_another_queue(queue, kernels):
    for _ in range(20):  # Intel's driver frees a command twice if two of its waits fail
        gate, (cb, data) = cl.UserEvent(queue.context), counter(queue, kernels, 5)
        before = counter(make_queue(queue.context), kernels)[0].enqueue(wait_for=[gate])
        submission = cb.enqueue(wait_for=[before])
        gate.set_status(-5)
        for each in before, submission:
            with refused(-14):
                each.wait()
        holds(queue, data, 0)


@pytest.fixture
def backlog(device):
    if device.platform.name == "Oclgrind":
        pytest.skip("the driver runs nothing in the background")
    return player.BACKLOG


@pytest.mark.parametrize("optimize", [False, True], ids=["plain", "merged"])
@pytest.mark.parametrize("is_listed", [True, False], ids=["in wait_for", "earlier on the queue"])
def test_a_long_run_behind_a_gate_is_not_queued_whole(
    queue, kernels, gate, backlog, monkeypatch, optimize, is_listed
):
    count, queued, run_loop = backlog + 10_000, [], _loop.run
    data, later, cb = zeros(queue), zeros(queue), CommandBuffer(queue, mutable=True)
    values = np.arange(count + 1, dtype=np.uint32) % 3
    cb.nd_range_kernel(kernels.add, (N,), None, data, Series(values))
    cb.finalize(optimize)

    def counting(*arguments):
        result = run_loop(*arguments)
        queued.append(executable_of(cb, "test").player.executions)
        return result

    monkeypatch.setattr(_loop, "run", counting)
    held = None if is_listed else cl.enqueue_marker(queue, [gate])
    submission = cb.enqueue(wait_for=[gate] if is_listed else None, repeat=count)
    assert queued[-2] < count and cb.in_flight == [submission]
    cb.rebind(data, later)
    cb.enqueue()
    result = np.empty(N, i32)
    read = cl.enqueue_copy(queue, result, data, is_blocking=False)
    gate.set_status(0)
    cl.wait_for_events([read, *filter(None, [held])])
    assert (result == values[:-1].sum()).all()
    holds(queue, later, values[-1])


def test_a_long_run_behind_a_gate_that_fails_runs_nothing(queue, kernels, gate, backlog):
    cb, data = counter(queue, kernels)
    submission = cb.enqueue(wait_for=[gate], repeat=10**12)
    gate.set_status(-5)
    with refused(-14):
        submission.wait()
    run(cb)
    holds(queue, data, 1)


def test_a_long_body_behind_a_gate_waits_too(queue, kernels, gate, backlog, monkeypatch):
    inner, data = counter(queue, kernels)
    with capture(queue) as cb:
        inner.enqueue(repeat=backlog)
    lengths, run_loop = [], _loop.run
    monkeypatch.setattr(_loop, "run", lambda *a: lengths.append(len(a[0])) or run_loop(*a))
    submission = cb.enqueue(wait_for=[gate])
    assert lengths == [0, 0]
    gate.set_status(0)
    submission.wait()
    holds(queue, data, 2 * backlog)


def test_exit_waits_for_a_long_run_only_if_its_gate_is_open(backlog):
    body = f"""
        cb, data = counter(queue, kernels)
        gates = [cl.UserEvent(context) for _ in "ab"]
        opened = cb.enqueue(wait_for=gates[:1], repeat={backlog + 9000})
        opened.add_done_callback(lambda _: print(1))
        cb.enqueue(wait_for=gates[1:], repeat=10**12).add_done_callback(lambda _: print(2))
        gates[0].set_status(0)
    """
    assert python("-c", script(body)) == "1\n"


def unprotected_jumps(code):
    """Yield the functions with a loop whose jump is outside the `with` or `try` around it."""
    handlers = dis.Bytecode(code).exception_entries
    by_offset = {each.offset: each for each in dis.get_instructions(code)}

    def is_protected(offset):
        caught = [by_offset[each.target] for each in handlers if each.start <= offset < each.end]
        return any(each.opname == "PUSH_EXC_INFO" for each in caught)

    for jump in by_offset.values():
        if jump.opname == "JUMP_BACKWARD" and is_protected(jump.argval):
            yield from [] if is_protected(jump.offset) else [code.co_name]
    for inner in filter(inspect.iscode, code.co_consts):
        yield from unprotected_jumps(inner)


def test_no_loop_lets_a_signal_skip_a_clean_up():
    def sample(lock, items):
        with lock:
            for item in items:
                if item:
                    print(item)

    if not any(unprotected_jumps(sample.__code__)):
        pytest.skip("this Python keeps every loop's jump within its handler")
    # jit puts signals off; reap has nothing to clean up; the jump in __await__ is no loop's.
    files = [
        each for each in Path(cmdbuf.__file__).parent.rglob("*.py") if "jit" not in each.parts[-4:]
    ]
    found = {e for f in files for e in unprotected_jumps(compile(f.read_text(), f, "exec"))}
    assert found <= {"reap", "__await__"}


@pytest.mark.parametrize(
    "start",
    [
        "threading.Thread(target=lambda: (threading.main_thread().join(), work())).start()",
        "atexit.register(work)",
    ],
    ids=["in a thread", "in an exit handler"],
)
def test_a_function_first_merges_after_the_main_thread_has_ended(start):
    body = f"""
        import atexit, threading, pyopencl.array
        x = pyopencl.array.zeros(queue, 4, np.float32)
        step = cmdbuf.jit(lambda x: (x + 1) * 2, optimize=True)
        step(x)
        def work():
            print(step(step(x)).get()[0], step.stats.replays)
        {start}
    """
    assert python("-c", script(body)) == "6.0 2\n"
