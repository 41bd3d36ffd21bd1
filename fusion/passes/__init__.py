"""The passes that move the operators of a graph onto our kernels."""
