"""Drift in autoregressive video diffusion."""
