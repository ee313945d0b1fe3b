"""From a call to a checked command in a graph: sync points, capacity, temporaries and updates."""
