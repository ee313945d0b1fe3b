"""Random step functions, whose world is changed at random moments: jitted against undecorated."""

import random
from functools import partial

import pytest
from jit_support import attempt, both_ways, floats, observed
from support import Kernels

import cmdbuf
from cmdbuf.jit.runtime.segment import Segment

PRELUDE = """
import math, types
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
import numpy as np, pyopencl as cl, pyopencl.array as cla
from pyopencl import clmath, clrandom
HOST, SECOND = np.zeros(8, np.float32), cl.CommandQueue(queue.context)

def peek(x):  # without its events
    cl.enqueue_copy(SECOND, seen := np.empty(8, np.float32), x.data)
    return seen

def watch(x):
    with ThreadPoolExecutor(1) as thread:
        LOG.append((thread.submit(peek, x).result(), thread.submit(HOST.copy).result()))

f32, RATE, TABLE, WEIGHTS, LOG = np.float32, 0.5, [1.0, 2, 0.25], np.ones(3), []

def helper(x, by=1):
    return x * f32(by) if by else x

class World:
    def __init__(self, queue):
        self.f, self.g, self.h = (cla.to_device(queue, np.linspace(n, 1, 8, dtype=f32)) for n in range(3))
        self.items, self.table = [self.f + self.g, self.h], {"k": 1, "x": self.g}
        self.state = defaultdict(self.h.copy, {self: self.f})
        self.t, self.count, self.queue, self.other = 0.0, 0, queue, self
        self.rng = clrandom.PhiloxGenerator(queue.context, seed=1)

    @property
    def phase(self):
        return self.count % 3

    def mix(self, x):
        self.count += 1
        return x - self.other.g
"""
ARRAYS = [
    "x",
    "y",
    "w.f",
    "w.g",
    "w.other.f",
    "w.items[0]",
    "w.items[-1]",
    "w.table['x']",
    "w.state[w]",
    "w.state[w.other]",
]
NUMBERS = ["RATE", "w.t", "w.other.t", "w.count", "w.table['k']", "TABLE[1]", "t"]
CHANGES = [
    "RATE = RATE * -0.5",
    "RATE = 1",
    "TABLE[1] += 1",
    "TABLE.reverse()",
    "WEIGHTS[1] = n",
    "helper = lambda x, by=2: x + f32(by)",
    "w.f = w.g",
    "w.f, w.g = w.f.copy(), w.g[:]",
    "w.items.append(w.h + w.h)",
    "w.items[0] = w.f",
    "w.table = dict(w.table, k=0)",
    "w.other = World(w.queue)",
    "w.other = w",
    "w.state.clear()",
    "w.t = f32(w.t)",
    "w.rng.counter[0] = w.rng.counter_max - 12",
    "w.rng.uniform(w.queue, 3, f32)",
    "w.h.fill(f32(n))",
    "x = w.h",
]


class Writer:
    def __init__(self, seed):
        self.choose = random.Random(seed)

    def pick(self, *forms):
        """A form has @ for an array, # for a number, ? for a condition, and $ for a statement."""
        parts = {"@": self.array, "#": self.number, "?": self.condition, "$": self.statement}
        self.depth += 1
        text = "".join(parts[c]() if c in parts else c for c in self.choose.choice(forms))
        self.depth -= 1
        return text

    depth = 0

    def number(self):
        leaves = [
            *NUMBERS,
            "n",
            "2",
            "0.5",
            "w.phase",
            "WEIGHTS[1]",
            "TABLE[n % 3]",
            "len(w.items)",
        ]
        forms = ["(# + #)", "(# * 0.5)", "math.sin(#)", "np.cos(#)", "min(#, 2)", "(# if ? else 0)"]
        return self.pick(
            *leaves, *forms * (self.depth < 4), "float(@[2].get())" if self.depth < 3 else "1"
        )

    def array(self):
        forms = ["(@ + @)", "(@ - f32(#))", "(f32(#) * @)", "clmath.tanh(@)", "helper(@, #)"]
        forms += ["helper(@)", "w.mix(@)", "@.copy()", "w.rng.uniform(w.queue, 8, f32)"]
        return self.pick(*ARRAYS, *forms * 2 * (self.depth < 4))

    def condition(self):
        forms = ["n % 7 == 6", "n > 17", "w.phase", "# > 1", "w.f is w.g", "'z' in w.table"]
        return self.pick(*forms, "cla.max(x).get() > 1")

    def statement(self):
        a, b = self.choose.sample(ARRAYS, 2)
        number, tame = self.choose.choice(NUMBERS), "clmath.sin(@)"
        forms = [
            f"{a} = {tame}",
            f"{a} += {tame}",
            f"{a}, {b} = {b}, {a}",
            f"{a}[n % 4 : n % 4 + 3] = @.copy()[1:4]",  # or it could race with itself
        ]
        forms += [f"{number} = math.cos(#)", f"{number} += 1", "LOG.append(#)", "LOG.append(@)"]
        forms += ["w.table['z'] = #", "WEIGHTS[1] = math.sin(#)", "t = t + 1 / (n % 11)"]
        return self.pick(
            *forms, f"{a}.set(np.full(8, #, f32))", f"add(w.queue, (8,), None, {a}.data, f32(#))"
        )

    def step(self):
        heads = ["if True:", "if True:", "if ?:", "for _ in range(2):"]
        body = "".join(
            f"    {self.pick(*heads)} {self.statement()}\n"
            for _ in range(self.choose.randint(2, 6))
        )
        result = self.pick("@", "y", "#", "[@, w.f]", "{'n': #, 'x': x}")
        return f"def step(w, x, t, n):\n    global RATE\n    y = w.h\n{body}    return x, t, {result}\n"


