"""A stretch: the generated Python for a function's work up to the next call that it hands over.

It first loads, computes and guards, which changes nothing, so a failed guard leaves nothing to
undo. Only then does it submit the device's work, do the stores, and make that call. What follows
depends on the call's result, so the stretches of a function form a tree.
"""

import re
import traceback
from collections.abc import Callable
from typing import Any, NamedTuple

import attrs

from cmdbuf.frontends.jit.segment import Segment
from cmdbuf.ir.sourceline import SourceLine

OWN_OBJECT = "<new "  # how the path of an object that the function has made begins
_FILE = "<cmdbuf.jit replay>"
_VARIABLE = re.compile(r"(?<![.\w])v\d+")


class Raised(NamedTuple):
    """Stands for the result of a call that raised, since the function may catch the error."""

    error: BaseException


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
    answers: list[Any] = attrs.Factory(list)  # what the tape told the tracer, for resuming it
    variables: int = 0  # named up to here
    guards: list[Remark] = attrs.Factory(list)
    call: Remark | None = None
    segment: Segment | None = None
    stores: int = 0
    shares_objects: bool = False  # it stores more than plain data, or gives out an event

    def why(self, miss: int) -> Remark:
        return self.guards[miss] if miss >= 0 else Remark("nothing raises an exception", None)


def compiled(
    inputs: tuple[str, ...], guarded: list[str], committed: list[str], names: dict[str, Any]
) -> Callable[..., Any]:
    committed = ["inputs.clear()", *committed]
    body = _with_deletions([f"[{', '.join(inputs)}] = inputs", *guarded, *committed])
    split = 1 + len(guarded)
    lines = [
        "def run(inputs):",
        "    try:",
        *(f"        {line}" for each in body[:split] for line in each),
        "    except Exception:",  # the tracer will meet it again, where the function can catch it
        "        return -1",
        *(f"    {line}" for each in body[split:] for line in each),
    ]
    exec(compile("\n".join(lines), _FILE, "exec"), names)
    return names.pop("run")


def _with_deletions(statements: list[str]) -> list[list[str]]:
    """The lines of each, and a `del` of what it is the last to use, so that nothing lingers."""
    last_use = {name: at for at, each in enumerate(statements) for name in _VARIABLE.findall(each)}
    lines = [each.split("\n") for each in statements]
    for name, at in last_use.items():
        lines[at] += [f"del {name}"] if at < len(statements) - 1 else []
    return lines


def outputs_left(before: Stretch, error: BaseException) -> list[Any]:
    """Those that the stretch after it still had, when that raised."""
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    left = next((each.f_locals for each in frames if each.f_code.co_filename == _FILE), {})
    return [left.get(name) for name in before.outputs]
