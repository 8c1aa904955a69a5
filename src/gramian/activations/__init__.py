"""Elementwise activations: each function with its derivative, Gaussian moments and penalty."""
