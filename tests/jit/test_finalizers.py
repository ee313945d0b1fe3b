"""Objects that do work as they die within a jitted step, against the undecorated step."""

import random
import textwrap
import weakref
from types import SimpleNamespace

import numpy as np
import pyopencl as cl
import pyopencl.array as cla
import pytest
from jit_support import attempt, both_ways, floats

import cmdbuf
from cmdbuf.jit.function import cache_of
from cmdbuf.jit.runtime.segment import Segment

f32 = np.float32
# Each death is logged with what it finds, changes the pool, and does work on the device.
PRELUDE = """
import weakref
LOG, FREE, TOTAL = [], [], SEED.copy()

class World:
    made = dropped = 0

def give_back(number, data):
    LOG.append((number, w.made, w.count))
    w.dropped += 1
    TOTAL[:] = TOTAL * f32(0.5) + data
    FREE.append(data.fill(f32(number)))

class Block:
    def __init__(self):
        w.made += 1
        self.number, self.data = w.made, FREE.pop() if FREE else SEED.copy()
        if HOOK == "finalize":
            weakref.finalize(self, give_back, self.number, self.data).atexit = False

    if HOOK == "__del__":
        def __del__(self):
            give_back(self.number, self.data)

    def twice(self):
        self = mix(self, self)
        return mix(self, self)

class Box:
    def __init__(self, block):
        self.block = block

    def __enter__(self):
        return mix(self.block, self.block)

    def __exit__(self, *error):
        w.count += 1

class Slotted:
    __slots__ = ("block",)

def mix(a, b):
    out = Block()
    out.data[:] = out.data * f32(0.125) + (a.data - b.data) * f32(0.25) + TOTAL * f32(0.125)
    return out

def first(kept, dropped=None):
    del dropped
    return kept

def boxed(block):
    box = Slotted()
    box.block = block
    return box

def careful(block):
    try:
        return w.table[mix(block, block).number]
    except KeyError:
        pass
    return mix(block, block)

def fail(block):
    own = mix(block, block)
    return w.table[own.number]

def several(block):
    for _ in range(2):
        yield (block := mix(block, block))

w = World()
w.count = 0
w.f, w.g, w.box, w.spare, w.slotted = Block(), Block(), Box(Block()), None, boxed(Block())
w.items, w.table = [Block(), Block()], {"k": Block()}
"""
PLACES = [
    *("a", "b", "c", "w.f", "w.g", "w.box.block", "w.slotted.block"),
    *("w.items[0]", "w.items[n % 2]", "w.table['k']"),
]
# @ is a block, and $ is a place that has one.
BLOCKS = [
    *("mix(@, @)", "mix(@, @)", "Block()", "@.twice()", "first(@, @)", "first(@, dropped=@)"),
    *("(@, @)[n % 2]", "[@, @][1]", "{1: @, 2: @}[2]", "Box(@).block", "boxed(@).block"),
    *("(lambda z: mix(z, z))(@)", "(@ if w.dropped % 3 else @)", "careful(@)", "(@ and @)"),
]
STATEMENTS = [
    *("$ = @", "$ = @", "$ = @", "@", "$, $ = @, @", "w.f, w.g = w.g, w.f", "w.box = Box(@)"),
    *("w.spare = None", "w.spare = [@]", "w.slotted = boxed(@)", "w.table = {'k': @}"),
    *("w.count += w.dropped", "w.count = (@.number, len(FREE))[1]", "x = x + TOTAL", "x += @.data"),
    *("h = @; x = x - TOTAL; del h; x = x + TOTAL", "w.items.append(@); w.items.pop(0)"),
    *("h = boxed(@); h.block = @; w.count += 1; h = None", "@.data.get()"),
    *("for t in several(@): $ = mix(t, t)", "with Box(@) as t: t = mix(t, t)"),
    "try: fail(@)\nexcept KeyError: w.count += w.dropped",
    *("for i in range(n % 3 + 1): $ = @", "i = 0\nwhile i < n % 5 + 1: $ = mix(@, @); i += 1"),
]
CHANGES = ["w.spare = Block()", "w.spare = Box(Block())", "w.f = w.g", "w.items[0] = w.box.block"]


