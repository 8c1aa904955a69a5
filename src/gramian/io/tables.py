"""Tables in delimited text, Excel or Parquet, as named columns of cells. A stored number never becomes text."""

import codecs
import io
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from bs4 import UnicodeDammit

from gramian.errors import DataError, FileError, MissingExtraError, listing
from gramian.io.archive import check_zip
from gramian.io.files import decoding, require_room
from gramian.io.numbers import UNCALCULATED, decimal_mark, shows_point
from gramian.io.table_layout import (
    SAMPLED_ROWS,
    Record,
    find_header,
    find_separator,
    records,
    split_lines,
    trimmed,
)
from gramian.runtime.progress import progress, tracked

_LARGE = 300_000  # cells, from which pandas' parser repays its import


@dataclass
class RawTable:
    """An array of cells for each column, as the file holds them. `lines` has each row's line in the file.

    Only text has a `separator`. Its columns may come already parsed: as floats only if they show a decimal point.
    """

    source: str
    columns: Sequence[Any]
    names: list[str] | None
    notes: list[str] = field(default_factory=list)
    lines: Sequence[int] = ()
    separator: str = ""

    def name(self, index: int) -> str:
        return self.names[index] if self.names else str(index)

    def place(self, row: int) -> str:
        """Where a row is, as an editor or a spreadsheet would number it."""
        if self.lines:
            return f"line {self.lines[row]} of {self.source} (row {row}, counting from 0)"
        return f"row {row} (counting from 0) of {self.source}"


def read_table(
    file: Path, header: bool | None, wanted: Sequence[str], decimal: str | None, *, as_written: bool = False
) -> RawTable:
    """The table in a file. `wanted` are column names that help to tell a header from data.

    With `as_written` no text comes parsed, so that a name such as 007 keeps its zeros.
    """
    suffix, source, notes = file.suffix.lower(), str(file), list[str]()
    require_room(file, 8 * file.stat().st_size)
    if suffix in (".parquet", ".pq"):
        return _read_parquet(file)
    rows, lines, separator = list[Record](), list[str](), ""
    if suffix in (".xlsx", ".xlsm"):
        rows = _read_workbook(file, notes)
        if all(len(cells) == 1 and isinstance(cells[0], str) for _, cells in rows):  # pasted text
            lines = split_lines("\n".join(cells[0] for _, cells in rows))
    else:
        lines = split_lines(_read_text(file))
    if lines:
        separator = find_separator(lines, source, header, decimal)
        rows = list(islice(records(lines, separator, source), SAMPLED_ROWS))
    titles, names = find_header(rows, source, header, wanted)
    notes += [f"Passed over {titles} line{'s' * (titles > 1)} of text above the table."] if titles else []
    start = titles + (names is not None)
    columns, numbers, cell_count = list[Any](), list[int](), len(lines) * len(rows[-1][1])
    if cell_count > _LARGE and rows[start:] and not as_written:
        require_room(file, 30 * cell_count)
        columns, numbers = _parse_quickly(lines, separator, rows[start:], decimal)
    if not columns or len(columns) != len(names or rows[start][1]):
        if lines:
            require_room(file, 90 * cell_count)
            rows = list(tracked("Reading the table", records(lines, separator, source), len(lines)))
        columns, numbers = _as_columns(rows[start:], names, file), [line for line, _ in rows[start:]]
    return RawTable(source, columns, names, notes, numbers, separator * (len(columns) > 1))


def _read_text(file: Path) -> str:
    if not (raw := file.read_bytes()).removeprefix(codecs.BOM_UTF8):
        return ""  # of which the decoder would log a complaint
    text = UnicodeDammit(raw, user_encodings=["utf-8", "cp1252", "latin-1"]).unicode_markup
    if text is None or "\0" in text:
        raise FileError(
            f"{file} is not a table that gramian reads: it holds bytes that are not text. "
            "Save it as CSV, .xlsx or Parquet."
        )
    return text.rstrip("\x1a")


def _as_columns(rows: Sequence[Record], names: list[str] | None, file: Path) -> list[Any]:
    width = len(names) if names else max(len(cells) for _, cells in rows)
    require_room(file, 24 * width * len(rows))
    grid = np.full((len(rows), width), "", object)
    for row, (line, cells) in zip(grid, rows, strict=True):
        if len(cells) > width:
            raise DataError(
                f"Line {line} of {file} has {len(cells)} cells, but the table has {width} columns. "
                "Remove the extra cells, or quote those that hold the separator."
            )
        row[: len(cells)] = cells
    return list(grid.T)


