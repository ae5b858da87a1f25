"""A model put together from its parts, and its rollouts as pure functions."""
