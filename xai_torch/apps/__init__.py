"""Whole jobs: the four-way report, the built-in teachers and the command line."""
