"""Multipliers from the LipSDP-Neuron program (Fazlyab et al., 2019), solved through cvxpy. Untrusted.

With z and y the differences before and after a group of a sector, the program asks for the least ρ
and any λ ≥ 0 with ‖Δout‖² + Σ λ·(r²‖z‖² − ‖y − cz‖²) ≤ ρ‖Δx‖² for all Δx and y. Divided by ρ, that
says that the checking pass succeeds with the multipliers D = ρ/(r²λ), and proves √ρ.

It is posed in units in which a guess D₀ of D, made from norms, is λ = 1, and a guess of √ρ is 1.
"""

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from certgsvd.core.ellipsoids.check import Proof
from certgsvd.core.ellipsoids.relaxation import Section, relax
from certgsvd.core.errors import InputError, ProofFailure
from certgsvd.core.graph.graph import Graph, Node
from certgsvd.core.graph.ops import Shape
from certgsvd.core.lipschitz.blocks import Unit
from certgsvd.core.lipschitz.rules import Ranges
from certgsvd.core.options import Progress
from certgsvd.search.ellipsoids import prover
from certgsvd.search.ellipsoids.ascent import Ascent, Multipliers, backward, forward

MOST_NEURONS = 1024
MOST_COEFFICIENTS = 2**25
MOST_ENTRIES = 2**27
# An interior-point step costs the sixth power of the matrix's side, and one of SCS the third.
LARGEST_FOR_CLARABEL = 48
CLARABEL = {"solver": "CLARABEL"}
SCS = {"solver": "SCS", "eps_abs": 1e-5, "eps_rel": 1e-5, "max_iters": 20_000}
# A sector whose centre exceeds its radius by this factor has y − cz as its unknown: y is almost cz.
NARROW = 4
# Norms and multipliers below this share of their peers are raised to it.
FLOOR = 1e-6
ROUNDING = 1e-12
PROBES = 64


@dataclass(frozen=True)
class Term:
    """A group's part of the inequality, λ·(‖z‖² − ‖y − tilt·z‖²). Rows are linear forms in the unknowns."""

    key: str
    group: int
    z: sparse.csr_array
    y: sparse.csr_array
    tilt: float

    @property
    def square(self) -> float:
        """The factor of ‖z‖², the only dense part. It is 0 for slopes that start at 0, as ReLU's do."""
        return 0.0 if abs(1 - self.tilt**2) < ROUNDING else 1 - self.tilt**2

    def matrix(self) -> sparse.csr_array:
        total = -self.y.T @ self.y
        if self.tilt:
            total += self.tilt * (self.y.T @ self.z + self.z.T @ self.y)
        return total + self.square * (self.z.T @ self.z) if self.square else total


def prove_by_sdp(
    graph: Graph, units: Sequence[Unit], ranges: Ranges, progress: Progress
) -> tuple[Proof, list[str]]:
    """The proof from the SDP's multipliers, or from block rules and a note if the solver fails."""
    section = Section(0, 0, graph.output.index)
    relaxation = relax(graph, section, ranges)
    progress("Solving the SDP", 0.0)
    try:
        found = _solve(relaxation.graph.to(torch.device("cpu")))
        attempt = prover.checked(relaxation, *found, progress)
    except ProofFailure as failure:
        return prover.assemble(graph, units, {}), [f"Block rules are used instead of the SDP: {failure}."]
    return prover.assemble(graph, units, {section: attempt}), []


@torch.no_grad()
def _solve(graph: Graph) -> tuple[Multipliers, float, float]:
    """The multipliers, the factor by which the solver's tolerance leaves them too small, and √ρ."""
    _require_small(graph)
    if not _count(graph, inputs=False):
        return {node.op.key: node.op.radius.new_ones(node.op.groups) for node in _sectors(graph)}, 1.0, 1.0
    basis = _input_basis(graph)
    start = torch.cat([basis, basis.new_zeros(_count(graph, inputs=False), *graph.input.shape)])
    guesses, size = _guess(graph, start, len(basis))
    terms, output = _terms(graph, start, len(basis), guesses)
    weights, squared = _minimize(terms, output.numpy() / size, len(basis))
    found = {key: guess.clone() for key, guess in guesses.items()}
    for term, weight in zip(terms, weights, strict=True):
        found[term.key].view(-1)[term.group] *= squared / max(weight, FLOOR * squared)
    estimator = Ascent(graph, 1, torch.float64, seed=0)
    estimator.gain = size * math.sqrt(squared)
    return found, estimator.excess(found, 256, 1e-9), estimator.gain


