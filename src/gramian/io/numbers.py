"""Numbers as people write them in tables: with a decimal point or a decimal comma, and grouped digits."""

import re
from collections.abc import Iterable

_MISSING = frozenset({"", "na", "n/a", "#n/a", "nan", "null", "none", "?", "-"})
_SPACES = " \u00a0\u202f'\u2019"


def _pattern(decimal: str, group: str) -> re.Pattern[str]:
    whole = rf"(?:[0-9]+|[1-9][0-9]{{0,2}}(?:[{group}{_SPACES}][0-9]{{3}})+)"
    return re.compile(rf"[-+\u2212]?(?:{whole}(?:[{decimal}][0-9]*)?|[{decimal}][0-9]+)(?:[eE][-+]?[0-9]+)?")


_PATTERNS = {".": _pattern(".", ","), ",": _pattern(",", ".")}
_CLEANUP = {
    decimal: str.maketrans({decimal: ".", "\u2212": "-"} | dict.fromkeys(group + _SPACES, ""))
    for decimal, group in (".,", ",.")
}
_FLAGS = {"true": 1.0, "false": 0.0}


def is_missing(cell: str) -> bool:
    """Whether a cell is empty, or says that it is."""
    return cell.strip().casefold() in _MISSING


def is_number(cell: str) -> bool:
    """Whether a cell is a number under either decimal mark."""
    return to_number(cell, ".") is not None or to_number(cell, ",") is not None


def to_number(cell: str, decimal: str) -> float | None:
    """The cell's value under this decimal mark, or None if it has none. True and false are 1 and 0."""
    cell = cell.strip()
    if _PATTERNS[decimal].fullmatch(cell):
        return float(cell.translate(_CLEANUP[decimal]))
    return _FLAGS.get(cell.casefold())


def decimal_mark(cells: Iterable[str]) -> tuple[str | None, str]:
    """The mark shown by the first cell that reads only one way, with that cell.

    If none does, the mark is a point, unless some cell such as 1,234 has a comma: then it is None.
    """
    doubtful = ""
    for cell in cells:
        if "," in cell or "." in cell:
            readings = [mark for mark in ".," if to_number(cell, mark) is not None]
            if len(readings) == 1:
                return readings[0], cell
            if readings and "," in cell:
                doubtful = doubtful or cell
    return (None if doubtful else "."), doubtful
