"""What stands for Python's operations and for native functions during a trace."""
