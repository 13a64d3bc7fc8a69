"""Opens files of tensors, for data, weights and programs alike. No code in them runs unless it is trusted."""

import argparse
import contextlib
import pickle
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from certgsvd.core.errors import InputError
from certgsvd.files import Limit
from certgsvd.frontends.pytorch.isolation import silence, summary

WEIGHTS_LIMIT = Limit(32 * 2**30, "save the model alone, without its optimizer")
_DIRECTORY_ENTRY, _IS_FOLDER = b"PK\x01\x02", 0x10
_PIECE = 2**20


@contextlib.contextmanager
def parsing(kind: str) -> Iterator[None]:
    """The libraries' readers fail on bad bytes in every way, and each of those means the same."""
    try:
        yield
    except (InputError, MemoryError):
        raise
    except Exception as error:
        # torch's text for a bad pickle advises switching the safety off, which would not help.
        cause = "" if isinstance(error, pickle.UnpicklingError) else f" ({summary(error)})"
        raise InputError(f"it is truncated, damaged or not {kind}{cause}; copy or save it again") from error


def load_tensors(path: Path, limit: Limit, instead: str, trust_pickle: bool = False) -> Any:
    """What safetensors or torch.save wrote, on the CPU. `instead` is the way out for pickled objects."""
    if path.suffix.lower() == ".safetensors":
        return safetensors.torch.load_file(path)
    # Before version 1.6, torch wrote no zip.
    if zipfile.is_zipfile(path):
        check_archive(path, limit)
    try:
        # Training scripts often store their options, as plain data, beside the tensors.
        with silence(), torch.serialization.safe_globals([argparse.Namespace]):
            return torch.load(path, map_location="cpu", weights_only=not trust_pickle)
    except pickle.UnpicklingError as error:
        if "GLOBAL" not in str(error):
            raise
        raise InputError(f"it holds pickled objects, and loading them could run code; {instead}") from error


def check_archive(path: Path, limit: Limit) -> None:
    """torch allocates whatever size a zip declares and ignores its checksums, so both are checked first."""
    with zipfile.ZipFile(path) as archive:
        for member in members_of(archive, limit):
            # torch.save can be told to leave the checksums at 0.
            if member.CRC:
                with archive.open(member) as stream:
                    size = sum(map(len, iter(lambda: stream.read(_PIECE), b"")))
                if size != member.file_size:
                    raise zipfile.BadZipFile(f"{member.filename} is shorter than it says")


def members_of(archive: zipfile.ZipFile, limit: Limit) -> list[zipfile.ZipInfo]:
    members = archive.infolist()
    limit.check(sum(member.file_size for member in members))
    for member in members:
        # No checksum covers these fields. A wrong length makes the later entries a comment, so that labels
        # go missing, and for a member that is marked as a folder torch returns memory that it never filled.
        swallowed = member.comment and _DIRECTORY_ENTRY.startswith(member.comment[:4])
        if swallowed or (member.external_attr & _IS_FOLDER and member.file_size):
            raise zipfile.BadZipFile("its directory is damaged")
    return members
