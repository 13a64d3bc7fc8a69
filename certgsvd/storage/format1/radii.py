"""The decision rule and the evidence of a format-1 certificate of radii."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch

from certgsvd.core.certificate.file import Certificate, group
from certgsvd.core.certificate.schema import DecisionRule, RadiusClaim
from certgsvd.core.crown.backward import chunk_of
from certgsvd.core.crown.batching import in_chunks
from certgsvd.core.crown.propagation import propagate
from certgsvd.core.crown.slopes import check_slopes
from certgsvd.core.ellipsoids.check import Evidence
from certgsvd.core.errors import require
from certgsvd.core.graph.graph import Graph
from certgsvd.core.graph.network import Network
from certgsvd.core.options import Arithmetic
from certgsvd.core.radii.classifier import Classifier
from certgsvd.core.radii.query import Query
from certgsvd.core.radii.routes import CONSTANTS, OPTIMISED, Proofs, proved_radii, stored_batches
from certgsvd.core.verifier import query_of, uses_constants
from certgsvd.search.crown.recording import Recording
from certgsvd.search.radii.outputs import is_far_from_zero, misreading, usual_rule
from certgsvd.search.radii.proofs import as_stored, batched, by_sample
from certgsvd.search.radii.search import ROUNDS, Search
from certgsvd.storage.contents import with_evidence
from certgsvd.storage.format1.matrices import released_evidence
from certgsvd.storage.format1.refinement import SAMPLE_WORK, released_refiner


def conversions(
    old: Certificate, claim: RadiusClaim, network: Network, graph: Graph
) -> Iterator[Certificate]:
    """First with the decisions that release 0.2.0 took; then, should those fall short, with new ones.

    They can, narrowly: today's boxes are slightly tighter, and CROWN's choice of lines can jump with them.
    """
    x = old.tensor("samples", len(claim.samples), *network.input_shape)
    rule = claim.rule or _unstated_rule(claim, network, x)
    claim = claim.model_copy(update={"rule": rule})
    logits = Classifier.of(graph, rule, Arithmetic(claim.arithmetic)).graph
    old = with_evidence(old, released_evidence(old, logits))
    query, x = query_of(old, claim, graph), x.to(graph.device)
    require(query.domain.contains(x).all(), "a sample lies outside the domain")
    batches = [_with_marks(query, x, batch) for batch in stored_batches(claim.proofs, old.tensors, len(x))]
    yield _with_proofs(old, query, claim, batches)

    samples, proofs = list(claim.samples), by_sample(batches, len(x))
    for number, sample in enumerate(samples):
        if not (
            sample.radius and sample.label == sample.predicted and query.classifier.can_give(sample.label)
        ):
            continue
        point, label = x[number, None], torch.tensor([sample.label], device=x.device)
        if proved_radii(query, point, label, batched([proofs[number]])) < sample.radius:
            search = _searched(query, point, label, sample.radius)
            if search.best.radii < sample.radius:
                return
            proofs[number] = search.best.evidence(0)
            samples[number] = sample.model_copy(update={"route": proofs[number][0].route})
    yield _with_proofs(old, query, claim.model_copy(update={"samples": samples}), batched(proofs))


def _unstated_rule(claim: RadiusClaim, network: Network, x: torch.Tensor) -> DecisionRule:
    """The rule that release 0.2.0 took for granted, unless its claim then misleads."""
    again = "compute the radii again"
    problem, rule = misreading(network.graph), usual_rule(network.graph)
    if problem is None and rule.threshold == 0 and is_far_from_zero(network.graph, x):
        problem = "the model's one output is far from 0 on every sample, like that of a regression"
    require(problem is None, f"it states no decision rule, and {problem}; {again} with --task or --threshold")
    require(
        claim.arithmetic == "real" or all(dtype.itemsize > 2 for dtype in network.dtypes),
        f"it covers float32 execution, but the model computes in half precision; {again}",
    )
    return rule


def _with_marks(query: Query, x: torch.Tensor, batch: Proofs) -> Proofs:
    if batch.route == CONSTANTS:
        return batch
    graph, slopes = query.graph, group(batch.decisions, "slopes/")
    check_slopes(graph, slopes, len(batch.samples))
    problem = query.problem(x[batch.samples], batch.radii.to(x), with_balls=batch.route == OPTIMISED)
    recording = Recording(graph, released_refiner(graph, SAMPLE_WORK, batch.lookback))

    def run(rows: slice, entries: int) -> None:
        propagate(problem, rows, recording.refiner, chunk_of(slopes, rows, graph.device), entries)

    in_chunks(graph, len(batch.samples), run)
    marks = recording.marks
    return replace(batch, decisions={**batch.decisions, "refined": marks}) if marks.any() else batch


def _searched(query: Query, x: torch.Tensor, label: torch.Tensor, radius: float) -> Search:
    search = Search(query, x, label, radius)
    search.by_constants()
    search.by_crown(beyond_eps=False)
    for plan in ROUNDS.values():
        search.by_optimised_crown(plan, search.best.radii)
        search.by_ellipsoid(plan, 0, lambda done: None)
    return search


def _with_proofs(
    old: Certificate, query: Query, claim: RadiusClaim, batches: Sequence[Proofs]
) -> Certificate:
    records, proofs = as_stored(batches)
    claim = claim.model_copy(update={"proofs": records})
    if query.constants is None or not uses_constants(claim):
        # That release stored the constants' evidence whether or not a proof used it.
        old = with_evidence(old, Evidence())
    tensors = {key: value for key, value in old.tensors.items() if not key.startswith("proofs/")}
    return Certificate(old.document, tensors | proofs).sealed(claim=claim)
