"""Scores for generated video."""