def _sectors(graph: Graph) -> list[Node[Any]]:
    return [node for node in graph.nodes[1:] if not node.is_linear]


def _uncertain(node: Node[Any], shape: Shape) -> Tensor:
    """The flat positions, in the sector's input or output, at which it is not linear."""
    return (node.op.radius != 0).expand(shape).flatten().nonzero()[:, 0]


def _count(graph: Graph, inputs: bool) -> int:
    shapes = ((node, node.input_shapes[0] if inputs else node.shape) for node in _sectors(graph))
    return sum(len(_uncertain(node, shape)) for node, shape in shapes)


def _require(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise InputError(
            f"the SDP takes at most {limit:,} {what}, and this model has {count:,}: use --method ellipsoid"
        )


def _require_small(graph: Graph) -> None:
    neurons, reads = _count(graph, inputs=False), _count(graph, inputs=True) + graph.output.size
    _require(neurons, MOST_NEURONS, "nonlinear neurons")
    rank = min(graph.input.size, reads)
    _require(rank, 2 * MOST_NEURONS, "input directions")
    _require((rank + neurons) * max(node.size for node in graph.nodes), MOST_ENTRIES, "entries in one matrix")


def _unknowns(node: Node[Any], shape: Shape, first: int, total: int) -> Tensor:
    """A batch of `total` tensors, in which those from `first` on are the uncertain entries' unit vectors."""
    positions = _uncertain(node, shape)
    batch = torch.zeros(total, math.prod(shape), dtype=torch.float64)
    batch[first + torch.arange(len(positions)), positions] = 1
    return batch.view(total, *shape)


def _bypass(node: Node[Any]) -> Tensor | None:
    """The share of the sector's input that reaches its output beside the unknowns."""
    center = node.op.center
    return None if center is None else center * (center.abs() > NARROW * node.op.radius)


def _input_basis(graph: Graph) -> Tensor:
    """Orthonormal inputs that span all that the sectors and the output see of Δx."""
    first, total = graph.output.size, graph.output.size + _count(graph, inputs=True)
    if graph.input.size <= total and total * max(node.size for node in graph.nodes) > MOST_ENTRIES:
        # Too many entries read the input to look at each, so all its directions are kept.
        return torch.eye(graph.input.size, dtype=torch.float64).view(-1, *graph.input.shape)

    def pull(node: Node[Any], v: Tensor) -> Tensor:
        nonlocal first
        shape, bypass = node.input_shapes[0], _bypass(node)
        z = _unknowns(node, shape, first, total)
        first += len(_uncertain(node, shape))
        return z if bypass is None else z + bypass * v

    outputs = torch.eye(total, graph.output.size, dtype=torch.float64)
    seen = backward(graph, outputs.view(total, *graph.output.shape), pull).flatten(1)
    return torch.linalg.qr(seen[seen.any(1)].T).Q.T.reshape(-1, *graph.input.shape)


def _lengths(batch: Tensor, groups: Shape) -> Tensor:
    return batch.square().sum_to_size(1, *groups)[0].sqrt()


def _floored(lengths: Tensor) -> Tensor:
    return lengths.clamp(min=FLOOR * float(lengths.max())) if lengths.any() else torch.ones_like(lengths)


def _norm(batch: Tensor) -> float:
    if not batch.isfinite().all():
        raise ProofFailure("its coefficients overflowed")
    return float(torch.linalg.matrix_norm(batch.flatten(1), 2))


def _influences(graph: Graph) -> dict[str, Tensor]:
    """How strongly each group reaches the output, measured with random vectors."""
    generator, found = torch.Generator().manual_seed(0), {}

    def random(shape: Shape) -> Tensor:
        return torch.randn(PROBES, *shape, generator=generator, dtype=torch.float64)

    def pull(node: Node[Any], v: Tensor) -> Tensor:
        found[node.op.key] = _lengths(v, node.op.groups)
        z = node.op.radius * found[node.op.key] * random(node.input_shapes[0]) / math.sqrt(PROBES)
        return z if node.op.center is None else z + node.op.center * v

    backward(graph, random(graph.output.shape), pull)
    return found


def _guess(graph: Graph, start: Tensor, first: int) -> tuple[Multipliers, float]:
    """D₀ and the guess of √ρ. A group's D₀ is its size over its influence, scaled to hold its whole layer."""
    influences, guesses = _influences(graph), {}

    def push(node: Node[Any], z: Tensor) -> Tensor:
        nonlocal first
        sector, uncertain = node.op, node.op.radius != 0
        shares = _floored(_lengths(z, sector.groups)) / _floored(sector.radius * influences[sector.key])
        guess = guesses[sector.key] = 2 * shares * (_norm(uncertain * z / shares.sqrt()) or FLOOR) ** 2
        w = sector.radius * guess.sqrt() * _unknowns(node, node.shape, first, len(z))
        first += len(_uncertain(node, node.shape))
        return w if sector.center is None else w + sector.center * z

    size = _norm(forward(graph, start, push))
    if not size:
        raise ProofFailure("the output's slope is zero or underflows")
    return guesses, size


def _terms(graph: Graph, start: Tensor, first: int, guesses: Multipliers) -> tuple[list[Term], Tensor]:
    """The groups' terms, and the output (unknowns × entries). A term reads only the sectors that feed it."""
    terms = []

    def push(node: Node[Any], z: Tensor) -> Tensor:
        nonlocal first
        sector, root, bypass = node.op, guesses[node.op.key].sqrt(), _bypass(node)
        y = _unknowns(node, node.shape, first, len(z))
        first += len(_uncertain(node, node.shape))
        tilts = torch.zeros(()) if bypass is None else (sector.center - bypass) / sector.radius
        tilts = tilts.expand(sector.groups).flatten()
        for group in _uncertain(node, sector.groups).tolist():
            rows = _rows(z, sector.groups, group) / float(root.flatten()[group])
            terms.append(Term(sector.key, group, rows, _rows(y, sector.groups, group), float(tilts[group])))
        y = sector.radius * root * y
        return y if bypass is None else y + bypass * z

    return terms, forward(graph, start, push).flatten(1)


def _rows(batch: Tensor, groups: Shape, group: int) -> sparse.csr_array:
    """The group's entries as rows, without what rounding has left of zeros."""
    places = zip(np.unravel_index(group, groups), groups, strict=True)
    index = tuple(slice(None) if length == 1 else int(place) for place, length in places)
    rows = batch[:, *index].reshape(len(batch), -1).T.numpy()
    return sparse.csr_array(rows * (abs(rows) > ROUNDING * abs(rows).max()))


def _minimize(terms: Sequence[Term], output: np.ndarray, inputs: int) -> tuple[list[float], float]:
    """Each term's λ, and ρ."""
    import cvxpy

    dense = sum(len(np.unique(term.z.indices)) ** 2 for term in terms if term.square)
    _require(dense, MOST_COEFFICIENTS, "coefficients")
    side = len(output)
    coefficients = sparse.vstack([term.matrix().reshape(1, side * side) for term in terms]).T
    weights, squared = cvxpy.Variable(len(terms), nonneg=True), cvxpy.Variable()
    budget = squared * sparse.diags_array((np.arange(side) < inputs).astype(float))
    spent = cvxpy.reshape(coefficients @ weights, (side, side), order="C") + output @ output.T
    problem = cvxpy.Problem(cvxpy.Minimize(squared), [budget - spent >> 0])
    try:
        with warnings.catch_warnings():
            # The checking pass decides what an inaccurate solution is worth.
            warnings.filterwarnings("ignore", "Solution may be inaccurate")
            optimum = problem.solve(**(CLARABEL if side <= LARGEST_FOR_CLARABEL else SCS))
    except cvxpy.SolverError as error:
        raise ProofFailure("the solver failed") from error
    if weights.value is None or not 0 < optimum < math.inf:
        raise ProofFailure(f"the solver found no positive optimum (its status is '{problem.status}')")
    return np.asarray(weights.value).tolist(), float(optimum)
