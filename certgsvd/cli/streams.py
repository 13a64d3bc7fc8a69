"""The answer on stdout and messages on stderr, either of which may be closed or full."""

import contextlib
import json
import os
import sys
from typing import Any, TextIO

from certgsvd.core.errors import InputError
from certgsvd.reporting.text import printable


def answer(content: Any, as_json: bool) -> None:
    """Print a JSON document, or anything that rich prints."""
    if sys.stdout is None:
        raise InputError("cannot print the answer: stdout is closed")
    try:
        text = json.dumps(content, allow_nan=False, indent=2) if as_json else _rendered(content)
        # An unbuffered stream says nothing of a short write, but then fails on the newline, written apart.
        print(text, flush=True)
    except OSError as error:
        abandon(sys.stdout)
        raise InputError(f"cannot print the answer: {error.strerror}") from error


def _rendered(display: Any) -> str:
    from rich.console import Console

    # A pipe has no width to wrap at.
    width = None if sys.stdout.isatty() else 10**6
    console = Console(highlight=False, markup=False, emoji=False, width=width)
    with console.capture() as shown:
        console.print(display)
    return shown.get().removesuffix("\n").encode(console.encoding, "replace").decode(console.encoding)


def tell(text: str) -> None:
    """A message that is lost must not change the exit status."""
    if sys.stderr is not None:
        try:
            print(text, file=sys.stderr, flush=True)
        except OSError:
            abandon(sys.stderr)


def complain(message: str, status: int) -> int:
    tell(f"certgsvd: {printable(message)}")
    return status


def abandon(stream: TextIO) -> None:
    """Otherwise Python would flush it again as it exits, and end with a traceback and status 120."""
    with contextlib.suppress(OSError), open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), stream.fileno())
