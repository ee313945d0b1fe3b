"""Commands in, fewer commands out, with bit-identical results. docs/optimize.md has the proof."""


class Unproved(Exception):
    """Why something runs as recorded. The text finishes the sentence "Not merged: ..."."""
