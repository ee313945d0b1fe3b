"""The optimizer merges commands, with bit-identical results. docs/optimize.md has the proof."""
