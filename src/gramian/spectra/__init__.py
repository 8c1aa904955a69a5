"""Eigenvalues of symmetric matrices, with their errors."""
