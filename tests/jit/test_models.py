"""Models of single built-ins: that they replay, and that they agree with Python or decline."""

from abc import ABC
from collections import OrderedDict, defaultdict
from types import ModuleType

import numpy as np
import pytest
from jit_support import attempt, both_ways, floats


def is_modelled(step):
    return step.stats.replays > 0 and "Calls Python" not in step.explain(verbose=True)


class Base:
    pass


class Derived(Base):
    pass


class Sealed(dict):
    def __setitem__(self, key, value):
        raise RuntimeError("setdefault does not come here")


def test_setdefault_on_a_dict_that_the_function_has_made(queue):
    def program(jit):
        @jit
        def step(x, t, name):
            groups = {"old": [t]}
            groups.setdefault("old", []).append(x + t)
            groups.setdefault(name, []).append(x * t)
            return groups.setdefault(name, 0), groups.setdefault((1, "none")), groups

        for n in range(8):
            yield step(floats(queue), n + 2.5, "new")

    (step,) = both_ways(program)
    assert is_modelled(step) and step.stats.replays == 7


@pytest.mark.parametrize("make", [dict, lambda: defaultdict(int)], ids=["dict", "defaultdict"])
@pytest.mark.parametrize("key", ["a", 1, (1, "a"), None, Base()], ids=lambda e: type(e).__name__)
def test_setdefault_on_a_dict_of_the_program(queue, make, key):
    def program(jit):
        @jit
        def step(table, key, x):
            found = table.setdefault(key, [])
            found.append(x + x)
            return found, table.setdefault(key, 0), table.setdefault("none"), len(table)

        for _ in range(4):
            table = make()
            for _ in range(3):
                yield step(table, key, floats(queue)), table

    (step,) = both_ways(program)
    assert is_modelled(step) and step.stats.replays >= 9


def test_setdefault_sees_a_store_through_another_name():
    def program(jit):
        @jit
        def step(first, second, t):
            first[1] = t
            return second.setdefault(1.0, -t)

        for n in range(12):
            first = {}
            second = first if n % 2 else {}
            yield step(first, second, n + 0.5), first, second

    (step,) = both_ways(program)
    assert is_modelled(step)


@pytest.mark.parametrize("is_own", [False, True])
def test_setdefault_needs_no_trace_for_each_key(is_own):
    def program(jit):
        @jit
        def step(table, key):
            table = {} if is_own else table
            return table.setdefault(key, key + 1), table

        table = {}
        for n in range(30):
            yield step(table, n)

    (step,) = both_ways(program)
    assert step.stats.replays >= 24


@pytest.mark.parametrize("is_own", [False, True])
@pytest.mark.parametrize(
    "call",
    [
        lambda table: table.setdefault([1], 2),
        lambda table: table.setdefault((1, [2]), 2),
        lambda table: table.setdefault((1, np.ones(2)), 2),
        lambda table: table.setdefault(),
        lambda table: table.setdefault("a", 1, 2),
        lambda table: table.setdefault("a", default=1),
        lambda table: dict.setdefault([], "a"),
        lambda table: [table.setdefault(key + "s") for key in table],
    ],
)
def test_setdefault_raises_what_python_does(call, is_own):
    def program(jit):
        @jit
        def step(table):
            return call({"key": 1} if is_own else table)

        for _ in range(4):
            table = {"key": 1}
            error = attempt(step, table)
            assert isinstance(error, TypeError | RuntimeError)
            yield error, table

    both_ways(program, strict=False)


@pytest.mark.parametrize("kind", [OrderedDict, Sealed])
def test_setdefault_of_dict_passes_by_a_subclass(kind):
    def program(jit):
        @jit
        def step(table, t):
            return dict.setdefault(table, "a", t)

        for n in range(4):
            table = kind()
            yield step(table, n + 0.5), list(table), list(dict.items(table))

    both_ways(program)


def test_setdefault_drops_an_unused_default_in_time():
    def program(jit):
        log = []

        class Noisy:
            def __del__(self):
                log.append("dropped")

        @jit
        def step(table):
            table.setdefault("a", Noisy())
            log.append("after")

        table = {}
        for _ in range(6):
            step(table)
            yield list(log)

    both_ways(program, strict=False)


def test_issubclass():
    def program(jit):
        @jit
        def step(thing):
            kind = type(thing)
            return issubclass(kind, Base), issubclass(kind, (int, (str, ()))), issubclass(ABC, kind)

        for thing in [Derived(), True, 1.5] * 4:
            yield step(thing)

    (step,) = both_ways(program)
    assert is_modelled(step)


@pytest.mark.parametrize("is_within", [False, True])
def test_issubclass_follows_a_change_of_bases(is_within):
    def program(jit):
        class Moved(Base):
            pass

        @jit
        def step(bases):
            if is_within:
                Moved.__bases__ = bases
            return issubclass(Moved, Derived)

        for base in [Base] * 3 + [Derived] * 3 + [Base] * 3:
            if not is_within:
                Moved.__bases__ = (base,)
            yield step((base,))

    (step,) = both_ways(program)
    assert step.stats.replays > 0


def test_issubclass_leaves_a_metaclass_to_python():
    def program(jit):
        asked = []

        class Counting(type):
            def __subclasscheck__(cls, other):
                asked.append(other.__name__)
                return len(asked) % 2

        class Odd(metaclass=Counting):
            pass

        step = jit(lambda: (issubclass(int, Odd), issubclass(int, (str, Odd)), len(asked)))
        for _ in range(4):
            yield step()

    both_ways(program)


@pytest.mark.parametrize(
    "args", [(1, int), (int, 1), (int, (str, 1)), (int, (int, 1)), (list[int], list), (int,)]
)
def test_issubclass_raises_what_python_does(args):
    def program(jit):
        step = jit(lambda: issubclass(*args))
        for _ in range(4):
            yield attempt(step)

    both_ways(program, strict=False)


@pytest.mark.parametrize("make", [lambda: float("nan"), lambda: (1, np.float32("nan"))])
def test_a_nan_that_is_a_key_stays_itself(make):
    def program(jit):
        step = jit(lambda key: {key: 1})
        for _ in range(4):
            yield (key := make()) in step(key)

    both_ways(program)


def test_isinstance_sees_a_later_registration_or_base():
    def program(jit):
        class Kind(ABC):  # noqa: B024
            pass

        class Thing(Base):
            pass

        step = jit(lambda thing: (isinstance(thing, Derived), isinstance(1, Kind)))
        yield [step(Thing()) for _ in range(3)]
        Kind.register(int)
        yield [step(Thing()) for _ in range(3)]
        Thing.__bases__ = (Derived,)
        yield [step(Thing()) for _ in range(3)]

    (step,) = both_ways(program)
    assert step.stats.replays >= 5


def test_a_modules_getattr_is_given_a_plain_string():
    module = ModuleType("lazy")
    module.__getattr__ = lambda name: (type(name), repr(name))

    def program(jit):
        step = jit(lambda: module.rate)
        yield [step() == (str, "'rate'") for _ in range(3)]

    both_ways(program)


def test_a_slice_by_an_array_that_changes():
    def program(jit):
        stop = np.array(2)
        step = jit(lambda: len([object, int, str, float][1:stop]))
        for n in 2, 2, 3, 4:
            stop[()] = n
            yield step()

    both_ways(program)
