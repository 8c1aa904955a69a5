"""The one way in for users' data, whatever the kind of file."""

import zipfile
import zlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from gramian.errors import DataError, FileError, GramianError, suggest
from gramian.io.dataset import Dataset
from gramian.io.files import PathLike, reading
from gramian.runtime.arguments import one_of, real_array
from gramian.runtime.memory import require_memory

_INPUT_KEYS = ("x", "data", "inputs", "images", "features", "x_train")
_LABEL_KEYS = ("y", "target", "targets", "label", "labels", "y_train")


def read_data(
    path: PathLike,
    *,
    label: str | int | None = None,
    ignore: Sequence[str | int] = (),
    header: bool | None = None,
    decimal: str | None = None,
) -> Dataset:
    """Read delimited text, .xlsx, Parquet, .npy, .npz or a folder of images. No file's code is ever run.

    `label` and `ignore` name columns, or number them from 0; in a .npz file `label` names an array.
    `header` and `decimal` are needed only where a table is ambiguous, and an error then says so.
    """
    ignore = [ignore] if isinstance(ignore, str | int) else list(ignore)
    if decimal is not None:
        one_of(decimal, "decimal mark", (".", ","))
    with reading(path) as file:
        if file.is_dir():
            from gramian.io.images import read_image_folder

            if ignore or label not in (None, "subfolder"):
                raise DataError(
                    f"{file} is a folder and has no columns to name. Its subfolders give the labels."
                )
            return read_image_folder(file)
        if file.suffix.lower() in (".npy", ".npz"):
            return _read_arrays(file, label, ignore)
        from gramian.io.columns import to_dataset
        from gramian.io.tables import read_table

        wanted = [name for name in (label, *ignore) if isinstance(name, str)]
        return to_dataset(read_table(file, header=header, wanted=wanted), label, ignore, decimal)


def _read_arrays(file: Path, label: str | int | None, ignore: Sequence[str | int]) -> Dataset:
    try:
        stored = np.load(file, mmap_mode="r", allow_pickle=False)
        if isinstance(stored, np.ndarray):
            arrays = {"x": stored}
        else:
            with stored:
                size = sum(entry.file_size for entry in stored.zip.infolist())
                require_memory(size, f"Reading {file}", "Keep fewer rows.")
                arrays = {name: np.asarray(stored[name]) for name in stored.files}
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        if isinstance(error, GramianError):
            raise
        raise FileError(
            f"{file} is not a NumPy file of plain numbers: it is damaged, or holds pickled objects, which could "
            "run code. Save it again from a numeric array."
        ) from error
    key = _array_called(arrays, _INPUT_KEYS) or (next(iter(arrays)) if len(arrays) == 1 else None)
    if key is None:
        raise DataError(
            f"{file} holds the arrays {', '.join(arrays) or '(none)'}. Save the inputs under the name x."
        )
    require_memory(8 * arrays[key].size, f"Reading {file}", "Keep fewer rows.")
    label_key = _array_called(arrays, _LABEL_KEYS if label is None else [str(label).casefold()])
    if label is not None and label_key is None and len(arrays) > 1:
        raise DataError(f"{file} has no array {label!r}. {suggest(label, arrays)}")
    dataset = _from_array(file, arrays[key], None if label_key else label, ignore)
    if unused := [name for name in arrays if name not in (key, label_key)]:
        dataset = replace(dataset, notes=(*dataset.notes, f"Left out the arrays {', '.join(unused)}."))
    if label_key is None:
        return dataset
    y = arrays[label_key]
    if y.shape[:1] != dataset.x.shape[:1]:
        raise DataError(f"In {file}, {key} has {len(dataset.x):,} rows but {label_key} has shape {y.shape}.")
    y = y.astype(str) if y.dtype.kind in "US" else real_array(y, f"{label_key} in {file}")
    return replace(dataset, y=y.ravel() if y.size == len(y) else y, label=label_key)


def _array_called(arrays: dict[str, Any], names: Sequence[str]) -> str | None:
    folded = {key.casefold(): key for key in arrays}
    return next((folded[name] for name in names if name in folded), None)


def _from_array(file: Path, array: Any, label: str | int | None, ignore: Sequence[str | int]) -> Dataset:
    if array.ndim == 0:
        raise DataError(f"{file} holds a single value. Give one row per input.")
    if array.dtype.names is None:
        array = real_array(np.array(array[:, None] if array.ndim == 1 else array), str(file))
        if label is None and not ignore:
            return Dataset(str(file), array)
    if array.ndim > 2:
        raise DataError(
            f"{file} has shape {array.shape}, so it has no columns to name. Use a .npz file with x and y."
        )
    import pandas as pd

    from gramian.io.columns import to_dataset
    from gramian.io.tables import RawTable

    cells = pd.DataFrame(array)
    names = None if array.dtype.names is None else list(array.dtype.names)
    return to_dataset(
        RawTable(str(file), cells.set_axis(range(cells.shape[1]), axis=1), names), label, ignore, None
    )
