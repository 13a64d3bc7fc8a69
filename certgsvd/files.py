"""Users' files: what is checked before one is read, and writing one so that it is whole or as it was."""

import contextlib
import gzip
import io
import os
import secrets
import shutil
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from certgsvd.core.errors import CertgsvdError, InputError, UnsupportedModel

LFS_POINTER = b"version https://git-lfs.github.com/spec/"
GZIP_START = b"\x1f\x8b"
# The names of files that are still being written. Only a kill leaves one behind.
PARTIAL_FILES = f".{'[0-9a-f]' * 16}.partial"


@dataclass(frozen=True)
class Limit:
    """The most bytes that a kind of file may hold, unpacked, and what to do about a larger one."""

    most: int
    way_out: str

    def check(self, size: int) -> None:
        if size > self.most:
            raise InputError(
                f"it holds {_in_units(size)}, and the limit is {_in_units(self.most)}; {self.way_out}"
            )


def _in_units(size: int) -> str:
    return f"{size / 2**30:.4g} GiB" if size >= 2**30 else f"{size / 2**20:.4g} MiB"


def not_a_file(path: Path) -> InputError:
    if path.is_dir():
        return InputError(f"{path} is a folder, where one file is needed; name the file in it")
    return InputError(f"{path} is not a file{'' if path.exists() else ': it does not exist'}; check the path")


def require_file(path: Path, damage: type[CertgsvdError] = InputError) -> None:
    """Refuse what cannot be opened and, as `damage`, a file that only stands in for its content."""
    try:
        if not path.is_file():
            raise not_a_file(path)
        with path.open("rb") as file:
            start = file.read(len(LFS_POINTER))
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    if not start:
        raise damage(f"{path} is empty; copy or save it again")
    if start == LFS_POINTER:
        raise damage(f"{path} is a Git LFS pointer, not the file itself; run git lfs pull")


@contextlib.contextmanager
def reading(path: Path, limit: Limit | None = None) -> Iterator[None]:
    """Check that there is something to read, and put the file's name before every complaint about it."""
    require_file(path)
    try:
        if limit:
            limit.check(path.stat().st_size)
        yield
    except UnsupportedModel:
        raise
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error


def read_unpacked(path: Path, limit: Limit) -> bytes:
    """The content of a file that may be gzipped. It is measured before it is kept."""
    unpacked_size(path, limit)
    with gzip.open(path) if _is_gzipped(path) else path.open("rb") as file:
        return file.read()


def unpacked_size(path: Path, limit: Limit) -> int:
    """The size of that content, within the limit. It is counted, since gzip's own figure can be false."""
    if not _is_gzipped(path):
        limit.check(size := path.stat().st_size)
        return size
    try:
        with gzip.open(path) as file:
            size = file.seek(limit.most + 1)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError("it is gzipped, and truncated or damaged; download or pack it again") from error
    if size > limit.most:
        raise InputError(f"unpacked, it is past the limit of {_in_units(limit.most)}; {limit.way_out}")
    return size


def _is_gzipped(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(GZIP_START)) == GZIP_START


def check_writable(path: str | Path) -> Path:
    """Refuse, before any long work, a path that cannot become a file. Returns it with links followed."""
    target = Path(os.path.realpath(path))
    with _writing(path):
        if not target.parent.is_dir() or (os.path.lexists(target) and not target.is_file()):
            raise InputError(f"cannot write {path}: name a file in a folder that exists")
        if target.exists() and not os.access(target, os.W_OK):
            raise InputError(f"cannot write {path}: it is read-only; remove it, or give another name")
        # Only an attempt finds out about a full disk, a quota, or a folder that takes no files.
        with _partial(target, b"\n"):
            return target


def check_apart(outputs: Iterable[Path], inputs: Iterable[Path]) -> None:
    """Refuse outputs that would replace an input or each other. `inputs` is read only if one exists."""
    taken: dict[str, Path] = {}
    for path in outputs:
        if (target := os.path.realpath(path)) in taken:
            raise InputError(f"{path} is given for two outputs; give each its own name")
        taken[target] = path
    present = [path for path in taken.values() if os.path.isfile(path)]
    for source in filter(os.path.isfile, inputs if present else ()):
        for path in present:
            if path.samefile(source):
                raise InputError(f"{path} is one of the inputs and would be lost; write to another name")


def write_whole(path: str | Path, content: bytes) -> None:
    target = check_writable(path)
    with _writing(path), _partial(target, content) as partial:
        if target.exists():
            shutil.copymode(target, partial)
        partial.replace(target)


def write_arrays(path: str | Path, **arrays: Any) -> None:
    """An .npz file, written whole."""
    import numpy as np

    buffer = io.BytesIO()
    np.savez(buffer, **arrays)
    write_whole(path, buffer.getvalue())


def append_whole(path: str | Path, content: bytes) -> None:
    """In place, since the file belongs to another program, which may hold it open."""
    with _writing(path), open(path, "ab", buffering=0) as file:
        length, rest = file.tell(), memoryview(content)
        try:
            while rest:
                rest = rest[file.write(rest) :]
        except BaseException:
            file.truncate(length)
            raise


@contextlib.contextmanager
def _writing(path: str | Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}; it is left as it was") from error


@contextlib.contextmanager
def _partial(target: Path, content: bytes) -> Iterator[Path]:
    """A file with that content beside the target, which is removed unless it has been renamed."""
    partial = target.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        with partial.open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        yield partial
    finally:
        partial.unlink(missing_ok=True)
