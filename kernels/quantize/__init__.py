"""The kernels that quantize activations and weights."""
