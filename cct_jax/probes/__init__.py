"""Measurements of what a denoiser lets one frame know about another."""
