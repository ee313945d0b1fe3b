"""What a recording is made of: commands, their arguments and slots, and the graph. Plain data."""
