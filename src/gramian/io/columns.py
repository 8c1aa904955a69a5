"""From a raw table to inputs and labels. Every column is either read or named as left out."""

import re
from collections.abc import Sequence
from contextlib import suppress
from itertools import chain, groupby
from typing import Any
from unicodedata import normalize

import numpy as np

from gramian.errors import DataError, listing, suggest
from gramian.io.dataset import Dataset
from gramian.io.numbers import UNCALCULATED, decimal_mark, is_fraction, is_missing, to_number
from gramian.io.tables import RawTable
from gramian.runtime.arguments import Array
from gramian.runtime.progress import tracked

_UNNAMED = re.compile(r"(unnamed: ?0(\.\d+)?|\.\.\.1)?", re.IGNORECASE)
_IDENTIFIER = re.compile(r"(?i:^(?P<counter>index|id|row|level_0|#)$|[ _.-]id$)|[a-z]I[dD]$")
_TOTAL = re.compile(r"\s*((grand )?totals?|sum)[ :]*", re.IGNORECASE)


def find_column(table: RawTable, wanted: str | int) -> int:
    """The position of a column given by its name, in any letter case, or by its number."""
    word, count = str(wanted).strip(), len(table.columns)
    for fold in (str, str.casefold, _spelling) if isinstance(wanted, str) else ():
        found = [index for index, name in enumerate(table.names or ()) if fold(name) == fold(word)]
        if len(found) > 1:
            raise DataError(
                f"{table.source} has {len(found)} columns called {word!r}. Give a number instead."
            )
        if found:
            return found[0]
    if re.fullmatch(r"-?[0-9]+", word) and -count <= int(word) < count:
        return int(word) % count
    numbers = f"It has no header, so give a number from 0 to {count - 1}; -1 is the last."
    hint = suggest(word, table.names) if table.names else numbers
    raise DataError(f"{table.source} has no column {word!r}. {' '.join([hint, *table.notes])}")


def to_dataset(
    table: RawTable, label: str | int | None, ignore: Sequence[str | int], decimal: str | None, keep: bool
) -> Dataset:
    """Read every column as an input, but the label, those in `ignore` and a saved index. `keep` allows NaN."""
    if not table.columns or not len(table.columns[0]):
        raise DataError(
            f"{table.source} has no rows of data. {' '.join(['Give one row per input.', *table.notes])}"
        )
    target = None if label is None else find_column(table, label)
    if left_out := sorted({find_column(table, name) for name in ignore}):
        table.notes.append(f"Left out, as asked: {listing((repr(table.name(at)) for at in left_out), 20)}.")
    inputs = [
        at for at in range(len(table.columns)) if at not in (target, *left_out) and _is_input(table, at)
    ]
    if not inputs:
        raise DataError(f"{table.source} has no column left to use as an input. Give a column of numbers.")
    decimal = decimal or find_decimal_mark(table, inputs if target is None else [*inputs, target])
    table.notes += ["Read commas as decimal marks."] if decimal == "," else []
    for cells in table.columns:
        if _TOTAL.fullmatch(str(cells[-1])) and cells[-1] not in map(str, cells[:-1]):
            raise DataError(
                f"The last row, {table.place(len(cells) - 1)}, is marked {cells[-1]!r}. Delete it."
            )
    x = np.empty((len(table.columns[0]), len(inputs)))
    for column, at in zip(x.T, tracked("Reading columns", inputs), strict=True):
        column[:] = read_numbers(table, at, decimal, keep)
    y, name = (None, None) if target is None else (_labels(table, target, decimal, keep), table.name(target))
    return Dataset(table.source, x, y, tuple(map(table.name, inputs)), name, tuple(table.notes))


def _is_input(table: RawTable, index: int) -> bool:
    """Whether the column is an input. A note names one that is not, or that may not be meant as one."""
    cells, name, reason = table.columns[index], table.names[index] if table.names else "", ""
    if not name and not any(str(cell).strip() for cell in cells):
        reason = "it is empty and has no name"
    elif table.names and _UNNAMED.fullmatch(name) and (name or not index):
        reason = "" if any(map(is_fraction, cells)) else "it has no name, so it is a saved index"
    elif (found := _IDENTIFIER.search(name)) and not any(map(is_fraction, cells)):
        if found["counter"] and np.array_equal((values := _values(cells, "."))[1:], values[:-1] + 1):
            reason = "it only numbers the rows"
        else:
            table.notes.append(f"{name!r} is an input. If it only names rows, leave it out with --ignore.")
    table.notes += [f"Left out column {index}{f' ({name!r})' if name else ''}: {reason}."] if reason else []
    return not reason


