"""Calibrated predictions and feature weights, with intervals."""
