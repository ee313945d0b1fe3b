"""A stretch: the generated Python for a function's work up to the next call that it hands over.

It first loads, computes and guards, which changes nothing, so a failed guard leaves nothing to
undo. Only then does it submit the device's work, do the stores, and make that call. What follows
depends on the call's result, so the stretches of a function form a tree.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import attrs

from cmdbuf.frontends.jit.segment import Segment
from cmdbuf.ir.sourceline import SourceLine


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
    """Its `run` takes the `outputs` of the one before. A failed guard returns its own number."""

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
        return (
            self.guards[miss]
            if miss >= 0
            else Remark("its loads and arithmetic raise nothing", None)
        )


def compiled(
    inputs: tuple[str, ...], guarded: list[str], committed: list[str], names: dict[str, Any]
) -> Callable[..., Any]:
    lines = [
        f"def run({', '.join(inputs)}):",
        "    try:",
        *(f"        {line}" for line in guarded or ["pass"]),
        "    except Exception:",  # the tracer will meet it again, where the function can catch it
        "        return -1",
        *(f"    {line}" for line in committed),
    ]
    exec(compile("\n".join(lines), "<cmdbuf.jit replay>", "exec"), names)
    return names.pop("run")
