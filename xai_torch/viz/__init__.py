"""Results as plots, an HTML page and TensorBoard pages."""
