"""The Python function that replays one fragment."""

import weakref
from collections.abc import Callable, Iterator
from itertools import count
from textwrap import indent
from typing import Any

import attrs
import numpy as np

from cmdbuf.jit.codegen.spelling import Globals, as_function, spelled, statement
from cmdbuf.jit.ir import Block, Const, Effect, Op, Opcode
from cmdbuf.jit.passes import PIPELINE
from cmdbuf.jit.runtime.fragment import REPLAY_FILE, Fragment
from cmdbuf.jit.runtime.tracebacks import moved_to
from cmdbuf.jit.timing import GUARDS, PYTHON, lap, stopwatches

# An exception counts as a failed guard. The tracer meets it again, where the function can catch it.
_SOURCE = """\
def run(inputs):
    try:
        [{inputs}] = inputs
{guarded}
    except Exception as error:
        if is_from_handler(error): raise
        return -1
    inputs.clear()
    if stopwatches: lap(GUARDS)
{committed}
"""
_FOR_TIMING = {"stopwatches": stopwatches, "lap": lap, "GUARDS": GUARDS, "PYTHON": PYTHON}
_QUIETLY = """\
with errstate(divide="call", over="call", invalid="call", call=(errors := {{}}).__setitem__):
{}
if errors:
{}"""


def compile_fragment(block: Block, fragment: Fragment) -> Callable[..., Any]:
    """Return the function for `Fragment.run`."""
    for rewrite in PIPELINE:
        block = rewrite(block)
    names = Globals(fragment=weakref.ref(fragment), errstate=np.errstate, **_FOR_TIMING)
    source = _SOURCE.format(
        inputs=", ".join(map(names, block.inputs)),
        guarded=indent(_warning_last(block.guarded, names), " " * 8),
        committed=indent("\n".join(_committed(block.committed, fragment, names)), " " * 4),
    )
    return names.compiled(source, REPLAY_FILE)


def _warning_last(ops: list[Op], names: Globals) -> str:
    """Return the guarded part, in which numpy reports no error until all the guards have passed.

    If one failed, another trace would report it again.
    """
    code = "\n".join(_guarded(ops, names))
    warners = (attrs.evolve(op, results=()) for op in ops if op.warns_in is not None)
    again = [statement(_from_its_line(op), names) for op in warners]
    repeated = indent("\n".join(again), " " * 4)
    return _QUIETLY.format(indent(code, " " * 4), repeated) if again else code


def _guarded(ops: list[Op], names: Globals) -> Iterator[str]:
    numbers = count()
    for op in ops:
        if op.effect is Effect.GUARD:
            yield statement(op, names, f"return {next(numbers)}")
        elif op.opcode is Opcode.DESCRIBE:
            cached = "note_use({0}, {1}); {0}_traits, {0}_handle, {0}_space = {0}._cmdbuf_signature"
            yield f"try: {cached.format(*(spelled(each, names) for each in op.args))}"
            yield f"except AttributeError: {statement(op, names)}"
        else:
            yield statement(_from_its_line(op), names)


def _from_its_line(op: Op) -> Op:
    """Return a computation as a call of code at the program's line, if a warning may name that."""
    if op.warns_in is None or op.line is None:
        return op
    function, given = as_function(op.expr)
    placed = moved_to(op.line, op.warns_in, function.__code__)
    return attrs.evolve(op, opcode=Opcode.CALL, args=(Const(placed), *given))


def _committed(ops: list[Op], fragment: Fragment, names: Globals) -> Iterator[str]:
    margin = ""
    for op in ops:
        if op.opcode is Opcode.DEFER_SIGNALS:
            yield "with DeferredSignals():"
            margin = " " * 4
        elif op.opcode is Opcode.RESUME_SIGNALS:
            margin = ""
        elif cost := fragment.cost_of(op):
            depth = int(op.opcode is Opcode.CATCH)
            yield f"{margin}if stopwatches: lap(PYTHON, {depth})"
            yield indent(statement(op, names), margin)
            yield f"{margin}if stopwatches: lap({names(Const(cost))}, {-depth})"
        else:
            yield indent(statement(op, names), margin)
