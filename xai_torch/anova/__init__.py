"""Meta-ANOVA: which interactions a model uses, and a glass-box copy of it."""
