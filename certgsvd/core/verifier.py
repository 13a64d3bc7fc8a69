"""Proves a stored claim again, with no search. docs/guarantees.md lists what this rests on."""

import math
from collections.abc import Callable
from decimal import Decimal
from typing import Any

import torch
from torch import Tensor

from certgsvd.core.certificate.digest import graph_digest
from certgsvd.core.certificate.file import DOMAIN, Certificate
from certgsvd.core.certificate.schema import (
    AnchoredGSVDClaim,
    Document,
    Figures,
    GSVDClaim,
    JacobianClaim,
    LipschitzClaim,
    PropertyClaim,
    RadiusClaim,
    RangeClaim,
    RefutationClaim,
    SpectrumClaim,
    TreeClaim,
)
from certgsvd.core.claims.jacobians import ENDS, check_derivatives
from certgsvd.core.claims.properties import STATEMENT, check_property, check_refutation
from certgsvd.core.claims.ranges import check_range
from certgsvd.core.claims.trees import TREES, stored_trees
from certgsvd.core.crown import refinement
from certgsvd.core.ellipsoids.anchored import AnchoredRanges
from certgsvd.core.ellipsoids.check import Evidence, check
from certgsvd.core.ellipsoids.relaxation import Section
from certgsvd.core.errors import InputError, InvalidCertificate, ProofFailure, require
from certgsvd.core.graph.domain import Domain
from certgsvd.core.graph.evaluate import evaluate
from certgsvd.core.graph.execution import FROM_THE_LEFT
from certgsvd.core.graph.graph import Graph
from certgsvd.core.graph.network import Network
from certgsvd.core.gsvd import Factors, Witnesses, check_ellipsoid, check_gains, check_witnesses
from certgsvd.core.jacobians.check import check_jacobian
from certgsvd.core.lipschitz.blocks import Matrices, bound_units
from certgsvd.core.lipschitz.figures import check_figures, figures_of, witness_growth
from certgsvd.core.lipschitz.magnitudes import ranges_on
from certgsvd.core.lipschitz.norms import in_norm
from certgsvd.core.lipschitz.output import coordinate_gains, gain_matrices
from certgsvd.core.lipschitz.pins import has_pins, with_pins
from certgsvd.core.lipschitz.rules import Ranges
from certgsvd.core.lipschitz.witness import proved_slope
from certgsvd.core.options import Arithmetic, Progress, Task
from certgsvd.core.radii.classifier import TIE, Classifier, same
from certgsvd.core.radii.counterexamples import distances_to, replay_batches
from certgsvd.core.radii.query import Constants, Query
from certgsvd.core.radii.routes import CONSTANTS, FORM, OPTIMISED, Proofs, proved_radii, stored_batches
from certgsvd.core.rigor.machine import standard_settings
from certgsvd.core.rigor.scalar import UpperBound

# What each kind of claim stores, beside its domain and its evidence.
TENSORS = {
    "lipschitz": ("witness",),
    "gsvd": ("U", "sigma", "anchor"),
    "anchored-gsvd": ("U", "sigma", "anchor"),
    "radius": ("samples", "counterexamples"),
    "property": STATEMENT,
    "range": ("points",),
    "jacobian": ("points", *ENDS),
    "refutation": (*STATEMENT, "counterexample"),
}
UNUSED = "it holds evidence that no step uses"


@standard_settings()
@torch.no_grad()
def check_claim(certificate: Certificate, network: Network, device: torch.device, progress: Progress) -> Any:
    """Raise InvalidCertificate unless the claim is proved for the network.

    A GSVD's claim gives its Factors, a Lipschitz claim its Figures, unrounded, and a refutation its output.
    """
    check_subject(certificate.document, network)
    _require_known(certificate)
    claim, graph = certificate.document.claim, network.graph.to(device)
    if certificate.document.pins:
        graph = with_pins(graph, certificate.domain)
        require(isinstance(claim, LipschitzClaim | SpectrumClaim) and has_pins(graph), UNUSED)
    try:
        return CHECKS[type(claim)](certificate, claim, network, graph, progress)
    except (ProofFailure, InputError) as failure:
        raise InvalidCertificate(f"its claim could not be proved: {failure}") from failure


def check_subject(document: Document, network: Network) -> None:
    subject, claim = document.model, document.claim
    stated = [values and tuple(values) for values in (subject.mean, subject.std)]
    require(
        stated == [network.mean, network.std],
        f"it is about the model with mean {subject.mean or 0} and std {subject.std or 1}; load it with those",
    )
    require(
        (subject.digest, tuple(subject.input_shape), subject.outputs)
        == (graph_digest(network.graph), network.input_shape, network.output_size),
        "it is about another model: the weights or the graph differ",
    )
    executed = isinstance(claim, RadiusClaim | TreeClaim) and claim.arithmetic != "real"
    for sentence in network.graph.assumptions:
        if executed or not sentence.endswith(FROM_THE_LEFT):
            require(sentence in subject.assumptions, f"it leaves out an assumption: {sentence}")


