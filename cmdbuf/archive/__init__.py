"""Write a command buffer to a file, and read it back. docs/saving.md describes the format."""
