"""Accelerating a VAE."""
