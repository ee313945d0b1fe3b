"""From the IR to Python."""
