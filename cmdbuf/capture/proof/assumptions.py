"""What a captured step took as constant, and reading it again at each enqueue."""

import copy
from collections.abc import Callable, Container, Iterator
from itertools import compress, count
from operator import is_, is_not
from types import MethodType
from typing import Any, Self

from cmdbuf.capture.proof.dataflow import ValueNode
from cmdbuf.ir.sourceline import SourceLine
from cmdbuf.jit.codegen.spelling import Globals, spelled
from cmdbuf.jit.data import is_data, same
from cmdbuf.jit.ir import Const, Expr
from cmdbuf.jit.trace.evaluation import evaluated
from cmdbuf.validation import shown

GONE = object()  # stands for what can no longer be read


class Read(ValueNode):
    """A read of the host's state that came before any write to it in the step."""

    __slots__ = ("expr", "is_result", "is_snapshot", "line", "path", "value")

    def __init__(self, expr: Expr, path: str, line: SourceLine | None) -> None:
        """Make a read. `expr` has only constants as its operands, and changes nothing."""
        super().__init__()
        self.expr, self.path, self.line = expr, path, line
        self.value = self.again()
        self.is_result = False  # where the step leaves device memory, which the program may take
        self.is_snapshot = False  # of all that a container or host memory holds

    def again(self) -> Any:
        """Return what the read gives now."""
        try:
            return evaluated(self.expr)
        except Exception:
            return GONE


def signature(thing: Any) -> object:
    """Return what the tracer steers by without a branch: its type, and those within a tuple."""
    return (*map(signature, thing),) if type(thing) is tuple else type(thing)


def is_unchanged(old: Any, new: Any) -> bool:
    if type(old) is type(new) is tuple and len(old) == len(new):
        return all(map(is_, old, new)) or all(map(is_unchanged, old, new))
    if type(old) is type(new) is MethodType:  # each read of a method makes a new one
        return old.__func__ is new.__func__ and old.__self__ is new.__self__
    return same(old, new)


class Assumptions:
    """Reads that have to give what they gave when the capture ended, or was last updated."""

    def __init__(
        self, by_value: list[Read], by_type: list[Read], of_varying: Container[ValueNode],
        keepers: list[Any],
    ) -> None:  # fmt: skip
        """Compile the reads. Those `by_type` reach no command and no branch.

        Those in `of_varying` reach nothing but the scalars that the program updates.
        """
        reads = [*by_value, *by_type]
        self._read = _compiled(reads, len(by_value))
        self._about = [(each.path, each.line, each.is_result) for each in reads]
        self._of_varying = [at for at, each in enumerate(by_value) if each in of_varying]
        self._value_count, self._keepers = len(by_value), keepers
        self._expected = self._read()

    def copy(self) -> Self:
        return copy.copy(self)

    def accept(self, *, only_varying: bool = False) -> None:
        """Take the present state as the one to compare with."""
        if not only_varying:
            self._expected = self._read()
        elif self._of_varying:
            expected, found = list(self._expected), self._read()
            for at in self._of_varying:
                expected[at] = found[at]
            self._expected = tuple(expected)

    def violation(self) -> str | None:
        """Return a message that says what has changed, if anything has."""
        found = self._read()
        for at in compress(count(), map(is_not, self._expected, found)):
            old, new, (path, line, is_result) = self._expected[at], found[at], self._about[at]
            if not is_unchanged(old, new) and not (is_result and (new is GONE or new is None)):
                is_shown = all(type(each) is not tuple and is_data(each) for each in (old, new))
                change = f" from {shown(old)} to {shown(new)}" * is_shown
                path = path if at < self._value_count else f"the type of {path}"
                return (
                    f"{line}: the captured step takes {path} as constant, but it has changed"
                    f"{change}. Capture the step again, or use cmdbuf.jit. A mutable buffer "
                    "accepts the change if update() or rebind() then gives it to the commands"
                )
        return None


def _compiled(reads: list[Read], value_count: int) -> Callable[[], tuple[Any, ...]]:
    """Return a function that makes all the reads.

    One that is of another's result uses what that gives now. So once a new object is accepted, its
    own attributes are checked, and the old one is free to die.
    """
    names = Globals(GONE=GONE, signature=signature)
    results: dict[int, str] = {}  # by the id of the value

    def leaf(operand: Const) -> str:
        return results.get(id(operand.value)) or names(operand)

    def lines() -> Iterator[str]:
        for at, read in enumerate(reads):
            yield f"try: v{at} = {spelled(read.expr, leaf)}"
            yield f"except Exception: v{at} = GONE"
            if at < value_count and not is_data(read.value):
                results.setdefault(id(read.value), f"v{at}")
        yield "return ("
        for at, read in enumerate(reads):
            typed = "signature" if type(read.value) is tuple else "type"
            yield f"v{at}," if at < value_count else f"{typed}(v{at}),"
        yield ")"

    return names.compiled("\n    ".join(["def run():", *lines()]), "<cmdbuf.capture>")
