"""Show what is inside a recording: its listing, its graph, its timeline and its races."""


def printable(text: str) -> str:
    """Return a user's text on one line, in whatever script, with control characters spelt out."""
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)
