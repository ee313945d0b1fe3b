"""A kernel's text is changed by edits at the nodes of its tree."""

from collections.abc import Iterable

Edit = tuple[int, int, str]  # what takes the place of a span of the text


def edited(text: str, span: slice, edits: Iterable[Edit]) -> str:
    """Return a span of a text with some edits, which must lie within it and not overlap.

    Insertions at one place keep their order.
    """
    parts, end = list[str](), span.start
    for start, stop, new in sorted(edits, key=lambda each: each[:2]):
        parts += text[end:start], new
        end = stop
    return "".join([*parts, text[end : span.stop]])
