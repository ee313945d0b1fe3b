"""The refusal of the passes that let one submission stand for many steps, or for many fragments."""


class Irregular(Exception):
    """A step has to be replayed on its own, fragment by fragment. The argument says why."""
