"""The walk over the program's objects keeps to its bounds, and runs none of the program's code."""

from collections import deque
from types import SimpleNamespace

import numpy as np
import pytest

from cmdbuf.opencl.heap import members, referents, walk


def numbers(things):
    return [each for each in things if type(each) is int]


NESTED = [1, [2, [3]], SimpleNamespace(field=4)]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"max_depth": 9}, [1, 2, 4, 3]),
        ({"max_depth": 2}, [1, 2, 4]),
        ({"max_opened": 2}, [1, 2]),
        ({"max_references": 2}, [1]),
        ({"max_depth": 9, "only": lambda each: each is not NESTED[1]}, [1, 4]),
    ],
)
def test_the_nearest_come_first_within_the_bounds(options, expected):
    assert numbers(walk([NESTED], members, **options)) == expected


def test_an_object_is_opened_once():
    cycle = [7, 7]
    cycle.append(cycle)
    assert numbers(walk([cycle, cycle], members, max_depth=9)) == [7, 7]


def test_referents_include_what_code_cannot_name():
    secret = object()
    holders = [lambda: secret, {secret: 0}, {secret}, iter([secret]), np.array([secret])[:]]
    for holder in holders:
        assert any(each is secret for each in walk([holder], referents, max_depth=3))


@pytest.mark.parametrize("parts_of", [members, referents])
@pytest.mark.parametrize("base", [list, tuple, dict, deque])
def test_no_method_of_the_program_is_called(parts_of, base):
    def refuse(*_):
        raise AssertionError

    names = "__iter__", "__len__", "__getitem__", "__getattribute__", "__eq__", "__bool__"
    odd = type("Odd", (base,), dict.fromkeys(names, refuse))({5: 5})
    assert 5 in numbers(walk([odd], parts_of, max_depth=1))
