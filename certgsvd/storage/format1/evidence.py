"""Works out, from the model, the decisions that a format-1 certificate left to heuristics."""

from collections.abc import Iterator

import torch

from certgsvd.core.certificate.file import Certificate
from certgsvd.core.certificate.schema import GSVDClaim, LipschitzClaim, RadiusClaim
from certgsvd.core.graph.graph import Graph
from certgsvd.core.graph.network import Network
from certgsvd.search.crown.domains import find_ranges
from certgsvd.storage.contents import with_evidence
from certgsvd.storage.format1 import radii
from certgsvd.storage.format1.document import Unconverted
from certgsvd.storage.format1.matrices import digits_of, released_evidence
from certgsvd.storage.format1.refinement import DOMAIN_WORK, released_refiner


def conversions(old: Unconverted, network: Network, device: torch.device) -> Iterator[Certificate]:
    """Certificates of the same claim in today's format, to be checked in turn until one holds."""
    claim, graph = old.document.claim, network.graph.to(device)
    if isinstance(claim, RadiusClaim):
        yield from radii.conversions(old, claim, network, graph)
    elif isinstance(claim, LipschitzClaim | GSVDClaim):
        yield _with_decisions(old, claim, graph)


def _with_decisions(old: Certificate, claim: LipschitzClaim | GSVDClaim, graph: Graph) -> Certificate:
    domain, lookback = old.domain, old.document.lookback
    _, refined = find_ranges(graph, domain, released_refiner(graph, DOMAIN_WORK, lookback))
    gains = isinstance(claim, GSVDClaim) and claim.construction == "gains"
    evidence = refined.added_to(released_evidence(old, graph, gains))
    if isinstance(claim, LipschitzClaim):
        pair = old.tensor("witness", 2, *graph.input.shape)
        claim = claim.model_copy(update={"digits": digits_of(graph, domain, pair, claim.lower)})
    return with_evidence(old, evidence).sealed(claim=claim)
