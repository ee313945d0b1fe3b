"""capture_step proves that a step repeats, or refuses it; and enqueue checks what it assumed."""

import array
import csv
import datetime
import functools
import gc
import io
import itertools
import json
import logging
import math
import os
import random
import threading
import time
import weakref
from collections import Counter, defaultdict, deque
from contextlib import suppress
from dataclasses import dataclass
from types import ModuleType, SimpleNamespace

import numpy as np
import pyopencl as cl
import pyopencl.array as cl_array
import pytest
from pyopencl.tools import SVMAllocator
from support import N, i32, make_queue, python, run, script

import cmdbuf
from cmdbuf import CaptureError, capture_step
from cmdbuf.capture.proof.dataflow import ValueNode
from cmdbuf.capture.proof.state import HostState

STEPS = 12
logger = logging.getLogger(__name__)


@dataclass
class Settings:
    rate: int = 2


@dataclass(frozen=True)
class Key:
    period: int
    kind: str


class Doubled:
    """A descriptor that keeps its value in the instance's dict, under its own name."""

    def __get__(self, instance, kind):
        return 2 * instance.__dict__["doubled"] + instance.count // 6

    def __set__(self, instance, value):
        vars(instance)["doubled"] = value


class Backend:
    __module__ = "numpy_backend"
    count = 0


