"""Define what a recording is made of, as plain data: commands, arguments, slots and the graph."""
