"""Proves a stored claim again, with no search. docs/guarantees.md lists what this rests on."""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from decimal import Decimal
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from certgsvd.bounds.blocks import bound_units
from certgsvd.bounds.ellipsoids.check import Evidence, check
from certgsvd.bounds.ellipsoids.relaxation import Section
from certgsvd.bounds.magnitudes import ranges_on
from certgsvd.bounds.output import coordinate_gains
from certgsvd.bounds.witness import proved_slope
from certgsvd.certificate.digest import graph_digest
from certgsvd.certificate.file import Certificate
from certgsvd.certificate.schema import DecisionRule, Document, GSVDClaim, LipschitzClaim, RadiusClaim
from certgsvd.decomposition.certified import GSVD
from certgsvd.decomposition.factors import check_ellipsoid, check_gains
from certgsvd.errors import InputError, InvalidCertificate, ProofFailure
from certgsvd.graph.evaluate import evaluate
from certgsvd.graph.execution import FROM_THE_LEFT
from certgsvd.graph.graph import Graph
from certgsvd.graph.network import Network
from certgsvd.options import Arithmetic, Progress, resolve_device, silent
from certgsvd.rigor.machine import standard_settings
from certgsvd.robustness.classifier import Classifier, same
from certgsvd.robustness.counterexamples import distances_to
from certgsvd.robustness.outputs import misreading, usual_rule
from certgsvd.robustness.routes import CONSTANTS, OPTIMISED, Probe, proved_radii
from certgsvd.robustness.setting import Constants, Setting

# Logits that differ by less than this, relatively, may swap between machines.
TIE = 1e-9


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
    certificate = source if isinstance(source, Certificate) else Certificate.read(source)
    network = network.as_certified(certificate.document.model.mean, certificate.document.model.std)
    _check_subject(certificate.document, network)
    network = replace(network, graph=replace(network.graph, lookback=certificate.lookback))
    claim, graph = certificate.document.claim, network.graph.to(resolve_device(device))
    try:
        found = CHECKS[type(claim)](certificate, claim, network, graph, progress)
    except (ProofFailure, InputError) as failure:
        raise InvalidCertificate(f"its claim could not be proved: {failure}") from failure
    _require(certificate.is_intact, "it was changed after it was written")
    return certificate, found


def _require(holds: Any, reason: str) -> None:
    if not holds:
        raise InvalidCertificate(reason)


def _check_subject(document: Document, network: Network) -> None:
    subject, claim = document.model, document.claim
    stated = [values and tuple(values) for values in (subject.mean, subject.std)]
    _require(
        stated == [network.mean, network.std],
        f"it is about the model with mean {subject.mean} and std {subject.std}; load the model with those",
    )
    _require(
        (subject.digest, tuple(subject.input_shape), subject.outputs)
        == (graph_digest(network.graph), network.input_shape, network.output_size),
        "it is about another model: the weights or the graph differ",
    )
    executed = isinstance(claim, RadiusClaim) and claim.arithmetic != "real"
    for sentence in network.graph.assumptions:
        if executed or not sentence.endswith(FROM_THE_LEFT):
            _require(sentence in subject.assumptions, f"it leaves out an assumption: {sentence}")


def _evidence(certificate: Certificate) -> Evidence:
    sections = tuple(Section(*cuts) for cuts in certificate.document.sections)
    return Evidence(sections, certificate.group("multipliers/"))


def _lipschitz(
    certificate: Certificate, claim: LipschitzClaim, network: Network, graph: Graph, progress: Progress
) -> None:
    domain = certificate.domain
    upper = check(graph, ranges_on(graph, domain), _evidence(certificate), progress).upper
    _require(
        upper.value <= Decimal(claim.upper), f"it claims a bound of {claim.upper}, but only {upper} is proved"
    )
    lower = proved_slope(graph, domain, *certificate.tensor("witness", 2, *network.input_shape))
    _require(lower >= claim.lower, f"it claims a slope of {claim.lower}, but its witness shows only {lower}")


def _gsvd(
    certificate: Certificate, claim: GSVDClaim, network: Network, graph: Graph, progress: Progress
) -> GSVD:
    domain, evidence, size = certificate.domain, _evidence(certificate), network.output_size
    anchor = certificate.tensor("anchor", *network.input_shape)
    _require(domain.contains(anchor[None]), "its anchor lies outside its domain")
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
    return GSVD(network, domain, anchor, factors, claim.construction, evidence)


def _radius(
    certificate: Certificate, claim: RadiusClaim, network: Network, graph: Graph, progress: Progress
) -> None:
    classifier = Classifier.of(
        graph, claim.rule or _unstated_rule(claim, network), Arithmetic(claim.arithmetic)
    )
    shape, probes = network.input_shape, _probes(certificate, claim)
    x, points = (certificate.tensor(key, len(probes), *shape) for key in ("samples", "counterexamples"))
    constants = None
    if any(probe.route in (CONSTANTS, OPTIMISED) for own in probes for probe in own):
        constants = Constants.of(
            classifier.graph, lambda units: check(classifier.graph, {}, _evidence(certificate), units=units)
        )
    domain = certificate.domain.fitted(shape, graph.device)
    setting = Setting(classifier, float(claim.norm), domain, constants)
    for first in range(0, len(x), setting.chunk_size):
        progress("Checking the samples", first / len(x))
        part = slice(first, first + setting.chunk_size)
        _samples(setting, claim, first, x[part].to(graph.device), points[part].to(graph.device), probes[part])


def _unstated_rule(claim: RadiusClaim, network: Network) -> DecisionRule:
    """The rule that release 0.2.0 took for granted, unless its claim then misleads."""
    again = "compute the radii again"
    problem = misreading(network.graph)
    _require(
        problem is None, f"it states no decision rule, and {problem}; {again} with --task or --threshold"
    )
    _require(
        claim.arithmetic == "real" or all(dtype.itemsize > 2 for dtype in network.dtypes),
        f"it covers float32 execution, but the model computes in half precision; {again}",
    )
    return usual_rule(network.graph)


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
        _require(holds.all(), f"sample {first + int(holds.byte().argmin())} {problem}")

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
