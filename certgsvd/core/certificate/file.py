"""A certificate in memory and on disk: a zip of claim.json and tensors.safetensors."""

import importlib.metadata
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import pydantic
import safetensors
import safetensors.torch
import torch
from torch import Tensor

from certgsvd.core.certificate.archive import CLAIM, TENSORS, pack
from certgsvd.core.certificate.digest import digest, graph_digest
from certgsvd.core.certificate.schema import Claim, Document, Subject
from certgsvd.core.errors import InputError, InvalidCertificate
from certgsvd.core.graph.domain import Domain
from certgsvd.core.graph.network import Network

DTYPES = (torch.float64, torch.float32, torch.int8, torch.uint8, torch.int64)


@dataclass(frozen=True, eq=False)
class Certificate:
    """What a file says. Nothing in it is proved until `certgsvd.verify` has passed."""

    document: Document
    tensors: Mapping[str, Tensor]

    @staticmethod
    def new(
        network: Network, domain: Domain, claim: Claim, tensors: Mapping[str, Tensor], **fields: Any
    ) -> "Certificate":
        """A sealed certificate. `fields` are the document's evidence and notes."""
        mean, std = (
            None if values is None else list(map(float, values)) for values in (network.mean, network.std)
        )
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
            written_by=release(), model=subject, within=domain.within, claim=claim, seal="", **fields
        )
        ends = {f"domain/{name}": end for name, end in vars(domain).items() if isinstance(end, Tensor)}
        own = {
            key: value.detach().cpu().clone(memory_format=torch.contiguous_format)
            for key, value in {**ends, **tensors}.items()
        }
        # Every field is then set, and so is written.
        return Certificate(_document(document.model_dump()), own).sealed()

    def sealed(self, **changes: Any) -> "Certificate":
        """With those fields changed, and a digest of all in it, which shows damage. It is no signature."""
        document = self.document.model_copy(update=changes)
        seal = digest([document.model_dump(exclude={"seal"}, exclude_unset=True), dict(self.tensors)])
        return Certificate(document.model_copy(update={"seal": seal}), self.tensors)

    @property
    def is_intact(self) -> bool:
        return self.sealed().document.seal == self.document.seal

    @property
    def domain(self) -> Domain:
        """Fitted to the model's input."""
        shape, keys = tuple(self.document.model.input_shape), ("domain/low", "domain/high", "domain/center")
        low, high, center = (self.tensor(key, *shape) if key in self.tensors else None for key in keys)
        try:
            return Domain(low, high, center, self.document.within).fitted(shape)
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
        return group(self.tensors, prefix)

    def packed(self) -> bytes:
        claim = self.document.model_dump_json(indent=1, exclude_unset=True).encode()
        return pack({CLAIM: claim, TENSORS: safetensors.torch.save(dict(self.tensors))})

    @staticmethod
    def parsed(content: dict[str, Any], tensors: Mapping[str, Tensor]) -> "Certificate":
        """From the two members of a file in this format."""
        document = _document(content)
        for key, tensor in tensors.items():
            if tensor.dtype not in DTYPES or not tensor.numel():
                raise InvalidCertificate(f"its tensor '{key}' is damaged")
        # Every kind stores an input. This bounds the shape before a model is loaded with it.
        shape = tuple(document.model.input_shape)
        if not any(shape in (tensor.shape, tensor.shape[1:]) for tensor in tensors.values()):
            raise InvalidCertificate("it is damaged: none of its tensors has its input shape")
        return Certificate(document, tensors)


def release() -> str:
    return f"certgsvd {importlib.metadata.version('certgsvd')}"


def group(tensors: Mapping[str, Tensor], prefix: str) -> dict[str, Tensor]:
    """The tensors whose keys start with the prefix, by the rest of their keys."""
    return {key.removeprefix(prefix): value for key, value in tensors.items() if key.startswith(prefix)}


def _document(content: Any) -> Document:
    try:
        return Document.model_validate(content)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        raise InvalidCertificate(
            f"its field {'.'.join(map(str, first['loc']))} is damaged: {first['msg']}"
        ) from error
