"""Reads and writes certificates."""

from pathlib import Path

from certgsvd.core.certificate.file import Certificate
from certgsvd.core.errors import InvalidCertificate
from certgsvd.files import require_file, write_whole


def read_certificate(path: str | Path) -> Certificate:
    require_file(Path(path), InvalidCertificate)
    with Path(path).open("rb") as file:
        return Certificate.unpacked(file, str(path))


def write_certificate(path: str | Path, certificate: Certificate) -> None:
    write_whole(path, certificate.packed())
