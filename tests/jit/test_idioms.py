"""What libraries' code does on its way to a launch, with none of it handed to Python."""

import sys
from collections import OrderedDict, defaultdict
from itertools import chain
from types import MappingProxyType, SimpleNamespace

import numpy as np
import pyopencl as cl
import pyopencl.array as cla
import pytest
from jit_support import attempt, both_ways, floats
from pytools import memoize_method
from support import Kernels

import cmdbuf

f32 = np.float32
SOURCE = """
kernel void axpy(global float *y, global const float *x, float a) {
    y[get_global_id(0)] += a * x[get_global_id(0)];
}
kernel void twice(global float *y, global const float *x) {
    y[get_global_id(0)] = 2 * x[get_global_id(0)];
}"""


def latest(step):
    return step.explain(verbose=True).split("\n\n")[-1]


def is_one_segment(step):
    return "Calls Python" not in latest(step) and latest(step).count("Launches") == 1


@pytest.fixture
def kernels(context):
    return Kernels(context, SOURCE)


@pytest.mark.parametrize(("is_typed", "optimize"), [(False, True), (True, False)])
def test_arguments_that_are_set_within_the_step(queue, kernels, optimize, is_typed):
    axpy = kernels.axpy
    if is_typed:
        axpy.set_scalar_arg_dtypes([None, None, f32])

    def program(jit):
        @jit
        def step(x, y, t):
            axpy.set_args(y.data, x.data, t if is_typed else f32(t))
            cl.enqueue_nd_range_kernel(queue, axpy, x.shape, None)
            axpy.set_arg(2, f32(0.5))
            cl.enqueue_nd_range_kernel(queue, axpy, (4,), None, global_work_offset=(2,))
            axpy.set_arg(0, x.data)

        x, y = floats(queue), floats(queue)
        for n in range(8):
            step(x, y, 0.25 * n)
            cl.enqueue_nd_range_kernel(queue, axpy, x.shape, None)  # as the step has left it
            yield x, y
            x, y = y, x

    (step,) = both_ways(program, optimize=optimize)
    assert step.stats.replays == 7 and is_one_segment(step)


def test_arguments_that_were_partly_set_before_the_step(queue, kernels):
    axpy = kernels.axpy

    def program(jit):
        @jit
        def step(x, t):
            x += 1
            axpy.set_arg(2, f32(t))
            cl.enqueue_nd_range_kernel(queue, axpy, x.shape, None)

        x, others = floats(queue), [floats(queue), floats(queue)]
        for n in range(8):
            axpy.set_args(others[n % 2].data, x.data, f32(0))
            step(x, float(n))
            yield x, others

    (step,) = both_ways(program)
    assert step.stats.replays >= 6


@pytest.mark.parametrize("is_returned", [False, True])
def test_a_temporary_that_is_released(queue, kernels, is_returned):
    axpy, twice = kernels.axpy, kernels.twice

    def program(jit):
        @jit
        def step(x):
            scratch = cl.tools.DeferredAllocator(queue.context)(x.nbytes)
            twice(queue, x.shape, None, scratch, x.data)
            axpy(queue, x.shape, None, x.data, scratch, f32(0.25))
            scratch.release()
            return scratch if is_returned else None

        x = floats(queue)
        for _ in range(5):
            scratch = step(x)
            yield x, scratch and type(attempt(scratch.release)).__name__

    (step,) = both_ways(program)
    assert step.stats.replays == 4 and is_one_segment(step)


def test_releasing_what_a_buffer_has_recorded_is_put_off(queue, kernels):
    release = cmdbuf.jit(lambda memory: memory.release(), strict=True)
    for _ in range(3):
        x, y = floats(queue), floats(queue)
        cb = cmdbuf.CommandBuffer(queue)
        cb.nd_range_kernel(kernels.twice, x.shape, None, y.data, x.data)
        cb.finalize()
        release(x.data)
        with pytest.raises(cmdbuf.Error, match="released twice"):
            x.data.release()
        cb.enqueue().wait()
        assert (y.get() == 2 * np.arange(8)).all()
    assert release.stats.replays == 2


