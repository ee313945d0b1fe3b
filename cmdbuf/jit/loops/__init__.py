"""`scan` and `while_loop`, and the driver that submits many of their steps at once."""
