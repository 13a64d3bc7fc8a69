"""Reads the figure to beat from an earlier certificate, if that answers the same question."""

from decimal import Decimal
from typing import TypeVar

import torch
from torch import Tensor

from certgsvd.certificate.digest import digest
from certgsvd.certificate.file import Certificate
from certgsvd.certificate.schema import LipschitzClaim, RadiusClaim
from certgsvd.errors import InputError, InvalidCertificate
from certgsvd.gate.candidate import Candidate
from certgsvd.gate.requirements import RadiusBaseline

Claim = TypeVar("Claim", LipschitzClaim, RadiusClaim)


def stored_bound(path: str, candidate: Candidate) -> Decimal:
    return Decimal(_read(path, LipschitzClaim, candidate)[1].upper)


def stored_radii(
    wanted: RadiusBaseline, candidate: Candidate, x: Tensor, labels: Tensor | None
) -> list[float]:
    path = wanted.radius_baseline
    certificate, claim = _read(path, RadiusClaim, candidate)
    _same(claim.norm == wanted.norm, path, f"norm ({claim.norm}, not {wanted.norm})")
    _same(claim.arithmetic == wanted.arithmetic, path, f"arithmetic ({claim.arithmetic})")
    _same(len(claim.samples) == len(x), path, f"data set ({len(claim.samples)} samples, not {len(x)})")
    stored = certificate.tensors.get("samples")
    _same(stored is not None and torch.equal(stored.double(), x), path, "data set (the samples differ)")
    expected = [sample.predicted for sample in claim.samples] if labels is None else labels.tolist()
    _same([sample.label for sample in claim.samples] == expected, path, "data set (the labels differ)")
    return [sample.radius for sample in claim.samples]


def _read(path: str, kind: type[Claim], candidate: Candidate) -> tuple[Certificate, Claim]:
    try:
        certificate = Certificate.read(path)
        if not certificate.is_intact:
            raise InvalidCertificate("it was changed after it was written")
        domain = certificate.domain
    except InvalidCertificate as error:
        raise InputError(f"the baseline {path} cannot be used: {error}; write it again with -o") from error
    claim, subject, network = certificate.document.claim, certificate.document.model, candidate.network
    if not isinstance(claim, kind):
        wanted = kind.model_fields["kind"].default
        raise InputError(f"the baseline {path} is a {claim.kind} certificate; give a {wanted} certificate")
    sizes = tuple(subject.input_shape), subject.outputs
    _same(sizes == (network.input_shape, network.output_size), path, "input shape or number of outputs")
    own = candidate.domain.fitted(network.input_shape)
    _same(digest(vars(domain)) == digest(vars(own)), path, f"domain ({domain.description})")
    return certificate, claim


def _same(holds: bool, path: str, what: str) -> None:
    if not holds:
        raise InputError(
            f"the baseline {path} is for another {what}; write it again with this requirement's settings"
        )
