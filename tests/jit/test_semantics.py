"""Generators, recursion, operators and errors: where a model of Python could differ from Python."""

import builtins
import contextlib
import enum
import itertools
import math
import sys
import traceback
import types
import warnings
import weakref

import numpy as np
import pyopencl as cl
import pyopencl.array as cla
import pytest
from jit_support import attempt, both_ways, floats
from support import Kernels, holds, zeros

import cmdbuf

f32 = np.float32


def by_position(term, start):
    return sum((term(k) for k in range(1, 4)), start)


def by_keyword(term, start):
    return sum((term(k) for k in range(1, 4)), start=start)


def mapped(term, start):
    return sum(map(term, range(1, 4)), start)


@pytest.mark.parametrize("total", [by_position, by_keyword, mapped])
def test_sum_adds_each_term_before_it_asks_for_the_next(queue, total):
    x, shared = floats(queue), floats(queue)

    def power(k):
        shared[:] = x**k
        return shared

    step, values = cmdbuf.jit(total, strict=True), np.arange(8, dtype=f32)
    for _ in range(4):
        np.testing.assert_allclose(step(power, x).get(), 2 * values + values**2 + values**3, 1e-5)
    assert step.stats.replays >= 2


def test_a_generator_is_run_no_further_than_its_consumer_asks():
    def program(jit):
        log = []

        def probe(k):
            log.append(k)
            return k

        @jit
        def step(limit):
            return any(probe(k) > limit for k in range(5)), all(probe(k) for k in (2, 0, 1))

        for limit in 1, 1, 1, 9:
            yield step(limit), log

    assert both_ways(program)[0].stats.replays == 2


@pytest.mark.parametrize("keeps", [False, True])
def test_a_generator_that_is_passed_to_other_code_stays_lazy(keeps):
    def program(jit):
        log, kept = [], []

        def sorted(items):  # by this name it seems to use the generator up
            kept.append(items)
            return next(items), next(items)

        @jit
        def step(n):
            return sorted(log.append(k) or k * n for k in range(5))

        for n in range(3):
            yield step(n), log, list(kept.pop()) if keeps else None

    with pytest.warns(RuntimeWarning, match="passes a generator expression to") as caught:
        both_ways(program, strict=False)
    assert len(caught) == 1


@pytest.mark.parametrize("depth", [3, 7, 40])
def test_inner_functions_that_call_each_other(queue, depth):
    def program(jit):
        @jit
        def step(x):
            def even(n):
                return odd(n - 1) + f32(1) if n else x

            def odd(n):
                return even(n - 1) * f32(0.5) if n else -x

            return even(depth)

        for k in range(3):
            yield step(floats(queue, [k, 5]))

    assert both_ways(program)[0].stats.replays == 2


def test_a_function_that_calls_itself_by_its_decorated_name(queue):
    def program(jit):
        @jit
        def halve(x, n):
            return halve(x * f32(0.5), n - 1) + x if n else x

        for n in 2, 2, 2, 30, 30:
            yield halve(floats(queue), n)

    assert both_ways(program)[0].stats.replays >= 2


def test_a_first_call_near_the_recursion_limit(queue):
    step, x = cmdbuf.jit(lambda x: x + f32(1), strict=True), floats(queue)
    wanted = (x + f32(1)).get()

    def descend(n):
        return descend(n - 1) if n else step(x)

    depth = len(traceback.extract_stack())
    np.testing.assert_array_equal(descend(sys.getrecursionlimit() - depth - 100).get(), wanted)
    step(x), step(x)
    assert step.stats.replays == 1


@pytest.mark.parametrize("first_look", [0, 3])
def test_a_callee_that_reads_the_callers_variables(queue, first_look):
    """As numexpr does. It may first do so in a replay, which has no variables by name."""

    def program(jit):
        names = iter([None] * first_look + ["rate"] * 3)

        def lookup():
            name = next(names)
            return sys._getframe(1).f_locals[name] if name else 1.0

        @jit
        def step(x, t):
            rate = t * 2  # noqa: F841
            return x * f32(lookup())

        for t in range(first_look + 3):
            yield step(floats(queue), t + 0.5)

    with pytest.warns(RuntimeWarning, match="reads its local variables"):
        (step,) = both_ways(program, strict=False)
    assert step.stats.replays >= first_look - 1


