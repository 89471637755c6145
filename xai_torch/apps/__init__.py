"""Whole jobs: the four-way report, the default models and the command line."""
