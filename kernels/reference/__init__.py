"""Each kernel in plain torch: the reference in tests, and the path for machines without Triton."""
