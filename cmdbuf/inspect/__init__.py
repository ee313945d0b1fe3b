"""Show what is inside a recording: its listing, its graph, its timeline and its races."""

import sys
from pathlib import Path

from cmdbuf.ir.sourceline import SourceLine


def printable(text: str) -> str:
    """Return a user's text on one line, in whatever script, with control characters spelt out."""
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)


def short_place(line: SourceLine) -> str:
    """Return "solver.py:3", or "In[2]:3" for a notebook's cell, whose file is named by a hash."""
    try:
        _, name = sys.modules["IPython"].get_ipython().compile.format_code_name(line.file)
    except (KeyError, AttributeError, TypeError):  # no IPython, no shell, or not a cell
        name = Path(line.file).name
    return f"{name}:{line.number}"
