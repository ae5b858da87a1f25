"""Grids of runs, their paired effects and their report."""
