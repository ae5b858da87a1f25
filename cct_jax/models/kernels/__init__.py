"""Fused Pallas (Mosaic GPU) kernels. Only `tiling` is safe to import on every JAX version."""
