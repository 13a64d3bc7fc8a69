"""Reads samples and labels from NumPy, torch and safetensors files, and never runs code from them."""

import math
import zipfile
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from torch import Tensor

from certgsvd.core.errors import InputError
from certgsvd.files import Limit
from certgsvd.frontends.pytorch.saved import load_tensors, members_of, parsing

LIMIT = Limit(4 * 2**30, "split it into parts")
SAMPLE_NAMES = (
    "x",
    "images",
    "image",
    "data",
    "inputs",
    "input",
    "samples",
    "features",
    "x_test",
    "arr_0",
    "pixel_values",
)
LABEL_NAMES = ("y", "labels", "label", "targets", "target", "classes", "y_test", "arr_1")

Arrays = tuple[Tensor, Tensor | None]


def read_arrays(path: Path) -> Arrays:
    """The samples and, if there are any, the labels, with the shapes and types in which they are stored."""
    LIMIT.check(path.stat().st_size)
    suffix = path.suffix.lower()
    with parsing(f"a {suffix} file"):
        x, y = READERS[suffix](path)
    return stored_tensor(x), None if y is None else stored_tensor(y)


def _read_npy(path: Path) -> tuple[Any, Any]:
    with path.open("rb") as stream:
        return _read_numpy_array(stream, path.stat().st_size), None


def _read_npz(path: Path) -> tuple[Any, Any]:
    with zipfile.ZipFile(path) as archive:
        members = {member.filename.removesuffix(".npy"): member for member in members_of(archive, LIMIT)}

        def read(name: str) -> np.ndarray:
            with archive.open(members[name]) as stream:
                return _read_numpy_array(stream, members[name].file_size)

        x, y = choose_entries(members)
        return read(x), None if y is None else read(y)


def _read_numpy_array(stream: IO[bytes], size: int) -> np.ndarray:
    """NumPy allocates whatever the header claims, so the header is checked first."""
    npy = np.lib.format
    read_header = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
    shape, _, dtype = read_header(stream)
    if dtype.hasobject:
        raise InputError(
            "it holds pickled Python objects, and loading them could run code; "
            "save plain arrays of numbers, with samples of one shape"
        )
    stated, held = math.prod(shape) * dtype.itemsize, size - stream.tell()
    LIMIT.check(stated)
    # A surplus is refused too: it is a second array, or a damaged shape whose checksum would go unread.
    if stated != held:
        raise ValueError(f"its header describes {stated:,} bytes, but {held:,} follow")
    stream.seek(0)
    return npy.read_array(stream, allow_pickle=False)


def _read_tensors(path: Path) -> tuple[Any, Any]:
    way_out = "save plain tensors, as in torch.save({'x': x, 'y': y}, path)"
    return samples_and_labels(load_tensors(path, LIMIT, way_out), "it")


READERS = {
    ".npz": _read_npz,
    ".npy": _read_npy,
    ".pt": _read_tensors,
    ".pth": _read_tensors,
    ".safetensors": _read_tensors,
}


def samples_and_labels(content: Any, what: str) -> tuple[Any, Any]:
    """The two parts of a dict or of a pair. Anything else is samples alone, and its labels are None."""
    if isinstance(content, Mapping):
        entries = {str(name): value for name, value in content.items()}
        x, y = choose_entries(entries)
        return entries[x], None if y is None else entries[y]
    if not isinstance(content, Sequence) or isinstance(content, str):
        return content, None
    if len(content) not in (1, 2):
        raise InputError(
            f"{what} has {len(content)} parts; give x or (x, y), with several samples stacked in x"
        )
    return content[0], content[1] if len(content) == 2 else None


def require_one_label_each(x: Tensor, y: Tensor | None) -> None:
    if y is not None and len(y) != len(x):
        raise InputError(f"there are {len(x)} samples but {len(y)} labels; give one label a sample")


def choose_entries(names: Collection[str]) -> tuple[str, str | None]:
    """The names of the samples and of the labels."""
    xs, ys = (
        [known[0]] if known[0] in names else [name for name in names if name.lower() in known]
        for known in (SAMPLE_NAMES, LABEL_NAMES)
    )
    others = [name for name in names if name not in xs + ys]
    if not xs and len(others) == 1:
        xs, others = others, []
    # An unknown entry may be the labels; dropping them would count wrong predictions as right.
    if len(xs) != 1 or len(ys) > 1 or (others and not ys):
        listed = ", ".join(repr(name[:40]) for name in list(names)[:6]) or "none"
        raise InputError(
            f"its entries ({listed}) do not say which are the samples and which the labels; "
            "save just 'x' and, optionally, 'y'"
        )
    return xs[0], ys[0] if ys else None


def stored_tensor(values: Any) -> Tensor:
    tensor = real_tensor(values)
    if isinstance(values, Tensor):
        # An expanded tensor is stored in a few bytes, whatever its size.
        LIMIT.check(tensor.nbytes)
    return tensor


def real_tensor(values: Any) -> Tensor:
    """Dense real numbers in their own type, with no copy where that can be avoided."""
    if isinstance(values, list | tuple) and all(isinstance(value, int | float) for value in values):
        values = np.array(values)
    if isinstance(values, int):
        values = np.array(values)
    if isinstance(values, np.ndarray):
        if values.dtype.kind not in "biuf" or values.dtype.itemsize > 8:
            raise InputError(f"it holds values of type {values.dtype}; save integers or floats up to 64 bits")
        return torch.from_numpy(values.astype(values.dtype.newbyteorder("="), copy=False))
    if not isinstance(values, Tensor):
        raise InputError(f"it holds a {type(values).__name__} in place of a tensor; save stacked tensors")
    special = values.is_complex() or values.is_quantized or values.is_meta or values.is_nested
    if special or values.layout != torch.strided:
        raise InputError("it holds a complex, quantized, sparse or empty tensor; save dense real numbers")
    return values.detach()
