"""The Python function that replays a whole call whose fragments have been joined at their reads.

All that is not late runs first, with every guard on it. The device then gets the whole call's work
at once. What is left of each fragment runs last, as far as the device has got.
"""

from collections.abc import Callable, Iterator
from textwrap import indent
from typing import Any

import numpy as np

from cmdbuf.jit.codegen.spelling import Globals, spelled, statement
from cmdbuf.jit.ir import DRIVER_CALLS, Effect, Op, Opcode, Operand, Var
from cmdbuf.jit.passes.irregular import Irregular
from cmdbuf.jit.passes.joining import Joined

_MAKING = Effect.NEW_OBJECT, Effect.INITIALIZE
_SOURCE = """\
def run(args, keywords, function):
    {events} = None
    try:
        {quietly}
{early}
        row, awaited = {row}, [{awaited}]
    except Exception as error:
        if is_from_handler(error): raise
        return None
    done, reads, boundary = submit(row, *awaited)
    if not boundary:
        return None
    {events} = done
{late}
"""


def compile_joined(
    call: Joined, late: set[Var], row: Operand, submit: Callable[..., Any]
) -> Callable[..., Any]:
    """Return a function of a call's inputs. Raises Irregular.

    That returns None if it has done nothing, or else the number of fragments that it has done, and
    the outputs of the last. `submit` returns an event, the reads, and that number.
    """
    block, names = call.block, Globals(submit=submit, errstate=np.errstate)
    early = [op for op in block.guarded if late.isdisjoint([*op.results, *op.uses])]
    events = [each for op in block.committed if op.opcode in DRIVER_CALLS for each in op.results]
    made = {e for op in block.committed if op.opcode not in DRIVER_CALLS for e in op.results}
    holds_late = (op for op in block.guarded if op.effect in _MAKING and op not in early)
    if any(each in made for op in early for each in op.uses) or any(holds_late):
        raise Irregular("it makes an object between two reads")
    # What is computed ahead of a branch that is not taken must not warn, so it fails instead.
    may_warn = any(op.warns_in is not None for op in early)
    lines = (statement(op, names, "return None") for op in early)
    source = _SOURCE.format(
        events=" = ".join(["_", *map(names, events)]),
        quietly='with errstate(all="raise", under="ignore"):' if may_warn else "if True:",
        early=indent("\n".join(lines), " " * 12),
        row=spelled(row, names),
        awaited=", ".join(spelled(each, names) for each in call.awaited),
        late=indent("\n".join(_late(call, late, names)), " " * 4),
    )
    return names.compiled(source, "<cmdbuf.jit joined>")


def _late(call: Joined, late: set[Var], names: Globals) -> Iterator[str]:
    block, guarded, committed = call.block, 0, 0
    for number, boundary in enumerate([*call.boundaries, call.end], 1):
        for op in block.guarded[guarded : boundary.position]:
            if op.results and op.results[0] in call.reads:
                yield f"{op.results[0].name} = reads[{call.reads.index(op.results[0])}].copy()"
            elif op.effect is not Effect.GUARD and not late.isdisjoint(op.results):
                yield statement(op, names)
        ops = block.committed[committed : boundary.commits]
        yield from (statement(op, names) for op in ops if not _is_done(op))
        outputs = ", ".join(spelled(each, names) for each in boundary.outputs)
        yield f"if boundary == {number}: return {number}, [{outputs}]"
        guarded, committed = boundary.position, boundary.commits


def _is_done(op: Op) -> bool:
    """Return whether the one submission stands for an operation."""
    is_wait = op.opcode is Opcode.CALL and op.effect is Effect.DEVICE
    return op.opcode in (*DRIVER_CALLS, Opcode.OWN_EVENTS) or is_wait
