"""Proves a stored claim again, with no search. docs/guarantees.md lists what this rests on."""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from decimal import Decimal
from typing import Any

import torch
from torch import Tensor

from certgsvd.core.certificate.digest import graph_digest
from certgsvd.core.certificate.file import Certificate
from certgsvd.core.certificate.schema import Document, GSVDClaim, LipschitzClaim, RadiusClaim
from certgsvd.core.ellipsoids.check import Evidence, check
from certgsvd.core.ellipsoids.relaxation import Section
from certgsvd.core.errors import InputError, InvalidCertificate, ProofFailure
from certgsvd.core.graph.evaluate import evaluate
from certgsvd.core.graph.execution import FROM_THE_LEFT
from certgsvd.core.graph.graph import Graph
from certgsvd.core.graph.network import Network
from certgsvd.core.gsvd import Factors, check_ellipsoid, check_gains
from certgsvd.core.lipschitz.blocks import bound_units
from certgsvd.core.lipschitz.magnitudes import ranges_on
from certgsvd.core.lipschitz.output import coordinate_gains
from certgsvd.core.lipschitz.witness import proved_slope
from certgsvd.core.options import Arithmetic, Progress
from certgsvd.core.radii.classifier import Classifier, same
from certgsvd.core.radii.counterexamples import distances_to
from certgsvd.core.radii.routes import CONSTANTS, OPTIMISED, Probe, proved_radii
from certgsvd.core.radii.setting import Constants, Setting
from certgsvd.core.rigor.machine import standard_settings

# Logits that differ by less than this, relatively, may swap between machines.
TIE = 1e-9


@standard_settings()
@torch.no_grad()
def check_claim(certificate: Certificate, network: Network, device: torch.device, progress: Progress) -> Any:
    """Raise InvalidCertificate unless the claim is proved for the network. A GSVD's gives its Factors."""
    check_subject(certificate.document, network)
    claim, graph = (
        certificate.document.claim,
        replace(network.graph, lookback=certificate.lookback).to(device),
    )
    try:
        return CHECKS[type(claim)](certificate, claim, network, graph, progress)
    except (ProofFailure, InputError) as failure:
        raise InvalidCertificate(f"its claim could not be proved: {failure}") from failure


def require(holds: Any, reason: str) -> None:
    if not holds:
        raise InvalidCertificate(reason)


def check_subject(document: Document, network: Network) -> None:
    subject, claim = document.model, document.claim
    stated = [values and tuple(values) for values in (subject.mean, subject.std)]
    require(
        stated == [network.mean, network.std],
        f"it is about the model with mean {subject.mean} and std {subject.std}; load the model with those",
    )
    require(
        (subject.digest, tuple(subject.input_shape), subject.outputs)
        == (graph_digest(network.graph), network.input_shape, network.output_size),
        "it is about another model: the weights or the graph differ",
    )
    executed = isinstance(claim, RadiusClaim) and claim.arithmetic != "real"
    for sentence in network.graph.assumptions:
        if executed or not sentence.endswith(FROM_THE_LEFT):
            require(sentence in subject.assumptions, f"it leaves out an assumption: {sentence}")


def evidence_of(certificate: Certificate) -> Evidence:
    sections = tuple(Section(*cuts) for cuts in certificate.document.sections)
    return Evidence(sections, certificate.group("multipliers/"))


def _lipschitz(
    certificate: Certificate, claim: LipschitzClaim, network: Network, graph: Graph, progress: Progress
) -> None:
    domain = certificate.domain
    upper = check(graph, ranges_on(graph, domain), evidence_of(certificate), progress).upper
    require(
        upper.value <= Decimal(claim.upper), f"it claims a bound of {claim.upper}, but only {upper} is proved"
    )
    lower = proved_slope(graph, domain, *certificate.tensor("witness", 2, *network.input_shape))
    require(lower >= claim.lower, f"it claims a slope of {claim.lower}, but its witness shows only {lower}")


