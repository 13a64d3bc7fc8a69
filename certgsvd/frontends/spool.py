"""Rows that wait in a temporary file, so that memory does not grow with a data set."""

import mmap
import tempfile
import weakref
from collections.abc import Iterator
from typing import IO

import torch
from torch import Tensor

from certgsvd.core.errors import InputError

# Up to so many bytes stay in memory. A piece of a large tensor has about so many entries.
IN_MEMORY, PIECE_ENTRIES = 2**25, 2**20

_mappings: weakref.WeakSet[mmap.mmap] = weakref.WeakSet()


class Spool:
    """Copies batches of one shape and type on the CPU, and joins them."""

    def __init__(self) -> None:
        self._parts: list[Tensor] = []
        self._file: IO[bytes] | None = None
        self._bytes = 0

    def append(self, batch: Tensor) -> None:
        self._parts.append(batch.clone(memory_format=torch.contiguous_format))
        self._bytes += batch.nbytes
        if self._bytes <= IN_MEMORY:
            return
        try:
            self._file = self._file or tempfile.TemporaryFile()  # noqa: SIM115
            self._file.writelines(part.numpy().data for part in self._parts)
            self._file.flush()
        except OSError as error:
            raise InputError(
                f"cannot keep the samples in {tempfile.gettempdir()} ({error.strerror}); "
                "set TMPDIR to a folder with more room, or use fewer samples"
            ) from error
        self._parts = [batch[:0].clone()]

    def joined(self) -> Tensor:
        """All the rows. A large result maps the file, which lasts as long as the tensor does."""
        if self._file is None:
            return torch.cat(self._parts)
        with self._file:
            _mappings.add(mapping := mmap.mmap(self._file.fileno(), 0))
        return torch.frombuffer(mapping, dtype=self._parts[0].dtype).view(-1, *self._parts[0].shape[1:])


def release_pages() -> None:
    """Give back the memory of all rows that were read from a file. The file keeps their values."""
    for mapping in list(_mappings) if hasattr(mmap, "MADV_DONTNEED") else ():
        mapping.madvise(mmap.MADV_DONTNEED)


def pieces(x: Tensor) -> Iterator[Tensor]:
    """A batch in parts, of which one at a time is in memory if it maps a file."""
    for piece in x.split(max(PIECE_ENTRIES // max(x.shape[1:].numel(), 1), 1)):
        yield piece
        release_pages()
