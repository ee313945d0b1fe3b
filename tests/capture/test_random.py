"""Seeded random array programs: captured and replayed, against the same steps run eagerly."""

import random
from collections import Counter

import numpy as np
import pyopencl as cl
import pyopencl.array as cl_array
import pyopencl.tools
from support import N, finish, make_queue

import cmdbuf

u32 = np.uint32
STATES, TEMPORARIES = 4, 3
LINKS = ["barrier", "marker", "wait", "wait_for_events", "finish", "map"]
FLAWS = ["changing_scalar", "rebound_state", "moving_slice", "changing_upload", "plain_read"]


class Choices:
    """Make seeded choices in plain Python, so that the proof can follow them."""

    def __init__(self, seed):
        self.state = seed

    def randrange(self, stop):
        self.state = (self.state * 6364136223846793005 + 1442695040888963407) % 2**64
        return (self.state >> 33) % stop

    def randint(self, low, high):
        return low + self.randrange(high + 1 - low)

    def choice(self, items):
        return items[self.randrange(len(items))]

    def sample(self, items, count):
        start = self.randrange(len(items))
        return [items[(start + at) % len(items)] for at in range(count)]


class Program:
    """Two of one seed are the same program, each on memory of its own.

    An operation is a method that takes a queue and a source of choices. It makes the same choices
    at every step, and returns its event. A link orders it before the next.
    """

    def __init__(self, seed, queues, kernels):
        choices = random.Random(seed)
        self.seed, self.steps, is_proved = seed, 0, seed % 2
        self.links = LINKS if is_proved else [*LINKS, "poll"]  # which is a branch on the clock
        self.queues = choices.sample(queues, choices.choice([1, 1, 2, 3]))
        self.pool = choices.choice(
            [None, cl.tools.MemoryPool(cl.tools.ImmediateAllocator(queues[0]))]
        )
        self.states = [
            cl_array.to_device(queues[0], self.noise(choices), allocator=self.pool)
            for _ in range(STATES)
        ]
        finish(queues[0])  # a blocking write may return before another queue sees its data
        self.temporaries, self.latest = {}, None
        self.batch, self.result = np.zeros((2, N), u32), np.zeros(N, u32)
        self.blend, self.inner = kernels.blend, cmdbuf.CommandBuffer(queues[0])
        self.inner.nd_range_kernel(kernels.stir, (N,), None, self.states[0].data, u32(seed))
        self.inner.finalize()
        self.spare = cl.Buffer(queues[0].context, cl.mem_flags.READ_WRITE, 4)
        self.operations = choices.choices(OPERATIONS, k=choices.randint(2, 14))
        self.operations += ["add_in_place", "keep_result"]
        self.flaw = choices.choice(FLAWS) if choices.random() < 0.15 else None
        if self.flaw:
            self.operations.insert(choices.randrange(len(self.operations)), self.flaw)
        uses = {"live_upload": self.batch, "live_read": self.result}
        self.options = {
            "live": [array for name, array in uses.items() if name in self.operations],
            "allow_reads": self.flaw != "plain_read",
            "assume_repeats": not is_proved,
        }

    def step(self):
        self.steps += 1
        choices = Choices(self.seed)
        queue = first = self.queues[0]
        for count, name in enumerate(self.operations, 1):
            event = getattr(self, name)(queue, choices)
            following = first if count == len(self.operations) else choices.choice(self.queues)
            self.link(event, queue, following, choices.choice(self.links))
            queue = following
        self.temporaries.clear()

    def link(self, event, queue, following, how):
        is_ordered = (
            not queue.properties & cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE
        )
        if queue is following and is_ordered and how in ("barrier", "marker", "map"):
            return
        queue.flush()
        if how in ("barrier", "marker"):
            event = event if how == "barrier" else cl.enqueue_marker(queue, [event])
            queue.flush()
            cl.enqueue_barrier(following, [event])
        elif how == "map" and self.options["allow_reads"]:
            view, _ = cl.enqueue_map_buffer(queue, self.spare, cl.map_flags.READ, 0, (1,), u32)
            view.base.release(queue, [event]).wait()
        elif how == "poll":
            while event.command_execution_status:
                pass
        elif how == "wait_for_events":
            cl.wait_for_events([event])
        else:
            event.wait() if how == "wait" else finish(queue)

    def stream(self, number):
        self.batch[:] = np.arange(2 * N).reshape(2, N) * number

    def outcome(self, reader):
        arrays = [*self.states, self.latest]
        return [self.result.tolist(), *(array.get(reader).tolist() for array in arrays)]

    @staticmethod
    def noise(choices):
        return (np.arange(N, dtype=u32) + u32(1)) * u32(choices.randrange(1 << 30))

    def pick(self, queue, choices, count):
        arrays = choices.sample([*self.states, *self.temporaries.values()], count)
        return [array.with_queue(queue) for array in arrays]

    def store(self, choices, array):
        self.temporaries[choices.randrange(TEMPORARIES)] = array
        return array.events[-1]

    def combine(self, queue, choices):
        a, b = self.pick(queue, choices, 2)
        return self.store(choices, choices.choice([a.__add__, a.__mul__, a.__xor__])(b))

    def scale(self, queue, choices):
        (a,) = self.pick(queue, choices, 1)
        return self.store(choices, a * u32(3 + 2 * choices.randrange(48)))

    def duplicate(self, queue, choices):
        return self.store(choices, self.pick(queue, choices, 1)[0].copy())

    def add_in_place(self, queue, choices):
        a, b = self.pick(queue, choices, 2)
        a += b
        return a.events[-1]

    def views(self, queue, choices):
        size = choices.randint(1, N)
        starts = [choices.randint(0, N - size) for _ in range(2)]
        arrays = self.pick(queue, choices, 2)
        return [array[at : at + size] for array, at in zip(arrays, starts, strict=True)]

    def add_view(self, queue, choices):
        a, b = self.views(queue, choices)
        a += b
        return a.events[-1]

    def assign_view(self, queue, choices):
        a, b = self.views(queue, choices)
        a[:] = b
        return a.events[-1]

    def fill_view(self, queue, choices):
        return self.views(queue, choices)[0].fill(u32(choices.randrange(99))).events[-1]

    def raw_kernel(self, queue, choices):
        a, b = self.pick(queue, choices, 2)
        a.add_event(event := self.blend(queue, (N,), None, a.data, b.data))
        return event

    def other_buffer(self, queue, choices):
        event = self.inner.enqueue(queue, repeat=choices.randint(1, 3)).event
        self.states[0].add_event(event)
        return event

    def upload(self, queue, choices):
        array = cl_array.to_device(queue, self.noise(choices), allocator=self.pool)
        return self.store(choices, array)

    def live_upload(self, queue, choices):
        (a,) = self.pick(queue, choices, 1)
        a.set(self.batch[choices.randrange(2)])
        return a.events[-1]

    def live_read(self, queue, choices):
        (a,) = self.pick(queue, choices, 1)
        return cl.enqueue_copy(queue, choices.choice([self.result, self.result.data]), a.data)

    def keep_result(self, queue, choices):
        a, b = self.pick(queue, choices, 2)
        self.latest = a + b
        return self.latest.events[-1]

    def changing_scalar(self, queue, choices):
        return self.states[1].with_queue(queue).fill(u32(self.steps)).events[-1]

    def rebound_state(self, queue, choices):
        self.states[1] = self.states[1].with_queue(queue) * u32(3)
        return self.states[1].events[-1]

    def moving_slice(self, queue, choices):
        return self.states[2].with_queue(queue)[self.steps :][:4].fill(u32(1)).events[-1]

    def changing_upload(self, queue, choices):
        self.states[3].set(np.full(N, self.steps, u32), queue)
        return self.states[3].events[-1]

    def plain_read(self, queue, choices):
        self.states[3].get(queue)
        return self.states[3].events[-1]


