"""The base of results that can be saved, and later opened with `gramian.load`."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar, Self

from gramian.io.archive import Archive, write_archive
from gramian.io.files import PathLike


class Storable(ABC):
    """Raise `stored_version` whenever what `_pack` returns changes, and keep `_unpack` reading the old ones."""

    stored_kind: ClassVar[str]
    stored_version: ClassVar[int] = 1

    @abstractmethod
    def _pack(self) -> tuple[Mapping[str, Any], Mapping[str, Any]]:
        """JSON data and named arrays that hold the whole result."""

    @classmethod
    @abstractmethod
    def _unpack(cls, archive: Archive) -> Self:
        """The result that `_pack` described, in any version up to the present one."""

    def save(self, path: PathLike) -> None:
        """Write the result atomically as a versioned .npz archive."""
        write_archive(path, Archive(self.stored_kind, self.stored_version, *self._pack()))
