"""A result's memory is used again once it is dropped, but only if it has stayed on its queue."""

import copy
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pyopencl as cl
import pyopencl.array as cla
import pytest
from jit_support import both_ways, floats
from pyopencl.clrandom import PhiloxGenerator
from support import finish, make_queue

import cmdbuf
from cmdbuf.jit.runtime import allocation
from cmdbuf.opencl import _presets

f32, N = np.float32, 8
SOURCE = """kernel void advance(global const float *x, global float *out)
{ out[get_global_id(0)] = x[get_global_id(0)] + 1; }"""


@pytest.fixture(scope="module")
def program(context):
    return cl.Program(context, SOURCE).build()


@pytest.fixture
def allocated(monkeypatch):
    """Give a list that gets an item for each buffer that a replay asks the driver for."""
    requests, new_buffer = [], allocation._new_buffer
    monkeypatch.setattr(
        allocation, "_new_buffer", lambda *args: requests.append(None) or new_buffer(*args)
    )
    return requests


def stepper(kernel):
    def step(x):
        out = cla.empty_like(x)
        kernel(x.queue, x.shape, None, x.data, out.data)
        return out

    return step


def twin_of(array):
    """Return another object for a result's memory, which cmdbuf does not know of."""
    return cl.Buffer.from_int_ptr(array.base_data._cmdbuf_signature[1])


def contents(queue, buffer):
    cl.enqueue_copy(queue, host := np.empty(N, f32), buffer)
    return host.tolist()


def with_two_reads(x):
    y = x / f32(cla.max(x).get())
    return y + f32(cla.sum(y).get())


@pytest.mark.parametrize("kind", ["arrays", "kernel", "one read", "two reads", "random", "scan"])
def test_a_steady_step_allocates_nothing(queue, program, allocated, kind):
    def run(jit):
        generator = PhiloxGenerator(queue.context, seed=1)
        body = jit(lambda x, _: (x + f32(1), None))
        steps = {
            "arrays": lambda x: (x + x) * f32(0.5) + f32(1),
            "kernel": stepper(cl.Kernel(program, "advance")),
            "one read": lambda x: (x + f32(1)) / f32(cla.max(x).get()),
            "two reads": with_two_reads,
            "random": lambda x: x + generator.normal(queue, N, f32),
        }
        step = jit(steps[kind]) if kind in steps else lambda x: cmdbuf.scan(body, x, length=12)[0]
        x = floats(queue)
        for number in range(24):
            if number == 16:
                total.append(len(allocated))
            x = step(x)
            yield x
        total.append(len(allocated))

    total = []
    assert both_ways(run)[-1].stats.replays >= 20
    assert total[-1] == total[-2] > 0


def launch_again(s, queue):
    cl.enqueue_nd_range_kernel(queue, s.kernel, (N,), None)


def by_a_replay(s):
    s.double(s.x.with_queue(s.other))
    assert s.double.stats.replays == 1


def by_a_batch(s):
    items = [s.spare.with_queue(s.other)] * 20 + [s.x.with_queue(s.other)] * 2
    body = cmdbuf.jit(lambda total, x: (total + x, None), strict=True)
    cmdbuf.scan(body, items[0] * f32(0), items)
    assert body.stats.replays >= 19


def by_a_command_buffer(s):
    commands = cmdbuf.CommandBuffer(s.other)
    commands.copy_buffer(floats(s.queue).data, s.x.data, 4 * N)
    commands.finalize()
    commands.enqueue().wait()


def by_a_map(s):
    s.x.map_to_host(flags=cl.map_flags.READ).base.release()


def set_by_keywords(s):
    if cl.VERSION < (2026,):
        pytest.skip("this PyOpenCL's set_arg takes no keywords")
    s.kernel.set_arg(arg_index=0, arg=s.x.data)


def after_a_failed_setter(s):
    unset = s.double(s.spare.with_queue(s.other))
    with pytest.raises(cl.Error):
        s.kernel._set_arg_multi((9, None, 1, unset.data))
    launch_again(s, s.other)


def by_a_kernel_with_a_known_handle(s):
    kernel = cl.Kernel(s.program, "advance")
    assert kernel.int_ptr
    kernel.set_arg(0, s.x.data)


