"""Proofs for neural nets: a traced reading, linear bounds on it, and branch and bound."""