def _parse_quickly(
    lines: Sequence[str], separator: str, first_rows: Sequence[Record], decimal: str | None
) -> tuple[list[Any], list[int]]:
    """The columns from `first_rows` on, and each row's line, by pandas. Empty unless each filled line is one row.

    A column comes as numbers only where that takes no judgement. The others stay as they are written.
    """
    import pandas as pd

    skipped, edge = first_rows[0][0] - 1, separator + " \n"
    body = {at: row for at, line in enumerate(lines[skipped:], skipped + 1) if (row := line.rstrip(edge))}
    raw = "\n".join(["", *body.values()]).encode()  # pandas would drop a byte-order mark from the very start
    options = {
        "sep": separator,
        "header": None,
        "skipinitialspace": True,
        "na_filter": False,
        "low_memory": False,
    }
    if tuple(map(int, pd.__version__.split(".")[:2])) < (3, 1):  # or a float's last digit may change
        options["float_precision"] = "round_trip"
    try:
        with progress("Reading the table", None):
            columns = [cells.to_numpy() for _, cells in pd.read_csv(io.BytesIO(raw), **options).items()]
    except (ValueError, OverflowError):
        return [], []
    texts = [cells for cells in columns if cells.dtype.kind == "O"]
    points = decimal != "," and all(decimal_mark(cells)[0] == "." for cells in texts)

    def is_sure(at: int, cells: Any) -> bool:
        if cells.dtype.kind != "f":
            return cells.dtype.kind in "biu" or set(map(type, cells)) == {str}
        shown = any(shows_point(cell) for _, row in first_rows for cell in row[at : at + 1])
        return points and shown and np.isfinite(cells).all()

    if unsure := [at for at, cells in enumerate(columns) if not is_sure(at, cells)]:
        for at, cells in pd.read_csv(io.BytesIO(raw), usecols=unsure, dtype=object, **options).items():
            columns[at] = cells.to_numpy()
    # A column with no empty cell shows that no row is only quotes and separators.
    filled = any(cells.dtype.kind != "O" or all(map(str.strip, cells)) for cells in columns)
    return (columns, list(body)) if filled and len(columns[0]) == len(body) else ([], [])


def _read_parquet(file: Path) -> RawTable:
    try:
        from pyarrow import parquet
    except ImportError:
        raise MissingExtraError.naming("parquet", f"Reading {file}") from None
    with decoding(f"{file} is not a readable Parquet file"):
        frame = parquet.read_table(file, page_checksum_verification=True).to_pandas()
    notes = [f"Left out the saved index {name!r}." for name in frame.index.names if name]
    return RawTable(str(file), [cells.to_numpy() for _, cells in frame.items()], list(map(str, frame)), notes)


def _read_workbook(file: Path, notes: list[str]) -> list[Record]:
    from openpyxl import load_workbook

    with decoding(f"{file} is not a readable Excel file"), file.open("rb") as stream:
        check_zip(file, copies=4)
        books = [load_workbook(stream, read_only=True, data_only=data).worksheets for data in (False, True)]
        heights = {sheet: sheet.max_row for sheet in books[0]}
        filled = [pair for pair in zip(*books, strict=True) if any(_sheet_rows(*pair))]
        if others := [repr(sheet.title) for sheet, _ in filled[1:]]:
            notes.append(
                f"Read the sheet {filled[0][0].title!r}, and not {listing(others)}; to read another, move it first."
            )
        return list(tracked("Reading", _sheet_rows(*filled[0]), heights[filled[0][0]])) if filled else []


def _sheet_rows(formulas: Any, values: Any) -> Iterator[Record]:
    """openpyxl gives either a cell's formula or its stored value. Values are read only as far as they are needed."""
    formulas.reset_dimensions(), values.reset_dimensions()  # some programs write them wrongly
    stored = enumerate(values.rows, start=1)
    for line, row in enumerate(formulas.rows, start=1):
        cells = ["" if cell.value is None else cell.value for cell in row]
        if any(cell.data_type == "f" for cell in row):
            for index, cell in enumerate(next(found for at, found in stored if at == line)):
                lost = UNCALCULATED if cell.data_type == "n" and cells[index] != "" else ""
                cells[index] = lost if cell.value is None else cell.value
        if trimmed(cells):
            yield line, cells
