"""Sufficient reasons: which few features are enough for a decision."""
