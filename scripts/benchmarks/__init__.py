"""Each job beside its peer, and how our own time and memory grow."""
