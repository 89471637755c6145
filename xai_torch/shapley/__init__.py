"""Shapley values under logic rules."""
