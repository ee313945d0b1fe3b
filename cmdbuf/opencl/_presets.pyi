from collections.abc import Callable
from typing import Any

trampoline: int
originals: dict[object, tuple[int, int]]

def bind(
    notes_name: str, weak_name: str, kept: frozenset[type], record: Callable[..., Any], /
) -> None:
    """Say how a value is noted: as it is, by its attribute `weak_name`, or else by `record`."""
