"""A replay never silently overwrites memory that a library's own pool has handed out again."""

import cProfile
import gc
import sys
import threading
import weakref
from collections import deque
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pyopencl as cl
import pyopencl.array as cl_array
import pyopencl.tools
import pytest
from support import N, holds, i32, run

from cmdbuf import CaptureError, capture, capture_step
from cmdbuf.opencl import driver


def refused_for(match):
    return pytest.raises(CaptureError, match=match)


@pytest.fixture
def x(queue):
    return cl_array.zeros(queue, N, i32)


def unproved(step, queue, **options):
    return capture_step(step, queue, assume_repeats=True, **options)


def as_a_block(step, queue):
    with capture(queue) as cb:
        step()
    return cb


class Library:
    """Model a library with a pool of its own, which takes a block back when its tensor dies."""

    def __init__(self, queue, kind):
        self.queue, self.kind, self.free, self.watches = queue, kind, [], []

    def full(self, value):
        memory = self.free.pop() if self.free else cl.Buffer(self.queue.context, 1, 4 * N)
        cl.enqueue_fill_buffer(self.queue, memory, i32(value), 0, 4 * N)
        tensor = (SlottedTensor if self.kind == "__del__" else Tensor)(memory, self.free)
        if self.kind == "finalize":
            weakref.finalize(tensor, self.free.append, memory)
        elif self.kind == "callback":
            self.watches.append(weakref.ref(tensor, lambda _: self.free.append(memory)))
        return tensor


class Tensor:
    def __init__(self, memory, free):
        self.memory = memory


class SlottedTensor:
    __slots__ = ("free", "memory")

    def __init__(self, memory, free):
        self.memory, self.free = memory, free

    def __del__(self):
        self.free.append(self.memory)


@pytest.mark.parametrize("kind", ["__del__", "finalize", "callback"])
@pytest.mark.parametrize("made", ["after its last use", "before the capture", "before the block"])
def test_a_pool_never_gets_back_a_block_that_a_replay_writes(queue, kind, made):
    library = Library(queue, kind)
    if made == "before the capture":
        tensors = {"old": library.full(0)}
        cb = unproved(
            lambda: cl.enqueue_fill_buffer(queue, tensors["old"].memory, i32(1), 0, 4), queue
        )
        tensors.clear()
    elif made == "before the block":
        old = library.full(0)
        with capture(queue) as cb:
            cl.enqueue_fill_buffer(queue, old.memory, i32(1), 0, 4)
            del old
    else:
        cb = unproved(lambda: library.full(1) and None, queue)
    later = [library.full(7) for _ in range(4)]
    run(cb)
    for tensor in later:
        holds(queue, tensor.memory, 7)
    cb.release()
    gc.collect()
    assert len(library.free) == 1


@pytest.mark.parametrize("container", [list, lambda parts: dict(enumerate(parts))])
def test_a_wrapper_may_have_its_arrays_in_a_container(queue, container):
    class Vector:
        def __del__(self):
            free.append(self.parts[0])

    free, vectors = [], [Vector()]
    vectors[0].parts = container([cl_array.zeros(queue, N, i32)])
    cb = capture_step(lambda: vectors[0].parts[0].fill(1), queue)
    vectors.clear()
    assert not free
    cb.release()
    gc.collect()
    assert len(free) == 1


def test_a_pooled_block_that_is_recorded_through_a_sub_buffer_is_kept(queue):
    pool = cl.tools.MemoryPool(cl.tools.ImmediateAllocator(queue))
    block = pool.allocate(4 * N)
    part = cl.Buffer.from_int_ptr(block.int_ptr).get_sub_region(0, 4 * N)
    cb = capture_step(lambda: cl.enqueue_fill_buffer(queue, part, i32(1), 0, 4 * N), queue)
    del block
    later = cl_array.empty(queue, N, i32, allocator=pool).fill(7)
    run(cb)
    assert (later.get() == 7).all()


def assert_refused_only_while_lent(cb, take, give):
    run(cb)
    give(take())
    run(cb)
    lent = take()
    with refused_for("as from a pool|takes .* as constant"):
        run(cb)
    give(lent)
    run(cb)


@pytest.mark.parametrize("record", [capture_step, unproved, as_a_block])
def test_a_pool_that_is_given_blocks_by_a_call(queue, record):
    library = Library(queue, "by a call")
    cb = record(lambda: library.free.append(library.full(1).memory), queue)
    assert_refused_only_while_lent(cb, library.free.pop, library.free.append)


