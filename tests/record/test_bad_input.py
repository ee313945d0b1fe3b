"""Every public call, with wrong values in every parameter: an Error that names it, and no harm."""

import inspect
import random
import re

import numpy as np
import pyopencl as cl
import pyopencl.array as cl_array
import pytest
from support import N, download, i32, make_image, make_queue, make_svm, run, zeros

import cmdbuf
from cmdbuf import CapacityError, CommandBuffer, CommandChain, ExecInfo

TRIES = 40  # of nested values, for each parameter
NEEDS = {"image": "images", "svm": "svm"}


class Unprintable:
    def __repr__(self):
        raise RuntimeError("it has no repr")


class World:
    """Provide right values, and a recording that must come through unharmed."""

    def __init__(self, queue, kernels):
        self.queue, self.add, self.total = queue, kernels.add, zeros(queue)
        self.a, self.b, self.host = zeros(queue), zeros(queue), np.zeros(N, i32)
        self.open, self.done = (CommandBuffer(queue, mutable=True) for _ in range(2))
        self.chain = CommandChain(queue)
        for target in self.open, self.chain, self.done:
            self.point = target.nd_range_kernel(self.add, (N,), None, self.total, i32(1))
        self.done.finalize()

    def image(self):
        return make_image(self.queue, np.zeros((2, 2, 4)))

    def svm(self):
        return make_svm(self.queue, self.host)

    def counts(self):
        return [each.capacity.used_commands for each in (self.open, *self.chain.buffers)]


def wrong_values(world, foreign_queue):
    queue, released = world.queue, zeros(world.queue)
    released.release()
    array, other = cl_array.zeros(queue, 8, i32), CommandBuffer(queue)
    values = [
        *(None, True, -1, 0, 3, 2**64, -(2**70), 1.5, float("nan"), 1j, "", "text", b"abc"),
        *((), [], {}, {1}, object(), ..., Unprintable(), cmdbuf.UNSET, slice(2)),
        *(np.float32(2), np.int64(-4), np.array(3), np.arange(3), np.zeros((2, 2)), np.zeros(0)),
        *(np.arange(8)[::2], np.array([None]), np.array(["a"]), np.zeros(2, "M8[s]")),
        *(zeros(queue, 2), released, zeros(foreign_queue), cl.LocalMemory(4), queue.context),
        *(array, array[::2], array[1:], cl_array.zeros(queue, (), i32)),
        *(cl_array.Array(queue, 0, i32), cl_array.Array(queue.context, 4, i32), foreign_queue),
        *(world.add, cl.enqueue_marker(foreign_queue), other, other.barrier(), cmdbuf.Series([1])),
    ]
    if queue.device.image_support:
        values.append(world.image())
    nesting = [
        lambda pick: (pick(),),
        lambda pick: [pick(), pick()],
        lambda pick: {pick([0, 1, 9, "args", *ExecInfo]): pick()},
        lambda pick: {world.point: pick()},
    ]
    choose = random.Random(0).choice
    return values + [choose(nesting)(lambda of=values: choose(of)) for _ in range(TRIES)]


def launch(target, add):
    """Give each of the kernel's arguments the name that the messages use."""

    def call(kernel, global_size, local_size, argument_0, argument_1, **options):
        arguments = argument_0, argument_1
        return target.nd_range_kernel(kernel, global_size, local_size, *arguments, **options)

    own = inspect.signature(call).parameters.values()
    real = inspect.signature(target.nd_range_kernel).parameters.values()
    call.__signature__ = inspect.Signature(
        [*list(own)[:-1], *(each for each in real if each.kind is each.KEYWORD_ONLY)]
    )
    return call, add


def declared(world):
    world.add.set_scalar_arg_dtypes([None, i32])
    return world.add


