"""How a set of vectors spreads over a matrix's eigenvalues."""

import math
from dataclasses import dataclass

import numpy as np
from scipy.linalg import eigh, eigh_tridiagonal

from gramian.runtime.arguments import Array
from gramian.runtime.memory import require_memory
from gramian.runtime.progress import progress
from gramian.spectra.cholesky import factor_in_place
from gramian.spectra.lanczos import tridiagonals

_MOST_STEPS = 400
_STEPS_BETWEEN_CHECKS = 10
_TOLERANCE = 1e-6
_LEAST_SHARE = 1e-9


@dataclass(frozen=True)
class SpectralMeasure:
    """Points and weights such that sum_j weight_j f(point_j) = trace(R^T f(K) R)."""

    points: Array
    weights: Array


def exact_measure(matrix: Array, columns: Array) -> SpectralMeasure:
    """Every eigenvalue, with the squared length of the columns' part along its eigenvector."""
    require_memory(3 * matrix.nbytes, f"The spectrum of {len(matrix):,} rows", "Use a sample of the rows.")
    values, vectors = eigh(matrix, driver="evd", check_finite=False)
    return SpectralMeasure(values, np.square(vectors.T @ columns).sum(axis=1))


def gauss_measure(matrix: Array, columns: Array, least: float, greatest: float) -> SpectralMeasure:
    """A short Gauss rule for the measure, good for exp(-t K) at every t up to 10 / `least`.

    Lanczos runs on (K + s I)^-1 with s = sqrt(least * greatest), which needs about the fourth root of the
    condition number in steps. If the rule does not settle, the exact measure is returned.
    """
    require_memory(
        matrix.nbytes + _MOST_STEPS * columns.nbytes,
        f"The loss curve of {len(matrix):,} rows",
        "Use a sample of the rows.",
    )
    shift = math.sqrt(least / greatest)
    shifted = matrix / greatest
    shifted.flat[:: len(matrix) + 1] += shift
    factor = factor_in_place(shifted)
    total = float(np.square(columns).sum())
    if factor is not None and total > 0:
        times, before = np.geomspace(1, 10 / shift**2, 60), np.zeros(60)
        start = columns[:, 0] if columns.shape[1] == 1 else columns
        with progress("Loss curve", None) as advance:
            for diagonal, norms in tridiagonals(factor.solve, start, _MOST_STEPS):
                advance(1)
                exhausted = norms[-1] <= 1e-13 * diagonal.max()
                if len(diagonal) % _STEPS_BETWEEN_CHECKS and not exhausted:
                    continue
                inverses, vectors = eigh_tridiagonal(diagonal, norms[:-1], lapack_driver="stev")
                points, shares = 1 / inverses - shift, vectors[0] ** 2
                curve = np.exp(-np.outer(times, np.maximum(points, 0))) @ shares + _LEAST_SHARE
                if exhausted or np.all(np.abs(curve - before) <= _TOLERANCE * curve):
                    return SpectralMeasure(points[::-1] * greatest, shares[::-1] * total)
                before = curve
    del shifted, factor
    return exact_measure(matrix, columns)
