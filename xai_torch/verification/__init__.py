"""Decides whether any possible row in a region changes a model's outcome."""