WAITS = {
    "extend": lambda x, y: (waits := [], waits.extend(x.events), waits.extend(y.events))[0],
    "sum": lambda x, y: x.events + y.events,
    "list": lambda x, y: list(x.events) if x.events else [],
    "stars": lambda x, y: [*x.events, *y.events],
}


@pytest.mark.parametrize("waits_of", WAITS.values(), ids=WAITS)
def test_an_arrays_events_are_passed_on_uncounted(queue, kernels, waits_of):
    axpy = kernels.axpy

    def program(jit):
        @jit
        def step(x, y):
            for _ in range(3):
                x += 1
                done = axpy(queue, x.shape, None, y.data, x.data, f32(1), wait_for=waits_of(x, y))
                y.add_event(done)

        x, y = floats(queue), floats(queue)
        for n in range(12):
            for _ in range(n % 5):
                y += 1
            step(x, y)
        yield x, y

    (step,) = both_ways(program)
    assert step.stats.traces == 1 and is_one_segment(step)


@pytest.mark.parametrize("how", ["cleared", "appended", "replaced"])
def test_no_event_is_lost(queue, kernels, how):
    """The launch is on another queue than the one that a user event holds up."""
    other, twice = cl.CommandQueue(queue.context), kernels.twice

    @cmdbuf.jit(strict=True)
    def step(x, y, filled):
        if how == "appended":
            x.events.append(filled)
        if how == "replaced":
            x.events[0] = filled
        waits = list(x.events)
        if how == "cleared":
            x.events.clear()
        return twice(other, x.shape, None, y.data, x.data, wait_for=waits)

    for n in range(4):
        x, y, gate = floats(queue), floats(queue), cl.UserEvent(queue.context)
        filled = cl.enqueue_fill_buffer(queue, x.data, f32(n), 0, x.nbytes, wait_for=[gate])
        x.events[:] = {"cleared": [filled], "replaced": y.events}.get(how, [])
        done = step(x, y, filled)
        other.flush()
        cla.zeros(cl.CommandQueue(queue.context), 1, f32).get()  # time for it to run too soon
        gate.set_status(cl.command_execution_status.COMPLETE)
        done.wait()
        assert (y.get() == 2 * n).all()
    assert step.stats.replays == 3


def test_events_that_are_counted(queue):
    def program(jit):
        @jit
        def step(x):
            before = list(x.events)
            x += 1
            return len(before), bool(before), len(x.events) > 0, [type(each) for each in before]

        for n in 0, 1, 1, 0, 1:
            x = floats(queue)
            x.events[:] = [cl.enqueue_marker(queue)] * n
            queue.finish()  # or how many are left after the call would be a matter of timing
            yield str(step(x))

    (step,) = both_ways(program)
    assert step.stats.replays == 3


def test_lookups_that_fail_and_are_caught(queue):
    def program(jit):
        table, settings = {}, SimpleNamespace()

        @jit
        def step(x, **options):
            try:
                gain = table["gain"]
            except KeyError:
                gain = 2
            try:
                shift = settings.shift
            except (AttributeError, KeyError):
                try:
                    shift = options.pop("shift")
                except KeyError:
                    shift = 1
            return x * f32(gain) + f32(shift)

        for n in range(16):
            if n == 4:
                table["gain"] = 3
            if n == 8:
                settings.shift = 5
            if n == 12:
                table.clear()
            yield step(floats(queue))

    (step,) = both_ways(program)
    assert step.stats.replays == 12 and is_one_segment(step)


@pytest.mark.filterwarnings("ignore:.* runs as plain Python")
@pytest.mark.parametrize("how", ["named", "current", "again", "uncaught"])
def test_a_caught_error_that_is_looked_at(how):
    def program(jit):
        def current():
            return sys.exception()

        @jit
        def step(table, key):
            if how == "named":
                try:
                    return table[key]
                except KeyError as error:
                    return error
            try:
                return table[key] if how != "uncaught" else table.missing
            except KeyError:
                if how == "again":
                    raise
                return current()

        for key in "abcdefgh":
            yield attempt(step, {"a": 1, "e": 2}, key)

    both_ways(program, strict=False)


class Kind(int):
    pass