@pytest.mark.parametrize("symbol", ["==", "!=", "<", "+", "*="])
def test_an_operator_that_declines_is_asked_once(symbol):
    def program(jit):
        log = []

        def declining(name):
            return lambda self, other: log.append(name) or NotImplemented

        names = "eq", "ne", "lt", "gt", "add", "radd", "imul", "mul", "rmul"
        left, right = (
            type(kind, (), {f"__{n}__": declining(f"{kind}.{n}") for n in names})() for kind in "LR"
        )

        @jit
        def step(a, b):
            if symbol == "*=":
                a *= b
            return a == b if symbol == "==" else a != b if symbol == "!=" else (
                a < b if symbol == "<" else a + b
            )  # fmt: skip

        for _ in range(3):
            yield attempt(step, left, right), log

    (step,) = both_ways(program)
    assert step.stats.replays == (2 if symbol in ("==", "!=") else 0)


def test_an_enums_own_operator_and_changing_value_are_seen(queue):
    def program(jit):
        offsets = [0.0]

        class Side(enum.Enum):
            LEFT = -1.0

            def __add__(self, other):
                return self.value + other + offsets[0]

        class Table(enum.Enum):
            ROW = offsets

        step = jit(lambda x: x * f32(Side.LEFT + 3) + f32(Table.ROW.value[0]))
        for offsets[0] in 0.0, 0.0, 0.0, 4.0, 5.0, 6.0:
            yield step(floats(queue))

    assert both_ways(program)[0].stats.replays >= 3


@pytest.mark.parametrize("make", [lambda: float("nan"), lambda: 10**20 + len(""), lambda: f32(2)])
def test_a_number_that_is_passed_on_is_the_same_object(make):
    state = types.SimpleNamespace()

    @cmdbuf.jit(strict=True)
    def step():
        state.last = state.value
        return state.value

    for _ in range(5):
        state.value = make()
        assert step() is state.value is state.last
    assert step.stats.replays >= 3


def test_each_call_makes_a_nan_of_its_own():
    step = cmdbuf.jit(lambda: math.inf - math.inf, strict=True)
    assert len({step() for _ in range(4)}) == 4 and step.stats.replays == 3


def test_numpys_error_state_is_obeyed_at_each_call(queue):
    def program(jit):
        x, zero = floats(queue), f32(0)
        step = jit(lambda: x + f32(1) / zero)
        for mode in "ignore", "ignore", "warn", "warn", "raise", "ignore":
            with np.errstate(divide=mode), warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                result = attempt(step)
            yield result, [str(each.message) for each in caught]

    assert both_ways(program)[0].stats.replays >= 4


@pytest.mark.parametrize("change", ["add", "remove", "replace an earlier", "replace a later"])
def test_a_new_dict_that_changes_while_it_is_gone_through(change):
    def program(jit):
        log = []

        @jit
        def step():
            rates = {"p": 1, "q": 2, "r": 3, "s": 4}
            for name, rate in rates.items():
                log.append((name, rate))
                if name == "q" and change != "add":
                    rates.pop("p" if "earlier" in change else "s")
                if name == "q" and change != "remove":
                    rates["t"] = 5

        for _ in range(3):
            yield attempt(step), log

    both_ways(program)


@pytest.mark.parametrize("has_replayed", [False, True])
def test_an_error_keeps_the_errors_that_led_to_it(has_replayed):
    def program(jit):
        @contextlib.contextmanager
        def translating():
            try:
                yield
            except LookupError:
                try:
                    int("no number")
                finally:
                    math.sqrt(-1)

        @jit
        def step(table):
            with translating():
                return table["key"]

        for _ in range(3 * has_replayed):
            step({"key": 1})
        error = attempt(step, {})
        while error:
            yield error
            error = error.__context__

    assert both_ways(program)[0].stats.replays == 2 * has_replayed


