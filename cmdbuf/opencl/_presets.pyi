from collections.abc import Callable
from typing import Any

trampoline: int
originals: dict[object, tuple[int, int]]

class Lease:
    """Gives a block back to its free list when this dies, unless it has been revoked by then.

    `home()` is the free list, or None. That takes up to `capacity` blocks, and counts the others in
    `refused`. `outcome[0]` is set to whether the lease had not been revoked. `fence` is called
    before it is revoked.
    """

    def __init__(
        self,
        block: object,
        queue: object,
        home: Callable[[], Any],
        outcome: list[bool],
        fence: Callable[[], None] | None,
        /,
    ) -> None: ...

def note_use(buffer_or_kernel: object, queue: object, /) -> None:
    """Revoke a buffer's lease, or those of a kernel's arguments, unless it is for this queue."""

def bind(
    notes_name: str,
    stamp_name: str,
    weak_name: str,
    kept: frozenset[type],
    record: Callable[..., Any],
    lease_name: str,
    buffer_type: type,
    kernel_type: type,
    /,
) -> None:
    """Name a kernel's attributes for its notes, and for a stamp that any setter makes None.

    A value is noted as it is if its type is `kept`, else by its `weak_name`, else by `record`.
    A buffer's lease, and those of a kernel's arguments, are their attribute `lease_name`.
    """
