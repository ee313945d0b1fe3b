"""The state of one trace: its values, its IR so far, its side effects and its device work."""
