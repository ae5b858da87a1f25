"""Clips and the windows drawn from them."""
