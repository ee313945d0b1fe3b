from collections.abc import Callable
from typing import Any

trampoline: int
originals: dict[object, tuple[int, int]]

def bind(
    notes_name: str,
    stamp_name: str,
    weak_name: str,
    kept: frozenset[type],
    record: Callable[..., Any],
    /,
) -> None:
    """Name a kernel's attributes for its notes, and for a stamp that any setter makes None.

    A value is noted as it is if its type is `kept`, else by its `weak_name`, else by `record`.
    """