STAYING = {
    "nothing": lambda s: None,
    "a read": lambda s: s.x.get(),
    "plain arithmetic": lambda s: s.x[1:] + s.x.copy()[1:],
    "a launch of its kernel": lambda s: launch_again(s, s.queue),
}
LEAVING = {
    "a read": lambda s: s.x.get(s.other),
    "a read by keywords": lambda s: cl._cl._enqueue_read_buffer(
        mem=s.x.data, hostbuf=np.empty(N, f32), queue=s.other
    ),
    "a read of its dict": lambda s: contents(s.other, vars(s.x)["base_data"]),
    "a read of a copy": lambda s: copy.copy(s.x).get(s.other),
    "a view": lambda s: s.x[2:].with_queue(s.other) + f32(1),
    "a device copy": lambda s: cl.enqueue_copy(s.other, floats(s.queue).data, s.x.data),
    "its handle": lambda s: s.x.data.int_ptr,
    "a sub-buffer": lambda s: s.x.data.get_sub_region(0, 4),
    "a slice of its buffer": lambda s: s.x.data[:4],
    "release": lambda s: s.x.data.release(),
    "a migration": lambda s: cl.enqueue_migrate_mem_objects(s.other, iter([s.x.data])),
    "set_arg by keywords": set_by_keywords,
    "a launch of its kernel": lambda s: launch_again(s, s.other),
    "its kernel's handle": lambda s: s.kernel.int_ptr,
    "a clone of its kernel": lambda s: s.kernel.clone(),
    **{
        each.__name__.replace("_", " "): each
        for each in (
            *(by_a_replay, by_a_batch, by_a_command_buffer, by_a_map),
            *(after_a_failed_setter, by_a_kernel_with_a_known_handle),
        )
    },
}


def is_used_again(queue, program, use, prepare=lambda s: None):
    """Return whether later steps overwrite a result that is dropped after some use."""
    s = SimpleNamespace(queue=queue, other=make_queue(queue.context), program=program)
    s.kernel, s.spare = cl.Kernel(program, "advance"), floats(queue)
    s.step = cmdbuf.jit(stepper(s.kernel), strict=True)
    s.double = cmdbuf.jit(lambda x: x + x, strict=True)
    s.double(s.spare.with_queue(s.other))
    prepare(s)
    last = floats(queue)
    for _ in range(6):
        last = s.step(last)
    s.x = s.step(last)
    finish(queue)
    twin, wanted = twin_of(s.x), list(range(7, 7 + N))
    use(s)
    finish(s.other)
    assert contents(queue, twin) == wanted
    del s.x
    later = [s.step(s.spare) for _ in range(4)]
    assert all(each.get().tolist() == list(range(1, 1 + N)) for each in later)
    assert s.step.stats.replays == 10
    return contents(queue, twin) != wanted


@pytest.mark.parametrize("use", STAYING)
def test_a_result_that_stays_on_its_queue_is_used_again(queue, program, use):
    assert is_used_again(queue, program, STAYING[use])


@pytest.mark.parametrize("use", LEAVING)
def test_a_result_that_may_have_left_its_queue_is_not(queue, device, program, use):
    if use == "a clone of its kernel" and device._get_cl_version() < (2, 1):
        pytest.skip("the device cannot clone a kernel")
    assert not is_used_again(queue, program, LEAVING[use])


@pytest.mark.parametrize("are_noted", [True, False])
def test_nor_is_one_whose_kernel_a_replay_launches_again(queue, program, are_noted):
    """cmdbuf has no notes of the arguments of a kernel that has only been called with them."""

    def prepare(s):
        s.relaunch, out = cmdbuf.jit(lambda: launch_again(s, s.other), strict=True), floats(queue)
        if are_noted:
            s.kernel.set_args(s.spare.data, out.data)
        else:
            s.kernel(s.other, (N,), None, s.spare.data, out.data)
        s.relaunch()
        finish(s.other)

    def use(s):
        s.relaunch()
        assert s.relaunch.stats.replays == 1

    assert not is_used_again(queue, program, use, prepare)


