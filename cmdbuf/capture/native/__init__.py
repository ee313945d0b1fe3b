"""Record what C libraries enqueue during a capture, as the loader layer reports it."""