class Model:
    """Each step below is one of its methods. All give the same commands for the first five."""

    factor, doubled = 3, Doubled()

    def __init__(self, queue, kernels):
        self.queue, self.kernel = queue, kernels.add
        self.x, self.y = (cl_array.to_device(queue, np.full(N, at, i32)) for at in (1, 2))
        self.count, self.time, self.settings = 0, 0.0, Settings()
        self.table, self.schedule = {"rate": 2}, [1] * 5 + [7] * STEPS
        self.host, self.tally, self.history = np.ones(N, i32), np.zeros(1, i32), []
        self.pending, self.seen, self.calls = deque(self.schedule), set(), Counter()
        self.by_name, self.stream = defaultdict(int), io.StringIO()
        self.rates, self.ticks = iter(self.schedule), itertools.count()
        self.generator, self.lock = (each for each in self.schedule), threading.Lock()
        self.random, self.numpy_random = random.Random(1), np.random.default_rng(1)
        self.first = self.second = self.third = self.fourth = self.fifth = 1
        self.cached = functools.lru_cache(lambda: self.table["rate"])
        self.uncached = functools.lru_cache(0)(lambda: self.tick() // 6)
        self.ragged = itertools.cycle([[1]] * 5 + [[1, 1]])
        self.doubled, self.backend, self.hooks = 1, Backend(), (1,)
        self.module = ModuleType("schedule")
        self.module.__getattr__ = lambda name: self.count // 6
        self.records = np.zeros(1, [("rate", i32)])
        self.window = np.lib.stride_tricks.sliding_window_view(self.tally, 1)
        self.alias = np.ctypeslib.as_ctypes(self.tally)
        self.arrays, self.ring = {"y": self.y, "x": self.x}, deque([self.x, self.y])
        self.by_key = {Key(period, "rate"): period for period in range(STEPS)}
        self.samples, self.writer, self.latest = array.array("d"), csv.writer(self.stream), []

    def add(self, amount):
        self.kernel(self.queue, (N,), None, self.x.data, i32(amount))

    def tick(self):
        self.count += 1
        return self.count

    @property
    def late_rate(self):
        return 1 + self.count // 6

    @functools.cached_property
    def lazy_rate(self):
        return self.settings.rate


def by_name(*steps):
    return pytest.mark.parametrize("step", steps, ids=lambda each: each.__name__)


@pytest.fixture
def model(queue, kernels):
    return Model(queue, kernels)


# Steps that do not repeat


def every_tenth_step(m):
    m.add(1)
    if m.tick() % 10 == 0:
        m.add(5)


def a_scalar_that_is_clamped(m):
    m.add(max(m.tick() - 5, 1))


def a_schedule(m):
    m.add(m.schedule[m.tick()])


def a_property(m):
    m.tick()
    m.add(m.late_rate)


def a_clock(m):
    m.add(1 + (time.time() < 0))


def a_time_that_advances(m):
    m.time += 0.1
    m.add(1 + math.floor(m.time))


def a_count_in_numpy(m):
    m.tally += 1
    m.add(1 + m.tally[0] // 6)


def a_count_by_a_view(m):
    view = m.tally[:]
    np.add(view, 1, out=view)
    m.add(1 + int(m.tally.sum()) // 6)


def a_count_by_a_method(m):
    m.tally.fill(m.tick() // 6)
    m.add(m.tally[0])


def a_count_in_a_dict(m):
    m.table["count"] = m.table.get("count", 0) + 1
    m.add(1 + m.table["count"] // 6)


def a_count_in_a_counter(m):
    m.calls["step"] += 1
    m.add(1 + m.calls["step"] // 6)


def a_count_in_a_class(m):
    type(m.settings).count = getattr(m.settings, "count", 0) + 1
    m.add(m.settings.count > 1000)


def a_count_by_setattr(m):
    setattr(m, "co" + "unt", m.count + 1)
    m.add(m.count // 6)


def a_count_through_vars(m):
    vars(m)["count"] += 1
    m.add(m.count // 6)


def the_length_of_a_history(m):
    m.history.append(0)
    m.add(1 + len(m.history) // 6)


def the_sum_of_a_history(m):
    m.history += [1]
    m.add(1 + sum(m.history) // 6)


def a_set_that_grows(m):
    m.seen.add(m.tick())
    m.add(1 + (6 in m.seen))


def an_iterator(m):
    m.add(next(m.rates))


def a_loop_over_an_iterator(m):
    for rate in itertools.islice(m.rates, 1):
        m.add(rate)


def a_generator(m):
    m.add(next(m.generator))


def a_queue_of_rates(m):
    m.add(m.pending.popleft())


def a_rotation(m):
    m.pending.rotate(-1)
    m.add(m.pending[0])


def a_delay_line(m):
    m.add(m.first)
    m.first, m.second, m.third, m.fourth, m.fifth = m.second, m.third, m.fourth, m.fifth, 9


def a_random_branch(m):
    m.add(1 + (m.random.random() > 2))


def a_random_upload(m):
    m.x.set((m.numpy_random.random(N) > 2).astype(i32))


def an_upload_that_changes_later(m):
    m.host[0] = 1 + m.tick() // 6
    m.x.set(m.host)


def a_loop_whose_length_changes(m):
    for _ in range(1 + m.tick() // 6):
        m.add(1)


def a_size_that_changes(m):
    m.kernel(m.queue, (N - m.tick() // 6,), None, m.x.data, i32(1))


def a_slice_that_moves(m):
    m.x[m.tick() // 6 :].fill(1)


def another_array_later(m):
    [m.x, m.y][m.tick() // 6 % 2].fill(1)


def a_scalar_of_an_array_expression(m):
    m.x += 2 + m.tick() // 6


def an_exception_later(m):
    with suppress(IndexError):
        m.schedule[m.tick() * 3]
        m.add(1)


def a_key_that_goes_missing(m):
    try:
        {1: 1, 2: 1, 3: 1, 4: 1}[m.tick()]
    except KeyError:
        m.add(1)
    m.add(1)


def text_that_changes(m):
    m.add(len(f"{m.tick()}"))


def a_stream_that_grows(m):
    print(file=m.stream)
    m.add(1 + len(m.stream.getvalue()) // 6)


def a_state_on_the_device(m):
    m.x += 1
    m.add(1 + m.x.get()[0] // 1000)


def lists_of_other_lengths(m):
    for rate in next(m.ragged):
        m.add(rate)


def a_tuple_that_grows_later(m):
    for rate in m.hooks:
        m.add(rate)
    m.hooks = (1, 1, 1)[: 1 + m.tick() // 6]


def an_item_that_is_none_at_first(m):
    m.add(1 if dict.fromkeys([6], 1).pop(m.tick(), None) is None else 2)


def a_default_of_another_type(m):
    m.add(2 if dict.fromkeys(range(6), 1).pop(m.tick(), None) is None else 1)


def a_number_whose_type_changes(m):
    m.add(1 + isinstance(max(1, m.tick() / 6), float))


def a_vectorized_function(m):
    m.add(np.vectorize(lambda _: m.tick() // 6, otypes=[int])(0))


def a_mask_that_changes(m):
    m.add(np.ma.array([1, 1], mask=[0, m.tick() // 6]).sum())


def a_shuffle(m):
    m.random.shuffle(rates := [1] * 99 + [2])
    m.add(rates[0])


def a_count_through_flat(m):
    m.tally.flat[0] = m.tick() // 6
    m.add(m.tally[0])


def a_count_through_out(m):
    np.floor_divide(m.tick(), 6, out=(m.tally,))
    m.add(m.tally[0])


def a_count_by_keywords(m):
    np.copyto(src=np.array([m.tick() // 6], i32), dst=m.tally)
    m.add(m.tally[0])


def a_count_behind_a_window(m):
    m.tally[0] = m.tick() // 6
    m.add(m.window[0, 0])


def a_count_behind_ctypes(m):
    m.tally[0] = m.tick() // 6
    m.add(m.alias[0])


def a_count_in_a_record(m):
    m.records[0]["rate"] = m.tick() // 6
    m.add(m.records["rate"][0])


def a_result_that_moves_later(m):
    m.table[m.tick() // 6] = m.x + 1


def a_module_named_like_numpy(m):
    m.backend.count += 1
    m.add(m.backend.count // 6)


def a_descriptor(m):
    m.tick()
    m.add(m.doubled)


def a_modules_getattr(m):
    m.tick()
    m.add(m.module.rate)


def a_sort_by_nested_items(m):
    rows = [[m.tick(), 1], [5, 2]]
    rows.sort()
    m.add(rows[0][1])


def a_dict_of_pairs(m):
    m.add(dict([["rate", m.tick() // 6]])["rate"])


def a_key_that_changes(m):
    m.add(m.by_key[Key(m.tick() // 6, "rate")])


def a_list_that_runs_out(m):
    m.schedule.pop()
    with suppress(IndexError):
        m.schedule[10]
        m.add(1)


def a_conversion_that_fails_later(m):
    try:
        int(1e308 * (m.tick() // 6 + 0.9))
    except OverflowError:
        return
    m.add(1)


def a_float_that_overflows_later(m):
    with suppress(OverflowError):
        float(1 << m.tick() * 200)
        m.add(1)


def a_file_that_may_appear(m):
    with suppress(OSError):
        np.fromfile(os.devnull)
        m.add(1)


def a_cache_that_keeps_nothing(m):
    m.add(m.uncached())


@by_name(
    a_float_that_overflows_later,
    *(every_tenth_step, a_scalar_that_is_clamped, a_schedule, a_property, a_clock),
    *(a_time_that_advances, a_count_in_numpy, a_count_by_a_view, a_count_by_a_method),
    *(a_count_in_a_dict, a_count_in_a_counter, a_count_in_a_class, a_count_by_setattr),
    *(a_count_through_vars, the_length_of_a_history, the_sum_of_a_history, a_set_that_grows),
    *(an_iterator, a_loop_over_an_iterator, a_generator, a_queue_of_rates, a_rotation),
    *(a_delay_line, a_random_branch, a_random_upload, an_upload_that_changes_later),
    *(a_loop_whose_length_changes, a_size_that_changes, a_slice_that_moves, another_array_later),
    *(a_scalar_of_an_array_expression, an_exception_later, a_key_that_goes_missing),
    *(text_that_changes, a_stream_that_grows, a_state_on_the_device),
    *(lists_of_other_lengths, a_tuple_that_grows_later, an_item_that_is_none_at_first),
    *(a_default_of_another_type, a_number_whose_type_changes, a_vectorized_function),
    *(a_mask_that_changes, a_shuffle, a_count_through_flat, a_count_through_out),
    *(a_count_by_keywords, a_count_behind_a_window, a_count_behind_ctypes, a_count_in_a_record),
    *(a_result_that_moves_later, a_module_named_like_numpy, a_descriptor, a_modules_getattr),
    *(a_sort_by_nested_items, a_dict_of_pairs, a_key_that_changes, a_list_that_runs_out),
    *(a_conversion_that_fails_later, a_file_that_may_appear),
    a_cache_that_keeps_nothing,
)
def test_a_step_that_would_differ_later_is_refused(queue, kernels, model, step):
    cause = rf"(?s){__name__.rpartition('.')[2]}.py:\d+: .*(not repeat|cannot see).*cmdbuf.jit"
    with pytest.raises(CaptureError, match=cause):
        capture_step(lambda: step(model), queue, allow_reads=True)
    eager, fresh = Model(queue, kernels), Model(queue, kernels)
    for _ in range(3):
        step(eager)
    assert (model.x.get() == eager.x.get()).all()
    # Comparing three steps does not show it.
    capture_step(lambda: step(fresh), queue, assume_repeats=True, allow_reads=True)


def test_a_refusal_names_the_line_and_the_cause(queue, model):
    line = every_tenth_step.__code__.co_firstlineno + 2
    with pytest.raises(CaptureError, match=rf":{line}: .*`model.count` changes.*reaches a branch"):
        capture_step(lambda: every_tenth_step(model), queue)


@pytest.mark.parametrize("call", [os.getpid, gc.collect, lambda: eval("1")])
def test_a_call_that_cannot_be_followed_is_refused(queue, model, call):
    with pytest.raises(CaptureError, match=r"cannot see into.*assume_repeats=True"):
        capture_step(lambda: (call(), model.add(1)), queue)


# Steps that do


def counts(m):
    m.add(1)
    m.tick()
    m.time += 0.1
    m.tally += 1
    m.calls["step"] += 1
    m.by_name["step"] += 1
    m.history.append(m.time)
    next(m.ticks)


def prints_and_logs(m):
    m.add(1)
    print(f"step {m.tick()} at {m.time:.2f}", m.settings, file=m.stream, flush=True)
    logger.debug("step %d", m.count)
    m.stream.write("%d\n" % m.count)  # noqa: UP031


def times_itself(m):
    start = time.perf_counter()
    m.add(1)
    m.time += time.perf_counter() - start


def reads_its_settings(m):
    m.add(m.settings.rate + m.table["rate"] * m.factor + m.host[3] + m.lazy_rate + m.cached())
    for _ in m.hooks:
        m.add(1)


def computes_with_numpy(m):
    weights = np.linspace(0, 1, N) * math.sqrt(m.settings.rate)
    m.y.set(np.round(10 * weights).astype(i32))
    m.x += m.y


def loops_and_branches(m):
    for at, rate in enumerate(sorted(set(m.schedule))):
        if at or rate > 0:
            m.add(rate)


def restores_what_it_changes(m):
    m.count += 1
    m.add(m.settings.rate)
    m.history.append(1)
    m.history.pop()
    m.count -= 1


def sets_before_it_reads(m):
    m.time = 2.0
    for _ in range(3):
        m.time += 1
        m.add(m.time)


def takes_a_lock(m):
    with m.lock:
        m.add(1)


def sets_up_once(m):
    if not hasattr(m, "scratch"):
        m.scratch = m.x + 1
    m.x += m.scratch


def waits(m):
    m.add(1)
    m.queue.finish()
    (m.x + m.y).finish()


def reduces(m):
    m.x[:] = m.x + cl_array.max(m.y) - cl_array.min(m.x)


def keeps_a_log(m):
    m.add(1)
    m.pending.append(max(0, m.tick() / 2))
    logging.getLogger(__name__).debug("mean %f", sum(m.pending) / len(m.pending))
    m.writer.writerow([m.count, datetime.datetime.now().strftime("%H:%M")])
    m.stream.write(json.dumps({"step": m.count}))
    m.samples.append(m.count)
    print(np.frombuffer(m.samples).mean(), file=m.stream)
    m.samples.append(m.count)


def goes_through_its_arrays(m):
    for name in sorted(m.arrays):
        m.arrays[name] += 1
    for _, each in sorted(dict(zip("ab", m.ring, strict=True)).items()):
        each += m.ring[1]


def looks_up_an_object(m):
    m.add(m.by_key[Key(m.settings.rate, "rate")] + np.r_[1, 2][1])


def waits_for_the_step_before(m):
    m.latest = [m.kernel(m.queue, (N,), None, m.x.data, i32(1), wait_for=m.latest)]


def merges_its_settings(m):
    m.add({**m.calls, **m.table, "other": 1}["rate"])


def takes_a_sub_buffer(m):
    m.kernel(m.queue, (2,), None, m.x.data[0:8], i32(1))


@by_name(
    merges_its_settings,
    *(counts, prints_and_logs, times_itself, reads_its_settings, computes_with_numpy),
    *(loops_and_branches, restores_what_it_changes, sets_before_it_reads, takes_a_lock),
    *(sets_up_once, waits, reduces, keeps_a_log, goes_through_its_arrays, looks_up_an_object),
    *(waits_for_the_step_before, takes_a_sub_buffer),
)
def test_a_step_that_repeats_is_captured(queue, kernels, model, step):
    eager = Model(queue, kernels)
    for _ in range(STEPS):
        step(eager)
    cb = capture_step(lambda: step(model), queue)
    run(cb, repeat=STEPS - 5)
    if step is waits_for_the_step_before:
        run(cb)
    else:
        step(model)  # which changes nothing that a replay relies on
    run(cb)
    assert (model.x.get() == eager.x.get()).all()


def test_a_scalar_that_changes_only_later_is_found_in_varying(queue, model):
    cb = capture_step(lambda: a_schedule(model), queue, varying="add")
    ((point, numbers),) = cb.varying.items()
    assert numbers == (1,)
    cb.update(point, args={1: cmdbuf.Series(np.array(model.schedule[4:10], i32))})
    run(cb, repeat=6)
    assert (model.x.get() == 1 + sum(model.schedule[1:10])).all()
    with pytest.raises(CaptureError, match="reaches a branch"):
        capture_step(lambda: every_tenth_step(model), queue, varying="add")


def test_a_fill_with_a_count_may_vary(queue, model):
    cb = capture_step(lambda: model.x.fill(model.tick()), queue, varying="fill")
    ((point, (number,)),) = cb.varying.items()
    cb.update(point, args={number: i32(9)})
    run(cb)
    assert (model.x.get() == 9).all()


def test_varying_has_to_name_a_kernel_of_the_step(queue, model):
    with pytest.raises(CaptureError, match="varying names 'ad', but the step has only add"):
        capture_step(lambda: model.add(1), queue, varying="ad")
    with pytest.raises(cmdbuf.Error, match="names of kernels"):
        capture_step(lambda: model.add(1), queue, varying=[model.kernel])


def test_array_expressions_on_svm_are_captured(device, svm):
    # PyOpenCL keeps its kernels by context, and on NVIDIA one that has had SVM takes no buffer.
    queue = make_queue(context := cl.Context([device]))
    x = cl_array.zeros(queue, N, i32, allocator=SVMAllocator(context, queue=queue))
    run(capture_step(lambda: x.__iadd__(x + 1), queue), repeat=2)
    assert (x.get() == 31).all()


# What enqueue reads again

CHANGES = {
    "an attribute": ("rate", lambda m: setattr(m.settings, "rate", 5)),
    "its type": ("rate", lambda m: setattr(m.settings, "rate", 2.5)),
    "its owner": ("settings", lambda m: setattr(m, "settings", Settings(5))),
    "an item": ("rate", lambda m: m.table.update(rate=5)),
    "a deleted item": ("rate", lambda m: m.table.clear()),
    "a shadowed class attribute": ("factor", lambda m: setattr(m, "factor", 5)),
    "a host array": ("host", lambda m: m.host.fill(5)),
    "its shape": ("host", lambda m: m.host.resize((1, N))),
    "a tuple's length": ("hooks", lambda m: setattr(m, "hooks", (1, 1))),
    "a cached property": ("lazy_rate", lambda m: setattr(m, "lazy_rate", 5)),
    "a device array": ("model.x", lambda m: setattr(m, "x", m.y)),
    "a method": ("add", lambda m: setattr(m, "add", print)),
}


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("change", CHANGES)
def test_enqueue_refuses_once_a_constant_has_changed(queue, model, change, nested):
    cb = capture_step(lambda: reads_its_settings(model), queue)
    if nested:
        inner, cb = cb, cmdbuf.CommandBuffer(queue)
        cb.command_buffer(inner)
        cb.finalize()
    run(cb)
    x, before = model.x, model.x.get()
    name, make_change = CHANGES[change]
    make_change(model)
    with pytest.raises(CaptureError, match=rf"py:\d+: .*{name}.* has changed.*Nothing was"):
        cb.enqueue()
    assert (x.get() == before).all()


def test_enqueue_reads_globals_closures_and_caches_again(queue, model, monkeypatch):
    rate = 1

    def step():
        model.add(rate + STEPS + model.cached())

    cb = capture_step(step, queue)
    rate = 2
    with pytest.raises(CaptureError, match=r"`rate` as constant.*from 1 to 2"):
        cb.enqueue()
    rate = 1
    with monkeypatch.context() as patch, pytest.raises(CaptureError, match="STEPS"):
        patch.setitem(globals(), "STEPS", 0)
        cb.enqueue()
    run(cb)
    assert (model.x.get() == 1 + 4 * (STEPS + 3)).all()
    model.table["rate"] = 0
    model.cached.cache_clear()
    with pytest.raises(CaptureError, match="cached"):
        cb.enqueue()


def test_an_update_or_a_rebind_accepts_the_present_state(queue, model):
    cb = capture_step(lambda: model.add(model.settings.rate), queue, mutable=True)
    model.settings.rate = 10
    cb.update(cb.find("add"), args={1: i32(10)})
    run(cb)
    old, model.x = model.x, model.y
    with pytest.raises(CaptureError, match="has changed"):
        cb.enqueue()
    cb.rebind(old, model.x)
    run(cb)
    assert (old.get()[0], model.x.get()[0]) == (17, 12)
    dropped = weakref.ref(old)
    del old, model.arrays, model.ring
    gc.collect()
    assert dropped() is None
    model.settings.rate = 11
    with pytest.raises(CaptureError, match="from 10 to 11"):
        cb.enqueue()


def test_an_update_of_varying_scalars_accepts_only_what_reaches_them(queue, model):
    def step():
        model.add(model.tick() * model.settings.rate)
        model.add(model.table["rate"])

    cb = capture_step(step, queue, varying="add")
    first, second = cb.find("add")
    model.settings.rate = 0
    cb.update(first, args={1: i32(0)})
    run(cb)
    model.table["rate"] = 100
    cb.update(first, args={1: i32(0)})
    with pytest.raises(CaptureError, match="from 2 to 100"):
        cb.enqueue()
    cb.update(second, args={1: i32(100)})
    run(cb)
    assert (model.x.get() == 1 + 2 * (1 + 2 + 3) + 2 * 4 + 100).all()


def test_an_update_of_a_fill_accepts_nothing(queue, model):
    other = cl.Buffer(queue.context, cl.mem_flags.READ_WRITE, 4)

    def step():
        cl.enqueue_fill_buffer(queue, other, i32(0), 0, 4)
        model.add(model.tick() * model.settings.rate)

    cb = capture_step(step, queue, varying="add")
    cb.update(cb.find("add"), args={1: i32(0)})
    model.settings.rate = 100
    cb.update(cb.find("fill_buffer"), pattern=i32(7))
    with pytest.raises(CaptureError, match="to 100"):
        cb.enqueue()


@pytest.mark.parametrize("pick", [lambda m: m.pending[m.tick()], lambda m: m.schedule[m.tick()]])
def test_enqueue_notices_an_item_of_another_type_that_a_later_step_would_pick(queue, model, pick):
    cb = capture_step(lambda: pick(model) is None or model.add(1), queue)
    run(cb)
    model.pending[9] = model.schedule[9] = None
    with pytest.raises(CaptureError, match="the type of the items"):
        cb.enqueue()


def test_an_argument_that_was_set_beforehand_is_a_constant_too():
    body = """
        cmdbuf.track_arguments()
        data, add = zeros(queue), kernels.add
        add.set_args(data, i32(1))
        cb = cmdbuf.capture_step(lambda: cl.enqueue_nd_range_kernel(queue, add, (N,), None), queue)
        run(cb)
        add.set_arg(1, i32(5))
        with refused(-59, "argument 1 of add", cmdbuf.CaptureError):
            cb.enqueue()
        print(download(queue, data)[0])
    """
    assert python("-c", script(body)) == "4\n"


def test_a_live_array_may_change(queue, model):
    cb = capture_step(lambda: model.x.set(model.host), queue, live=[model.host])
    model.host[:] = 9
    run(cb)
    assert (model.x.get() == 9).all()


def test_a_result_that_is_replaced_is_noticed(queue, model):
    latest = SimpleNamespace()
    cb = capture_step(lambda: setattr(latest, "sum", model.x + model.y), queue)
    model.x.fill(5)
    run(cb)
    assert (latest.sum.get() == 7).all()
    latest.sum = model.y
    with pytest.raises(CaptureError, match=r"latest\.sum"):
        cb.enqueue()


def test_arrays_that_are_frozen_out_of_the_collectors_sight_get_their_events(queue, model):
    gc.freeze()
    try:
        cb = capture_step(lambda: model.x.__iadd__(1), queue)
    finally:
        gc.unfreeze()
    assert [cb.enqueue(repeat=50).event] == model.x.events
    assert (model.x.get(make_queue(queue.context)) == 54).all()


def test_a_dropped_buffer_keeps_none_of_the_programs_objects(queue, kernels):
    model = Model(queue, kernels)
    cb = capture_step(functools.partial(reads_its_settings, model), queue)
    run(cb)
    references = weakref.ref(model), weakref.ref(model.x)
    del model
    cb.release()
    gc.collect()
    assert [each() for each in references] == [None, None]


def test_a_new_object_inherits_nothing_from_a_dead_one_at_its_address(queue, monkeypatch):
    x, made_of = cl_array.zeros(queue, 8, i32), HostState.made_of

    def after_a_dead_one(state, holder):
        if type(holder) is dict and "rate" in holder and not state.is_new(holder):
            state.note_new(holder, ValueNode(cause="it is dead"))
        return made_of(state, holder)

    def step():
        weakref.ref(settings := Settings(x))  # which makes it a real object
        settings.rate += i32(1)

    monkeypatch.setattr(HostState, "made_of", after_a_dead_one)
    run(capture_step(step, queue))
    assert (x.get() == 4).all()
