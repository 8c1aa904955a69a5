"""Dictionary learning by alternating minimisation: the best codes for the atoms, then better atoms for the codes.

    minimise  sum_i (1/2 |x_i - B w_i|^2 + penalty |w_i|_1) / sum_i 1/2 |x_i|^2  +  potential_weight D^2(B)

over unit atoms. No turn raises this objective; it is not convex, so the result depends on the start.
"""

from typing import Any, Protocol

import numpy as np
from scipy.optimize import minimize

from gramian.errors import DataError
from gramian.runtime.arguments import Array, directions_and_norms, real_number, whole_number
from gramian.runtime.progress import progress, tracked
from gramian.runtime.threads import serial_blas
from gramian.sparse.dictionaries.potential import squared_potential
from gramian.sparse.dictionaries.result import LearnedDictionary

_ATOM_STEPS = 8
_SWAPS, _TURNS_PER_SWAP = 8, 3


class TrainingSignals(Protocol):
    """Training data of total energy 1, with its present codes. Atoms are (k, channels, tall, wide)."""

    def code(self, atoms: Array) -> tuple[float, Array]:
        """Renew the codes. Gives the objective, and the sum of each atom's squared codes."""

    def error(self, atoms: Array) -> tuple[float, Array]:
        """The squared error of the present codes with other atoms, and its gradient."""

    def draw(self, atoms: Array | None, count: int, rng: np.random.Generator) -> Array:
        """`count` new atoms, cut from what `atoms` leave unexplained, or from the data."""


def of_unit_energy(data: Array, name: str) -> tuple[Array, float]:
    """The data divided by its norm, and that norm."""
    if not data.any():
        raise DataError(f"{name} is all zeros, so there is nothing to learn from.")
    flat, norms = directions_and_norms(data.reshape(1, -1))
    return flat.reshape(data.shape), float(norms[0])


def draw_by_energy(energies: Array, count: int, rng: np.random.Generator) -> Any:
    """Indices drawn in proportion to `energies`, with no repeat while there are enough."""
    chances = energies + (energies.sum() or 1.0) * 1e-12
    return rng.choice(len(chances), count, replace=count > len(chances), p=chances / chances.sum())


def alternate(
    signals: TrainingSignals,
    count: int,
    penalty: float,
    weight: float,
    iterations: int,
    seed: int,
    sparser: TrainingSignals | None = None,
) -> LearnedDictionary:
    """Learn `count` atoms, laid out as `signals` takes them. `penalty` is the caller's, for the record.

    `sparser` is the same data under a penalty that leaves few non-zeros, on which to search for a start.
    """
    weight = real_number(weight, "potential_weight", least=0)
    iterations = whole_number(iterations, "iterations", least=0)
    rng = np.random.default_rng(whole_number(seed, "seed", least=0))
    atoms, history = _fresh(signals, None, count, rng), []
    with progress("Learning the dictionary", iterations + 1) as advance:
        for turn in range(iterations + 1):
            objective, usage = signals.code(atoms)
            history.append(objective + weight * squared_potential(atoms)[0])
            advance(1)
            if turn == iterations:
                break
            if turn == 0 and sparser is not None:
                found = _search(sparser, atoms, weight, min(iterations // 3, _SWAPS), rng)
                objective, usage = signals.code(found)
                if objective + weight * squared_potential(found)[0] < history[0]:
                    atoms = found
                else:
                    usage = signals.code(atoms)[1]
            atoms = _improve(signals, atoms, usage, weight)
            if not usage.all():
                revived = atoms.copy()
                revived[usage == 0] = _fresh(signals, atoms, int((usage == 0).sum()), rng)
                if weight * squared_potential(revived)[0] <= weight * squared_potential(atoms)[0]:
                    atoms = revived
    potential, unused = squared_potential(atoms)[0] ** 0.5, int(count - np.count_nonzero(usage))
    return LearnedDictionary(atoms, np.array(history), potential, unused, penalty, weight)


def _search(
    signals: TrainingSignals, atoms: Array, weight: float, swaps: int, rng: np.random.Generator
) -> Array:
    """Local search: swap the most redundant atom for a piece of what is unexplained, and keep that if it helps.

    Turns alone cannot part two atoms that share one pattern while a third atom stands between two patterns.
    """
    best, least = atoms, np.inf
    for _ in tracked("Searching for a start", range(swaps)):
        for _ in range(_TURNS_PER_SWAP):
            atoms = _improve(signals, atoms, signals.code(atoms)[1], weight)
        objective, usage = signals.code(atoms)
        if (objective := objective + weight * squared_potential(atoms)[0]) < least:
            best, least = atoms, objective
        else:
            usage = signals.code(best)[1]
        flat = best.reshape(len(best), -1)
        overlaps = (flat @ flat.T) ** 2 * (usage[:, None] < usage)  # of two twins, the more used one stays
        worth = usage * (1 - overlaps.max(axis=1))
        swapped = worth <= max(worth.min(), 0.1 * np.median(worth))
        atoms = best.copy()
        atoms[swapped] = _fresh(signals, best, int(swapped.sum()), rng)
    return best


def _fresh(signals: TrainingSignals, atoms: Array | None, count: int, rng: np.random.Generator) -> Array:
    drawn = _unit(signals.draw(atoms, count, rng))
    return _unit(drawn + 0.1 * _unit(rng.normal(size=drawn.shape)))  # or equal draws would stay equal


def _unit(atoms: Array) -> Array:
    return directions_and_norms(atoms.reshape(len(atoms), -1))[0].reshape(atoms.shape)


@serial_blas()
def _improve(signals: TrainingSignals, atoms: Array, usage: Array, weight: float) -> Array:
    """A few steps of L-BFGS on atoms of free length. Starting each at the root of its curvature evens that out."""

    def objective(flat: Array) -> tuple[float, Array]:
        rows, lengths = directions_and_norms(flat.reshape(len(atoms), -1))
        value, gradient = signals.error(rows.reshape(atoms.shape))
        if weight:
            potential, pull = squared_potential(rows.reshape(atoms.shape))
            value, gradient = value + weight * potential, gradient + weight * pull
        gradient = gradient.reshape(rows.shape)
        along = (gradient * rows).sum(axis=1, keepdims=True)
        return value, ((gradient - along * rows) / lengths[:, None]).ravel()

    lengths = np.sqrt(usage + (1e-3 + weight / atoms[0].size) / len(atoms))
    start = (atoms * lengths[:, None, None, None]).ravel()
    options = {"maxiter": _ATOM_STEPS, "gtol": 0, "ftol": 1e-14}
    return _unit(
        minimize(objective, start, jac=True, method="L-BFGS-B", options=options).x.reshape(atoms.shape)
    )
