"""Bounds on each output over a domain, and the inputs that show how close they are.

A model with n outputs y has 2n *ends*, which are the entries of (y, −y). So a lower bound on each end gives
both bounds on each output.
"""

import math

import torch
from torch import Tensor

from certgsvd.core.certificate.file import Certificate
from certgsvd.core.certificate.schema import RangeClaim
from certgsvd.core.claims.trees import stored_trees
from certgsvd.core.crown.region import Region
from certgsvd.core.errors import InputError, require
from certgsvd.core.graph.domain import Domain
from certgsvd.core.graph.evaluate import VALUE_RULES
from certgsvd.core.graph.graph import Graph, walk
from certgsvd.core.graph.network import Network
from certgsvd.core.options import Arithmetic, Progress
from certgsvd.core.radii.classifier import TIE
from certgsvd.core.radii.counterexamples import REPLAY_ENTRIES
from certgsvd.core.trees.check import check_tree
from certgsvd.core.trees.obligations import Clauses, Obligation

# Beside its own tensors, each tree has the limits that it is about.
LIMITS = "end_limits"
# The clauses are a matrix of about this side.
MOST_OUTPUTS = 2**12
# Where terms cancel, machines may disagree on an output by this share of the largest value on the way to it.
CANCELLATION = 2.0**-46


def both_ends(outputs: Tensor) -> Tensor:
    return torch.cat([outputs, -outputs], -1)


def obligation_for(graph: Graph, domain: Domain, arithmetic: Arithmetic, limits: Tensor) -> Obligation:
    """That each end exceeds its limit, of `limits` (2n,). The domain is fitted on the graph's device."""
    if (size := graph.output.size) > MOST_OUTPUTS:
        raise InputError(f"the model has {size:,} outputs, past the limit of {MOST_OUTPUTS:,} for a range")
    rows = both_ends(torch.eye(size, dtype=torch.float64, device=graph.device)).T
    regions = torch.zeros(2 * size, dtype=torch.int64, device=graph.device)
    clauses = Clauses(regions, rows[:, None].contiguous(), limits.to(graph.device)[:, None])
    return Obligation(graph, Region.of_domain(domain), arithmetic, clauses)


def ends_at(graph: Graph, points: Tensor) -> tuple[Tensor, Tensor]:
    """The ends (K, 2n) at the points in float64, and how far another machine's may lie from them."""
    ends, doubts = [], []
    for part in points.split(max(REPLAY_ENTRIES // sum(node.size for node in graph.nodes), 1)):
        largest = part.new_zeros(len(part), 1)
        for _, value in walk(graph, VALUE_RULES, part):
            flat = value.reshape(len(part), -1)
            largest = largest.maximum(flat.abs().nan_to_num(0, 0).amax(1, keepdim=True))
        ends.append(both_ends(flat))
        doubts.append(TIE * ends[-1].abs() + CANCELLATION * largest)
    return torch.cat(ends), torch.cat(doubts)


def check_range(
    certificate: Certificate, claim: RangeClaim, network: Network, graph: Graph, progress: Progress
) -> None:
    size, trees = graph.output.size, stored_trees(certificate)
    lists = claim.low, claim.high, claim.attained_low, claim.attained_high
    require(all(len(own) == size for own in lists), "it does not have one range for each output")
    domain = certificate.domain.fitted(graph.input.shape, graph.device)
    require(domain.is_bounded, "it has no domain")
    points = certificate.tensor("points", claim.points, *graph.input.shape).to(graph.device)
    require(domain.contains(points).all(), "one of its inputs lies outside the domain")
    ends, doubts = ends_at(graph, points)
    attained = _as_ends(claim.attained_low, claim.attained_high).to(ends)
    seen = (ends.isfinite() & ((ends - attained).abs() <= doubts)).any(0)
    require(seen.all(), f"none of its inputs attains what it says of output {_first(~seen, size)}")
    proved = torch.full((2 * size,), -math.inf, dtype=torch.float64)
    for number, tree in enumerate(trees):
        progress("Checking the proof trees", number / len(trees))
        limits = tree.pop(LIMITS, torch.empty(0))
        require(limits.shape == (2 * size,), "one of its trees has no limits")
        clauses = check_tree(obligation_for(graph, domain, Arithmetic(claim.arithmetic), limits), tree)
        proved[clauses] = proved[clauses].maximum(limits[clauses])
    short = _as_ends(claim.low, claim.high) > proved
    require(not short.any(), f"it claims a narrower range of output {_first(short, size)} than is proved")


def _as_ends(low: list[float] | list[float | None], high: list[float] | list[float | None]) -> Tensor:
    values = [-math.inf if v is None else sign * v for sign, own in ((1, low), (-1, high)) for v in own]
    return torch.tensor(values, dtype=torch.float64)


def _first(ends: Tensor, size: int) -> int:
    return int(ends.byte().argmax()) % size
