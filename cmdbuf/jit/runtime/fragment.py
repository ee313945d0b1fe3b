"""A stretch: the generated Python for a function's work up to the next call that it hands over.

It first loads, computes and guards, which changes nothing, so a failed guard leaves nothing to
undo. Only then does it submit the device's work, do the stores, and make that call. What follows
depends on the call's result, so the stretches of a function form a tree, but for its closed loops.
"""

import traceback
from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import count
from typing import Any, NamedTuple
from weakref import getweakrefcount

import attrs

from cmdbuf.ir.sourceline import SourceLine
from cmdbuf.jit.ir import GUARDS, VARIABLE, Line, Role, Script
from cmdbuf.jit.passes.reuse import Unseen
from cmdbuf.jit.patches import REAL_BUILTINS
from cmdbuf.jit.profile import same
from cmdbuf.jit.runtime.memory import allocate, signature_of
from cmdbuf.jit.runtime.segment import Segment
from cmdbuf.jit.runtime.signals import Postponed, is_from_handler
from cmdbuf.jit.trace.finalizers import slot_value
from cmdbuf.jit.trace.values import is_plain_kind

OWN_OBJECT = "<new "  # how the path of an object that the function has made begins
_FILE = "<cmdbuf.jit replay>"


class Raised(NamedTuple):
    """Stands for the result of a call that raised, since the function may catch the error."""

    error: BaseException


# What generated code may name.
BUILTINS = {
    each.__name__: each
    for each in (
        *(same, Raised, signature_of, allocate, slot_value, getweakrefcount),
        *(is_from_handler, Postponed),
    )
} | {"__builtins__": REAL_BUILTINS}


class Remark(NamedTuple):
    """A guard or a call, in the program's terms."""

    text: str
    line: SourceLine | None

    def __str__(self) -> str:
        return f"{self.text}, at {self.line}" if self.line else self.text


@attrs.define(eq=False)
class Stretch:
    """Its `run` takes the `outputs` of the one before, in a list that it empties.

    It returns a list of its own, or the number of a guard that failed.
    """

    outputs: tuple[str, ...]
    run: Callable[..., Any] = tuple
    is_last: bool = False  # its one output is the function's result
    next: list["Stretch"] = attrs.Factory(list)  # the one that ran last comes first
    before: "Stretch | None" = None
    goes_back_to: "Stretch | None" = None  # the head of a loop, whose outputs it gives
    answers: list[Any] = attrs.Factory(list)  # what the tape told the tracer, for resuming it
    variables: int = 0  # named up to here
    guards: list[Remark] = attrs.Factory(list)
    call: Remark | None = None
    segment: Segment | None = None
    stores: int = 0
    unseen: dict[str, Unseen] = attrs.Factory(dict)  # buffers among its outputs
    script: Script | None = None  # if it is a whole call, for a loop to run many of

    def why(self, miss: int) -> Remark:
        return self.guards[miss] if miss >= 0 else Remark("nothing raises an exception", None)


def compiled(inputs: tuple[str, ...], script: Script) -> Callable[..., Any]:
    numbers = count()
    guarded = [f"[{', '.join(inputs)}] = inputs", *(_called(e, numbers) for e in script.guarded)]
    committed = ["inputs.clear()", *(each.statement for each in script.committed)]
    together = _submission_and_stores(script)
    lines = [
        "def run(inputs):",
        "    try:",
        *(f"        {line}" for each in guarded for line in each.split("\n")),
        "    except Exception as error:",
        "        if is_from_handler(error): raise",
        "        return -1",  # the tracer will meet it again, where the function can catch it
    ]
    for at, statements in enumerate(_with_deletions(guarded, committed, script), -1):
        lines += ["    with Postponed():"] * (at in together[:1])
        lines += (f"    {'    ' * (at in together)}{each}" for each in statements)
    exec(compile("\n".join(lines), _FILE, "exec"), script.names)
    return script.names.pop("run")


def _submission_and_stores(script: Script) -> range:
    """Return the committed lines between which no signal's handler may run.

    If they are not in the program's order, it would find the host and the device at odds.
    """
    stores = [at for at, each in enumerate(script.committed) if each.role is Role.STORE]
    if not (stores and script.submit and script.is_reordered):
        return range(0)
    return range(
        [each.code for each in script.committed].index(script.submit.statement), stores[-1] + 1
    )


def _called(line: Line, guard_numbers: Iterator[int]) -> str:
    if line.role in GUARDS:
        return f"if not ({line.code}): return {next(guard_numbers)}"
    if line.role is Role.CARD:
        known = line.statement.replace(
            f"signature_of({line.code})", f"{line.code}._cmdbuf_signature"
        )
        return f"try: {known}\nexcept AttributeError: {line.statement}"
    return f"{line.target} = {line.placed}" if line.placed else line.statement


def _with_deletions(
    guarded: list[str], committed: list[str], script: Script
) -> Iterator[list[str]]:
    """Yield each committed line, with a `del` of the variables that it is the last to use.

    None may linger through a call that is handed over after them.
    """
    # None dies before the device has its work, whatever that would set off.
    submitted = committed.index(script.submit.statement) if script.submit else 0
    last_use = dict.fromkeys(VARIABLE.findall("\n".join(guarded)), submitted)
    last_use |= {name: at for at, each in enumerate(committed) for name in VARIABLE.findall(each)}
    dead = defaultdict[int, list[str]](list)
    for name, at in last_use.items():
        if not is_plain_kind(script.kinds.get(name, object)):
            dead[at].append(name)
    for at, each in enumerate(committed):
        deletes = dead[at] and at < len(committed) - 1
        yield [*each.split("\n"), *[f"del {', '.join(dead[at])}"] * bool(deletes)]


def running() -> tuple["Stretch", list[Any]] | None:
    """Return the innermost stretch that is being replayed, and its outputs so far."""
    for frame, _ in traceback.walk_stack(None):
        if frame.f_code.co_filename == _FILE and (stretch := frame.f_globals["stretch"]()):
            return stretch, [frame.f_locals.get(name) for name in stretch.outputs]
    return None


def outputs_left(before: Stretch, error: BaseException) -> list[Any]:
    """Those that the stretch after it still had, when that raised."""
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    left = next((each.f_locals for each in frames if each.f_code.co_filename == _FILE), {})
    return [left.get(name) for name in before.outputs]
