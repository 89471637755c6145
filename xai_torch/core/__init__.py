"""The game that every method plays, and the bases of explainers and their results."""
