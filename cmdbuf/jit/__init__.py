"""jit, scan and while_loop: a step's host work is recorded beside its device work."""
