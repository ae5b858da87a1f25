"""Fused Pallas (Mosaic GPU) kernels for Hopper. Each has its plain twin in `models.ops`.

A kernel's function takes a `Card`, then its twin's arguments. It raises `Unfit` while tracing if
it cannot run them. These modules are imported only where a card can use them.
"""