@pytest.mark.filterwarnings("ignore:Pre-build attribute", "ignore:Kernel 'k' has been retrieved")
def test_a_program_can_be_built_again(queue):
    program = cl.Program(queue.context, "kernel void k(global int *a) { *a = *a * 10 + DIGIT; }")
    assert program.int_ptr  # or else each build would make another
    data = zeros(queue, 1)
    step = cmdbuf.jit(lambda: program.k(queue, (1,), None, data).wait(), strict=True)
    for digit in 4, 7:
        program.build([f"-DDIGIT={digit}"])
        step(), step(), step()
    holds(queue, data, 444777)
    assert step.stats.replays >= 2


def test_local_memory_of_no_size_is_taken_or_refused_as_the_driver_does(queue):
    kernels = Kernels(queue.context, "kernel void k(global int *a, local int *unused) { ++*a; }")

    def program(jit):
        x, kernel = cla.zeros(queue, 1, np.int32), kernels.k
        step = jit(lambda: kernel(queue, (1,), (1,), x.data, cl.LocalMemory(0)))
        for _ in range(3):
            yield type(attempt(step)).__name__, x

    both_ways(program)


@pytest.mark.filterwarnings("ignore:.* runs as plain Python")
def test_a_queue_whose_context_the_program_has_dropped(device):
    queue = cl.CommandQueue(context := cl.Context([device]))
    add, data = Kernels(context).add, zeros(queue)
    del context
    step = cmdbuf.jit(lambda: add(queue, (64,), None, data, np.int32(3)))
    for _ in range(4):
        step()
    holds(queue, data, 12)


class Link:
    def __init__(self, rest):
        self.rest = rest

    def extended(self):
        return Link(self)


@pytest.mark.parametrize("is_carried", [False, True])
@pytest.mark.parametrize("link", [Link, lambda rest: (rest,), lambda rest: [rest]])
def test_a_chain_that_is_longer_than_the_recursion_limit(link, is_carried):
    length = sys.getrecursionlimit() + 100

    @cmdbuf.jit(strict=True)
    def extended(chain, count):
        for _ in range(count):
            chain = link(chain)
        return chain

    for _ in range(3):
        start = extended.__wrapped__(None, length) if is_carried else None
        chain, links = extended(start, 1 if is_carried else length), 0
        while chain is not None:
            chain, links = chain.rest if link is Link else chain[0], links + 1
        assert links == length + is_carried
    assert extended.stats.replays >= 1


def test_a_built_in_that_is_replaced_within_the_call():
    def program(jit):
        @jit
        def step(items):
            real, builtins.len = len, lambda items: 7
            try:
                return len(items), sorted(items)
            finally:
                builtins.len = real

        for _ in range(3):
            yield step([2, 1]), len([])

    assert both_ways(program)[0].stats.replays == 2


def test_an_iterator_whose_own_tuple_is_half_filled():
    @cmdbuf.jit(strict=True)
    def step():
        pairs = itertools.product("ab", "")
        return list(pairs), list(pairs)

    assert [step() for _ in range(3)] == [([], [])] * 3 and step.stats.replays == 2


def test_an_error_at_the_end_of_a_with_block_is_blamed_on_its_first_line():
    @cmdbuf.jit
    def step():
        with contextlib.ExitStack() as stack:
            stack.callback(int, "no number")

    for _ in range(2):
        frames = traceback.extract_tb(attempt(step).__traceback__)
        assert [each.line[:4] for each in frames if each.name == "step"] == ["with"]


def test_a_bound_method_in_a_variable_is_one_object():
    def program(jit):
        @jit
        def step(link):
            method = link.extended
            return weakref.ref(method)() is method, link.extended is method

        for _ in range(3):
            yield step(Link(None))

    assert both_ways(program)[0].stats.replays == 2


def test_a_traceback_has_the_line_that_raised_and_not_the_clean_up():
    def program(jit):
        @jit
        def step(log):
            try:
                log.append(1 / len(log))
            finally:
                log.clear()

        last = traceback.extract_tb(attempt(step, []).__traceback__)[-1]
        yield last.name, last.line

    both_ways(program)


def test_lambdas_on_one_line_that_return_constants():
    def program(jit):
        @jit
        def step():
            made = lambda: 1, lambda: 1.0, lambda: None, lambda *rest: 1
            return [each() for each in made], made[3](0)

        yield from (step() for _ in range(3))

    assert both_ways(program)[0].stats.replays == 2
