"""A fragment: the compiled part of a trace from one graph break to the next.

It first loads, computes and guards, which changes nothing. Only then does it submit the device's
work, do the stores, and make the residual call. What follows depends on that call's result, so the
fragments of a function form a tree.
"""

import traceback
import weakref
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import attrs

from cmdbuf.ir.sourceline import SourceLine
from cmdbuf.jit.ir import Block, Op, Opcode, Var
from cmdbuf.jit.runtime.segment import Segment
from cmdbuf.jit.timing import DRIVER, PYTHON, READ, UPLOAD, WAIT, WAITING, Cost, Part

REPLAY_FILE = "<cmdbuf.jit replay>"


class Raised(NamedTuple):
    """Stands for the result of a call that raised, since the function may catch the error."""

    error: BaseException


class Reason(NamedTuple):
    """A guard, a graph break or an aborted trace, in the program's terms."""

    text: str
    line: SourceLine | None

    @property
    def subject(self) -> str:
        """The expression that a guard is about, which its text has in backticks."""
        return "".join(self.text.split("`")[1:2])

    def __str__(self) -> str:
        return f"{self.text}, at {self.line}" if self.line else self.text


@attrs.define(eq=False)
class Fragment:
    """A node in the tree of a function's traces.

    `run` takes the outputs of the fragment before, in a list that it empties. It returns a list of
    its own outputs, or the number of a guard that failed.
    """

    outputs: tuple[Var, ...]
    run: Callable[..., Any] = tuple
    is_last: bool = False  # its one output is the function's result
    next: list["Fragment"] = attrs.Factory(list)  # the one that ran last comes first
    before: "Fragment | None" = None
    successor: Callable[[], "Fragment | None"] = lambda: None  # that ran when this last failed
    recording: Any = None  # of its commands, for joining them to those of other fragments
    batch: Any = None  # the batch or the joined call of the path that it ends, or why it has none
    replays_to_join: int = 0  # of that path, if it has several reads
    questions: list[object] = attrs.Factory(list)  # its part of the resume log
    answers: list[Any] = attrs.Factory(list)
    variable_count: int = 0  # from the start of the call to its end
    guards: list[Reason] = attrs.Factory(list)
    call: Reason | None = None
    segments: list[Segment] = attrs.Factory(list)
    block: Block = attrs.Factory(lambda: Block(()))

    def cost_of(self, op: Op) -> Cost | None:
        """Return what the time of one of its operations counts as, unless that is plain Python."""
        match op.opcode:
            case Opcode.SUBMIT:
                return DRIVER
            case Opcode.WAIT:
                return Cost(Part.WAITING, WAIT, op.line)
            case Opcode.TRANSFER:
                function, *_, blocks = (getattr(each, "value", None) for each in op.args)
                act = READ if "read" in getattr(function, "__name__", "") else UPLOAD
                return Cost(Part.WAITING if blocks else Part.DRIVER, act, op.line)
            case Opcode.CATCH:
                return Cost(Part.PYTHON, *self.call) if self.call else PYTHON
        return None

    def why(self, miss: int) -> Reason:
        """Return the guard for a number that `run` has returned."""
        return self.guards[miss] if miss >= 0 else Reason("nothing raises an exception", None)


def first_read(fragments: Iterable[Fragment | None]) -> Cost:
    """Return the cost to charge for a submission that has all of these fragments' reads."""
    costs = (each.cost_of(op) for each in fragments if each for op in each.block.committed)
    return next((Cost(Part.WAITING, READ, e.line) for e in costs if e and e.cause == READ), WAITING)


def running() -> tuple[Fragment, list[Any]] | None:
    """Return the innermost fragment that is being replayed, and its outputs so far."""
    for frame, _ in traceback.walk_stack(None):
        if frame.f_code.co_filename == REPLAY_FILE and (fragment := frame.f_globals["fragment"]()):
            return fragment, [frame.f_locals.get(each.name) for each in fragment.outputs]
    return None


def outputs_left(before: Fragment, error: BaseException) -> list[Any]:
    """Return the outputs of a fragment that the one after it still had when that raised."""
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    left = next((each.f_locals for each in frames if each.f_code.co_filename == REPLAY_FILE), {})
    return [left.get(each.name) for each in before.outputs]


def try_others(before: Fragment, tried: Fragment, outputs: Any, miss: int) -> tuple[Fragment, Any]:
    """Return the fragment whose guards pass and its result, or the nearest and its failure.

    Branches often come round in a cycle, so the first to try is the one that came next last time.
    """
    nearest, others = tried, [each for each in before.next if each is not tried]
    if (expected := tried.successor()) in others:
        others.remove(expected)
        others.insert(0, expected)
    for each in others:
        if type(result := each.run(outputs)) is not int:
            before.next = [each, *[other for other in before.next if other is not each]]
            if each is not expected:
                tried.successor = weakref.ref(each)
            return each, result
        if result > miss:
            nearest, miss = each, result
    return nearest, miss
