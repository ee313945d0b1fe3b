"""Repeat the rebind of a ping-pong loop without a check, once it has been checked."""

from typing import Any, NamedTuple

from cmdbuf.ir.slots import Slot
from cmdbuf.record.bindings import Bindings, Values


class Swap(NamedTuple):
    """Exchange the memory of two slots, which is of one kind and overlaps no other slot's."""

    bindings: Bindings
    given: tuple[Any, Any]  # as the caller names them
    slots: tuple[Slot[Any], Slot[Any]]

    @classmethod
    def of(cls, bindings: Bindings, old: Any, new: Any, values: Values) -> "Swap | None":
        """Return the Swap that a checked rebind amounts to, or None if it is not a plain swap."""
        if len(values) != 2 or not _is_reversed(old, new):
            return None
        (first, b), (second, a) = values.items()
        is_swap = (
            first.value is a and second.value is b and (a.traits, a.size) == (b.traits, b.size)
        )
        is_alone = all(bindings.is_alone(slot) for slot in values)
        return cls(bindings, (old[0], old[1]), (first, second)) if is_swap and is_alone else None

    def repeat(self, old: Any, new: Any) -> bool:
        """Swap again if the arguments of rebind() ask for that, and return whether they did."""
        if not _is_reversed(old, new) or not (
            _is_reversed(old, self.given) or _is_reversed(new, self.given)
        ):
            return False
        (first, second), in_space = self.slots, self.bindings.in_space
        a, b = first.value, second.value
        # With no call among these, Ctrl-C cannot come between them.
        first.value, first.cell.raw, in_space[b.space] = b, b.word, [first]
        second.value, second.cell.raw, in_space[a.space] = a, a.word, [second]
        return True


def _is_reversed(one: Any, other: Any) -> bool:
    return (
        type(one) in (list, tuple)
        and type(other) in (list, tuple)
        and len(one) == len(other) == 2
        and one[0] is other[1]
        and one[1] is other[0]
    )
