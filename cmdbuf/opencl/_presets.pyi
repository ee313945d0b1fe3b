from collections.abc import Callable
from typing import Any

trampoline: int
originals: dict[object, tuple[int, int]]

def bind(
    notes_name: str, weak_name: str, kept: frozenset[type], record: Callable[..., Any], /
) -> None:
    """Say how a value is noted: as it is, by its attribute `weak_name`, or else by `record`."""

def set_changed(
    notes: dict[int, Any], setter: Callable[..., None], flat: tuple[Any, ...], /
) -> None:
    """Call a bulk setter with those of the indices and values that the notes do not have."""
