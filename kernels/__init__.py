"""Triton kernels and their torch references.

`triton_ops` and `torch_ops` offer the same functions. Only `triton_ops` and the files behind it need Triton.
e4m3 values travel as uint8 bytes, because not every device has a float8 type.
"""
