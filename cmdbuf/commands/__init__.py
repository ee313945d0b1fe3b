"""A frozen record for each kind of command, with its checks and its row in the replay table."""
