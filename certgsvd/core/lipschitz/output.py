"""Where the output can move: an ellipsoid around f(x) − f(x′) (lemma `output-ellipsoid`).

The Lipschitz bounds of the whole output, of each output and of each margin fᵢ − fⱼ are read off it.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from certgsvd.core.graph import linear
from certgsvd.core.graph.graph import Graph, Node
from certgsvd.core.graph.ops import Activation, Add, Affine, Concat, Gather, Reshape
from certgsvd.core.lipschitz.blocks import Matrices, Unit, compose, is_chain
from certgsvd.core.lipschitz.chains import Chain, chain_matrix, chain_norm
from certgsvd.core.lipschitz.pins import spreading
from certgsvd.core.lipschitz.rules import Ranges, steepest
from certgsvd.core.rigor.ball import Ball
from certgsvd.core.rigor.gram import gram_above
from certgsvd.core.rigor.norms import matrix_norm
from certgsvd.core.rigor.rounding import TINY, norm_up, power_of_two_near, up
from certgsvd.core.rigor.scalar import ONE, UpperBound


@dataclass(frozen=True)
class OutputEllipsoid:
    """For any x and x′ of the domain, f(x) − f(x′) = scale·G·u for some ‖u‖ ≤ ‖x − x′‖.

    G (size × k) is one fixed matrix in `generators`, whose largest entry is near 1; None is the identity.
    """

    size: int
    scale: UpperBound
    generators: Ball | None = None

    @staticmethod
    def spanned_by(generators: Ball, scale: UpperBound) -> "OutputEllipsoid":
        unit = power_of_two_near(generators.magnitude.max())
        scaled = Ball(generators.mid / unit, up(generators.rad / unit) + TINY)
        return OutputEllipsoid(len(generators.mid), scale * UpperBound.of(float(unit)), scaled)

    @cached_property
    def radius(self) -> UpperBound:
        """The Lipschitz bound that the ellipsoid gives."""
        if self.generators is None:
            return self.scale
        return self.scale * matrix_norm(self.generators.rearranged(lambda t: t[None]))

    def output_constants(self) -> Tensor:
        """A Lipschitz bound for each output, as (size,): infinity past float64's range."""
        if self.generators is None:
            return self.rescaled(torch.ones(self.size, dtype=torch.float64))
        return self.rescaled(norm_up(self.generators.magnitude))

    def margin_constants(self) -> Tensor:
        """A Lipschitz bound for each difference fᵢ − fⱼ, as (size, size)."""
        if self.generators is None:
            gram = torch.eye(self.size, dtype=torch.float64)
        else:
            gram = gram_above(self.generators.mid, norm_up(self.generators.rad))
        squares = up(up(gram.diagonal()[:, None] + gram.diagonal()) - 2 * gram)
        return self.rescaled(up(squares.clamp(min=0).sqrt())).fill_diagonal_(0)

    def margin_rows(self, labels: Tensor) -> Tensor:
        """A bound for each f_label − fⱼ, as (labels, size), at a cost that is linear in `size`."""
        if self.generators is None:
            return self.rescaled(up(torch.full((len(labels), self.size), 2.0, dtype=torch.float64).sqrt()))
        rows, (distinct, places) = self.generators, labels.cpu().unique(return_inverse=True)
        gaps = (rows - Ball(rows.mid[label], rows.rad[label]) for label in distinct.tolist())
        return self.rescaled(torch.stack([norm_up(gap.magnitude) for gap in gaps]))[places]

    def rescaled(self, lengths: Tensor) -> Tensor:
        """Upper bounds on `scale` times each length, on the CPU."""
        return up(lengths.cpu() * float(self.scale)).nan_to_num(math.inf, math.inf)


def block_ellipsoid(graph: Graph, units: Sequence[Unit]) -> OutputEllipsoid:
    """The image of a ball under the last linear layers: what block rules know of directions."""
    if not units:
        return OutputEllipsoid(graph.output.size, ONE)
    return _ellipsoid_after(units[-1], compose(units), graph.device)


