"""The noise process and the samplers, as pure functions of a denoiser."""
