"""Users' tables as tensors with one column per feature."""
