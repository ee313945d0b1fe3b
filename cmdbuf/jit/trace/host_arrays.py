"""Which numpy arrays a fragment may look into, although it has put off a wait or a transfer.

Any may be the target of a read that is under way, or be the memory of a buffer. Only one that the
fragment has made itself is known not to be.
"""

from collections.abc import Callable

import numpy as np

from cmdbuf.jit.ir import Expr, Opcode, Var, leaves
from cmdbuf.jit.trace.values import Constant, Value, Variable, Virtual, variables_in

_MAKERS = "arange array empty empty_like full linspace ones ones_like zeros zeros_like"
_NEVER_VIEWS = {id(getattr(np, name)) for name in _MAKERS.split()} | {id(np.ndarray.copy)}
_BY_IDENTITY = Opcode.IS, Opcode.LEN, Opcode.TYPE


class HostArrays:
    """Ends the fragment before it computes with an array that the device may yet change."""

    def __init__(self) -> None:
        self._end_fragment: Callable[[], None] | None = None  # once something has been put off
        self._new: set[Var] = set()

    def clear(self) -> None:
        """Note that the host has caught up, and that others may come to have the new arrays."""
        self._end_fragment, self._new = None, set()

    def note_deferred(self, end_fragment: Callable[[], None], *, is_read: bool = False) -> None:
        """Note a wait or a transfer that a replay does only at the end of the fragment."""
        self._end_fragment = end_fragment
        if is_read:
            self._new = set()

    def is_new(self, value: Value) -> bool:
        return isinstance(value, Variable) and value.var in self._new

    def before(self, expr: Expr) -> None:
        """Prepare for an expression, which may look into the arrays among its operands."""
        if self._end_fragment and expr.opcode not in _BY_IDENTITY:
            given = variables_in(*leaves(expr))
            if any(issubclass(e.type, np.ndarray | np.void) and not self.is_new(e) for e in given):
                self._end_fragment()

    def before_any(self) -> None:
        """Prepare for a read of memory that may be any array's."""
        if self._end_fragment:
            self._end_fragment()

    def after(self, expr: Expr, result: Value) -> None:
        if result.type is np.ndarray and isinstance(result, Variable) and _makes_array(expr):
            self._new.add(result.var)


def _makes_array(expr: Expr) -> bool:
    if expr.opcode is not Opcode.CALL:
        return expr.opcode in (Opcode.BINARY, Opcode.UNARY)
    function, *given = leaves(expr)
    may_share = any(
        type(each) is Virtual and each.type is dict and "copy" in each.parts for each in given
    )
    is_maker = isinstance(function, Constant) and (
        function.type is np.ufunc or id(function.example) in _NEVER_VIEWS
    )
    return is_maker and not may_share