class LapWriter(Writer):
    """Of steps with loops that hand something to Python in each lap, and may stop after any."""

    def loop(self, indent, name):
        head = self.choose.choice(
            ["for {} in range(40):", "for {} in range(n % 9):", "while True:"]
        )
        lines = [self.statement() for _ in range(self.choose.randint(1, 3))]
        lines += self.choose.sample(
            ["x, y = y, x", "y = x", "box[0] = x", "box = [box[0]]", "x = box[0]", "t = k", "y = y[:]"], 2
        )  # fmt: skip
        lines += self.pick("str(print(end=''))", "y.get()"), "k += 1", self.pick("if ?: x = @")
        self.choose.shuffle(lines)
        lines.append(self.pick("if k % 7 == n % 7 or k > 20: break", "if k > n % 9: break"))
        inner = (
            self.loop(indent + "    ", "j") if name == "i" and self.choose.random() < 0.3 else ""
        )
        head = f"{indent}{head.format(name)}\n"
        return head + "".join(f"{indent}    {each}\n" for each in lines) + inner

    def step(self):
        start = "def laps(w, x, y, t, n, box):\n    global RATE\n    k = 0\n"
        rest = "def step(w, x, t, n):\n    box = [x + x]\n    x, t, rest = laps(w, box[0], w.h, t, n, box)\n    return x, t, (rest, box)\n"
        return f"{start}{self.loop('    ', 'i')}    return x, t, (y, k, box)\n{rest}"


class WaitWriter(Writer):
    """Of steps that wait, upload, read and preset arguments, and then count on what they did."""

    def statement(self):
        a = self.choose.choice(ARRAYS)
        launch = f"add(w.queue, (8,), None, {a}.data, f32(#))"
        waits = [
            f"{launch}.wait()",
            f"cl.wait_for_events([{launch}])",
            f"{launch}; w.queue.finish()",
            f"{a} += clmath.sin(@); {a}.finish()",
            f"cl.enqueue_copy(w.queue, {a}.data, np.full(8, #, f32))",
            f"cl.enqueue_copy(w.queue, {a}.data, HOST)",
            f"cl.enqueue_copy(w.queue, HOST, {a}.data, is_blocking=False).wait()",
            f"cl.enqueue_copy(w.queue, HOST, {a}.data)",
            f"add.set_args({a}.data, f32(1)); cl.enqueue_nd_range_kernel(w.queue, add, (8,), None).wait()",
        ]
        # Each wait is for all that the queue has, so another queue may then look.
        uses = ["", "", "; t = float(HOST[1])", f"; LOG.append(peek({a}))", f"; watch({a})"]
        uses += [f"; LOG.append({a}.with_queue(SECOND).copy().get())", "; HOST[1] = t"]
        if self.choose.random() < 0.3:
            return super().statement()
        return self.pick(*waits) + self.choose.choice(uses)


