"""Commands in, fewer commands out, with bit-identical results. docs/optimize.md has the proof."""
