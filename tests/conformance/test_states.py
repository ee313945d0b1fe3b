"""Creation, the states, and the queries on a buffer."""

import pickle

import pyopencl as cl
import pytest
from support import N, counter, holds, i32, make_queue, refused, run, zeros

import cmdbuf
from cmdbuf import CommandBuffer, Flags, State


def test_states_lead_from_recording_to_released(queue):
    with CommandBuffer(queue) as cb:
        assert cb.state is State.RECORDING
        cb.finalize()
        assert cb.state is State.EXECUTABLE
    assert cb.state is State.RELEASED
    assert [State.RECORDING, State.EXECUTABLE, State.FINALIZED] == [0, 1, 2]


def test_each_state_refuses_the_calls_of_the_others(queue, kernels):
    cb = CommandBuffer(queue, mutable=True)
    point = cb.nd_range_kernel(kernels.add, (N,), None, zeros(queue), i32(1))
    for call in cb.enqueue, lambda: cb.update(point, global_size=(1,)):
        with refused(-59, "still recording"):
            call()
    cb.finalize()
    for call in cb.finalize, cb.barrier, lambda: cb.fill_buffer(zeros(queue), i32(0)), cb.reserve:
        with refused(-59, "is finalized"):
            call()


def test_a_released_buffer_is_a_bad_handle(queue, kernels):
    cb, _ = counter(queue, kernels)
    cb.release()
    cb.release()
    for call in cb.finalize, cb.barrier, cb.enqueue, cb.find, lambda: cb.remap(queue):
        with refused(-1138, "released"):
            call()


def test_an_empty_buffer_yields_an_event(any_queue):
    cb = CommandBuffer(any_queue)
    cb.finalize()
    done = cb.enqueue(repeat=3)
    done.wait()
    assert done.event.command_execution_status == cl.command_execution_status.COMPLETE


def test_queries(queue):
    cb = CommandBuffer([queue], mutable=True)
    assert (cb.queues, cb.context, cb.flags) == ((queue,), queue.context, Flags.MUTABLE)
    assert CommandBuffer(queue, simultaneous_use=True).flags == Flags.SIMULTANEOUS_USE == 1
    assert not CommandBuffer(queue).flags


@pytest.mark.parametrize(
    "options",
    [
        {"max_commands": -1},
        {"max_bytes": 1.5},
        {"sync_point_bits": 0},
        {"sync_point_bits": 33},
        {"pool": 3},
    ],
)
def test_creation_refuses_bad_options(queue, options):
    with refused(-30):
        CommandBuffer(queue, **options)


def test_creation_refuses_bad_queues(queue, foreign_queue):
    for queues, code in ([], -30), (None, -36), ([queue, 1], -36), ([queue, foreign_queue], -34):
        with refused(code):
            CommandBuffer(queues)


def test_enqueue_refuses_bad_queues_events_and_counts(queue, foreign_queue, kernels):
    cb, data = counter(queue, kernels)
    foreign_event = cl.enqueue_marker(foreign_queue)
    for options, code in [
        ({"queue": []}, -30),
        ({"queue": [queue, make_queue(queue.context)]}, -30),
        ({"queue": "queue"}, -36),
        ({"queue": foreign_queue}, -34),
        ({"wait_for": [None]}, -57),
        ({"wait_for": foreign_event}, -57),
        ({"wait_for": [foreign_event]}, -34),
        ({"repeat": 0}, -30),
        ({"repeat": 1.0}, -30),
        ({"repeat": 2**64}, -30),
        ({"repeat": 2, "events": True}, -30),
    ]:
        with refused(code):
            cb.enqueue(**options)
    run(cb)
    holds(queue, data, 1)


def test_errors_are_pyopencl_errors(queue):
    with pytest.raises(cl.Error) as caught:
        CommandBuffer(queue).enqueue()
    copy = pickle.loads(pickle.dumps(caught.value))
    assert isinstance(copy, cmdbuf.Error)
    assert copy.code == cl.status_code.INVALID_OPERATION
    assert str(copy).endswith("Call finalize() first [INVALID_OPERATION]")
