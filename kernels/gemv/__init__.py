"""The product of a few rows of floats and a weight that is read once, as it is stored."""