def _may_hold(cells: Any, characters: str) -> bool:
    """A quick test that spares most columns a look at each cell. It passes any that mixes text with other cells."""
    with suppress(TypeError):
        return cells.dtype.kind not in "biuf" and any(map("".join(cells.tolist()).__contains__, characters))
    return True


def find_decimal_mark(table: RawTable, used: Sequence[int]) -> str:
    """The mark of these columns. 1.200 may be 1200 too, except in comma-separated text."""
    if table.separator and any(table.columns[index].dtype.kind == "f" for index in used):
        return "."  # or that column of text would not have come parsed
    marked = (table.columns[index] for index in used if _may_hold(table.columns[index], ".,"))
    mark, doubtful = decimal_mark(chain.from_iterable(marked))
    if doubtful and not (mark and table.separator == ","):
        cells = next(cells for at in used if doubtful in (cells := list(map(str, table.columns[at]))))
        doubt = (
            f"There is {doubtful!r}, where the {'point' if mark else 'comma'} may mark decimals or thousands, at "
            f"{table.place(cells.index(doubtful))}. Say which mark is decimal with --decimal , or --decimal . "
            "(decimal= in Python)."
        )
        if mark is None or table.separator == ";" or any(cell.strip().isdecimal() for cell in cells):
            raise DataError(doubt)
        table.notes.append(f"Read points as decimal marks. {doubt}")
    return mark or "."


def _values(cells: Any, decimal: str) -> Array:
    """The column as numbers, with NaN for each cell that is not one."""
    if cells.dtype.kind in "biuf":
        return cells.astype(np.float64)
    with suppress(ValueError):
        if not _may_hold(cells, "_" if decimal == "." else "_."):  # `float` would read 1_0 as 10
            return np.fromiter(map(float, cells.tolist()), np.float64, len(cells))
    return np.array([to_number(cell, decimal) for cell in cells], np.float64)


def _bad_cell(table: RawTable, index: int, row: int) -> str:
    cell, advice = str(table.columns[index][row]).strip(), "Fill it in or delete the row."
    if cell == UNCALCULATED:
        cell, advice = "a formula with no stored value", "Open the workbook in a spreadsheet, and save it."
    elif is_missing(cell):
        cell = f"a missing value ({'NaN' if cell == 'nan' else cell})" if cell else "an empty cell"
    else:
        cell, advice = repr(cell), "That is not a finite number like the rest. Correct it or delete the row."
    return f"Column {table.name(index)!r} has {cell} at {table.place(row)}. {advice}"


def read_numbers(table: RawTable, index: int, decimal: str, keep: bool = False) -> Array:
    """The column as finite numbers. With `keep`, cells that are missing or infinite pass, with a note."""
    values = _values(table.columns[index], decimal)
    for count, row in enumerate(bad := np.flatnonzero(~np.isfinite(values)).tolist()):
        cell = str(table.columns[index][row]).strip()
        is_text = not (is_missing(cell) or cell.lstrip("+-").casefold() in ("inf", "infinity"))
        if is_text and len(bad) == len(values):
            raise DataError(
                f"Column {table.name(index)!r} of {table.source} holds text, such as {cell!r}. Name it with --label, "
                "leave it out with --ignore (label= and ignore= in Python), or turn it into numbers."
            )
        if is_text or not keep or cell == UNCALCULATED:
            raise DataError(_bad_cell(table, index, row))
        table.notes += [_bad_cell(table, index, row)] if not count and len(table.notes) < 8 else []
    return values


def _labels(table: RawTable, index: int, decimal: str, keep: bool) -> Any:
    if np.isfinite(values := _values(cells := table.columns[index], decimal)).all():
        return values
    words = np.array(
        ["" if cell is None else normalize("NFC", str(cell).strip()).replace("\xa0", " ") for cell in cells]
    )
    classes = sorted(set(words.tolist()), key=_spelling)
    real = {"none", "None", "NONE", "Na", "-" if "+" in classes else "+"}  # these name classes, too
    blank = np.isin(words, [word for word in classes if is_missing(word) and word not in real])
    if np.isfinite(values).sum() > (~blank).sum() / 2:
        return read_numbers(table, index, decimal, keep)
    if blank.any():
        raise DataError(_bad_cell(table, index, int(blank.argmax())))
    groups = (sorted(map(repr, group)) for _, group in groupby(classes, _spelling))
    if alike := [" and ".join(group) for group in groups if len(group) > 1]:
        table.notes.append(f"These labels look alike, but count as different classes: {listing(alike)}.")
    return words


def _spelling(word: str) -> str:
    return normalize("NFKC", word).casefold().rstrip(".")
