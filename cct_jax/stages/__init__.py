"""The steps after training. Each keeps its result in a folder named for what it depends on."""
