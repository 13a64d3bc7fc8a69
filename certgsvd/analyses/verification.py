"""Proves a stored claim again."""

from pathlib import Path
from typing import Any, TypeVar

import torch

from certgsvd.analyses.gsvd.result import GSVD, AnchoredGSVD, CertifiedGSVD
from certgsvd.analyses.lipschitz.formula import named_blocks
from certgsvd.analyses.lipschitz.growth import stored_figures
from certgsvd.analyses.prove.analysis import property_for
from certgsvd.calls import public
from certgsvd.core.certificate.digest import digest
from certgsvd.core.certificate.file import Certificate
from certgsvd.core.certificate.schema import (
    AnchoredGSVDClaim,
    Figures,
    GSVDClaim,
    PropertyClaim,
    RefutationClaim,
)
from certgsvd.core.claims.properties import Statement
from certgsvd.core.errors import InputError, InvalidCertificate, ProofFailure, require
from certgsvd.core.graph.network import Network
from certgsvd.core.options import Progress, silent
from certgsvd.core.rigor.machine import standard_settings
from certgsvd.core.verifier import TENSORS, check_claim, check_subject, evidence_of, witnesses_of
from certgsvd.frontends.arguments import Model, as_network
from certgsvd.frontends.properties import Property
from certgsvd.frontends.published import WITHOUT_DEFAULT, as_certified
from certgsvd.options import resolve_device
from certgsvd.storage.certificates import Verified, read_certificate
from certgsvd.storage.contents import release
from certgsvd.storage.format1 import Unconverted
from certgsvd.storage.format1.details import BlockRow

Loaded = TypeVar("Loaded", bound=CertifiedGSVD)


@public
@standard_settings()
def verify(
    certificate: str | Path | Certificate,
    network: Model,
    *,
    property: Property | str | Path | None = None,
    device: str = "auto",
    progress: Progress = silent,
) -> Verified:
    """Return the certificate if its claim is proved for this network, or raise InvalidCertificate.

    One in an older format is converted first, and the result's `save` writes it in today's.
    With a `property`, or the path of one, it must be a proof or a refutation of that: its claim's `kind` says
    which.
    """
    stored = certificate if isinstance(certificate, Certificate) else read_certificate(certificate)
    network = _network_for(stored, network)
    wanted = None if property is None else property_for(network, property)
    if wanted is not None:
        _require_about(stored, wanted)
    proved, found = _verified(stored, network, device, progress)
    if wanted is not None and isinstance(proved.document.claim, RefutationClaim):
        # The stored clauses are closed and rounded outwards, so they hold a little more than the stated ones.
        violated = wanted.violated_by(proved.tensors["counterexample"], found)
        require(violated, f"its counterexample does not violate {wanted.name} as that is stated")
    return Verified(proved.document, proved.tensors)


def _network_for(certificate: Certificate, model: Model) -> Network:
    return as_network(model, shape=tuple(certificate.document.model.input_shape))


def _require_about(certificate: Certificate, wanted: Property) -> None:
    claim = certificate.document.claim
    if not isinstance(claim, PropertyClaim | RefutationClaim):
        raise InvalidCertificate(f"it is a {claim.kind} certificate, which is about no property")
    stored = Statement.stored(certificate, claim).tensors
    own = Statement(wanted.low, wanted.high, wanted.clauses).tensors
    same = stored.keys() == own.keys() and all(map(torch.equal, stored.values(), own.values()))
    require(same, f"it is about another property than {wanted.name}: the boxes or the clauses differ")


@public
@standard_settings()
def load_gsvd(path: str | Path, network: Model, *, device: str = "auto") -> GSVD:
    """The GSVD that `GSVD.save` wrote, verified. An anchored one is refused, since it claims less."""
    return _loaded(GSVD, "a GSVD over all pairs", path, network, device)


@public
@standard_settings()
def load_anchored_gsvd(path: str | Path, network: Model, *, device: str = "auto") -> AnchoredGSVD:
    """The GSVD that `AnchoredGSVD.save` wrote, verified."""
    return _loaded(AnchoredGSVD, "an anchored GSVD", path, network, device)


