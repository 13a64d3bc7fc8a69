"""Writing a file so that it is either whole or as it was before."""

import os
import secrets
from pathlib import Path

from certgsvd.errors import InputError


def check_writable(path: str | Path) -> Path:
    """Refuse, before any long work, a path that cannot become a file."""
    target = Path(path).resolve()
    if (
        (target.exists() and not target.is_file())
        or not os.access(target.parent, os.W_OK)
        or not target.parent.is_dir()
    ):
        raise InputError(f"cannot write {path}: name a file in a folder that exists and can be written to")
    return target


def write_whole(path: str | Path, content: bytes) -> None:
    target = check_writable(path)
    partial = target.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        with partial.open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}; it is left as it was") from error
    finally:
        partial.unlink(missing_ok=True)
