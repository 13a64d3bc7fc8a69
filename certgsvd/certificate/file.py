"""A certificate in memory and on disk: a zip of claim.json and tensors.safetensors."""

import importlib.metadata
import io
import json
import zipfile
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pydantic
import safetensors
import safetensors.torch
import torch
from torch import Tensor

from certgsvd.certificate.digest import digest, graph_digest
from certgsvd.certificate.schema import FORMAT, VERSION, Claim, Document, Subject
from certgsvd.errors import InputError, InvalidCertificate
from certgsvd.files import write_whole
from certgsvd.graph.domain import Domain
from certgsvd.graph.network import Network

CLAIM, TENSORS = "claim.json", "tensors.safetensors"
MOST_BYTES = {CLAIM: 2**29, TENSORS: 2**33}


@dataclass(frozen=True, eq=False)
class Certificate:
    """What a file says. Nothing in it is proved until `certgsvd.verify` has passed."""

    document: Document
    tensors: Mapping[str, Tensor]

    @staticmethod
    def new(
        network: Network,
        domain: Domain,
        claim: Claim,
        sections: Iterable[Iterable[int]],
        tensors: Mapping[str, Tensor],
        details: dict[str, Any],
    ) -> "Certificate":
        mean, std = (values and [float(value) for value in values] for values in (network.mean, network.std))
        subject = Subject(
            name=network.name.encode(errors="replace").decode(),
            digest=graph_digest(network.graph),
            input_shape=list(network.input_shape),
            outputs=network.output_size,
            mean=mean,
            std=std,
            assumptions=list(network.graph.assumptions),
        )
        document = Document(
            written_by=f"certgsvd {importlib.metadata.version('certgsvd')}",
            model=subject,
            within=domain.within,
            claim=claim,
            sections=[list(section) for section in sections],
            details=details,
            seal="",
        )
        ends = {f"domain/{name}": end for name, end in vars(domain).items() if isinstance(end, Tensor)}
        own = {
            key: value.detach().cpu().clone(memory_format=torch.contiguous_format)
            for key, value in {**ends, **tensors}.items()
        }
        return Certificate(document, own).sealed()

    def sealed(self) -> "Certificate":
        """With a digest of all else in it, which shows damage or a careless edit. It is no signature."""
        seal = digest([self.document.model_dump(exclude={"seal"}), dict(self.tensors)])
        return Certificate(self.document.model_copy(update={"seal": seal}), self.tensors)

    @property
    def is_intact(self) -> bool:
        return self.sealed().document.seal == self.document.seal

    @property
    def domain(self) -> Domain:
        """Fitted to the model's input."""
        ends = (self.tensors.get(f"domain/{name}") for name in ("low", "high", "center"))
        try:
            return Domain(*ends, within=self.document.within).fitted(tuple(self.document.model.input_shape))  # type: ignore[misc]
        except InputError as error:
            raise InvalidCertificate(f"its domain is damaged: {error}") from error

    def tensor(self, key: str, *shape: int) -> Tensor:
        """A finite tensor of that shape, in float64."""
        found = self.tensors.get(key)
        if (
            found is None
            or found.dtype not in (torch.float32, torch.float64)
            or found.shape != shape
            or not found.isfinite().all()
        ):
            raise InvalidCertificate(f"its tensor '{key}' is missing or damaged")
        return found.double()

    def group(self, prefix: str) -> dict[str, Tensor]:
        return {
            key.removeprefix(prefix): value for key, value in self.tensors.items() if key.startswith(prefix)
        }

    def write(self, path: str | Path) -> None:
        members = {
            CLAIM: self.document.model_dump_json(indent=1).encode(),
            TENSORS: safetensors.torch.save(dict(self.tensors)),
        }
        buffer = io.BytesIO()
        with zipfile.ZipFile(buffer, "w") as archive:
            for name, content in members.items():
                if len(content) > MOST_BYTES[name]:
                    raise InputError(
                        f"the certificate would pass {MOST_BYTES[name]:,} bytes; use fewer samples"
                    )
                # A ZipInfo has a fixed date, so that the same result gives the same file.
                archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED, compresslevel=1)
        write_whole(path, buffer.getvalue())

    @staticmethod
    def read(path: str | Path) -> "Certificate":
        if not Path(path).is_file():
            raise InputError(f"{path} is not a file; check the path")
        try:
            with zipfile.ZipFile(path) as archive:
                document = _document(_member(archive, CLAIM))
                return Certificate(document, safetensors.torch.load(_member(archive, TENSORS)))
        except (
            zipfile.BadZipFile,
            zlib.error,
            EOFError,
            OSError,
            KeyError,
            ValueError,
            RuntimeError,
            safetensors.SafetensorError,
        ) as error:
            raise InvalidCertificate(f"{path} is damaged, or is not a certificate ({error})") from error


def _member(archive: zipfile.ZipFile, name: str) -> bytes:
    if archive.namelist().count(name) != 1:
        raise InvalidCertificate(f"it does not hold exactly one {name}")
    if archive.getinfo(name).file_size > MOST_BYTES[name]:
        raise InvalidCertificate(f"its {name} is past the limit of {MOST_BYTES[name]:,} bytes")
    return archive.read(name)


def _document(text: bytes) -> Document:
    content = json.loads(text)
    if not isinstance(content, dict) or content.get("format") != FORMAT:
        raise InvalidCertificate("it is not a certgsvd certificate")
    if isinstance(version := content.get("version"), int) and version > VERSION:
        raise InvalidCertificate(
            f"its format, version {version}, is newer than this release's {VERSION}; upgrade certgsvd"
        )
    try:
        return Document.model_validate(content)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        raise InvalidCertificate(
            f"its field {'.'.join(map(str, first['loc']))} is damaged: {first['msg']}"
        ) from error
