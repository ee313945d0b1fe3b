"""Turn calls into checked commands in a graph, and keep their sync points, capacity and memory."""
