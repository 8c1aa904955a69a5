"""What every analysis may ask of an activation."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np

from gramian.runtime.arguments import Array


@dataclass(frozen=True, eq=False)
class Activation:
    """An elementwise function s.

    `function` and `derivative` take and return float64 arrays; `on_tensor` is s on a PyTorch tensor.
    `kinks` are the points where s is not analytic. `slopes` are its slopes left and right of 0 when it is
    positively homogeneous, as ReLU is. `parameter` is the value of its one setting, if it has one.
    """

    name: str
    function: Callable[[Array], Array]
    derivative: Callable[[Array], Array]
    on_tensor: Callable[[Any], Any]
    kinks: tuple[float, ...] = ()
    slopes: tuple[float, float] | None = None
    polynomial: bool = False
    parameter: float | None = None

    @property
    def analytic(self) -> bool:
        return not self.kinks

    @cached_property
    def normalization(self) -> float:
        """Du's c_sigma = 1 / E[s(Z)^2] for a standard normal Z, by Gauss-Legendre panels split at the kinks."""
        if self.slopes is not None:
            return 2.0 / (self.slopes[0] ** 2 + self.slopes[1] ** 2)
        points, weights = np.polynomial.legendre.leggauss(24)
        edges = np.union1d(np.arange(-14, 14.1, 0.25), [kink for kink in self.kinks if abs(kink) < 14])
        z = np.concatenate([(a + b + (b - a) * points) / 2 for a, b in pairwise(edges)])
        mass = np.outer(np.diff(edges), weights).ravel() * np.exp(-z * z / 2)
        return float(mass.sum() / (mass @ self.function(z) ** 2))

    def __repr__(self) -> str:
        setting = "" if self.parameter is None else f", {self.parameter:g}"
        return f"Activation({self.name!r}{setting})"