def _gsvd(
    certificate: Certificate, claim: GSVDClaim, network: Network, graph: Graph, progress: Progress
) -> Factors:
    domain, evidence, size = certificate.domain, evidence_of(certificate), network.output_size
    anchor = certificate.tensor("anchor", *network.input_shape)
    require(domain.contains(anchor[None]), "its anchor lies outside its domain")
    U, sigma, ranges = (
        certificate.tensor("U", size, size),
        certificate.tensor("sigma", size),
        ranges_on(graph, domain),
    )
    if claim.construction == "gains":
        gains = coordinate_gains(graph, bound_units(graph, ranges, progress), ranges)
        factors = check_gains(gains, U, sigma, claim.slack)
    else:
        factors = check_ellipsoid(check(graph, ranges, evidence, progress).ellipsoid, U, sigma, claim.slack)
    return factors


def _radius(
    certificate: Certificate, claim: RadiusClaim, network: Network, graph: Graph, progress: Progress
) -> None:
    if claim.rule is None:
        raise InvalidCertificate("it states no decision rule")
    classifier = Classifier.of(graph, claim.rule, Arithmetic(claim.arithmetic))
    shape, probes = network.input_shape, _probes(certificate, claim)
    x, points = (certificate.tensor(key, len(probes), *shape) for key in ("samples", "counterexamples"))
    constants = None
    if any(probe.route in (CONSTANTS, OPTIMISED) for own in probes for probe in own):
        constants = Constants.of(
            classifier.graph, lambda units: check(classifier.graph, {}, evidence_of(certificate), units=units)
        )
    domain = certificate.domain.fitted(shape, graph.device)
    setting = Setting(classifier, float(claim.norm), domain, constants)
    for first in range(0, len(x), setting.chunk_size):
        progress("Checking the samples", first / len(x))
        part = slice(first, first + setting.chunk_size)
        _samples(setting, claim, first, x[part].to(graph.device), points[part].to(graph.device), probes[part])


def _probes(certificate: Certificate, claim: RadiusClaim) -> list[list[Probe]]:
    parameters: dict[tuple[str, ...], dict[str, Tensor]] = defaultdict(dict)
    for key, value in certificate.group("probes/").items():
        *owner, name = key.split("/", 2)
        parameters[tuple(owner)][name] = value
    return [
        [
            Probe(probe.route, probe.radius, parameters[str(row), str(slot)])
            for slot, probe in enumerate(sample.probes)
        ]
        for row, sample in enumerate(claim.samples)
    ]


def _samples(
    setting: Setting, claim: RadiusClaim, first: int, x: Tensor, points: Tensor, probes: list[list[Probe]]
) -> None:
    samples, classifier = claim.samples[first : first + len(x)], setting.classifier

    def require_each(holds: Tensor, problem: str) -> None:
        require(holds.all(), f"sample {first + int(holds.byte().argmin())} {problem}")

    decisions = [(s.label, s.predicted) for s in samples]
    require_each(
        torch.tensor([all(map(classifier.can_give, pair)) for pair in decisions]),
        "names a class that the model lacks",
    )
    labels, predicted = torch.tensor(decisions, device=x.device).unbind(1)
    require_each(
        same(labels, predicted) | (claim.labelled is not False), "has a label, though none were given"
    )
    radii, attacks = x.new_tensor(
        [(s.radius, math.inf if s.attack_radius is None else s.attack_radius) for s in samples]
    ).T
    require_each(setting.domain.contains(x), "lies outside the domain")
    logits = evaluate(classifier.graph, x)
    leads = (classifier.margins(predicted) @ logits[..., None]).amin((1, 2))
    require_each(leads >= -TIE * logits.abs().amax(1), "is not predicted as the certificate says")
    require_each(
        radii <= proved_radii(setting, x, labels, probes), "has a larger radius than is proved for its label"
    )
    found = distances_to(classifier, x, labels, points, setting.norm, setting.domain)
    require_each(
        ~same(labels, predicted) | (found * (1 - TIE) <= attacks), "has no counterexample as near as it says"
    )


CHECKS: dict[type, Callable[..., Any]] = {LipschitzClaim: _lipschitz, GSVDClaim: _gsvd, RadiusClaim: _radius}
