"""Library models and the steps in front of them as tensor operations, checked against the original."""
