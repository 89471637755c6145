"""What builds the manual, and keeps its outputs and pictures real."""