@pytest.mark.parametrize("mapping", [dict, OrderedDict])
def test_iterators_views_and_sets(queue, mapping):
    def program(jit):
        weights, required, first = mapping(a=1, b=2, c=3), {"a", "b"}, Kind(1)
        stop = Kind(1)

        @jit
        def step(x):
            names, bound = iter(MappingProxyType(weights).items()), mapping()
            while True:
                try:
                    name, weight = next(names)
                except StopIteration:
                    break
                bound[name] = x * f32(weight)
                if first == stop:
                    break
            for name, weight in chain([("z", 4)], names):
                bound[name] = x + f32(weight)
            is_whole = required <= set(bound.keys()) and "c" not in required
            return bound, is_whole, next(names, "ended"), "z" in bound.keys()  # noqa: SIM118

        for n in range(16):
            if n == 4:
                del weights["a"]
            if n == 8:
                required.discard("a")
            if n == 12:
                weights["b"] = 7
            yield step(floats(queue))

    (step,) = both_ways(program)
    assert step.stats.replays >= 11
    (first,) = (
        each for each in step.explain(verbose=True).split("\n\n") if each.startswith("Trace 1")
    )
    assert "Calls Python" not in first


def test_a_loop_that_advances_an_iterator_is_closed(queue):
    def program(jit):
        gains = [1 + n / 1000 for n in range(500)]

        @jit
        def step(x, bound):
            each = iter(gains)
            while cla.max(x).get() < bound:
                x = x * f32(next(each))
            return x, next(each)

        yield from (step(floats(queue), 8.0 + 3 * n) for n in range(12))

    (step,) = both_ways(program)
    assert step.stats.replays >= 8, step.explain(verbose=True)


def test_iterators_views_and_sets_that_are_returned():
    def program(jit):
        items, table = [1, 2, 3], {"a": 1, "b": 2}

        @jit
        def step(n):
            begun, ended, pairs = iter(items), iter(items), iter(table.items())
            own = OrderedDict(n=n)
            made = own.values(), MappingProxyType(own), {n, 9, "a"} - {"a"}, set((n, 1))  # noqa: C405
            own["m"] = next(begun), list(ended), next(pairs)
            return begun, ended, pairs, *made

        for n in range(5):
            results = step(n)
            items.append(0)
            yield [(type(each).__name__, list(each)) for each in results]
            items.pop()

    (step,) = both_ways(program)
    assert step.stats.replays == 3


@pytest.mark.parametrize("mapping", [dict, OrderedDict, defaultdict])
def test_a_dict_that_grows_while_it_is_gone_through(mapping):
    def program(jit):
        @jit
        def step(table):
            for key in table:
                table[key * 2] = 0

        yield attempt(step, table := mapping(a=1, b=2)), table

    both_ways(program)


def test_a_memoized_method(queue):
    class Model:
        @memoize_method
        def weights(self, n):
            return floats(queue) * n

    def program(jit):
        model = Model()
        step = jit(lambda x: (x + 1) * model.weights(3))
        for _ in range(8):
            yield step(floats(queue))

    (step,) = both_ways(program)
    assert step.stats.replays == 6 and is_one_segment(step)


SOURCELESS = """
def step(x, state, n, *rest, scale=2, **options):
    global CALLS
    CALLS += 1
    a, b = state.pair
    state.pair = b, a
    low = high = n % 3
    total, parts = 0, [1, 2, 3]
    for k in range(2, 6):
        if k == 3:
            continue
        elif 4 < k <= 5:
            break
        total += k * (a if n & 1 else -b)
    else:
        total = None
    while high < 4:
        high += 1
    parts[1:2] = [~low, high]
    parts[0] -= 1
    table = {"a": parts[::2], "b": parts[1:], n: not n}
    label = f"{n!r:>{high}} {a} {b:.1f} {'x'!a}" + "%d" % n
    chosen = (n and low) or (rest is not None and "a" in table and 9 not in parts)
    del low
    assert n != 7, label
    if n == 8:
        raise ValueError(label) from KeyError(n)
    if options is None or n == 9:
        a, b = n
    for each in [*parts, total]:
        if each > 2:
            x[1:3] = x[:2] * f32(each)
            return cla.maximum(x, f32(total), queue=x.queue) * scale, table, label, chosen
    return x, None
"""


