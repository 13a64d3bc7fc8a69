"""Reads certificates of every released format, and writes them."""

import zipfile
import zlib
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

import pydantic
import safetensors.torch

from certgsvd.calls import public
from certgsvd.core.certificate.file import Certificate
from certgsvd.core.certificate.schema import FORMAT, VERSION
from certgsvd.core.errors import InvalidCertificate
from certgsvd.display import Displayed
from certgsvd.files import require_file, write_whole
from certgsvd.storage import format1
from certgsvd.storage.archive import CLAIM, TENSORS, pack, unpack
from certgsvd.storage.contents import parsed

ANY_JSON: pydantic.TypeAdapter[Any] = pydantic.TypeAdapter(Any)
# What the zip, JSON and safetensors readers raise on bytes that they cannot read.
DAMAGE = (
    zipfile.BadZipFile,
    zlib.error,
    safetensors.SafetensorError,
    EOFError,
    OSError,
    OverflowError,
    KeyError,
    AttributeError,
    RuntimeError,
    TypeError,
    ValueError,
)


class Certifiable(ABC):
    """A result that makes a certificate."""

    @abstractmethod
    def certificate(self) -> Certificate: ...

    @public
    def save(self, path: str | Path) -> None:
        """Write the certificate, which `certgsvd.verify` proves again."""
        write_certificate(path, self.certificate())


class Verified(Displayed, Certificate):
    """What `certgsvd.verify` returns: a certificate whose claim is proved, in today's format."""

    @public
    def save(self, path: str | Path) -> None:
        write_certificate(path, self)


def read_certificate(path: str | Path) -> Certificate:
    """What the file says. One of format 1 gives an `Unconverted`."""
    require_file(Path(path), InvalidCertificate)
    with Path(path).open("rb") as file:
        try:
            content = _content(unpack(file, CLAIM))
            tensors = safetensors.torch.load(unpack(file, TENSORS))
            return (format1.opened if content.get("version") == 1 else parsed)(content, tensors)
        except DAMAGE as error:
            raise InvalidCertificate(f"{path} is damaged, or is not a certificate ({error})") from error


def write_certificate(path: str | Path, certificate: Certificate) -> None:
    claim = certificate.document.model_dump_json(indent=1, exclude_unset=True).encode()
    write_whole(path, pack({CLAIM: claim, TENSORS: safetensors.torch.save(dict(certificate.tensors))}))


def _content(text: bytes) -> dict[str, Any]:
    try:
        content = ANY_JSON.validate_json(text)
    except pydantic.ValidationError as error:
        raise InvalidCertificate(f"its {CLAIM} is damaged: {error.errors()[0]['msg']}") from error
    if not isinstance(content, dict) or content.get("format") != FORMAT:
        raise InvalidCertificate("it is not a certgsvd certificate")
    if isinstance(version := content.get("version"), int) and version > VERSION:
        raise InvalidCertificate(
            f"its format, version {version}, is newer than this release's {VERSION}; upgrade certgsvd"
        )
    return content
