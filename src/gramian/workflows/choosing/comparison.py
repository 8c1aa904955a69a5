"""One comparison: its checked settings, its workers and its sweep folder."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from gramian import errors
from gramian.errors import DataError, GraphError, TooLargeError
from gramian.frames.layout import FORMS, frame_layout
from gramian.frames.layout.axes import BOUNDARIES
from gramian.io.files import PathLike
from gramian.network import Architecture
from gramian.runtime.arguments import one_of, whole_number
from gramian.runtime.cluster import Workers
from gramian.runtime.progress import progress
from gramian.workflows.choosing.budget import Budget
from gramian.workflows.choosing.candidates import Candidates, open_candidate
from gramian.workflows.choosing.fit import Data
from gramian.workflows.choosing.known import known_results
from gramian.workflows.choosing.rows import Row
from gramian.workflows.choosing.scoring import MEASURES, NOT_BUILT, Scorer, Task, lost_row
from gramian.workflows.choosing.sweep import Sweep

MAX_ROWS = 2_000_000
_MOST_CHECKED_FOR_CHAINS = 50_000


@dataclass
class Comparison:
    """`rows` holds every candidate scored so far, and `reused` counts those that came from the sweep folder."""

    candidates: Candidates
    scorer: Scorer
    known: Mapping[str, float]
    notes: list[str]
    rows: dict[str, Row] = field(default_factory=dict)
    reused: int = 0

    @contextmanager
    def scoring(
        self, total: int, cluster: Any, folder: PathLike | None
    ) -> Iterator[Callable[[Iterable[str]], None]]:
        """Yield a function that scores candidates by name. `total` is how many it will be given in all."""
        if total > MAX_ROWS:
            raise TooLargeError(
                f"There are {total:,} candidates to score, and the limit is {MAX_ROWS:,}. Use search with "
                "fewer trials, or narrow the choices."
            )
        with ExitStack() as stack:
            workers = stack.enter_context(Workers(self.scorer, cluster, lost_row))
            sweep = None if folder is None else stack.enter_context(Sweep(folder, self._sweep_settings()))
            advance = stack.enter_context(progress(f"Scoring by {self.scorer.by}", total))
            stored = {} if sweep is None else sweep.rows

            def score(names: Iterable[str]) -> None:
                tasks = (self._task(name, stored.get(name)) for name in names)
                for task, row in workers.map(tasks, total - len(self.rows)):
                    if row is None:
                        self.reused += 1
                    elif sweep is not None and row.fingerprint is not None:
                        sweep.add(row)
                    self.rows[task.name] = row or stored[task.name]
                    advance(1)

            yield score
            if sweep is not None:
                self._note_sweep(sweep)
        self._report_errors()

    def network(self, name: str) -> Architecture | None:
        """A candidate's architecture, built afresh."""
        return _open(self.candidates, name)

    def _task(self, name: str, stored: Row | None) -> Task:
        task = Task(name, self.candidates.source(name), name in self.known)
        if stored is None:
            return task
        within = not self.scorer.budget.excess(stored.parameters, stored.macs)
        lacks_score = stored.score is None and (within or task.known)
        lacks_fit = within and self.scorer.data is not None and stored.fit is None
        return (
            task
            if stored.error is None and (lacks_score or lacks_fit)
            else task._replace(done=stored.fingerprint)
        )

    def _sweep_settings(self) -> dict[str, Any]:
        """What a row depends on beside its graph. Budgets and known results only select and order rows."""
        scorer = self.scorer
        settings: dict[str, Any] = {"by": scorer.by, "data": scorer.data and scorer.data.digest()}
        if scorer.by == "potential":
            return settings | {"form": scorer.form, "boundary": scorer.boundary, "seed": scorer.seed}
        from gramian.workflows.forecasting import MODEL_VERSION

        return settings | {"forecast_version": MODEL_VERSION}

    def _note_sweep(self, sweep: Sweep) -> None:
        stored = sweep.rows
        changed = [
            name
            for name, row in self.rows.items()
            if name in stored and row.fingerprint not in (None, stored[name].fingerprint)
        ]
        if changed:
            self.notes.append(f"Scored again, since their graphs changed: {errors.listing(sorted(changed))}.")
        if sweep.damaged:
            self.notes.append(f"Passed over {sweep.damaged:,} damaged line(s) in the sweep {sweep.folder}.")

    def _report_errors(self) -> None:
        """A failure must not go unseen by a caller who reads only the names."""
        failed = [row for row in self.rows.values() if row.error and row.error_class != NOT_BUILT]
        if not failed:
            return
        first = min(failed, key=lambda row: row.name)
        if all(row.error for row in self.rows.values()):
            kind = getattr(errors, first.error_class or "", GraphError)
            raise kind(f"No candidate could be scored. {first.name}: {first.error}")
        logging.getLogger("gramian").warning(
            "Left out %s of %s candidates for errors, such as %r: %r",
            *(f"{len(failed):,}", f"{len(self.rows):,}", first.name, first.error),
        )


def prepare(
    candidates: Candidates,
    *,
    by: str,
    budget: Budget,
    known: Any,
    form: str,
    boundary: str,
    seed: int,
    data: Data | None,
    sweeping: bool,
) -> Comparison:
    """Check the settings, and settle the one form that all candidates will have."""
    scorer = Scorer(
        one_of(by, "measure", MEASURES),
        budget,
        one_of(form, "form", FORMS),
        one_of(boundary, "boundary", BOUNDARIES),
        whole_number(seed, "seed", least=0),
        candidates.input_shape,
        candidates.space,
        data,
        sweeping,
    )
    results = known_results(known, candidates)
    notes = [] if data is None else [data.explanation()]
    if by == "potential":
        if results:
            raise DataError(
                "Known results correct the forecast, not the potential. Rank by forecast, or drop them."
            )
        scorer = replace(scorer, form=_common_form(candidates, form))
    return Comparison(candidates, scorer, results, notes)


def _open(candidates: Candidates, name: str) -> Architecture | None:
    return open_candidate(name, candidates.source(name), candidates.space, candidates.input_shape)


def _common_form(candidates: Candidates, form: str) -> str:
    """Candidates over the budget count too, so that a budget never changes the order of the rest."""
    if form == "analysis" or candidates.size > _MOST_CHECKED_FOR_CHAINS:
        return "analysis" if form == "auto" else form
    for name in candidates:
        try:
            net = _open(candidates, name)
            is_chain = net is None or frame_layout(net.graph).is_chain
        except Exception:  # scoring it will fail in the same way, and its row will say how
            continue
        if not is_chain:
            if form == "synthesis":
                raise errors.UnsupportedError(
                    f"The synthesis form is for pure chains, and {name} is none. Use the analysis form."
                )
            return "analysis"
    return "synthesis"
