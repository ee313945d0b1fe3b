"""Python's rules for attributes, containers and operators, and its built-ins."""