def test_a_function_whose_source_is_missing(queue):
    def program(jit):
        space = {"CALLS": 0, "f32": f32, "cla": cla}
        exec(SOURCELESS, space)
        step, state = jit(space["step"]), SimpleNamespace(pair=(1, 2))
        for n in [*range(10), *range(7), *range(7)]:
            result = attempt(step, floats(queue), state, n)
            yield result, getattr(result, "__cause__", None), state, space["CALLS"]

    (step,) = both_ways(program)
    assert step.stats.replays >= 10, step.explain(verbose=True)


def test_a_sourceless_helper_joins_the_launches(queue):
    helper = eval("lambda x, k=2: x * k + 1")

    def program(jit):
        step = jit(lambda x: helper(x + 1) - x)
        yield from (step(floats(queue)) for _ in range(3))

    (step,) = both_ways(program)
    assert step.stats.replays == 2 and is_one_segment(step)


@pytest.mark.parametrize("is_hit", [lambda seen: 70 in seen, lambda seen: seen == {70}])
def test_a_set_that_a_loop_carries(queue, is_hit):
    def body(state, _):
        x, seen, n = state
        return (x + f32(100 if is_hit(seen) else 1), {n}, n + 1), None

    (x, seen, _), _ = cmdbuf.scan(body, (floats(queue), {0}, 0), length=200)
    assert (x.get() == np.arange(8) + 299).all() and seen == {199}


def test_an_array_that_is_only_read_keeps_its_events(queue, kernels):
    twice = kernels.twice

    def program(jit):
        @jit
        def step(x):
            waits, y = list(x.events), x + 1
            queue.finish()
            twice(queue, x.shape, None, y.data, x.data, wait_for=waits)
            queue.finish()
            return waits[-1] is x.events[-1]

        for _ in range(3):
            x = floats(queue) + 1
            queue.finish()
            yield step(x), len(x.events)

    (step,) = both_ways(program)
    assert step.stats.replays == 2


class Defaults(dict):
    def __missing__(self, name):
        return round


@pytest.mark.filterwarnings("ignore:.* runs as plain Python")
@pytest.mark.parametrize(
    "space", [{"__builtins__": {"abs": round}}, {"__builtins__": {}}, Defaults()]
)
def test_a_function_with_a_namespace_of_its_own(space):
    def program(jit):
        step = jit(eval("lambda t: abs(t)", space))
        yield from (attempt(step, -1.25 * n) for n in range(3))

    both_ways(program, strict=False)


@pytest.mark.parametrize("mapping", [dict, OrderedDict, defaultdict])
@pytest.mark.parametrize(("key", "is_renamed"), [("a", True), ("b", True), ("b", False)])
def test_a_key_that_goes_while_its_dict_is_gone_through(mapping, key, is_renamed):
    def program(jit):
        @jit
        def step(table):
            for each in table:
                if each == key:
                    del table[key]
                    table.update({"z": 0} if is_renamed else {})

        for _ in range(2):
            yield attempt(step, table := mapping(a=1, b=2)), table

    both_ways(program)


class Parameter:
    def __init__(self, data):
        self.data = data


