"""From a raw table to inputs and labels. Every column is either read or named as left out."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.types import is_numeric_dtype

from gramian.errors import DataError, listing, suggest
from gramian.io.dataset import Dataset
from gramian.io.numbers import decimal_mark, is_missing, to_number
from gramian.io.tables import RawTable
from gramian.runtime.arguments import Array

_UNNAMED = re.compile(r"(unnamed: ?0(\.\d+)?|\.\.\.1)?")
_COUNTER_NAMES = ("index", "id", "row", "level_0", "#")


def find_column(table: RawTable, wanted: str | int) -> int:
    """The position of a column given by its name, in any letter case, or by its number."""
    word, count = str(wanted).strip(), table.cells.shape[1]
    for fold in (str, str.casefold) if isinstance(wanted, str) else ():
        found = [index for index, name in enumerate(table.names or ()) if fold(name) == fold(word)]
        if len(found) > 1:
            raise DataError(
                f"{table.source} has {len(found)} columns called {word!r}. Give the one you mean by number."
            )
        if found:
            return found[0]
    if re.fullmatch(r"-?[0-9]+", word) and -count <= int(word) < count:
        return int(word) % count
    if table.names is None:
        raise DataError(
            f"{table.source} has no header, so no column is called {word!r}. Give its number, from 0 to "
            f"{count - 1}; -1 is the last."
        )
    raise DataError(f"{table.source} has no column {word!r}. {suggest(word, table.names)}")


def to_dataset(
    table: RawTable, label: str | int | None, ignore: Sequence[str | int], decimal: str | None
) -> Dataset:
    """Read every column as an input, except the label, those in `ignore` and a saved index."""
    if not table.cells.size:
        raise DataError(f"{table.source} has no rows of data. Give one row per input.")
    names = table.names or [str(index) for index in range(table.cells.shape[1])]
    target = None if label is None else find_column(table, label)
    left_out = {find_column(table, name) for name in ignore}
    notes = list(table.notes)
    if left_out:
        notes.append(
            f"Left out, as asked: {listing((repr(names[index]) for index in sorted(left_out)), 20)}."
        )
    for index in range(len(names)):
        if index not in {target, *left_out} and (reason := _why_no_input(table, index)):
            left_out.add(index)
            notes.append(
                f"Left out column {index}{f' ({names[index]!r})' if names[index] else ''}: {reason}."
            )
    inputs = [index for index in range(len(names)) if index != target and index not in left_out]
    if not inputs:
        raise DataError(
            f"{table.source} has no column left to use as an input. Give at least one column of numbers."
        )
    cells, decimal = _with_decimal_mark(table, inputs if target is None else [*inputs, target], decimal)
    if decimal == ",":
        notes.append("Read commas as decimal marks.")
    _refuse_totals(table, cells)
    x = np.empty((len(cells), len(inputs)))
    for position, index in enumerate(inputs):
        x[:, position] = _numbers(table, cells[index], names[index], decimal)
    y = None if target is None else _labels(table, cells[target], names[target], decimal)
    if y is not None and y.dtype.kind == "U":
        notes += _lookalikes(np.unique(y).tolist())
    label_name = None if target is None else names[target]
    return Dataset(table.source, x, y, tuple(names[index] for index in inputs), label_name, tuple(notes))


def _why_no_input(table: RawTable, index: int) -> str:
    column = table.cells[index]
    name = "" if table.names is None else table.names[index].casefold()
    if not name and not is_numeric_dtype(column) and (column.astype(str).str.strip() == "").all():
        return "it is empty and has no name"
    if table.names is None:
        return ""
    whole = column.dtype.kind in "iu" or not is_numeric_dtype(column)
    if _UNNAMED.fullmatch(name) and whole and (index == 0 or name):
        return "it has no name, so it is a saved index"
    counts = column.dtype.kind in "iu" and column.iloc[0] in (0, 1) and (np.diff(column) == 1).all()
    return "it only numbers the rows" if name in _COUNTER_NAMES and counts else ""


def _with_decimal_mark(table: RawTable, used: Sequence[int], decimal: str | None) -> tuple[pd.DataFrame, str]:
    def has_commas(column: pd.Series) -> bool:
        return not is_numeric_dtype(column) and any(
            "," in cell and to_number(cell, ",") is not None for cell in map(str, column.unique())
        )

    if decimal == "." or (decimal is None and not any(has_commas(table.cells[index]) for index in used)):
        return table.cells, "."
    cells = table.as_written()
    if decimal is None:
        decimal, example = decimal_mark(str(cell) for index in used for cell in cells[index].unique())
        if decimal is None:
            raise DataError(
                f"{table.source} holds {example!r}, where the comma may mark decimals or thousands. Say which "
                "mark is decimal with --decimal , or --decimal . (decimal= in Python)."
            )
    return cells, decimal


def _refuse_totals(table: RawTable, cells: pd.DataFrame) -> None:
    for index, cell in enumerate(cells.iloc[-1]):
        is_total = isinstance(cell, str) and cell.strip(" :").casefold() in (
            "total",
            "totals",
            "grand total",
            "sum",
        )
        if is_total and (cells[index] == cell).sum() == 1:
            raise DataError(
                f"The last row, {table.place(len(cells) - 1)}, is marked {cell!r}. Delete that row."
            )


def _values(column: pd.Series, decimal: str) -> Array:
    """The column as numbers, with NaN for each cell that is not one."""
    if is_numeric_dtype(column) and column.dtype.kind != "c":
        return column.to_numpy(np.float64, na_value=np.nan)
    codes, distinct = pd.factorize(column, use_na_sentinel=False)
    return np.array([to_number(str(cell), decimal) for cell in distinct], np.float64)[codes]


def _is_blank(cell: Any) -> bool:
    return is_missing(str(cell)) or cell is pd.NA


def _bad_cell(table: RawTable, column: pd.Series, name: str, row: int) -> DataError:
    cell = str(column.iloc[row]).strip()
    found = "an empty cell" if not cell else f"{cell!r}"
    if _is_blank(column.iloc[row]):
        found = found if not cell else f"a missing value ({'NaN' if cell.casefold() == 'nan' else cell})"
        return DataError(f"Column {name!r} has {found} at {table.place(row)}. Fill it in or delete the row.")
    return DataError(
        f"Column {name!r} has {found} at {table.place(row)}, which is not a finite number like the rest. "
        "Correct it or delete the row."
    )


def _numbers(table: RawTable, column: pd.Series, name: str, decimal: str) -> Array:
    values = _values(column, decimal)
    bad = ~np.isfinite(values)
    if bad.all() and not is_numeric_dtype(column) and not _is_blank(column.iloc[0]):
        raise DataError(
            f"Column {name!r} of {table.source} holds text, such as {str(column.iloc[0])!r}. Name it with --label, "
            "leave it out with --ignore (label= and ignore= in Python), or turn it into numbers."
        )
    if bad.any():
        raise _bad_cell(table, column, name, int(bad.argmax()))
    return values


def _labels(table: RawTable, column: pd.Series, name: str, decimal: str) -> Any:
    if is_numeric_dtype(column) or np.isfinite(_values(column, decimal)).mean() > 0.5:
        return _numbers(table, column, name, decimal)
    words = np.array(["" if pd.isna(cell) else str(cell).strip() for cell in column])
    blank = np.isin(np.char.lower(words), ("", "nan", "n/a", "#n/a")) | (words == "NA")
    if blank.any():
        raise _bad_cell(table, column, name, int(blank.argmax()))
    return words


def _lookalikes(classes: Sequence[str]) -> list[str]:
    spellings = defaultdict(list)
    for name in classes:
        spellings[unicodedata.normalize("NFKC", name).casefold().rstrip(".")].append(repr(name))
    alike = [" and ".join(names) for names in spellings.values() if len(names) > 1]
    return [f"These labels look alike, but count as different classes: {listing(alike)}."] if alike else []
