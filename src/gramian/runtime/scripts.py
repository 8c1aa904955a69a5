"""Take an object from a Python file that the user names as `file.py:name`. This runs the file."""

import hashlib
import importlib.util
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import reduce
from pathlib import Path
from types import ModuleType
from typing import Any

import cloudpickle

from gramian.errors import FileError, GraphError, suggest

_importing = threading.RLock()


@contextmanager
def script_attribute(path: str, name: str) -> Iterator[Any]:
    """Yield what `name`, perhaps dotted, is in the file, which may import its neighbours within the block."""
    file = Path(path).resolve()
    if not file.is_file():
        raise FileError(f"Cannot read {path}: there is no such file.")
    with _importing:
        sys.path.insert(0, str(file.parent))
        try:
            script = _run(file, path)
            try:
                found = reduce(getattr, name.split("."), script)
            except AttributeError:
                known = [key for key in vars(script) if not key.startswith("_")]
                raise GraphError(f"{path} defines no {name!r}. {suggest(name, known)}") from None
            yield found
        finally:
            sys.path.remove(str(file.parent))


def _run(file: Path, path: str) -> ModuleType:
    # Dataclasses and pickle look a class's file up by name, and the name must shadow no package.
    spec = importlib.util.spec_from_file_location(
        f"script_{hashlib.sha256(bytes(file)).hexdigest()[:12]}", file
    )
    assert spec is not None
    sys.modules[spec.name] = script = importlib.util.module_from_spec(spec)
    try:
        exec(compile(file.read_bytes(), file, "exec"), vars(script))
    except (Exception, SystemExit) as error:
        del sys.modules[spec.name]
        raise GraphError(f"Running {path} failed with {type(error).__name__}: {error}") from error
    cloudpickle.register_pickle_by_value(script)  # a worker cannot import it
    return script
