"""Where the output can move: an ellipsoid, and the constants read off it (lemma `output-ellipsoid`)."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from certgsvd.bounds.blocks import Unit, compose, is_chain
from certgsvd.bounds.chains import chain_matrix, chain_norm, widest
from certgsvd.bounds.rules import Ranges, steepest
from certgsvd.graph.graph import Graph
from certgsvd.graph.ops import Activation, Reshape
from certgsvd.rigor.ball import Ball
from certgsvd.rigor.gram import gram_above
from certgsvd.rigor.norms import matrix_norm
from certgsvd.rigor.rounding import TINY, norm_up, power_of_two_near, up
from certgsvd.rigor.scalar import ONE, UpperBound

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
    reach, size = compose(units), graph.output.size
    chain = units[-1].nodes if units and all(map(is_chain, units[-1].nodes)) else ()
    start = len(chain)
    while (
        start
        and min(size, math.prod(chain[start - 1].input_shapes[0])) * widest(chain[start - 1 :])
        <= READOUT_ENTRIES
    ):
        start -= 1
    if start == len(chain) or not (matrix := chain_matrix(chain[start:], graph.device)).is_finite():
        return OutputEllipsoid(size, reach[graph.output.index])
    before = chain_norm(chain[:start], graph.device) if start else ONE
    return OutputEllipsoid.spanned_by(matrix, reach[chain[0].inputs[0]] * before)


def coordinate_gains(graph: Graph, units: Sequence[Unit], ranges: Ranges) -> Tensor:
    """A Lipschitz bound for each output by block rules, looking through final activations."""
    whole = float(compose(units)[graph.output.index])
    slopes = torch.ones(graph.output.size, dtype=torch.float64)
    while units and all(isinstance(node.op, Activation | Reshape) for node in units[-1].nodes):
        *units, last = units
        node = last.nodes[0]
        if isinstance(node.op, Activation):
            own = steepest(node, ranges.get(node.inputs[0])).cpu()
            slopes = up(slopes * own.expand(node.shape).reshape(-1))
    head = graph.up_to(units[-1].output if units else 0)
    gains = up(block_ellipsoid(head, units).output_constants() * slopes)
    return gains.nan_to_num(math.inf, math.inf).clamp(max=whole)
