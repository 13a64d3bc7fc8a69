"""Where the output can move: an ellipsoid, and the constants read off it (lemma `output-ellipsoid`)."""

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
from certgsvd.core.lipschitz.blocks import Unit, compose, is_chain
from certgsvd.core.lipschitz.chains import chain_matrix, chain_norm, widest
from certgsvd.core.lipschitz.rules import Ranges, steepest
from certgsvd.core.rigor.ball import Ball
from certgsvd.core.rigor.gram import gram_above
from certgsvd.core.rigor.norms import matrix_norm
from certgsvd.core.rigor.rounding import TINY, norm_up, power_of_two_near, up
from certgsvd.core.rigor.scalar import ONE, UpperBound

# The last linear layers are written out as one matrix while it has at most so many entries.
READOUT_ENTRIES = 2**23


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
        """A Lipschitz bound for each output: infinity past float64's range."""
        if self.generators is None:
            return self.rescaled(torch.ones(self.size, dtype=torch.float64))
        return self.rescaled(norm_up(self.generators.magnitude))

    def margin_constants(self) -> Tensor:
        """A Lipschitz bound for each difference fᵢ − fⱼ, as a matrix."""
        if self.generators is None:
            gram = torch.eye(self.size, dtype=torch.float64)
        else:
            gram = gram_above(self.generators.mid, norm_up(self.generators.rad))
        squares = up(up(gram.diagonal()[:, None] + gram.diagonal()) - 2 * gram)
        return self.rescaled(up(squares.clamp(min=0).sqrt())).fill_diagonal_(0)

    def rescaled(self, lengths: Tensor) -> Tensor:
        """Upper bounds on `scale` times each length, on the CPU."""
        return up(lengths.cpu() * float(self.scale)).nan_to_num(math.inf, math.inf)


def block_ellipsoid(graph: Graph, units: Sequence[Unit]) -> OutputEllipsoid:
    """The image of a ball under the last linear layers: what block rules know of directions."""
    if not units:
        return OutputEllipsoid(graph.output.size, ONE)
    return _ellipsoid_after(units[-1], compose(units), graph.device)


def _ellipsoid_after(unit: Unit, reach: Mapping[int, UpperBound], device: torch.device) -> OutputEllipsoid:
    chain, size = unit.nodes if all(map(is_chain, unit.nodes)) else (), unit.nodes[-1].size
    start = len(chain)
    while (
        start
        and min(size, math.prod(chain[start - 1].input_shapes[0])) * widest(chain[start - 1 :])
        <= READOUT_ENTRIES
    ):
        start -= 1
    if start == len(chain) or not (matrix := chain_matrix(chain[start:], device)).is_finite():
        return OutputEllipsoid(size, reach[unit.output])
    before = chain_norm(chain[:start], device) if start else ONE
    return OutputEllipsoid.spanned_by(matrix, reach[chain[0].inputs[0]] * before)


def coordinate_gains(graph: Graph, units: Sequence[Unit], ranges: Ranges) -> Tensor:
    """A Lipschitz bound for each output by block rules, entry by entry back to the last mixing layers."""
    reach, wanted = compose(units), {graph.output.index}
    for unit in reversed(units):
        if unit.output in wanted and _keeps_entries_apart(unit):
            wanted.update(unit.inputs)
    gains = {0: torch.ones(graph.input.shape, dtype=torch.float64, device=graph.device)}
    for unit in (unit for unit in units if unit.output in wanted):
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
