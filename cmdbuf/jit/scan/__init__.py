"""`scan` and `while_loop`: two ways to write a loop for the loop driver."""
