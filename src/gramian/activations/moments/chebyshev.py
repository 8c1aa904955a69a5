"""Piecewise Chebyshev interpolation, refined until each panel's coefficients have died away."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.polynomial.chebyshev import chebvander

from gramian.runtime.arguments import Array


@cache
def chebyshev_rule(count: int, *, ends: bool = False) -> tuple[Array, Array]:
    """Rising points in [-1, 1], and the matrix from values there to coefficients. `ends` includes -1 and 1."""
    steps = np.arange(count)
    points = -np.cos(np.pi * (steps / (count - 1) if ends else (steps + 0.5) / count))
    return points, np.asarray(np.linalg.inv(chebvander(points, count - 1)), np.float64)


def spread(lows: Array, highs: Array, points: Array) -> Array:
    """`points` of [-1, 1] moved into each panel, one row a panel."""
    return ((lows + highs) / 2)[:, None] + ((highs - lows) / 2)[:, None] * points


@dataclass(frozen=True)
class Piecewise:
    """Several functions on shared panels. `coefficients` is (functions, panels, terms).

    `error` estimates the worst error as a share of a function's greatest value on its panel.
    """

    edges: Array
    coefficients: Array
    error: float

    def __call__(self, x: Array) -> Array:
        """The functions at a vector of points, one row a function."""
        panel = np.clip(np.searchsorted(self.edges, x, side="right") - 1, 0, len(self.edges) - 2)
        low, high = self.edges[panel], self.edges[panel + 1]
        terms = chebvander((2 * x - low - high) / (high - low), self.coefficients.shape[2] - 1)
        return np.einsum("fnk,nk->fn", self.coefficients[:, panel], terms)


def fit_piecewise(
    function: Callable[[Array], Array], edges: Array, count: int, tolerance: float, splits: int
) -> Piecewise:
    """Interpolate `function`, which maps a vector to one row per output, at `count` points a panel.

    A panel that misses the relative `tolerance` is halved, at most `splits` times.
    """
    points, to_coefficients = chebyshev_rule(count)
    lows, highs = edges[:-1], edges[1:]
    kept_lows, kept, worst = [], [], 0.0
    for round_ in range(splits + 1):
        values = function(spread(lows, highs, points).ravel()).reshape(-1, len(lows), count)
        coefficients = values @ to_coefficients.T
        size = np.maximum(np.abs(values).max(axis=2), 1e-290)
        errors = (np.abs(coefficients[:, :, -2:]).max(axis=2) / size).max(axis=0)
        rough = (errors > tolerance) & (round_ < splits)
        kept_lows.append(lows[~rough])
        kept.append(coefficients[:, ~rough])
        worst = max(worst, errors[~rough].max(initial=0.0))
        if not rough.any():
            break
        middles = (lows[rough] + highs[rough]) / 2
        lows, highs = np.concatenate([lows[rough], middles]), np.concatenate([middles, highs[rough]])
    starts = np.concatenate(kept_lows)
    order = np.argsort(starts)
    return Piecewise(np.append(starts[order], edges[-1]), np.concatenate(kept, axis=1)[:, order], worst)
