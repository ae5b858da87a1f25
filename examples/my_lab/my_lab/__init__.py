"""One lab's own parts. cct_jax finds them by import path, so nothing is registered."""
