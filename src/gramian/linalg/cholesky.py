"""A Cholesky factor that overwrites its matrix and solves without copying it."""

from dataclasses import dataclass
from functools import cached_property

from scipy.linalg import blas, lapack

from gramian.runtime.arguments import Array
from gramian.runtime.chunks import cuts
from gramian.runtime.progress import arithmetic_seconds, progress

_PANEL = 256


@dataclass(frozen=True)
class Cholesky:
    """A = L L^T. `lower` is in Fortran order, and only its lower triangle has meaning."""

    lower: Array

    def solve(self, right: Array) -> Array:
        """A^-1 `right`, for a vector or a matrix of columns."""
        if right.ndim == 1:
            return self._solve_vector(right.copy())
        return lapack.dpotrs(self.lower, right, lower=1)[0]

    def _solve_vector(self, vector: Array) -> Array:
        """By panels, since BLAS shares a matrix-vector product among its threads but not a triangular solve."""
        for span, corner in self._corners:
            vector[span] = blas.dtrsv(corner, vector[span], lower=1)
            vector[span.stop :] -= self.lower[span.stop :, span] @ vector[span]
        for span, corner in reversed(self._corners):
            rest = vector[span] - vector[span.stop :] @ self.lower[span.stop :, span]
            vector[span] = blas.dtrsv(corner, rest, lower=1, trans=1)
        return vector

    @cached_property
    def _corners(self) -> list[tuple[slice, Array]]:
        return [(span, self.lower[span, span].copy("F")) for span in cuts(0, len(self.lower), _PANEL)]

    def whiten(self, right: Array) -> Array:
        """L^-1 `right`, for a matrix of columns."""
        return blas.dtrsm(1.0, self.lower, right, lower=1)

    def inverse_norm(self) -> float:
        """LAPACK's estimate of the 1-norm of A^-1, which is at least its greatest eigenvalue."""
        reciprocal = lapack.dpocon(self.lower, 1.0, uplo="L")[0]
        return 1 / reciprocal if reciprocal > 0 else float("inf")


def factor_in_place(matrix: Array) -> Cholesky | None:
    """The factor of a symmetric matrix, which is destroyed; None if it is not positive definite."""
    with progress("Cholesky factor", None, seconds=arithmetic_seconds(len(matrix) ** 3 / 2)):
        lower, failed = lapack.dpotrf(matrix if matrix.flags.f_contiguous else matrix.T, 1, 0, 1)
    return None if failed else Cholesky(lower)