AT, ONE = (0, 0), (1, 1)
# A function, and right values for its first parameters.
CALLS = {
    "nd_range_kernel": lambda w: (*launch(w.open, w.add), (2,), (1,), w.a, i32(1)),
    "nd_range_kernel, declared": lambda w: (*launch(w.open, declared(w)), (2,), (1,), w.a, 1),
    "nd_range_kernel, in a chain": lambda w: (*launch(w.chain, w.add), (2,), (1,), w.a, i32(1)),
    "barrier": lambda w: (w.open.barrier,),
    "fill_buffer": lambda w: (w.open.fill_buffer, w.a, i32(0)),
    "copy_buffer": lambda w: (w.open.copy_buffer, w.a, w.b),
    "copy_buffer_rect": lambda w: (w.open.copy_buffer_rect, w.a, w.b, AT, AT, (4, 2)),
    "fill_image": lambda w: (w.open.fill_image, w.image(), np.zeros(4, i32), AT, ONE),
    "copy_image": lambda w: (w.open.copy_image, w.image(), w.image(), AT, AT, ONE),
    "copy_buffer_to_image": lambda w: (w.open.copy_buffer_to_image, w.image(), w.a, 0, AT, ONE),
    "copy_image_to_buffer": lambda w: (w.open.copy_image_to_buffer, w.a, w.image(), AT, ONE),
    "svm_memfill": lambda w: (w.open.svm_memfill, w.svm(), i32(0)),
    "svm_memcpy": lambda w: (w.open.svm_memcpy, w.svm(), w.svm()),
    "read_buffer": lambda w: (w.open.read_buffer, w.host, w.a),
    "write_buffer": lambda w: (w.open.write_buffer, w.a, w.host),
    "can_record": lambda w: (w.open.can_record,),
    "reserve": lambda w: (w.open.reserve,),
    "update": lambda w: (w.done.update, w.point),
    "rebind": lambda w: (w.done.rebind, w.total, w.b),
    "find": lambda w: (w.done.find,),
    "command": lambda w: (w.done.command, w.point),
    "find_races": lambda w: (w.done.find_races,),
    "locate": lambda w: (w.chain.locate, w.chain.barrier()),
    "event_of": lambda w: (profiled(w).event_of, w.point),
    "timeline": lambda w: (cmdbuf.timeline, profiled(w)),
    "limits": lambda w: (cmdbuf.limits, w.queue),
    "command_bytes": lambda w: (cmdbuf.command_bytes,),
    "CommandPool": lambda w: (cmdbuf.CommandPool,),
    "Series": lambda w: (cmdbuf.Series, [1]),
}


def profiled(world):
    submission = world.done.enqueue(make_queue(world.queue.context, profiling=True), events=True)
    submission.wait()
    return submission


def names(message, parameter):
    """An entry of `args` goes by its number."""
    pattern = {"args": r"args|argument \d", "queues": "queues?"}.get(
        parameter, parameter.replace("argument_", "argument ")
    )
    return re.search(rf"\b({pattern})\b", message)


@pytest.mark.parametrize("name", CALLS)
def test_a_wrong_value_is_refused_by_name(name, request, queue, foreign_queue, kernels):
    for word, fixture in NEEDS.items():
        if word in name:
            request.getfixturevalue(fixture)
    world = World(queue, kernels)
    function, *leading = CALLS[name](world)
    parameters = [
        parameter
        for parameter, each in inspect.signature(function).parameters.items()
        if each.kind is not each.VAR_KEYWORD and parameter not in ("queue", "label")
    ]
    right, faults = dict(zip(parameters, leading, strict=False)), {}
    for parameter in parameters:
        for number, value in enumerate(wrong_values(world, foreign_queue)):
            before = world.counts(), state_of(world)
            try:
                result = function(**right | {parameter: value})
            except cmdbuf.Error as error:
                assert (world.counts(), state_of(world)) == before
                if not isinstance(error, CapacityError) and not names(error.what, parameter):
                    faults[parameter, error.what] = number
            except Exception as error:
                faults[parameter, f"{type(error).__name__}: {error}"] = number
            else:  # it was right after all, and is not run: it may reach out of bounds
                if name == "reserve":
                    result.close()
                elif state_of(world) != before[1]:
                    world = World(queue, kernels)
                    function, *leading = CALLS[name](world)
                    right = dict(zip(parameters, leading, strict=False))
    assert not faults, "\n".join(map(str, faults.items()))
    start = download(queue, world.total)
    run(world.done)
    assert (download(queue, world.total) == start + 1).all()


def state_of(world):
    info = world.done.command(world.point)
    arguments = [each if isinstance(each, bytes) else id(each) for each in info.args]
    return info.global_size, info.local_size, info.global_offset, arguments


def test_a_recording_goes_on_after_refusals(queue, foreign_queue, kernels):
    world, recorded = World(queue, kernels), 1
    for value in wrong_values(world, foreign_queue):
        with pytest.raises(cmdbuf.Error):
            world.open.nd_range_kernel(world.add, (N,), value, world.total, value, wait_for=[value])
        world.open.nd_range_kernel(world.add, (N,), None, world.total, i32(1))
        recorded += 1
    run(world.open)
    assert (download(queue, world.total) == recorded).all()


def test_a_wrong_queue_is_not_told_to_be_a_list(queue, kernels):
    for call in (
        lambda: CommandBuffer(queue.context),
        lambda: World(queue, kernels).done.enqueue(10),
    ):
        with pytest.raises(cmdbuf.Error, match="CommandQueue or a list of them, not"):
            call()


def test_an_array_that_cannot_be_printed_is_still_named_in_an_error(queue):
    strided, cb = cl_array.zeros(queue, 8, np.float32)[::2], cmdbuf.CommandBuffer(queue)
    calls = [
        lambda: cb.barrier(label=strided),
        lambda: cb.barrier(queue=strided),
        lambda: cb.command_buffer(strided),
        lambda: cmdbuf.CommandBuffer([strided]),
        lambda: cmdbuf.capture_step(strided, queue),
    ]
    for call in calls:
        with pytest.raises(cmdbuf.Error, match="Array of shape"):
            call()
