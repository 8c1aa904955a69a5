"""Proximal operators, on NumPy arrays and, differentiably, on PyTorch tensors."""

from gramian.activations.penalties import Penalty, penalty
from gramian.activations.projections import (
    nonnegative_threshold,
    project_nonnegative_l1_ball,
    project_simplex,
    soft_threshold,
)

__all__ = [
    "Penalty",
    "nonnegative_threshold",
    "penalty",
    "project_nonnegative_l1_ball",
    "project_simplex",
    "soft_threshold",
]
