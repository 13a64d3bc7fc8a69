"""Proves a stored claim again."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from certgsvd.analyses.gsvd.result import GSVD
from certgsvd.core.certificate.file import Certificate
from certgsvd.core.certificate.schema import DecisionRule, GSVDClaim, RadiusClaim
from certgsvd.core.errors import InputError
from certgsvd.core.graph.network import Network
from certgsvd.core.options import Progress, silent
from certgsvd.core.rigor.machine import standard_settings
from certgsvd.core.verifier import check_claim, check_subject, evidence_of, require
from certgsvd.options import resolve_device
from certgsvd.search.radii.outputs import is_far_from_zero, misreading, usual_rule
from certgsvd.storage.certificates import read_certificate


def verify(
    certificate: str | Path | Certificate,
    network: Network,
    *,
    device: str = "auto",
    progress: Progress = silent,
) -> Certificate:
    """Return the certificate if its claim is proved for this network, or raise InvalidCertificate."""
    return _verified(certificate, network, device, progress)[0]


def load_gsvd(path: str | Path, network: Network, *, device: str = "auto") -> GSVD:
    """The GSVD that `GSVD.save` wrote, verified."""
    certificate, found = _verified(path, network, device, silent)
    if not isinstance(found, GSVD):
        raise InputError(f"{path} is a {certificate.document.claim.kind} certificate, not a GSVD")
    return found


@standard_settings()
@torch.no_grad()
def _verified(
    source: str | Path | Certificate, network: Network, device: str, progress: Progress
) -> tuple[Certificate, Any]:
    certificate = source if isinstance(source, Certificate) else read_certificate(source)
    network = network.as_certified(certificate.document.model.mean, certificate.document.model.std)
    check_subject(certificate.document, network)
    claim, complete = certificate.document.claim, certificate
    if isinstance(claim, RadiusClaim) and claim.rule is None:
        claim = claim.model_copy(update={"rule": _unstated_rule(claim, network, certificate)})
        complete = replace(certificate, document=certificate.document.model_copy(update={"claim": claim}))
    found = check_claim(complete, network, resolve_device(device), progress)
    require(certificate.is_intact, "it was changed after it was written")
    if isinstance(claim, GSVDClaim):
        anchor = certificate.tensor("anchor", *network.input_shape)
        found = GSVD(network, certificate.domain, anchor, found, claim.construction, evidence_of(certificate))
    return certificate, found


def _unstated_rule(claim: RadiusClaim, network: Network, certificate: Certificate) -> DecisionRule:
    """The rule that release 0.2.0 took for granted, unless its claim then misleads."""
    again = "compute the radii again"
    problem, rule = misreading(network.graph), usual_rule(network.graph)
    x = certificate.tensor("samples", len(claim.samples), *network.input_shape)
    if rule.threshold == 0 and is_far_from_zero(network.graph, x):
        problem = "the model's one output is far from 0 on every sample, like that of a regression"
    require(problem is None, f"it states no decision rule, and {problem}; {again} with --task or --threshold")
    require(
        claim.arithmetic == "real" or all(dtype.itemsize > 2 for dtype in network.dtypes),
        f"it covers float32 execution, but the model computes in half precision; {again}",
    )
    return rule
