"""Exact lasso codes: from the Gram matrix where that pays, and from the atoms wherever its gap falls short."""

import numpy as np

from gramian.inference.lasso.active_set import solve
from gramian.inference.lasso.basis import empty_span
from gramian.inference.lasso.gaps import certify
from gramian.inference.lasso.loops import aligned
from gramian.inference.lasso.problem import Batch, Problem
from gramian.inference.lasso.shortlist import empty_shortlist
from gramian.runtime.arguments import Array
from gramian.runtime.memory import free_memory, require_memory
from gramian.runtime.threads import map_threads, serial_blas, thread_count

_SMALL_GRAM = 1 << 27  # bytes; a larger one must be no larger than the codes
_GRAM_ROWS = 128
_STEADYING = 1e-10
_NO_GRAM = np.empty((0, 0))


def solve_exactly(problem: Problem, tolerance: float) -> None:
    """Fill in the problem's solution."""
    count, length = problem.atoms.shape
    most = min(count, length)
    need = 8 * most * (most + length) * min(thread_count(), len(problem.x))
    require_memory(
        need, "The active-set solver", "Use method='accelerated', which needs no matrix of its own."
    )
    gram = _gram(problem.atoms) if _gram_pays(problem) else _NO_GRAM

    # Where atoms are dependent up to rounding and the penalty is next to nothing, the codes grow until
    # they are noise. The last resort steadies them with a little more penalty, and is judged on the true one.
    retries = [0.0] * bool(len(gram)) + [_STEADYING * problem.norms.min()]

    def work(batch: Batch, codes: Array, shares: Array) -> None:
        _solve(batch, gram, codes, shares)
        for least_level in retries:
            if len(missed := np.flatnonzero(~(shares[:, 0] <= tolerance))):
                retried, proved = np.zeros((len(missed), count)), np.empty((len(missed), 3))
                _solve(batch.only(missed), _NO_GRAM, retried, proved, least_level)
                better = ~(proved[:, 0] > shares[missed, 0])
                codes[missed[better]], shares[missed[better]] = retried[better], proved[better]

    problem.in_batches(work)


def _solve(batch: Batch, gram: Array, codes: Array, shares: Array, least_level: float = 0.0) -> None:
    duals = np.empty_like(batch.signals)
    correlations = batch.signals @ batch.atoms.T if len(gram) else np.zeros_like(codes)
    total, length = batch.atoms.shape
    most = min(total, length)
    room = (
        empty_span(most, length, with_basis=not len(gram)),
        empty_shortlist(total, most),
        *aligned(2, total),
    )
    solve(
        batch._replace(levels=np.maximum(batch.levels, least_level)), gram, codes, duals, correlations, *room
    )
    certify(batch, codes, duals, correlations, shares)


def _gram_pays(problem: Problem) -> bool:
    signals, count = problem.solution.codes.shape
    size = 8 * count**2
    fits = size <= _SMALL_GRAM or (count <= signals and size + 8 * signals * count < free_memory() / 2)
    return problem.penalty > 0 and fits and count <= 64 * signals


def _gram(atoms: Array) -> Array:
    """In blocks on our own threads: BLAS's would go on spinning, and slow the solver that follows."""
    total = len(atoms)
    gram = aligned(total, total)

    def fill(first: int) -> None:
        last = min(first + _GRAM_ROWS, total)
        np.matmul(atoms[first:last], atoms[first:].T, out=gram[first:last, first:total])
        gram[last:, first:last] = gram[first:last, last:total].T

    with serial_blas():
        map_threads(fill, range(0, total, _GRAM_ROWS))
    return gram
