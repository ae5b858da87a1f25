"""The steps after training. Each keeps its result with a key of what it depends on."""
