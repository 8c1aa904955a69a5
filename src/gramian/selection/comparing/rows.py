"""One row of a ranking: the figures of one candidate, without its network."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, Self

import numpy as np

from gramian.display import Chart
from gramian.display.content import chart_from_record, chart_record
from gramian.runtime.arguments import Array

NOT_BUILT = "NotBuilt"  # the `error_class` of a combination for which its space gives None


@dataclass(frozen=True, slots=True, eq=False)
class Row:
    """One candidate. A field is None where it does not apply.

    `score` is the forecast, or the potential D of the frame found, with `lower` a proved lower bound on D and
    `pairs` its N. `fit` says what gradient descent will do on the data, and is empty if that cannot be
    predicted. `error` says why there is no score. The fields from `rank` on come from comparing rows: ties
    share a rank; `proved` says that the bounds put this row ahead of all of a later rank; `accuracy` is known
    if `uncertainty` is None, and otherwise learned; `promise` is the improvement to expect from training it.
    `family` is the kind of network that the forecast took it for, and `charts` explain the winner's score.

    By data, `score` is the expected loss and `uncertainty` its standard error, from each case's `losses`. `problems`
    are the severe ones that `check` finds, and `broken` says that they rule the candidate out. `learning_rate` is
    the advice, from a search if `rate_tried`, and `steps_trained` is the length of its trial.
    """

    name: str
    parameters: int = 0
    macs: int = 0
    input_shape: tuple[int, ...] = ()
    connected: bool = True
    family: str | None = None
    score: float | None = None
    lower: float | None = None
    pairs: int | None = None
    features: Array | None = None
    fit: Mapping[str, Any] | None = None
    notes: tuple[str, ...] = ()
    error: str | None = None
    error_class: str | None = None
    fingerprint: str | None = None
    rank: int | None = None
    tied: bool = False
    proved: bool | None = None
    accuracy: float | None = None
    uncertainty: float | None = None
    promise: float | None = None
    charts: tuple[Chart, ...] = ()
    losses: Array | None = None
    problems: tuple[str, ...] = ()
    broken: bool = False
    learning_rate: float | None = None
    rate_tried: bool = False
    steps_trained: int = 0

    @property
    def failed(self) -> bool:
        """Whether it has an error other than being declined by its space."""
        return self.error is not None and self.error_class != NOT_BUILT

    def pick(self, *names: str) -> dict[str, Any]:
        """These fields, by name."""
        return {name: getattr(self, name) for name in names}

    def to_record(self) -> dict[str, Any]:
        """The fields that differ from their defaults, as saved rankings and sweep folders hold them."""
        values = ((field, getattr(self, field.name)) for field in fields(self))
        record = {
            field.name: value
            for field, value in values
            if isinstance(value, np.ndarray) or value != field.default
        }
        return record | {"charts": list(map(chart_record, self.charts))} if self.charts else record

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> Self:
        """The row that `to_record` described, after a passage through JSON."""
        readers: dict[str, Any] = {"input_shape": tuple, "notes": tuple, "problems": tuple}
        readers |= {"features": np.array, "losses": np.array}
        readers["charts"] = lambda records: tuple(map(chart_from_record, records))
        return cls(**{**record, **{key: read(record[key]) for key, read in readers.items() if key in record}})
