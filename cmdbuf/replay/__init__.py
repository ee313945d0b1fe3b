"""Replay hands recordings to the driver: as a flat table, which a C loop walks for each enqueue."""
