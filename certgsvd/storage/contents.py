"""Makes a certificate, from a result's parts or from what a file holds."""

import importlib.metadata
from collections.abc import Mapping, Sequence
from typing import Any

import pydantic
import torch
from torch import Tensor

from certgsvd.core.certificate.digest import graph_digest
from certgsvd.core.certificate.file import Certificate
from certgsvd.core.certificate.schema import Claim, Document, LipschitzClaim, RadiusClaim, Record, Subject
from certgsvd.core.ellipsoids.check import Evidence
from certgsvd.core.errors import InvalidCertificate
from certgsvd.core.graph.domain import Domain
from certgsvd.core.graph.network import Network

DTYPES = (torch.float64, torch.float32, torch.int8, torch.uint8, torch.int32, torch.int64)
NO_EVIDENCE = Evidence()


def new_certificate(
    network: Network,
    domain: Domain,
    claim: Claim,
    tensors: Mapping[str, Tensor],
    evidence: Evidence = NO_EVIDENCE,
    notes: Sequence[str] = (),
) -> Certificate:
    """Sealed. `tensors` are the claim's own, beside those of the domain and the evidence."""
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
        written_by=release(), model=subject, within=domain.within, claim=claim, notes=list(notes), seal=""
    )
    ends = {f"domain/{name}": end.double() for name, end in vars(domain).items() if isinstance(end, Tensor)}
    # Every field is then set, and so is written, but for those that earlier releases would refuse.
    in_l2 = isinstance(claim, LipschitzClaim) and claim.norm == "2"
    later: Any = {"pins": True, "centred": True} | ({"claim": {"norm"}} if in_l2 else {})
    if isinstance(claim, RadiusClaim):
        unused = {row: _empty(sample, "reached", "eps") for row, sample in enumerate(claim.samples)}
        later["claim"] = {"samples": unused, **_empty(claim, "classes")}
    document = _document(document.model_dump(exclude=later))
    return with_evidence(Certificate(document, {**ends, **tensors}), evidence)


def _empty(record: Record, *fields: str) -> dict[str, bool]:
    return {field: True for field in fields if getattr(record, field) is None}


def with_evidence(certificate: Certificate, evidence: Evidence) -> Certificate:
    """Sealed, with that evidence of Lipschitz bounds in place of its own."""
    tensors = {
        key: value
        for key, value in certificate.tensors.items()
        if key != "refined" and not key.startswith("multipliers/")
    }
    tensors |= {f"multipliers/{key}": value for key, value in evidence.multipliers.items()}
    if evidence.refined is not None:
        tensors["refined"] = evidence.refined
    own = {
        key: value.detach().cpu().clone(memory_format=torch.contiguous_format)
        for key, value in tensors.items()
    }
    optional = {"pins": evidence.pins, "centred": sorted(evidence.centred)}
    return Certificate(certificate.document, own).sealed(
        sections=[[section.start, section.handover, section.stop] for section in evidence.sections],
        lookback=evidence.lookback,
        matrices=sorted(evidence.matrices.norms),
        readouts=sorted(evidence.matrices.readouts),
        **{key: value for key, value in optional.items() if value or getattr(certificate.document, key)},
    )


def parsed(content: dict[str, Any], tensors: Mapping[str, Tensor]) -> Certificate:
    """From the two members of a file in today's format."""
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


def _document(content: Any) -> Document:
    try:
        return Document.model_validate(content)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        raise InvalidCertificate(
            f"its field {'.'.join(map(str, first['loc']))} is damaged: {first['msg']}"
        ) from error


def narrowest(values: Tensor) -> Tensor:
    """In float32, if that changes no value."""
    exact = all(torch.equal(part.float().double(), part) for part in values.split(256))
    return values.float() if exact else values
