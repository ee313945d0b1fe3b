"""Events, gates and signals find a jitted step's commands as they would find the plain one's."""

import signal
from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import pyopencl as cl
import pyopencl.array as cla
import pytest
from jit_support import floats
from support import N, download, eventually, holds, i32, make_queue, zeros

import cmdbuf
from cmdbuf.jit.runtime import ordering, signals
from cmdbuf.jit.runtime.segment import Segment

f32 = np.float32


@pytest.fixture
def two_queues(queue):
    if queue.device.platform.name == "Oclgrind":
        pytest.skip("the device runs nothing while a user event is unset")
    return queue, make_queue(queue.context)


@pytest.mark.parametrize("first_gated_call", [0, 3])
@pytest.mark.parametrize("obstacle", ["a user event", "another queue's event"])
def test_a_wait_holds_up_only_the_launches_from_there_on(two_queues, obstacle, first_gated_call):
    queue, other = two_queues
    early, late, reader = floats(queue, [0]), floats(queue, [0]), make_queue(queue.context)

    @cmdbuf.jit(strict=True)
    def step(early, late):
        early += f32(1)
        late += early

    for _ in range(first_gated_call):
        step(early, late)
    for call in range(first_gated_call + 1, first_gated_call + 5):
        gate = cl.UserEvent(queue.context)
        late.add_event(gate if "user" in obstacle else cl.enqueue_marker(other, [gate]))
        try:
            step(early, late)
            queue.flush(), other.flush()
            eventually(lambda: early.events[-1].command_execution_status == 0, seconds=10)
            assert download(reader, early.data, f32) == call
            assert late.events[-1].command_execution_status > 0
        finally:
            gate.set_status(0)
        assert late.get() == call * (call + 1) // 2
    assert step.stats.replays >= first_gated_call + 1


def test_an_input_that_another_queue_has_finished_is_waited_for(two_queues, monkeypatch):
    """To ask for an event's status does not make what its command wrote visible."""
    queue, other = two_queues
    if queue.device.platform.name == "rusticl":
        pytest.skip("the driver's clFinish would return early")
    step, x = cmdbuf.jit(lambda x: x * f32(2), strict=True), floats(queue)
    step(x), step(x)
    queue.finish()
    x.with_queue(other).__iadd__(f32(1))
    written, asked = x.events[-1], []
    other.flush()
    eventually(lambda: written.command_execution_status == 0)
    status_of = ordering.status_of
    monkeypatch.setattr(ordering, "status_of", lambda *a: asked.append(a[0]) or status_of(*a))
    np.testing.assert_array_equal(step(x).get(), 2 * np.arange(1, 9))
    assert written in asked and step.stats.replays == 2


@pytest.mark.parametrize("optimize", [False, True])
@pytest.mark.parametrize("how", ["returned", "stored", "given to a callee"])
def test_an_event_that_is_kept_is_its_commands_own(queue, kernels, how, optimize):
    add, data, copy, kept = kernels.add, zeros(queue), zeros(queue), []

    def keep(events):
        yield kept.extend(events)  # a generator, so that it is handed over

    @cmdbuf.jit(strict=True, optimize=optimize)
    def step():
        events = [
            add(queue, (N,), None, data, i32(1)),
            cl.enqueue_copy(queue, copy, data),
            add(queue, (N,), None, data, i32(2)),
        ]
        if how == "returned":
            return events
        return kept.extend(events) if how == "stored" else next(keep(events))

    for _ in range(5):
        kept += step() or ()
    kinds = cl.command_type.NDRANGE_KERNEL, cl.command_type.COPY_BUFFER
    assert [each.command_type for each in kept] == [*kinds, kinds[0]] * 5
    assert len({each.int_ptr for each in kept}) == 15 and step.stats.replays == 4
    holds(queue, data, 15)
    holds(queue, copy, 13)


def test_events_that_only_a_later_call_keeps_are_distinct(queue, kernels):
    add, data, kept = kernels.add, zeros(queue), []

    @cmdbuf.jit(strict=True)
    def step():
        events = [add(queue, (N,), None, data, i32(k)) for k in (1, 2)]
        if download(queue, data)[0] > 9:
            kept.extend(events)

    for _ in range(8):
        step()
    cl.wait_for_events(kept)
    assert len({each.int_ptr for each in kept}) == 10 and step.stats.replays >= 5
    assert {each.command_type for each in kept[2:]} == {cl.command_type.NDRANGE_KERNEL}


def test_a_profile_that_only_a_later_call_reads(context, kernels):
    queue = make_queue(context, profiling=True)
    add, data, times = kernels.add, zeros(queue), []

    @cmdbuf.jit(strict=True)
    def step():
        first = add(queue, (N,), None, data, i32(1))
        second = add(queue, (N,), None, data, i32(1))
        if download(queue, data)[0] > 6:
            times.extend([first.profile.start, first.profile.end])
            times.extend([second.profile.start, second.profile.end])

    for _ in range(6):
        step()
    assert len(times) == 12 and all(a <= b for a, b in pairwise(times))
    assert step.stats.replays >= 3


def test_a_handler_finds_the_stores_level_with_the_launches(queue, monkeypatch):
    """The signal arrives just as the launches have gone to the driver, ahead of the stores."""
    state, submit = SimpleNamespace(before=0, between=0, after=0, presses=False), Segment.submit

    def interrupted(*given):
        done = submit(*given)
        if state.presses:
            signal.raise_signal(signal.SIGINT)
        return done

    monkeypatch.setattr(Segment, "submit", interrupted)
    monkeypatch.setattr(signals, "_is_in_cmdbuf", lambda frame: True)
    x = cla.zeros(queue, 4, i32)

    @cmdbuf.jit(strict=True)
    def step(x):
        state.before += 1
        x += i32(1)
        state.between += 1
        x += i32(1)
        state.after += 1

    for _ in range(4):
        step(x)
    state.presses = True
    with pytest.raises(KeyboardInterrupt):
        step(x)
    assert (state.before, state.between, x.get()[0], state.after) == (5, 5, 10, 5)
    assert step.stats.replays >= 2


def test_stores_that_follow_every_launch_leave_the_handlers_in_place(queue, monkeypatch):
    state, submit, handlers = SimpleNamespace(done=0), Segment.submit, []

    def observed(*given):
        handlers.append(signal.getsignal(signal.SIGINT))
        return submit(*given)

    monkeypatch.setattr(Segment, "submit", observed)
    x = cla.zeros(queue, 4, i32)

    @cmdbuf.jit(strict=True)
    def step(x):
        x += i32(1)
        state.done += 1

    for _ in range(6):
        step(x)
    assert handlers[-1] is signal.default_int_handler
    assert x.get()[0] == state.done == 6
