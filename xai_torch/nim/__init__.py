"""The neural interaction model (NIM): a surrogate with one small network for each term."""
