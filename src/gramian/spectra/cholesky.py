"""A Cholesky factor that overwrites its matrix and solves without copying it."""

from dataclasses import dataclass

from scipy.linalg import blas, lapack

from gramian.runtime.arguments import Array


@dataclass(frozen=True)
class Cholesky:
    """A = L L^T. `lower` is in Fortran order, and only its lower triangle has meaning."""

    lower: Array

    def solve(self, right: Array) -> Array:
        """A^-1 `right`, for a vector or a matrix of columns."""
        if right.ndim == 1:
            half = blas.dtrsv(self.lower, right, lower=1)
            return blas.dtrsv(self.lower, half, lower=1, trans=1, overwrite_x=1)
        return lapack.dpotrs(self.lower, right, lower=1)[0]

    def whiten(self, right: Array) -> Array:
        """L^-1 `right`, for a matrix of columns."""
        return blas.dtrsm(1.0, self.lower, right, lower=1)

    def inverse_norm(self) -> float:
        """LAPACK's estimate of the 1-norm of A^-1, which is at least its greatest eigenvalue."""
        reciprocal = lapack.dpocon(self.lower, 1.0, uplo="L")[0]
        return 1 / reciprocal if reciprocal > 0 else float("inf")


def factor_in_place(matrix: Array) -> Cholesky | None:
    """The factor of a symmetric matrix, which is destroyed; None if it is not positive definite."""
    lower, failed = lapack.dpotrf(matrix if matrix.flags.f_contiguous else matrix.T, 1, 0, 1)
    return None if failed else Cholesky(lower)