def test_a_buffer_that_two_queues_fill_is_always_new(queue, program, allocated):
    """The second would not wait for the commands that a used block may have on the first."""
    other, kernel = make_queue(queue.context), cl.Kernel(program, "advance")
    step = cmdbuf.jit(stepper(kernel), strict=True)

    @cmdbuf.jit(strict=True)
    def by_halves(x):
        out = cla.empty_like(x)
        kernel(queue, (N // 2,), None, x.data, out.data).wait()
        kernel(other, (N // 2,), None, x.data, out.data, global_offset=(N // 2,)).wait()
        return out

    x = floats(queue)
    for _ in range(8):
        x = step(x)
    allocated.clear()
    for _ in range(4):
        assert (by_halves(x).get() == x.get() + 1).all()
    assert len(allocated) == by_halves.stats.replays == 3


def test_no_block_is_used_again_behind_a_user_event(queue, allocated):
    """Another queue may then fill a result before its own queue has finished with the block."""
    step, x = cmdbuf.jit(lambda x: x + f32(1), strict=True), floats(queue)
    for _ in range(6):
        x = step(x)
    allocated.clear()
    gate = cl.UserEvent(queue.context)
    for _ in range(3):
        x = step(x)
    gate.set_status(cl.command_execution_status.COMPLETE)
    assert step(x).get()[0] == 10 and len(allocated) == 3


def test_threads_share_a_free_list(queue, device):
    if device.platform.name in ("Oclgrind", "rusticl"):
        pytest.skip("the driver is not made for threads")
    step = cmdbuf.jit(lambda x: x + f32(1), strict=True)

    def run(x):
        for _ in range(300):
            x = step(x)
        return x

    starts = [run(floats(queue, [1000 * n] * N)) for n in range(3)]
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(3) as pool:
            ends = [each.get().tolist() for each in pool.map(run, starts)]
    finally:
        sys.setswitchinterval(interval)
    assert ends == [[1000 * n + 600] * N for n in range(3)] and step.stats.traces == 1


def test_every_native_function_that_takes_a_buffer_is_watched():
    """A new one in PyOpenCL could take a result off its queue unseen."""
    functions = dict(vars(cl._cl))
    for kind in (each for each in vars(cl._cl).values() if isinstance(each, type)):
        for name, member in vars(kind).items():
            parts = (member.fget, member.fset) if isinstance(member, property) else (member,)
            functions |= {f"{kind.__name__}.{name}": each for each in parts if each}
    owners = tuple(f"{each.__name__}." for each in cl.Buffer.__mro__)
    unwatched = {
        name.rpartition(".")[2]
        for name, each in functions.items()
        if type(each).__name__ in ("nb_func", "nb_method") and each not in _presets.originals
        if name.startswith(owners) or re.search(r": [\w.]*(MemoryObject|Buffer\b)", each.__doc__)
    }
    harmless = "__init__ __eq__ __hash__ from_int_ptr get_info get_host_array hostbuf"
    assert unwatched <= set(harmless.split())


def test_a_second_queue_does_not_overtake_the_commands_of_a_dropped_result(queue, allocated):
    source = "kernel void slow(global uint *x, int n) { while (n--) x[0] = x[0] * x[0] / 3 + n; }"
    built, other = cl.Program(queue.context, source + SOURCE).build(), make_queue(queue.context)
    slow, advance, x, spin = built.slow, built.advance, *(cla.zeros(queue, N, f32) for _ in "ab")
    passes = 1000 if queue.device.platform.name in ("Oclgrind", "rusticl") else 5_000_000

    @cmdbuf.jit(strict=True)
    def first_half(x):
        out = cla.empty_like(x)
        advance(queue, (N // 2,), None, x.data, out.data)
        return out

    for turn in range(10):
        result = first_half(x)
        slow(queue, (1,), None, spin.data, np.int32(passes * (turn == 9)))
        cl.enqueue_fill_buffer(queue, result.data, f32(7), 2 * N, 2 * N)
        del result
    queue.flush()
    before, result = len(allocated), first_half(x)
    cl.enqueue_copy(other, result.data, np.full(N // 2, 9, f32), dst_offset=2 * N)
    finish(queue)
    assert len(allocated) == before and (result.get()[N // 2 :] == 9).all()