def _ellipsoid_after(unit: Unit, reach: Mapping[int, UpperBound], device: torch.device) -> OutputEllipsoid:
    before, readout = _split(unit)
    if not readout or not (matrix := chain_matrix(readout, device)).is_finite():
        return OutputEllipsoid(unit.nodes[-1].size, reach[unit.output])
    norm = chain_norm(before, device, before[-1].index in unit.matrices.norms) if before else ONE
    return OutputEllipsoid.spanned_by(matrix, reach[unit.inputs[0]] * norm)


def _split(unit: Unit) -> tuple[Chain, Chain]:
    """The unit's nodes before its read-out, and the read-out. Both are empty if it has none."""
    nodes = unit.entry + unit.nodes
    for start, node in enumerate(nodes if all(map(is_chain, nodes)) else ()):
        if node.index in unit.matrices.readouts:
            return nodes[:start], nodes[start:]
    return (), ()


def matrices_used(units: Sequence[Unit], read_out: Sequence[Unit]) -> Matrices:
    """The evidence behind the bounds of `units` and the ellipsoids of `read_out`."""
    norms = {u.output for u in units if u.output in u.matrices.norms and all(map(is_chain, u.nodes))}
    readouts: set[int] = set()
    for unit in read_out:
        before, readout = _split(unit)
        norms |= {node.index for node in before[-1:]} & unit.matrices.norms
        readouts |= {node.index for node in readout[:1]}
    return Matrices(frozenset(norms), frozenset(readouts))


def gain_matrices(units: Sequence[Unit]) -> Matrices:
    """The evidence behind `coordinate_gains`."""
    return matrices_used(units, [unit for unit in _last_units(units) if not _keeps_entries_apart(unit)])


def _last_units(units: Sequence[Unit]) -> list[Unit]:
    """Those from the output back to the first that mix entries."""
    wanted = {unit.output for unit in units[-1:]}
    for unit in reversed(units):
        if unit.output in wanted and _keeps_entries_apart(unit):
            wanted.update(unit.inputs)
    return [unit for unit in units if unit.output in wanted]


def coordinate_gains(graph: Graph, units: Sequence[Unit], ranges: Ranges) -> Tensor:
    """Gains (outputs,) with |fᵢ(x) − fᵢ(x′)| ≤ gainᵢ·‖x − x′‖, by block rules applied entry by entry."""
    reach = compose(units)
    gains = {0: torch.ones(graph.input.shape, dtype=torch.float64, device=graph.device)}
    if (moving := graph.input.moving) is not None:
        gains[0] = (spreading(moving, graph.input.shape).index >= 0).double()
    for unit in _last_units(units):
        if _keeps_entries_apart(unit):
            parts = [gains[source] for source in unit.inputs]
            for node in unit.nodes:
                parts = [_gains_after(node, parts, ranges)]
        else:
            parts = [_ellipsoid_after(unit, reach, graph.device).output_constants().to(graph.device)]
        own = parts[0].reshape(unit.nodes[-1].shape).nan_to_num(math.inf, math.inf)
        gains[unit.output] = own.clamp(max=float(reach[unit.output]))
    return gains[graph.output.index].flatten().cpu()


def _keeps_entries_apart(unit: Unit) -> bool:
    return all(
        isinstance(node.op, Activation | Affine | Gather | Reshape | Add | Concat) for node in unit.nodes
    )


def _gains_after(node: Node[Any], gains: Sequence[Tensor], ranges: Ranges) -> Tensor:
    if isinstance(node.op, Activation):
        return up(gains[0] * steepest(node, ranges.get(node.inputs[0])).to(gains[0]))
    balls = (Ball(torch.zeros_like(own[None]), own[None]) for own in gains)
    return linear.enclose_forward(node, *balls).rad[0]
