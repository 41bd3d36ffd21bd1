"""What users see of a model: the per-layer report, pictures and comparisons."""
