"""Options that name a file to write. Each is checked before the work starts."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from certgsvd.files import check_writable


@dataclass(frozen=True)
class Written:
    """Marks a parameter as an output. Any other path that a command is given is an input.

    `check` returns the absolute path, which holds even if a model's code changes the current folder.
    """

    check: Callable[[Path], Path] = check_writable


def _check_picture(path: Path) -> Path:
    from certgsvd.reporting.pictures import picture_format

    picture_format(path)
    return check_writable(path)


def picture_option(help: str) -> Any:
    return Option(metavar="FILE.png|.svg|.pdf", help=help)


FILE, PICTURE = Written(), Written(_check_picture)

CertificatePath = Annotated[
    Path | None, FILE, Option("-o", "--output", metavar="FILE", help="Write a certificate here.")
]
CounterexamplesPath = Annotated[
    Path | None, FILE, Option(metavar="FILE.npz", help="Save the attack's successes here.")
]