OPERATIONS = [
    *("combine", "combine", "scale", "duplicate", "add_in_place", "add_view", "assign_view"),
    *("fill_view", "raw_kernel", "other_buffer", "upload", "live_upload", "live_read"),
]


def run_both_ways(seed, queues, reader, kernels):
    eager, program = (Program(seed, queues, kernels) for _ in range(2))
    repeats = random.Random(seed).choices([1, 1, 2, 3], k=3)
    for number, repeat in enumerate([3, *repeats]):
        eager.stream(number)
        for _ in range(repeat):
            eager.step()
    for queue in queues:
        finish(queue)

    try:
        cb, refusal = cmdbuf.capture_step(program.step, program.queues, **program.options), ""
    except cmdbuf.CaptureError as error:
        cb, refusal = None, str(error)
    assert bool(refusal) == bool(program.flaw), refusal
    assert program.steps == 3
    later = [cl_array.empty(reader, N, u32, allocator=program.pool) for _ in range(TEMPORARIES + 2)]
    for queue in queues if program.pool else ():
        finish(queue)  # a pool's free blocks may still be in use, as they are eagerly
    for array in later:
        array.fill(u32(7)).finish()
    for number, repeat in enumerate(repeats, 1):
        program.stream(number)
        if cb:
            cb.enqueue(repeat=repeat)
        for _ in range(0 if cb else repeat):
            program.step()
    for queue in () if cb else queues:
        finish(queue)
    assert program.outcome(reader) == eager.outcome(reader)
    assert all((array.get() == 7).all() for array in later)
    if cb:
        cb.finish()
    return "captured" if cb else "refused"


def test_random_programs_replay_as_they_run(request, context, device, kernels):
    count = 1500 if request.config.getoption("--long", default=False) else 40
    can_reorder = (
        device.queue_properties & cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE
    )
    queues = [make_queue(context), make_queue(context), make_queue(context, not can_reorder)]
    reader, outcomes = make_queue(context), Counter()
    for seed in range(count):
        try:
            outcomes[run_both_ways(seed, queues, reader, kernels)] += 1
        except BaseException as error:
            error.add_note(f"seed {seed}: {Program(seed, queues, kernels).operations}")
            raise
    print(f"{count} programs: {dict(outcomes)}")
    assert outcomes["captured"] > 0.7 * count
    assert outcomes["refused"]
