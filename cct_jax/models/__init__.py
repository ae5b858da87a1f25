"""The denoisers: pure Flax Linen, with no I/O."""
