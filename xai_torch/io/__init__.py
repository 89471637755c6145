"""Files: bundles, model files and table files. Only this package knows a saved format."""