def evidence_of(certificate: Certificate) -> Evidence:
    document = certificate.document
    return Evidence(
        tuple(Section(*cuts) for cuts in document.sections),
        certificate.group("multipliers/"),
        certificate.tensors.get("refined"),
        document.lookback,
        Matrices(frozenset(document.matrices), frozenset(document.readouts)),
        document.pins,
        frozenset(document.centred),
    )


def _require_known(certificate: Certificate) -> None:
    """What a later release adds may change the meaning of the rest, so nothing is passed over."""
    claim, refined = certificate.document.claim, "refined" in certificate.tensors
    known = {*DOMAIN, *TENSORS[claim.kind]}
    if isinstance(claim, SpectrumClaim) and claim.witnesses:
        known |= {"witness", "sigma_witness"}
    groups = ["multipliers/", *[f"{TREES}0/"] * isinstance(claim, LipschitzClaim | JacobianClaim)]
    if isinstance(claim, RadiusClaim):
        groups += [f"proofs/{number}/" for number in range(len(claim.proofs))]
    elif isinstance(claim, TreeClaim | RefutationClaim | JacobianClaim):
        groups += [TREES] * isinstance(claim, TreeClaim)
        require(evidence_of(certificate) == Evidence(), UNUSED)
    elif certificate.domain.is_bounded:
        known.add("refined")
    for key in certificate.tensors:
        require(key in known or key.startswith(tuple(groups)), f"no step uses its tensor '{key}'")
    require(refined or certificate.document.lookback is None, UNUSED)


def _ranges(graph: Graph, domain: Domain, evidence: Evidence) -> Ranges:
    return ranges_on(graph, domain, refinement.stored(graph, evidence.refined, 1, evidence.lookback))


def _lipschitz(
    certificate: Certificate, claim: LipschitzClaim, network: Network, graph: Graph, progress: Progress
) -> Figures:
    domain, evidence = certificate.domain, evidence_of(certificate)
    ranges, pair = _ranges(graph, domain, evidence), certificate.tensor("witness", 2, *network.input_shape)
    units = bound_units(graph, ranges, evidence.matrices, progress)
    proof = check(graph, ranges, evidence, units=units)
    norm = float(claim.norm)
    upper = in_norm(graph, ranges, proof.upper, proof.ellipsoid, norm)
    for tree in stored_trees(certificate):
        upper = min(upper, UpperBound.of(float(check_jacobian(graph, domain, norm, tree, progress))))
    require(
        upper.value <= Decimal(claim.upper), f"it claims a bound of {claim.upper}, but only {upper} is proved"
    )
    lower = proved_slope(graph, domain, pair[0], pair[1], claim.digits, norm)
    require(lower >= claim.lower, f"it claims a slope of {claim.lower}, but its witness shows only {lower}")
    figures = figures_of(units, proof.reach, witness_growth(graph, pair))
    if claim.figures is not None:
        check_figures(claim.figures, figures)
    return figures


def witnesses_of(certificate: Certificate, claim: SpectrumClaim) -> Witnesses | None:
    subject, count = certificate.document.model, claim.witnesses
    require(count <= subject.outputs, "it has more witnesses than σ")
    require(count or not claim.digits, UNUSED)
    if not count:
        return None
    pairs = certificate.tensor("witness", 2, count, *subject.input_shape)
    return Witnesses(pairs, certificate.tensor("sigma_witness", count), claim.digits)


def _gsvd(
    certificate: Certificate,
    claim: GSVDClaim | AnchoredGSVDClaim,
    network: Network,
    graph: Graph,
    progress: Progress,
) -> Factors:
    domain, evidence, size = certificate.domain, evidence_of(certificate), network.output_size
    anchor = certificate.tensor("anchor", *network.input_shape)
    require(domain.contains(anchor[None]), "its anchor lies outside its domain")
    U, sigma, ranges = (
        certificate.tensor("U", size, size),
        certificate.tensor("sigma", size),
        _ranges(graph, domain, evidence),
    )
    fitted, witnesses = domain.fitted(network.input_shape, graph.device), witnesses_of(certificate, claim)
    if witnesses:
        check_witnesses(graph, fitted, U, witnesses)
    if isinstance(claim, AnchoredGSVDClaim):
        require(not witnesses or (witnesses.pairs[1] == anchor).all(), "a witness of σ is not anchored")
        ranges = AnchoredRanges(graph, ranges, fitted.enclosure(anchor[None].to(graph.device)), claim.parts)
    elif claim.construction == "gains":
        units = bound_units(graph, ranges, evidence.matrices, progress)
        require(evidence.matrices == gain_matrices(units), UNUSED)
        require(not (evidence.sections or evidence.multipliers or evidence.centred), UNUSED)
        return check_gains(coordinate_gains(graph, units, ranges), U, sigma, claim.slack)
    return check_ellipsoid(check(graph, ranges, evidence, progress).ellipsoid, U, sigma, claim.slack)


