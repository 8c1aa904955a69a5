"""Saved results: one .npz archive with a JSON header that names the kind of result and its format version."""

import json
import zipfile
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from gramian.errors import FileError
from gramian.io.documents import strict_json
from gramian.io.files import PathLike, atomic_write, reading
from gramian.runtime.memory import require_memory

_HEADER = "gramian_header"


@dataclass(frozen=True)
class Archive:
    """What one saved result holds. `fields` is JSON data; `arrays` never hold Python objects."""

    kind: str
    version: int
    fields: Mapping[str, Any]
    arrays: Mapping[str, Any]


def write_archive(path: PathLike, archive: Archive) -> None:
    """Write atomically, under exactly the name given."""
    header = strict_json(
        {"kind": archive.kind, "version": archive.version, "fields": archive.fields}, indent=None
    )
    with atomic_write(path) as file:
        np.savez(file, **{_HEADER: np.frombuffer(header.encode(), np.uint8), **archive.arrays})


def read_archive(path: PathLike) -> Archive:
    """Read a saved result of any kind and version."""
    with reading(path) as file:
        try:
            with zipfile.ZipFile(file) as zipped:
                size = sum(entry.file_size for entry in zipped.infolist())
        except zipfile.BadZipFile:
            raise FileError(f"{file} is not a result saved by gramian, or is cut short.") from None
        require_memory(size, f"Opening {file}", "Open it on a machine with more memory.")
        try:
            with np.load(file, allow_pickle=False) as stored:
                header = json.loads(stored[_HEADER].tobytes())
                arrays = {name: stored[name] for name in stored.files if name != _HEADER}
            archive = Archive(str(header["kind"]), int(header["version"]), header["fields"], arrays)
        except (ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile, zlib.error):
            raise FileError(f"{file} is not a result saved by gramian, or is damaged.") from None
    return archive