def step_source(choose):
    def filled(form, depth=0):
        def part(mark):
            if mark == "$" or (mark == "@" and (depth > 1 or choose.random() < 0.5)):
                return choose.choice(PLACES)
            return filled(choose.choice(BLOCKS), depth + 1) if mark == "@" else mark

        return "".join(map(part, form))

    body = [filled(choose.choice(STATEMENTS)) for _ in range(choose.randint(2, 5))]
    lines = ["c = a", *body, filled("return @, b, x + TOTAL")]
    return "def step(a, b, x, n):\n" + textwrap.indent("\n".join(lines), "    ") + "\n"


def replays_of(queue, seed, folder):
    source = PRELUDE + step_source(random.Random(seed))
    (path := folder / f"step{seed}.py").write_text(source)
    print(f"seed {seed}\n{source[len(PRELUDE) :]}")

    def program(jit):
        hook, choose = ["__del__", "finalize"][seed % 2], random.Random(seed)
        space = {"SEED": floats(queue), "HOOK": hook, "f32": f32, "__name__": "generated"}
        exec(compile(source, path, "exec"), space)
        step, a, b, x = jit(space["step"]), space["Block"](), space["Block"](), floats(queue)
        for n in range(16):
            if choose.random() < 0.2:
                exec(choose.choice(CHANGES), space)
            a, b, x = step(a, b, x, n)
            yield space["LOG"][:], a.data.get(), b.data.get(), x.get(), space["TOTAL"].get()
            space["LOG"].clear()
        space["give_back"].__code__ = (lambda number, data: None).__code__

    return both_ways(program, strict=False, optimize=False)[0].stats.replays


@pytest.mark.filterwarnings("ignore:step runs as plain Python")
def test_random_steps(queue, tmp_path, request):
    seeds = range(600 if request.config.getoption("--long") else 10)
    assert sum(replays_of(queue, seed, tmp_path) for seed in seeds) > 5 * len(seeds)


def test_random_steps_whose_traces_are_abandoned(queue, tmp_path, request, hurried):
    seeds = range(200 if request.config.getoption("--long") else 10)
    assert sum(replays_of(queue, seed, tmp_path) for seed in seeds) and hurried


def test_a_wrapper_that_releases_its_buffer(queue, kernels):
    blend = kernels.blend

    class Owner:
        def __init__(self):
            self.memory = cl.Buffer(queue.context, cl.mem_flags.READ_WRITE, 32)
            cl.enqueue_fill_buffer(queue, self.memory, np.uint32(1), 0, 32)

        def __del__(self):
            self.memory.release()

    def blended(given):
        blend(queue, (8,), None, (new := Owner()).memory, given.memory)
        return new

    def program(jit):
        step, owner = jit(lambda owner: blended(blended(owner))), Owner()
        for _ in range(6):
            owner = step(owner)
            cl.enqueue_copy(queue, found := np.empty(8, np.uint32), owner.memory)
            yield found

    assert both_ways(program)[0].stats.replays == 5


def test_an_allocator_with_a_budget(queue):
    def program(jit):
        world = SimpleNamespace(used=0, most=0)

        class Counted(cl.Buffer):
            def __del__(self):
                world.used -= 1

        def allocate(size):
            world.used += 1
            world.most = max(world.most, world.used)
            return Counted(queue.context, cl.mem_flags.READ_WRITE, size)

        @jit
        def step():
            for _ in range(2):
                world.x = (world.x * f32(0.5) + f32(1)) * f32(2) - world.x

        world.x = cla.zeros(queue, 8, f32, allocator=allocate)
        for _ in range(8):
            yield step(), world.used, world.most, world.x.get()

    assert both_ways(program)[0].stats.replays >= 5


