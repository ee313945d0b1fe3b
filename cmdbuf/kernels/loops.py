"""This module counts the passes of loops, and recognizes a grid-stride loop."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from cmdbuf.kernels.builtins import BARRIERS, WORK_ITEM_FUNCTIONS, work_item_value
from cmdbuf.kernels.polynomials import Polynomial, Range, range_of
from cmdbuf.kernels.tree import AstKind, AstNode

of = Polynomial.of
ITEM = of("item 0")


class Loop(NamedTuple):
    """A loop whose counter is `start + increment * symbol`, while that is short of `stop`."""

    symbol: str = ""
    start: Polynomial | None = None
    stop: Polynomial | None = None
    increment: Polynomial | None = None
    direction: int = 1
    is_signed: bool = True
    is_wide: bool = False  # it compares 64 bits

    def substituted(self, values: Mapping[str, Polynomial | None]) -> "Loop":
        start, stop, increment = (each and each.substituted(values) for each in self[1:4])
        return self._replace(start=start, stop=stop, increment=increment)

    def passes(self, ranges: Mapping[str, Range]) -> int | None:
        """Return the most passes that the loop makes, or None if they cannot be counted.

        They can be only if neither the counter nor its bound may wrap around.
        """
        start, stop, increment = self[1:4]
        if start is None or stop is None or increment is None:
            return None
        if self.is_wide:
            if start.wraps or stop.wraps or increment.wraps:
                return None
            ranges = {symbol: each for symbol, each in ranges.items() if 0 <= each[0] < 2**31}
        sign = of(self.direction)
        parts = start, stop, stop + increment - sign, increment * sign, (stop - start) * sign
        found = [each for part in parts if (each := range_of(part.given(ranges), ranges))]
        least = -(2**31) if self.is_signed else 0
        if len(found) < len(parts) or not all(least <= a and b < 2**31 - 1 for a, b in found[:4]):
            return None
        (least_increment, _), (_, distance) = found[3:]
        return max(0, -(-distance // least_increment)) if least_increment > 0 else None

    def is_grid_stride(self) -> bool:
        """Say whether the loop goes from the global id to a fixed bound, by the global size."""
        starts = ITEM, work_item_value("get_global_id", 0)
        is_fixed = self.stop and all(each.startswith("argument") for each in self.stop.symbols)
        is_stride = self.increment == work_item_value("get_global_size", 0) and self.direction == 1
        return bool(is_fixed) and is_stride and self.start in starts


def counter_of(loop: AstNode) -> AstNode | None:
    """Return the `i` of `for (...; i < n; i += k)`, with any comparison and either sign."""
    _, condition, increment, _ = loop.children
    if increment.kind is not AstKind.ASSIGN or increment.name not in ("+=", "-="):
        return None
    if condition.kind is not AstKind.OPERATOR or condition.name not in ("<", "<=", ">", ">="):
        return None
    counter, compared = increment.children[0], condition.children[0]
    is_same = all(
        each.kind in (AstKind.CAST, AstKind.VARIABLE)
        and each.type.is_signed is not None
        and each.type.size >= max(4, counter.type.size)
        for each in compared.walk()
    )
    is_plain = counter.kind is AstKind.VARIABLE and compared.uncast().number == counter.number
    return counter if is_same and is_plain else None


def has_independent_passes(
    before: list[AstNode],
    loop: AstNode,
    unfollowed: Collection[int | None],
    using_ids: Collection[str],
) -> bool:
    """Say whether no pass of a loop can tell which work-item runs it, or what ran before.

    `unfollowed` are the outer variables that the body changes, or through which it might change
    private memory. `using_ids` are the helpers that ask for a work-item's ids.
    """
    calls, variables = {*WORK_ITEM_FUNCTIONS, *BARRIERS, *using_ids}, set(unfollowed)

    def depends_on_item(root: AstNode) -> bool:
        return any(
            node.name in calls
            if node.kind in (AstKind.CALL, AstKind.BUILTIN)
            else node.variable() in variables
            for node in root.walk()
        )

    start, condition, increment, body = loop.children
    counter = increment.children[0].number
    for node in (node for statement in (*before, start) for node in statement.walk()):
        if node.kind is AstKind.DECLARE and depends_on_item(node):
            variables.add(node.number)
        elif node.kind is AstKind.ASSIGN:
            variables |= {node.children[0].variable()} - {None}
        elif node.kind is AstKind.JUMP:
            return False
    variables.discard(counter)
    leaves = any(node.kind is AstKind.JUMP and node.name != "continue" for node in body.walk())
    return not (leaves or depends_on_item(body) or depends_on_item(condition))
