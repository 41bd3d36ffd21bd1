"""Kernels that turn packed weights into what the GEMMs take."""
