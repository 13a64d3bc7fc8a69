"""Bounds on each partial derivative over a domain, and the pairs of inputs that show how close they are.

A *slope* of output i along input j is that of two inputs which differ in j alone (lemma `witness-slope`).
The *ends* are (2, outputs, free inputs): the greatest slope of each, and then the negative of the least.
"""

import torch
from torch import Tensor

from certgsvd.core.certificate.file import Certificate
from certgsvd.core.certificate.schema import JacobianClaim
from certgsvd.core.claims.trees import stored_trees
from certgsvd.core.crown.batching import full_chunk
from certgsvd.core.errors import require
from certgsvd.core.graph.domain import Domain
from certgsvd.core.graph.enclose import enclose
from certgsvd.core.graph.graph import Graph
from certgsvd.core.graph.network import Network
from certgsvd.core.jacobians.check import check_jacobian, free_positions
from certgsvd.core.options import Progress
from certgsvd.core.rigor.ball import Ball
from certgsvd.core.rigor.rounding import down, up

# Each has the shape of the ends. An end lies between its `attained` value and its bound. It is attained
# between the input numbered `starts` among the points, and that input with one entry moved by the step.
ENDS = {"bounds": torch.float64, "attained": torch.float64, "starts": torch.int32, "steps": torch.float64}


def stored_ends(certificate: Certificate) -> dict[str, Tensor]:
    subject, free = certificate.document.model, certificate.domain.free
    inputs = torch.Size(subject.input_shape).numel() if free is None else int(free.sum())
    found = {key: certificate.tensors.get(key, torch.empty(0)) for key in ENDS}
    for key, part in found.items():
        fits = part.shape == (2, subject.outputs, inputs) and part.dtype == ENDS[key]
        require(fits and not part.isnan().any(), f"its tensor '{key}' is missing or damaged")
    return found


def enclosed_ends(
    graph: Graph, domain: Domain, points: Tensor, ends: Tensor, starts: Tensor, steps: Tensor
) -> Ball:
    """Around the signed slopes of some `ends` (K,), by their flat numbers. NaN outside the fitted domain."""
    free, outputs = free_positions(graph, domain), graph.output.size
    inputs, rows = free[ends % len(free)], ends // len(free)
    signs, found = torch.where(rows < outputs, 1.0, -1.0).double(), []
    at_once = max(full_chunk(graph) // (4 * max(node.size for node in graph.nodes)), 1)
    for own in (order := starts.argsort(stable=True)).split(at_once):
        first, axis = points[starts[own]].flatten(1), inputs[own, None]
        second = first.scatter_add(1, axis, steps[own, None])
        pairs = torch.cat([second, first]).view(-1, *graph.input.shape)
        whole = _rises(graph, domain, points, starts[own], pairs[: len(own)])
        output = rows[own, None] % outputs
        run = signs[own, None] * (second - first).gather(1, axis)
        inside = domain.contains(pairs).view(2, -1, 1).all(0) & (run != 0) & run.isfinite()
        inverses = torch.stack([1 / down(run), 1 / up(run)])
        inverse = Ball.between(down(inverses.amin(0)), up(inverses.amax(0)))
        slope = Ball(whole.mid.gather(1, output), whole.rad.gather(1, output)) * inverse
        found.append(torch.cat([slope.mid.where(inside, torch.nan), slope.rad], 1))
    return Ball(*torch.cat(found)[order.argsort()].T)


def _rises(graph: Graph, domain: Domain, points: Tensor, starts: Tensor, moved: Tensor) -> Ball:
    """Around f(moved) − f(points[starts]). Pairs that start at one point share its pass."""
    distinct, places = starts.unique(return_inverse=True)
    values = enclose(graph, domain.enclosure(torch.cat([points[distinct], moved])))
    return values.rearranged(lambda t: t[len(distinct) :]) - values.rearranged(lambda t: t[places])


def check_derivatives(
    certificate: Certificate, claim: JacobianClaim, network: Network, graph: Graph, progress: Progress
) -> None:
    domain, trees = certificate.domain.fitted(graph.input.shape, graph.device), stored_trees(certificate)
    bounds, attained, starts, steps = (
        t.flatten().to(graph.device) for t in stored_ends(certificate).values()
    )
    points = certificate.tensor("points", claim.points, *graph.input.shape).to(graph.device)
    require(len(trees) == 1, "it needs one tree")
    proved = check_jacobian(graph, domain, None, trees[0], progress)
    require((proved <= bounds).all(), "it claims a narrower bound on a derivative than is proved")
    require(((starts >= 0) & (starts < claim.points)).all(), "it names an input that is not there")
    if len(ends := (attained > -torch.inf).nonzero()[:, 0]):
        seen = enclosed_ends(graph, domain, points, ends, starts[ends].long(), steps[ends]).low
        require((attained[ends] <= seen).all(), "it claims a slope that its inputs do not show")