def test_a_weak_dictionary_loses_its_key_at_once(queue):
    class Key:
        pass

    def program(jit):
        world, table = Key(), weakref.WeakKeyDictionary()

        @jit
        def step():
            world.key = None
            return len(table.data)

        for n in range(6):
            table[key := Key()] = n
            world.key, key = key if n > 1 else None, None
            yield attempt(step)

    assert both_ways(program)[0].stats.replays >= 4


class Plan:
    def __del__(self):
        pass


class Field:
    def __init__(self, plan, data):
        self.plan, self.data = plan, data


class Owned(Field):
    __del__ = Plan.__del__


def swap(world):
    for _ in range(2):
        world.f.data += world.g.data
        world.f, world.g = world.g, world.f


def renew(world):
    for _ in range(2):
        world.f = Field(world.f.plan, world.f.data + world.g.data)


def go_through(world):
    for each in world.all:
        if each is world.all[0]:
            each.data.get()
        world.f.data += each.data


@pytest.mark.parametrize(("step", "kind"), [(swap, Owned), (renew, Field)])
def test_a_finalizer_that_cannot_run_costs_no_submission(queue, monkeypatch, step, kind):
    assert submissions_of(step, kind, queue, monkeypatch) == 1


def test_one_that_might_run_costs_none_for_the_objects_after_it(queue, monkeypatch):
    assert submissions_of(go_through, Owned, queue, monkeypatch) <= 2


def submissions_of(step, kind, queue, monkeypatch):
    def world():
        f, g, *rest = (kind(Plan(), floats(queue)) for _ in range(12))
        return SimpleNamespace(f=f, g=g, all=rest)

    ours, theirs, jitted = world(), world(), cmdbuf.jit(step, strict=True)
    jitted(ours)
    submissions, run = [], Segment._run
    monkeypatch.setattr(Segment, "_run", lambda *given: submissions.append(1) or run(*given))
    jitted(ours)
    step(theirs), step(theirs)
    assert np.array_equal(ours.f.data.get(), theirs.f.data.get())
    return len(submissions)


@pytest.mark.parametrize("attach", [weakref.finalize, weakref.proxy])
def test_a_callback_that_only_later_objects_have(attach):
    def program(jit):
        world, kept = SimpleNamespace(field=None, deaths=[]), []

        @jit
        def step():
            world.field = Field(None, None)
            return len(world.deaths)

        for n in range(8):
            if n % 4 == 3:
                kept.append(attach(world.field, lambda *_: world.deaths.append(1)))
            yield step()

    both_ways(program)


def test_the_search_for_finalizers_runs_none_of_the_programs_code():
    class Touchy(type):
        def __getattr__(cls, name):
            raise KeyError(name)

        def __eq__(cls, other):
            raise KeyError(other)

    class Settings(dict):
        def __init__(self, **given):
            self.__dict__ = self
            self.update(given)

    def program(jit):
        @jit
        def step(settings):
            settings.held = [Touchy]
            print(end="")
            return len(settings)

        for _ in range(3):
            yield step(Settings(get=1, held=[Touchy("Odd", (), {})(), np.empty([1] * 32, object)]))

    assert both_ways(program)[0].stats.replays == 2


def test_a_mapping_that_is_dropped_is_unmapped_before_the_next_launch(queue):
    """Only where a map is a copy, as on a GPU, would the numbers show it."""

    def program(jit):
        @jit
        def step(x, value):
            x.map_to_host()[:] = value
            x *= f32(2)

        x = floats(queue)
        for n in range(6):
            step(x, float(n))
            yield x.get()

    (step,) = both_ways(program)
    assert step.stats.replays >= 4
    last = cache_of(step).kept[-1].fragments
    assert [each.call and each.call.text for each in last[-2:]] == [None, None] and last[
        -1
    ].segments
