"""Explainers as folders: `save` and `load`."""
