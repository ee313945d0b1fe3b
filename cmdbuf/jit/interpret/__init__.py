"""The interpreter that walks a function's syntax tree or bytecode on symbolic values."""
