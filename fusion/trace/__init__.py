"""Tracing a block: running its own Python on tensors without data, to get a graph."""
