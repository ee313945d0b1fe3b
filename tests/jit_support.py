"""Comparing a jitted run with an undecorated one, in all that a caller can observe."""

import numpy as np
import pyopencl as cl
import pyopencl.array as cla

import cmdbuf


def floats(queue, values=range(8)):
    return cla.to_device(queue, np.array(values, np.float32))


def observed(thing, seen=None):
    """Plain data, equal only for the same kinds, bits and sharing."""
    seen = {} if seen is None else seen
    kind = type(thing).__name__
    if isinstance(thing, np.generic | float):
        return kind, np.array(thing).tobytes()
    if isinstance(thing, tuple):
        return kind, [observed(each, seen) for each in thing]
    if isinstance(thing, BaseException):
        return kind, str(thing)
    if isinstance(
        thing, cl.Event | cl.MemoryObjectHolder | cl.CommandQueue | cl.Context | cl.Kernel
    ):
        return kind
    if not isinstance(thing, list | dict | np.ndarray) and not hasattr(thing, "__dict__"):
        return kind, thing
    if id(thing) in seen:
        return "again", seen[id(thing)][0]
    seen[id(thing)] = len(seen), thing
    if isinstance(thing, cla.Array):
        memory = seen.setdefault(id(thing.base_data), (len(seen), thing.base_data))[0]
        return kind, memory, thing.offset, thing.strides, observed(thing.get())
    if isinstance(thing, np.ndarray):
        return kind, thing.shape, str(thing.dtype), thing.tobytes()
    if isinstance(thing, list):
        return kind, [observed(each, seen) for each in thing]
    items = thing if isinstance(thing, dict) else vars(thing)
    return kind, [observed(pair, seen) for pair in items.items()]


def both_ways(program, **options):
    """`program(jit)` yields what it observes. Returns the functions that it decorated."""
    jitted = []

    def jit(function):
        jitted.append(cmdbuf.jit(function, **{"strict": True} | options))
        return jitted[-1]

    wanted = [observed(each) for each in program(lambda function: function)]
    got = [observed(each) for each in program(jit)]
    assert len(got) == len(wanted) > 0
    for number, (ours, theirs) in enumerate(zip(got, wanted, strict=True)):
        assert ours == theirs, f"observation {number}\n{jitted[0].explain(verbose=True)}"
    return jitted


def attempt(function, *args, **keywords):
    try:
        return function(*args, **keywords)
    except Exception as error:
        return error
