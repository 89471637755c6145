"""Hybrid rows and the distributions that their donors come from."""