@pytest.mark.parametrize("mapping", [dict, OrderedDict, lambda: defaultdict(dict)])
def test_an_optimizers_state_by_parameter(queue, mapping):
    def program(jit):
        parameters = [Parameter(floats(queue) + f32(n)) for n in range(3)]
        state, speed, chosen = mapping(), {}, parameters[:2]

        @jit
        def step():
            for each in chosen:
                if not isinstance(state, defaultdict) and each not in state:
                    state[each] = {}
                own = state[each]
                own["steps"] = own.get("steps", 0) + 1
                speed[each] = speed.get(each, each.data) * f32(0.5) + f32(own["steps"])
                each.data = each.data - speed[each] * f32(0.125)
            return sum(own["steps"] for _, own in state.items())

        for n in range(40):
            chosen[1] = parameters[{1: 0, 2: 2}.get(n // 8, 1)]  # the same twice, and a new one
            if n == 26:
                del state[parameters[0]]
            yield step(), parameters, [*state.values()], [*speed.values()]

    (step,) = both_ways(program)
    assert step.stats.replays >= 28
    assert any("Calls Python" not in each for each in step.explain(verbose=True).split("\n\n")[1:])


def test_a_key_that_comes_to_compare_by_value():
    def program(jit):
        class Key:
            pass

        @jit
        def step(table, a, b):
            table[a] = 1
            table[b] = 2
            return table[a]

        yield from (step({}, Key(), Key()) for _ in range(3))
        Key.__hash__, Key.__eq__ = lambda self: 0, lambda self, other: True
        yield from (step({}, Key(), Key()) for _ in range(3))

    both_ways(program)


@pytest.mark.filterwarnings("ignore:.* runs as plain Python")
def test_a_property_that_fails_is_left_to_getattr():
    class Settings:
        gain = property(lambda self: self.chosen.gain)

        def __getattr__(self, name):
            return 5

    def program(jit):
        step, settings = jit(lambda settings: settings.gain), Settings()
        for chosen in None, SimpleNamespace(gain=2), None:
            settings.chosen = chosen
            yield step(settings)

    both_ways(program, strict=False)


@pytest.mark.filterwarnings("ignore:Kernel .* more than once")
@pytest.mark.parametrize("is_typed", [False, True])
def test_each_call_keeps_a_kernel_of_its_own(queue, is_typed):
    built = cl.Program(queue.context, SOURCE).build()

    def program(jit):
        @jit
        def step(part):
            if part.kernel is None:
                kernel = built.axpy
                if is_typed:
                    kernel.set_scalar_arg_dtypes([None, None, f32])
                kernel.set_args(part.x.data, part.x.data, f32(1))
                part.kernel = kernel
            cl.enqueue_nd_range_kernel(queue, part.kernel, (8,), None)

        parts = [SimpleNamespace(x=floats(queue), kernel=None) for _ in range(3)]
        for part in parts * 4:
            step(part)
        yield parts

    (step,) = both_ways(program)
    assert step.stats.replays >= 6, step.explain(verbose=True)


@pytest.mark.filterwarnings("ignore:Kernel .* more than once")
def test_a_kernel_that_only_pyopencl_gets_serves_every_call(queue):
    built = cl.Program(queue.context, SOURCE).build()

    def program(jit):
        @jit
        def step(x):
            kernel = built.axpy
            for size in 0, 8:  # the first is handed over
                kernel(queue, (size,), None, x.data, x.data, f32(1), allow_empty_ndrange=True)
            return x

        yield from (step(floats(queue)) for _ in range(4))

    (step,) = both_ways(program)
    assert step.stats.replays == 3 and "Launches" in latest(step), step.explain(verbose=True)


def test_a_set_of_literals_keeps_pythons_order():
    def program(jit):
        listed, tested = jit(lambda: [*{8, 0, 16, 24, 32, 1, 9}]), jit(lambda n: n in {8, 0, 16})
        for _ in range(3):
            yield listed(), tested(8)

    with pytest.warns(RuntimeWarning, match="a set of literals"):
        _, tested = both_ways(program, strict=False)
    assert tested.stats.replays == 2


def test_a_size_that_keeps_changing_settles_in_few_traces(queue):
    def program(jit):
        x = floats(queue, range(60))
        step = jit(lambda n: cla.sum(x[:n] * 2))
        for n in range(1, 60):
            yield step(n)

    (step,) = both_ways(program)
    assert step.stats.traces <= 18


def test_a_built_in_class_method_needs_one_trace():
    def program(jit):
        step = jit(lambda: dict.fromkeys("ab", int.from_bytes(b"ab")))
        for _ in range(4):
            yield step()

    (step,) = both_ways(program)
    assert step.stats.traces == 1


@pytest.mark.parametrize("look", [list, len, bool, lambda events: events[-1:]])
def test_an_arrays_events_under_another_name(queue, look):
    def program(jit):
        @jit
        def step(x, events):
            x += 1
            return bool(look(events))

        for is_its_own in True, True, False, False, True:
            (x := floats(queue)).finish()
            yield step(x, x.events if is_its_own else [])

    (step,) = both_ways(program)
    assert step.stats.replays >= 2
