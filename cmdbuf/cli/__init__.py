"""Hold the subcommands of `python -m cmdbuf` that are more than a few lines."""
