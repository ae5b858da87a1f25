"""Training objective and samplers, as pure functions of a denoiser."""