def test_a_profiler_keeps_running_through_a_capture(queue, x):
    def afterwards():
        pass

    with cProfile.Profile() as profile:
        cb = capture_step(lambda: x.__iadd__(1), queue)
        afterwards()
    assert afterwards.__code__ in [entry.code for entry in profile.getstats()]
    run(cb)
    assert (x.get() == 4).all()


# Each of these takes an array, and gives functions that lend a part of it and take that back.


class Chunk:
    def __init__(self, start, stop):
        self.start, self.stop = start, stop


class FreeRanges:
    """Keep a list of free ranges, as xobjects does, but without joining them."""

    def __init__(self, arena):
        self.arena, self.chunks = arena, [Chunk(0, len(arena))]

    def take(self):
        chunk, *_ = [each for each in self.chunks if each.start + N <= each.stop]
        chunk.start += N
        self.chunks = [each for each in self.chunks if each.start < each.stop]
        return chunk.start - N

    def give(self, start):
        self.chunks.insert(0, Chunk(start, start + N))
        return True


class UsedRanges:
    def __init__(self, arena):
        self.arena, self.state = arena, SimpleNamespace(used={})

    def take(self):
        start = min(at for at in range(0, len(self.arena), N) if at not in self.state.used)
        self.state.used[start] = N
        return start

    def give(self, start):
        del self.state.used[start]