def _loaded(kind: type[Loaded], name: str, path: str | Path, network: Model, device: str) -> Loaded:
    stored = read_certificate(path)
    certificate, found = _verified(stored, _network_for(stored, network), device, silent)
    if not isinstance(found, kind):
        opener = {GSVD: "; use load_gsvd", AnchoredGSVD: "; use load_anchored_gsvd"}.get(type(found), "")
        raise InputError(
            f"{path} holds a claim of the kind {certificate.document.claim.kind}, not {name}{opener}"
        )
    return found


@torch.no_grad()
def _verified(
    certificate: Certificate, network: Network, device: str, progress: Progress
) -> tuple[Certificate, Any]:
    given = network
    network = as_certified(given, certificate.document.model, isinstance(certificate, Unconverted))
    check_subject(certificate.document, network)
    intact, working = certificate.is_intact, resolve_device(device)
    if isinstance(certificate, Unconverted):
        certificate, found = _converted(certificate, network, working, progress)
        if given.default_normalization and network is not given:
            certificate = certificate.sealed(notes=[*certificate.document.notes, WITHOUT_DEFAULT])
    else:
        found = check_claim(certificate, network, working, progress)
    require(intact, "it was changed after it was written")
    claim = certificate.document.claim
    if isinstance(claim, GSVDClaim | AnchoredGSVDClaim):
        anchor = certificate.tensor("anchor", *network.input_shape)
        kind, witnesses = (
            GSVD if isinstance(claim, GSVDClaim) else AnchoredGSVD,
            witnesses_of(certificate, claim),
        )
        found = kind(network, certificate.domain, anchor, found, claim, evidence_of(certificate), witnesses)
    return certificate, found


def _converted(
    old: Unconverted, network: Network, device: torch.device, progress: Progress
) -> tuple[Certificate, Any]:
    """The certificate in today's format, checked, with the figures that the check itself has found."""
    certificate, found = _first_that_holds(old, network, device, progress)
    require(_claimed(certificate, old) == _claimed(old, old), "its conversion changed the claim")
    claim = certificate.document.claim
    if isinstance(found, Figures):
        if old.table is not None:
            rows = [
                BlockRow(
                    name=block.name, op=block.op, bound=str(block.exact_bound.value), decades=block.decades
                )
                for own in named_blocks(found.blocks)
                for block in own
            ]
            old.table.require(rows, found.block_bound)
        pair = certificate.tensor("witness", 2, *network.input_shape)
        claim = claim.model_copy(update={"figures": stored_figures(found, network.graph.to(device), pair)})
    return certificate.sealed(written_by=release(), claim=claim), found


def _claimed(certificate: Certificate, old: Unconverted) -> str:
    """A digest of the claim without its evidence, and without a rule that the old file left unstated."""
    document, unstated = certificate.document, getattr(old.document.claim, "rule", None) is None
    evidence: Any = {"digits": True, "proofs": True, "rule": unstated, "samples": {"__all__": {"route"}}}
    claim = document.claim.model_dump(exclude={key: part for key, part in evidence.items() if part})
    tensors = {key: certificate.tensors.get(key) for key in TENSORS[document.claim.kind]}
    return digest(
        [document.model.model_dump(), document.within, claim, tensors, certificate.group("domain/")]
    )


def _first_that_holds(
    old: Unconverted, network: Network, device: torch.device, progress: Progress
) -> tuple[Certificate, Any]:
    """Of the conversions. If none does, the first one's reason is given."""
    from certgsvd.storage.format1.evidence import conversions

    reasons = []
    try:
        for candidate in conversions(old, network, device):
            try:
                return candidate, check_claim(candidate, network, device, progress)
            except InvalidCertificate as reason:
                reasons.append(reason)
    except (ProofFailure, InputError) as failure:
        reasons.append(InvalidCertificate(f"its claim could not be proved: {failure}"))
    raise reasons[0]
