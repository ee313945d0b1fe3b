"""A library's own pool: it takes memory back when the object that wraps the memory dies."""

import sys
import weakref
from collections.abc import Iterator
from types import FrameType

_ITEMS_SEARCHED = 64  # of a list or a tuple


def recycling_wrappers(owner: object, outermost: FrameType | None) -> list[object]:
    """The wrappers of `owner` in the calls under way. Keeping them keeps the memory ours."""
    return [
        candidate
        for candidate in _locals_inside(outermost)
        if (hasattr(type(candidate), "__del__") or _has_finalizer(candidate))
        and _holds(candidate, owner, depth=2)
    ]


def _has_finalizer(candidate: object) -> bool:
    references = weakref.getweakrefs(candidate)
    return any(
        isinstance(getattr(each, "__callback__", None), weakref.finalize) for each in references
    )


def _holds(holder: object, owner: object, depth: int) -> bool:
    fields = getattr(holder, "__dict__", {}).values()
    return any(
        field is owner or (depth > 1 and _holds(field, owner, depth - 1)) for field in fields
    )


def _locals_inside(outermost: FrameType | None) -> Iterator[object]:
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame is not outermost:
        if not str(frame.f_globals.get("__name__")).startswith("cmdbuf."):
            for value in list(frame.f_locals.values()):
                yield from value[:_ITEMS_SEARCHED] if type(value) in (tuple, list) else (value,)
        frame = frame.f_back