class Bitmap:
    __slots__ = ("arena", "is_used")

    def __init__(self, arena):
        self.arena, self.is_used = arena, np.zeros(len(arena) // N, bool)

    def take(self):
        self.is_used[at := self.is_used.argmin()] = True
        return at * N

    def give(self, start):
        self.is_used[start // N] = False


def stack_in_a_closure(arena):
    top = 0

    def take():
        nonlocal top
        top += N
        return (top - N) % len(arena)

    def give(start):
        nonlocal top
        top = start

    return SimpleNamespace(take=take, give=give)


def stack_in_a_module(arena):
    source = """if True:
        def take(): global top; top += N; return (top - N) % len(arena)
        def give(start): global top; top = start
    """
    exec(source, module := {"arena": arena, "top": 0, "N": N})
    return SimpleNamespace(**module)


def ranges_in_a_class(arena):
    class Pool:
        memory, starts = arena, deque(range(0, len(arena), N))

        def take(self):
            return Pool.starts.popleft()

        def give(self, start):
            self.starts.appendleft(start)

    return Pool()


class Tags:
    """Tag each part with its owner. Many parts are taken already."""

    def __init__(self, arena):
        self.arena, self.local = arena, threading.local()
        self.local.parts = [SimpleNamespace(start=0, owner="another") for _ in range(500)]
        self.local.parts += [SimpleNamespace(start=at, owner=None) for at in range(0, 8 * N, N)]

    def take(self):
        for part in self.local.parts:
            if part.owner is None:
                part.owner = "me"
                return part.start
        raise MemoryError

    def give(self, start):
        self.local.parts[500 + start // N].owner = None


class Links:
    """Keep a linked list of free starts, with no reference to the memory."""

    def __init__(self, arena):
        self.head, self.nodes = None, {}
        for start in range(0, len(arena), N):
            self.head = self.nodes[start] = SimpleNamespace(start=start, next=self.head)

    def take(self):
        node, self.head = self.head, self.head.next
        return node.start

    def give(self, start):
        self.nodes[start].next, self.head = self.head, self.nodes[start]


ARENAS = [FreeRanges, UsedRanges, Bitmap, Tags, Links]
ARENAS += [stack_in_a_closure, stack_in_a_module, ranges_in_a_class]


@pytest.mark.parametrize("record", [capture_step, unproved, as_a_block])
@pytest.mark.parametrize("make_pool", ARENAS)
def test_a_range_of_one_large_buffer(queue, make_pool, record):
    pool = make_pool(arena := cl_array.zeros(queue, 8 * N, i32))

    def step():
        start = pool.take()
        arena[start : start + N].fill(1)
        pool.give(start)

    if (record, make_pool) == (capture_step, FreeRanges):  # which makes a new list at each step
        with refused_for("`pool.chunks` changes from step to step"):
            record(step, queue)
    else:
        assert_refused_only_while_lent(record(step, queue), pool.take, pool.give)

    start = pool.take()
    cb = record(lambda: arena[start : start + N].__iadd__(1), queue)
    other, before = pool.take(), arena.get()
    run(cb)
    assert other != start
    assert (arena.get() - before).nonzero()[0].tolist() == [*range(start, start + N)]


def test_a_scope_that_lends_and_a_buffer_that_is_nested(queue):
    class Scratch:
        top, arena = 0, cl_array.zeros(queue, 2 * N, i32)

        @contextmanager
        def borrowed(self):
            self.top += N
            yield self.arena[self.top - N : self.top].fill(0)
            self.top -= N

    scratch = Scratch()
    with capture(queue) as inner, scratch.borrowed() as part:
        part += 1
    with capture(queue) as outer:
        inner.enqueue()
    run(outer)
    with scratch.borrowed(), refused_for("`Scratch.top`"):
        run(outer)


def test_a_pool_within_the_step(queue, x):
    free = [x]
    cb = capture_step(lambda: free.append(free.pop().fill(1)), queue)
    assert_refused_only_while_lent(cb, free.pop, free.append)


def test_variables_that_only_look_like_a_pools_are_not_refused(queue, x):
    class Solver:
        def __init__(self):
            self.fields, self.turn, self.calls, self.stage, self.saved = [x, x + 0], 0, 0, 0, []

        def other(self):
            self.turn, self.calls = 1 - self.turn, self.calls + 1
            return self.fields[self.turn]

        def save(self, field):
            self.saved.append(field)
            return field

        def advance(self):
            self.stage += 1
            old = self.save(self.fields[self.turn])
            (new := self.other())[:] = old + 1
            return new

        def step(self):
            self.advance(), self.advance()
            self.stage, self.saved = 0, []

    cb = unproved((solver := Solver()).step, queue)
    solver.step()
    run(cb)
    del solver
    gc.collect()
    run(cb)
    assert (x.get() == 12).all()


def test_memory_that_c_owns_is_refused(queue, x):
    driver._retain_memory(of_c := (block := cl.Buffer(queue.context, 1, 4 * N)).int_ptr)
    of_python = x.data.int_ptr
    del block

    def fill(handle):
        cl.enqueue_fill_buffer(queue, cl.Buffer.from_int_ptr(handle), i32(1), 0, 4 * N)

    with refused_for("memory that C code keeps"):
        unproved(lambda: fill(of_c), queue)
    unproved(lambda: fill(of_c), queue, allow_queue_handle=True)
    unproved(lambda: fill(of_python), queue)
    run(unproved(lambda: cl.enqueue_copy(queue, x.data, cl.Buffer.from_int_ptr(of_c)), queue))
    holds(queue, x.data, 1)
    driver._release_memory(of_c)


def test_pools_are_watched_under_a_profiler_or_a_tracer(queue):
    pool = FreeRanges(arena := cl_array.zeros(queue, N, i32))

    def step():
        arena[(start := pool.take()) :].fill(1)
        pool.give(start)

    def ignore(*_):
        pass

    try:
        sys.setprofile(ignore)
        assert_refused_only_while_lent(unproved(step, queue), pool.take, pool.give)
        assert (sys.getprofile(), sys.gettrace()) == (ignore, None)
        sys.settrace(ignore)
        with refused_for("both a profiler and a tracer"):
            unproved(lambda: arena.fill(1), queue)
    finally:
        sys.setprofile(None)
        sys.settrace(None)


@pytest.mark.filterwarnings("ignore:The .generic. unit")
@pytest.mark.parametrize("record", [capture_step, unproved])
def test_looking_for_pools_runs_none_of_the_programs_code(queue, x, tmp_path, record):
    def refuse(*_):
        raise AssertionError

    def odd(base, *names):
        return type("Odd", (base,), dict.fromkeys(names, refuse))

    (unmapped := np.memmap(tmp_path / "bytes", np.uint8, "w+", shape=4096))._mmap.close()
    things = [odd(base, "__iter__", "__len__")() for base in (list, dict, set, deque)]
    things += type("Proxy", (), {"__dict__": property(refuse)})(), np.timedelta64(5), unmapped
    default = odd(type, "__getattr__")("Registered", (), {})()
    owner = type("Owner", (), {"default": default})()
    vars(owner).update(zip("abcdefg", things, strict=True), x=x)
    record(lambda: owner.x.__iadd__(1), queue).enqueue()
    assert (x.get() == 4).all()
