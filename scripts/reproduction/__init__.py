"""The experiments behind docs/anova-results.md."""
