"""A global search over one problem: descent from the lower bound's shares, then from jolts of the best so far."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from gramian.frames.descent.problem import ExplicitProblem, Problem
from gramian.frames.lbfgs import descend
from gramian.runtime.arguments import Array

_RUN_STEPS = 48
_RELIEF_STEPS = 12
_RELIEFS = (0.0, 0.5, 0.0, 0.3, 0.5, 0.0, 1.0)
_GAIN = 1e-4


@dataclass(frozen=True)
class Found:
    """The weights at the problem's addresses. `history` is the least E so far, after each evaluation."""

    weights: Array
    history: Array
    converged: bool


class Search:
    """Spends about `steps` evaluations, or stops when E reaches `enough` or `patience` rounds gain nothing."""

    def __init__(
        self,
        problem: Problem | ExplicitProblem,
        random: np.random.Generator,
        steps: int,
        patience: int,
        enough: float,
        advance: Callable[[float], object],
    ) -> None:
        self.problem, self.variables, self.random = problem, problem.variables, random
        self.steps, self.patience, self.enough, self.advance = steps, patience, enough, advance
        self.history: list[float] = []
        self.best, self.least = np.zeros(0), np.inf
        self.columns = float(self.variables.columns.sum())
        codes = self.variables.codes
        starts, stops = np.searchsorted(codes, codes), np.searchsorted(codes, codes, "right")
        self.place = (np.arange(len(codes)) - starts + 0.5) / (stops - starts)  # within its code, from 0 to 1

    def afresh(self, fixed_shares: Sequence[float]) -> Found:
        """`fixed_shares` is the part of each code that a relaxation leaves on its fixed entries."""
        self._guess(fixed_shares)
        return self._improve()

    def onwards(self, weights: Array, fixed_shares: Sequence[float] = ()) -> Found:
        """From the solution of a smaller problem, which is a stationary point of this one, and from any shares."""
        point = self.variables.points(weights[None])
        self.best, self.least = point[0], float(self.problem(self.variables.weights(point))[0][0])
        self.history.append(self.least)
        self._run(point + 0.15 * self.variables.random(self.problem.batch, self.random), 0)
        return self.afresh(fixed_shares) if fixed_shares else self._improve()

    def _guess(self, fixed_shares: Sequence[float]) -> None:
        """Start with that part of the units on their fixed entries, with that part of each unit, or with half."""
        variables, batch = self.variables, self.problem.batch
        wanted = np.asarray(fixed_shares)[variables.codes]
        guesses = [self.place < wanted, wanted, np.full(len(wanted), 0.5)]
        for first in range(0, 2, batch):
            shares = np.array([guesses[at % 3] for at in range(first, first + batch)], float).clip(0.03, 0.97)
            self._run(variables.with_shares(variables.random(batch, self.random), shares), 0.5 * (first == 0))
            if not self._worth_going_on():
                break

    def _improve(self) -> Found:
        stale = rounds = 0
        while stale < self.patience and self._worth_going_on():
            before = self.least
            points = np.vstack(
                [self._jolted(rounds * self.problem.batch + at) for at in range(self.problem.batch)]
            )
            self._run(points, _RELIEFS[rounds % len(_RELIEFS)])
            stale, rounds = 0 if self.least < before * (1 - _GAIN) else stale + 1, rounds + 1
        return self._finish()

    def _worth_going_on(self) -> bool:
        room = len(self.history) + 1.5 * _RUN_STEPS <= self.steps
        return room and self.least > self.enough * (1 + _GAIN) + 1e-5 * self.columns

    def _jolted(self, turn: int) -> Array:
        """The best point with some units started afresh: at random, in some codes, in some channels, or most."""
        codes, chance = self.variables.codes, self.random.random(len(self.place))
        first = self.random.integers(-2, codes[-1] + 1)
        few = max(0.12, 2 / len(codes))
        choices = [
            chance < few,
            (codes >= first) & (codes < first + 5) & (chance < 0.4),
            (self.place - self.random.random()) % 1 < few,
            chance < (0.0 if self.problem.batch == 1 else 0.9),
        ]
        fresh = self.variables.random(1, self.random)
        renewed = self.variables.by_variable(choices[turn % len(choices)][None])
        return np.where(
            renewed,
            fresh,
            self.variables.balanced(self.best[None]) + (0.05 if renewed.any() else 0.4) * fresh,
        )

    def _run(self, points: Array, relief: float) -> None:
        points = points.astype(np.float32)
        if relief:
            objective = self.variables.objective(self.problem, relief)
            eased = descend(
                objective, self.variables.balanced(points), steps=2 * _RELIEF_STEPS, tolerance=1e-2
            )
            points = eased.points
            self.history += [self.least] * len(eased.trace)
            self.advance(len(eased.trace))
        self._descend(points, _RUN_STEPS, 1e-3, 1e-7)

    def _descend(self, points: Array, steps: int, tolerance: float, floor: float) -> bool:
        objective, starts = self.variables.objective(self.problem, 0), self.variables.balanced(points)
        found = descend(objective, starts, steps=steps, tolerance=tolerance, floor=floor * self.columns)
        self.history += np.minimum(found.trace, self.least).tolist()
        self.advance(len(found.trace))
        at = int(found.values.argmin())
        if found.values[at] < self.least:
            self.best, self.least = found.points[at], float(found.values[at])
        return bool(
            found.settled[at] or found.trace[-13:][0] - found.trace[-1] <= _GAIN * 10 * found.trace[-1]
        )

    def _finish(self) -> Found:
        """Single precision cannot tell a small E from 0, nor a closed bracket from a narrow one."""
        closing = self.least <= self.enough * (1 + 10 * _GAIN) + 1e-4 * self.columns
        steps = int(np.clip(self.steps - len(self.history), 12, 12 * _RUN_STEPS))
        if closing:
            self.least = np.inf
            converged = self._descend(
                self.best[None].astype(np.float64), max(steps, 2 * _RUN_STEPS), 1e-9, 1e-16
            )
        else:
            converged = self._descend(self.best[None].astype(np.float32), steps, 1e-5, 0)
        weights = self.variables.weights(self.best[None])[0]
        history = np.array(self.history)
        history[np.isinf(history)] = history[np.isfinite(history)][0]
        return Found(weights, np.minimum.accumulate(history), converged)
