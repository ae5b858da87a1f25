"""Turns Diffusion Forcing checkpoints into workdirs."""
