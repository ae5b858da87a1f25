"""Scoring from Python, under the names that docs/metrics.md shows."""

from cct_jax.metrics.config import EvalConfig
from cct_jax.metrics.features import Features, load_features
from cct_jax.metrics.scoring import missing_weights, score
from cct_jax.metrics.summary import summary

__all__ = ["EvalConfig", "Features", "load_features", "missing_weights", "score", "summary"]
