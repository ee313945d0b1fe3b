"""Replay: the flat table, the C loop that walks it, and the submissions that come of it."""
