"""Loops whose passes can be counted, and the grid-stride loop, whose passes are work-items."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from cmdbuf.kernels.builtins import BARRIERS, WORK_ITEM_FUNCTIONS, work_item_value
from cmdbuf.kernels.polynomials import Polynomial, Range, range_of
from cmdbuf.kernels.tree import Kind, Node

of = Polynomial.of
ITEM = of("item 0")


class Loop(NamedTuple):
    """Its counter is `start + step * symbol`, for as long as that is short of `stop`."""

    symbol: str = ""
    start: Polynomial | None = None
    stop: Polynomial | None = None
    step: Polynomial | None = None
    direction: int = 1
    is_signed: bool = True
    is_wide: bool = False  # it compares 64 bits

    def substituted(self, values: Mapping[str, Polynomial | None]) -> "Loop":
        start, stop, step = (each and each.substituted(values) for each in self[1:4])
        return self._replace(start=start, stop=stop, step=step)

    def passes(self, ranges: Mapping[str, Range]) -> int | None:
        """At most. None unless it is sure that neither the counter nor its bound wraps around."""
        start, stop, step = self[1:4]
        if start is None or stop is None or step is None:
            return None
        if self.is_wide:
            if start.wraps or stop.wraps or step.wraps:
                return None
            ranges = {symbol: each for symbol, each in ranges.items() if 0 <= each[0] < 2**31}
        sign = of(self.direction)
        parts = start, stop, stop + step - sign, step * sign, (stop - start) * sign
        found = [each for part in parts if (each := range_of(part.given(ranges), ranges))]
        least = -(2**31) if self.is_signed else 0
        if len(found) < len(parts) or not all(least <= a and b < 2**31 - 1 for a, b in found[:4]):
            return None
        (shortest_step, _), (_, distance) = found[3:]
        return max(0, -(-distance // shortest_step)) if shortest_step > 0 else None

    def is_grid_stride(self) -> bool:
        starts = ITEM, work_item_value("get_global_id", 0)
        is_fixed = self.stop and all(each.startswith("argument") for each in self.stop.symbols)
        is_stride = self.step == work_item_value("get_global_size", 0) and self.direction == 1
        return bool(is_fixed) and is_stride and self.start in starts


def counter_of(loop: Node) -> Node | None:
    """The variable of `for (...; i < n; i += step)`, with any comparison and either sign."""
    _, condition, step, _ = loop.children
    if step.kind is not Kind.ASSIGN or step.name not in ("+=", "-="):
        return None
    if condition.kind is not Kind.OPERATOR or condition.name not in ("<", "<=", ">", ">="):
        return None
    counter, compared = step.children[0], condition.children[0]
    is_same = all(
        each.kind in (Kind.CAST, Kind.VARIABLE)
        and each.type.is_signed is not None
        and each.type.size >= max(4, counter.type.size)
        for each in compared.walk()
    )
    is_plain = counter.kind is Kind.VARIABLE and compared.uncast().number == counter.number
    return counter if is_same and is_plain else None


def has_independent_passes(
    before: list[Node], loop: Node, unfollowed: Collection[int | None], telling: Collection[str]
) -> bool:
    """Whether no pass can tell which work-item runs it, or what passes ran before.

    `unfollowed` are the outer variables that the body changes, or through which it might change
    private memory. `telling` are the helpers that ask for a work-item's place.
    """
    calls, variables = {*WORK_ITEM_FUNCTIONS, *BARRIERS, *telling}, set(unfollowed)

    def tells(root: Node) -> bool:
        return any(
            node.name in calls
            if node.kind in (Kind.CALL, Kind.BUILTIN)
            else node.variable() in variables
            for node in root.walk()
        )

    start, condition, step, body = loop.children
    counter = step.children[0].number
    for node in (node for statement in (*before, start) for node in statement.walk()):
        if node.kind is Kind.DECLARE and tells(node):
            variables.add(node.number)
        elif node.kind is Kind.ASSIGN:
            variables |= {node.children[0].variable()} - {None}
        elif node.kind is Kind.JUMP:
            return False
    variables.discard(counter)
    leaves = any(node.kind is Kind.JUMP and node.name != "continue" for node in body.walk())
    return not (leaves or tells(body) or tells(condition))
