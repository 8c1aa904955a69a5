"""How a set of vectors spreads over a matrix's eigenvalues."""

import math
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from scipy.linalg import eigh

from gramian.linalg.cholesky import Cholesky, factor_in_place
from gramian.linalg.lanczos import EPSILON
from gramian.runtime.arguments import Array
from gramian.runtime.memory import require_memory
from gramian.runtime.progress import arithmetic_seconds, progress

_MOST_STEPS = 400
_STEPS_BETWEEN_CHECKS = 6
_TOLERANCE = 1e-6
_LEAST_SHARE = 1e-9
_POWERS_REACH = 1e3  # times, in units of 1 / greatest, that need no factor
_SPAN = 1e3  # the ratio of the times that one factor serves


@dataclass(frozen=True)
class SpectralMeasure:
    """Points and weights such that sum_j weight_j f(point_j) = trace(R^T f(K) R)."""

    points: Array
    weights: Array


def eigenpairs(matrix: Array) -> tuple[Array, Array]:
    """The rising eigenvalues of a symmetric matrix, which is destroyed, and its eigenvectors as columns."""
    with progress("Eigenvectors", None, seconds=arithmetic_seconds(10 * len(matrix) ** 3)):
        return eigh(matrix if matrix.flags.f_contiguous else matrix.T, driver="evd", overwrite_a=True)


def exact_measure(matrix: Array, columns: Array) -> SpectralMeasure:
    """Every eigenvalue, with the squared length of the columns' part along its eigenvector."""
    require_memory(3 * matrix.nbytes, f"The spectrum of {len(matrix):,} rows", "Use a sample of the rows.")
    values, vectors = eigenpairs(matrix.copy())
    return SpectralMeasure(values, np.square(vectors.T @ columns).sum(axis=1))


def reduced_measure(matrix: Array, columns: Array, floor: float, greatest: float) -> SpectralMeasure:
    """A measure of few points that gives the same exp(-t K) for every t up to 10 / `floor`.

    It is that of K on a rational Krylov space. Powers of K settle the short times, and each further span of
    times takes powers of (K + s I)^-1, with 1 / s near its middle, until nothing is left to decay. If a span
    does not settle, the exact measure is returned.
    """
    require_memory(
        matrix.nbytes + _MOST_STEPS * columns.nbytes,
        f"The loss curve of {len(matrix):,} rows",
        "Use a sample of the rows.",
    )
    if not columns.any():
        return SpectralMeasure(np.array([greatest]), np.zeros(1))
    space, shifted = _Space(matrix, greatest, columns), np.empty(matrix.shape)
    longest = max(10 * greatest / floor, _POWERS_REACH)
    edges = np.geomspace(_POWERS_REACH, longest, 1 + math.ceil(math.log(longest / _POWERS_REACH, _SPAN)))
    with progress("Loss curve", len(edges)) as advance:
        settled = space.settle(None, 1, _POWERS_REACH)
        for start, stop in pairwise(edges):
            if not settled or space.decay(np.array([start]))[0] <= 2 * _LEAST_SHARE:
                break
            advance(1)
            np.divide(matrix, greatest, out=shifted)
            shifted[np.diag_indices_from(shifted)] += 4 / math.sqrt(start * stop)
            factor = factor_in_place(shifted)
            settled = factor is not None and space.settle(factor, start, stop)
    if not settled:
        return exact_measure(matrix, columns)
    points, shares = space.measure()
    return SpectralMeasure(points * greatest, shares * float(np.square(columns).sum()))


class _Space:
    """An orthonormal basis that starts from the columns, taken as one long vector, and K / `scale` within it."""

    def __init__(self, matrix: Array, scale: float, columns: Array) -> None:
        self._matrix, self._scale = matrix, scale
        self._size = self._known = 0  # vectors in the basis, and those that have their row of `_projected`
        self._basis = np.empty((_MOST_STEPS, columns.size))
        self._projected = np.zeros((_MOST_STEPS, _MOST_STEPS))
        self._extend(columns.T.ravel() / np.abs(columns).max())

    def _extend(self, vector: Array) -> bool:
        """Add the vector's new part, if it has one."""
        known, length = self._basis[: self._size], np.linalg.norm(vector)
        for _ in range(2):
            vector = vector - (known @ vector) @ known
        if np.linalg.norm(vector) <= 1e-13 * length:
            return False
        self._basis[self._size] = vector / np.linalg.norm(vector)
        self._size += 1
        return True

    def _project(self) -> None:
        """Multiply all new vectors by K at once, since reading K takes longer than the arithmetic does."""
        if self._known < self._size:
            new = self._basis[self._known : self._size]
            images = (new.reshape(-1, len(self._matrix)) @ self._matrix).reshape(new.shape) / self._scale
            self._projected[self._known : self._size, : self._size] = images @ self._basis[: self._size].T
            self._known, self._last_image = self._size, images[-1]

    def _next(self, factor: Cholesky | None) -> Array:
        if factor is None:
            self._project()
            return self._last_image
        columns = self._basis[self._size - 1].reshape(-1, len(self._matrix))
        return factor.solve(columns.T if len(columns) > 1 else columns[0]).T.ravel()

    def measure(self) -> tuple[Array, Array]:
        self._project()
        points, vectors = np.linalg.eigh(self._projected[: self._size, : self._size])
        return points, vectors[0] ** 2

    def decay(self, times: Array) -> Array:
        """The share of the columns' squared length that is left at these times, plus the least that matters."""
        points, shares = self.measure()
        return np.exp(-np.outer(times, np.maximum(points, 0))) @ shares + _LEAST_SHARE

    def settle(self, factor: Cholesky | None, start: float, stop: float) -> bool:
        """Add powers of `factor`'s inverse, or with None of K, until the decay stops changing between these times."""
        times, before = np.geomspace(start, stop, 20), np.zeros(20)
        while self._size + _STEPS_BETWEEN_CHECKS <= _MOST_STEPS:
            for _ in range(_STEPS_BETWEEN_CHECKS):
                if not self._extend(self._next(factor)):
                    return True
            curve = self.decay(times)
            if np.all(np.abs(curve - before) <= (_TOLERANCE + EPSILON * times) * curve):
                return True
            before = curve
        return False
