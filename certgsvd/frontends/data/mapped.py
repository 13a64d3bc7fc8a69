"""Opens a data file without reading it into memory, where its format allows that."""

import struct
import warnings
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from certgsvd.files import reading
from certgsvd.frontends.data import read_stored
from certgsvd.frontends.data.arrays import (
    Arrays,
    choose_entries,
    real_tensor,
    require_one_label_each,
    samples_and_labels,
    stored_tensor,
)
from certgsvd.frontends.pytorch.saved import parsing

# A zip member's own header, which ends in the lengths of the two fields between it and the content.
_MEMBER_HEADER = struct.Struct("<26xHH")
# Up to this size a file is read as every other command reads it, with its checksums.
READ_WHOLE = 2**26


def open_samples(path: Path, label_column: str | int | None = None, limit: int | None = None) -> Arrays:
    """The first `limit` samples and their labels, as they are stored.

    Large .npy, uncompressed .npz, .safetensors and .pt files are mapped. Others are read whole.
    """
    with reading(path):
        arrays = None
        if label_column is None and path.suffix.lower() in _MAPPERS and path.stat().st_size > READ_WHOLE:
            with parsing(f"a {path.suffix} file"), warnings.catch_warnings(action="ignore"):
                arrays = _mapped(path)
        x, y = arrays or read_stored(path, label_column, limit)
        x, y = torch.atleast_1d(x), None if y is None else torch.atleast_1d(y)
        require_one_label_each(x, y)
    return x[:limit], None if y is None else y[:limit]


def _mapped(path: Path) -> Arrays | None:
    """None where this file cannot be mapped."""
    if (content := _MAPPERS[path.suffix.lower()](path)) is None:
        return None
    x, y = samples_and_labels(content, "it")
    return _tensor(x), None if y is None else _tensor(y)


def _tensor(values: Any) -> Tensor:
    # The reader's limit on a tensor's size does not apply to one that is mapped.
    is_mapped = isinstance(values, Tensor) and values.is_contiguous()
    return real_tensor(values) if is_mapped else stored_tensor(values)


def _npz_members(path: Path) -> list[np.ndarray | None] | None:
    with zipfile.ZipFile(path) as archive:
        members = {member.filename.removesuffix(".npy"): member for member in archive.infolist()}
    parts = [_npz_member(path, members[name]) for name in choose_entries(members) if name is not None]
    return None if any(part is None for part in parts) else parts


def _npz_member(path: Path, member: zipfile.ZipInfo) -> np.ndarray | None:
    if member.compress_type != zipfile.ZIP_STORED:
        return None
    with path.open("rb") as file:
        file.seek(member.header_offset)
        file.seek(sum(_MEMBER_HEADER.unpack(file.read(_MEMBER_HEADER.size))), 1)
        if np.lib.format.read_magic(file) != (1, 0):
            return None
        shape, fortran, dtype = np.lib.format.read_array_header_1_0(file)
        if dtype.hasobject:
            return None
        return np.memmap(path, dtype, "r", file.tell(), shape, "F" if fortran else "C")


def _torch_content(path: Path) -> Any:
    return torch.load(path, "cpu", weights_only=True, mmap=True) if zipfile.is_zipfile(path) else None


_MAPPERS: dict[str, Callable[[Path], Any]] = {
    ".npy": lambda path: np.load(path, "r"),
    ".npz": _npz_members,
    ".safetensors": safetensors.torch.load_file,
    ".pt": _torch_content,
    ".pth": _torch_content,
}