def uses_constants(claim: RadiusClaim) -> bool:
    """Whether a proof of the radii rests on the model's global Lipschitz constants."""
    return any(batch.route in (CONSTANTS, FORM, OPTIMISED) for batch in claim.proofs)


def query_of(certificate: Certificate, claim: RadiusClaim, graph: Graph) -> Query:
    if claim.rule is None:
        raise InvalidCertificate("it states no decision rule")
    classifier, constants = Classifier.of(graph, claim.rule, Arithmetic(claim.arithmetic)), None
    if uses_constants(claim):
        logits, evidence = classifier.graph, evidence_of(certificate)
        constants = Constants.of(
            logits, evidence.matrices, lambda units: check(logits, {}, evidence, units=units)
        )
    return Query(
        classifier, float(claim.norm), certificate.domain.fitted(graph.input.shape, graph.device), constants
    )


def _radius(
    certificate: Certificate, claim: RadiusClaim, network: Network, graph: Graph, progress: Progress
) -> None:
    count, query = len(claim.samples), query_of(certificate, claim, graph)
    require(query.constants is not None or evidence_of(certificate) == Evidence(), UNUSED)
    x, points = (
        certificate.tensor("samples", count, *network.input_shape),
        certificate.counterexamples(claim.samples),
    )
    batches = stored_batches(claim.proofs, certificate.tensors, count)
    routes = {(sample, batch.route) for batch in batches for sample in batch.samples.tolist()}
    for number, sample in enumerate(claim.samples):
        named = (number, sample.route) in routes if sample.radius else sample.route == "none"
        require(named, f"sample {number} names a route that does not prove it")
    for first in range(0, len(x), query.chunk_size):
        progress("Checking the samples", first / len(x))
        part = slice(first, first + query.chunk_size)
        _samples(query, claim, first, x[part].to(graph.device), points[part].to(graph.device), batches)


def _samples(
    query: Query, claim: RadiusClaim, first: int, x: Tensor, points: Tensor, batches: list[Proofs]
) -> None:
    samples, classifier = claim.samples[first : first + len(x)], query.classifier

    def require_each(holds: Tensor, problem: str) -> None:
        require(holds.all(), f"sample {first + int(holds.byte().argmin())} {problem}")

    decisions = [(s.label, s.predicted) for s in samples]
    require_each(
        torch.tensor([all(map(classifier.can_give, pair)) for pair in decisions]),
        "names a class that the model lacks",
    )
    regression = classifier.rule.task == Task.REGRESSION
    require(claim.labelled is False or not regression, "a regression takes no labels")
    labels, predicted = x.new_tensor(decisions, dtype=torch.float64 if regression else torch.int64).unbind(1)
    require_each(
        same(labels, predicted) | (claim.labelled is not False), "has a label, though none were given"
    )
    radii, attacks = x.new_tensor(
        [(s.radius, math.inf if s.attack_radius is None else s.attack_radius) for s in samples]
    ).T
    require_each(query.domain.contains(x), "lies outside the domain")
    require_each(
        classifier.may_predict(evaluate(classifier.graph, x), predicted),
        "is not predicted as the certificate says",
    )
    require_each(
        radii <= proved_radii(query, x, labels, batches, first),
        "has a larger radius than is proved for its label",
    )
    found = distances_to(classifier, x, labels, points, query.norm, query.domain)
    require_each(
        ~same(labels, predicted) | (found * (1 - TIE) <= attacks), "has no counterexample as near as it says"
    )
    named = torch.tensor([s.attacked and s.reached is not None for s in samples], device=x.device)
    for rows in replay_batches(classifier, named):
        own = [samples[row] for row in rows.tolist()]
        valid = all(s.reached != s.label and classifier.can_give(s.reached or 0) for s in own)
        reached = rows.new_tensor([s.reached for s in own])
        require(
            valid and classifier.may_predict(evaluate(classifier.graph, points[rows]), reached).all(),
            "a counterexample does not have the class that the certificate says",
        )


CHECKS: dict[type, Callable[..., Any]] = {
    LipschitzClaim: _lipschitz,
    GSVDClaim: _gsvd,
    AnchoredGSVDClaim: _gsvd,
    RadiusClaim: _radius,
    PropertyClaim: check_property,
    RangeClaim: check_range,
    JacobianClaim: check_derivatives,
    RefutationClaim: check_refutation,
}
