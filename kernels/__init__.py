"""Triton kernels and their torch references.

`triton_ops` and `reference.torch_ops` offer the same functions. Only `triton_ops` and what it imports need Triton.

Terms used throughout:

- M, N, K: a Linear's tokens, output features and input features. Activations are [M, K] and weights [N, K].
- codes: a quantized tensor's stored values. A code times its scale is the real value.
- e4m3 codes are passed as uint8, because not every device has a float8 type.
- dense rows: the last dimension has stride 1, and the row stride may be anything.
- spec, `S` in device code: a kernel's compile-time constants. Each distinct spec compiles a kernel of its own.
"""
