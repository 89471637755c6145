"""Meta-ANOVA: which interactions a model uses."""
