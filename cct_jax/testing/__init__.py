"""Checks for the author of a part. Each raises `InputError`, naming the fault, or returns None.

A run makes the same checks before it trains, with its own settings.
"""

from cct_jax.data.sources.outside import check_dataset
from cct_jax.metrics.outside import check_metric
from cct_jax.testing.model_parts import check_backbone, check_objective, check_solver

__all__ = ["check_backbone", "check_dataset", "check_metric", "check_objective", "check_solver"]
