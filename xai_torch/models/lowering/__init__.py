"""Library models and their steps as tensor operations, checked against the original."""
