"""The objective, the train step and its state, as pure functions."""