def replays_of(queue, add, seed, folder, writer):
    source = PRELUDE + writer(seed).step()
    (path := folder / f"step{seed}.py").write_text(source)
    print(f"seed {seed}\n{source[len(PRELUDE) :]}")

    def program(jit):
        space, choose = {"add": add, "queue": queue, "__name__": "generated"}, random.Random(seed)
        exec(compile(source, path, "exec"), space)
        step = jit(space["step"])
        exec("w = World(queue); x, t = w.f + w.f, 0.25", space)
        for n in range(40):
            space["n"] = n
            if choose.random() < 0.15:
                exec(choose.choice(CHANGES), space)
            result = attempt(step, space["w"], space["x"], space["t"], n)
            if isinstance(result, tuple):
                space["x"], space["t"], _ = result
            yield (
                result,
                [space[name] for name in ("w", "x", "RATE", "TABLE", "WEIGHTS", "HOST")],
                space["LOG"][-2:],
            )
        yield space["LOG"]

    return both_ways(program, strict=False, optimize=seed % 8 == 0)[0].stats.replays


LOOP = """
def body(state):
    x, t, n, count, _ = state
    x, t, result = step(w, x, t, n)
    return x, t, n + 1, count + f32(1), result

def loop(state, steps, kind):
    last = state[3] + f32(steps)
    if kind == "while_loop":
        return cmdbuf.while_loop(lambda state: state[3] < last, body, state)
    if kind == "scan":
        return cmdbuf.scan(lambda state, _: (body(state), None), state, length=steps)[0]
    for _ in range(steps):
        state = body(state)
    return state
"""


class QuietWriter(Writer):
    """Of steps that hand nothing to Python, so that a loop can run them ahead."""

    def pick(self, *forms):
        loud = ".get()", ".set(", "WEIGHTS[1] =", "?:", " if ?", "% 11"
        return super().pick(*(each for each in forms if not any(part in each for part in loud)))


def loops_of(queue, add, seed, folder, kind):
    source = PRELUDE + QuietWriter(seed).step() + LOOP
    (path := folder / f"loop{seed}.py").write_text(source)
    print(f"seed {seed}\n{source[len(PRELUDE) : -len(LOOP)]}")
    space = {"add": add, "queue": queue, "cmdbuf": cmdbuf, "__name__": "generated"}
    choose = random.Random(seed)
    exec(compile(source, path, "exec"), space)
    exec("w = World(queue); x = w.f + w.f", space)
    state = space["x"], 0.25, 0, floats(queue, [0]), None
    for n in range(5):
        state = space["loop"](state, choose.randint(1, 40), kind)
        yield observed((state, [space[name] for name in ("w", "RATE", "TABLE", "LOG")]))
        exec(choose.choice(CHANGES), space | {"n": n})


@pytest.fixture
def add(context):
    source = "kernel void add(global float *x, float k) { x[get_global_id(0)] += k; }"
    return Kernels(context, source).add


@pytest.mark.filterwarnings("ignore:.* runs as plain Python")
def test_random_loops(queue, add, device, tmp_path, request, monkeypatch):
    counts, submit = [], Segment.submit_many
    monkeypatch.setattr(Segment, "submit_many", lambda *a: counts.append(a[2]) or submit(*a))
    if device.platform.name == "Oclgrind":
        pytest.skip("the device is a simulator, too slow for these loops")
    for seed in range(300 if request.config.getoption("--long") else 6):
        run = partial(loops_of, queue, add, seed, tmp_path)
        assert list(run(("while_loop", "scan")[seed % 2])) == list(run("plain"))
    print(f"{len(counts)} submissions of several steps")
    assert max(counts) > 8


@pytest.mark.filterwarnings("ignore:step runs as plain Python")
@pytest.mark.parametrize("writer", [Writer, LapWriter, WaitWriter])
def test_random_steps(writer, queue, add, device, tmp_path, request):
    is_simulated = device.platform.name == "Oclgrind"
    seeds = range(400 if request.config.getoption("--long") else 3 if is_simulated else 12)
    seeds = seeds[: len(seeds) // 4 + 1] if writer is LapWriter else seeds
    replays = sum(replays_of(queue, add, seed, tmp_path, writer) for seed in seeds)
    print(f"{len(seeds)} steps: {replays} of {40 * len(seeds)} calls replayed")
    assert replays > 20 * len(seeds)


@pytest.mark.filterwarnings("ignore:step runs as plain Python")
@pytest.mark.parametrize("writer", [Writer, LapWriter])
def test_random_steps_whose_traces_are_abandoned(writer, queue, add, tmp_path, request, hurried):
    seeds = range(100 if request.config.getoption("--long") else 3)
    assert sum(replays_of(queue, add, seed, tmp_path, writer) for seed in seeds) and hurried
