"""Tunes the planes that bound products in input splitting, as α-CROWN tunes a ReLU's slopes.

A product's *tilt* moves its plane from the tangent at the middle of the factors' ranges towards one of
McCormick's, which is exact on two edges. Each subproblem has a row of tilts, in int8.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from certgsvd.core.crown.backward import State
from certgsvd.core.crown.slopes import STEPS, decoded
from certgsvd.core.graph.graph import Graph
from certgsvd.core.graph.ops import PRODUCTS, Multiply
from certgsvd.core.trees.subproblems import Duals, Roots, Subproblems

# A leaf stores a byte for each entry, so only so many are tuned: the last ones, which are next to the bound.
MOST_ENTRIES = 1024
# The most that a tilt moves in each step of the ascent. Children start from their parent's tilts.
STRIDES = (0.6, 0.3)


class Planes:
    """`sizes` has the products that have tilts, and `width` counts their entries."""

    def __init__(self, graph: Graph) -> None:
        self.sizes, self.width = dict[int, int](), 0
        for node in reversed(graph.nodes):
            # A square has one best plane.
            square = isinstance(node.op, Multiply) and node.inputs[0] == node.inputs[1]
            if isinstance(node.op, PRODUCTS) and not square and self.width + node.size <= MOST_ENTRIES:
                self.sizes[node.index], self.width = node.size, self.width + node.size

    def slopes(self, tilts: Tensor) -> dict[int, Tensor]:
        """As `Duals` takes them."""
        parts = tilts[:, None].split(list(self.sizes.values()), 2) if self.sizes else ()
        return dict(zip(self.sizes, parts, strict=True))

    def stored(self, tilts: Tensor) -> dict[int, tuple[int, Tensor, Tensor]]:
        """As `Steps` takes them."""
        return {
            index: (own.shape[2], torch.arange(own.shape[2], device=own.device), own[:, 0])
            for index, own in self.slopes(tilts).items()
        }

    def tuned(self, roots: Roots, parts: Subproblems, state: State, weights: Tensor, tilts: Tensor) -> Tensor:
        """The tilts after a few steps of ascent on the bounds with those weights (B, R)."""
        if not self.sizes:
            return tilts
        now = decoded(tilts, torch.float64)
        for stride in STRIDES:
            with torch.enable_grad():
                duals = Duals(weights[:, None], self.slopes(now.requires_grad_()))
                bounds = roots.bound(parts, state, duals)[0]
                (gradient,) = torch.autograd.grad(bounds.sum(), now)
            now, gradient = now.detach(), gradient.nan_to_num(0, 0, 0) * (bounds <= 0)
            gradient = gradient * (now * gradient.sign() < 1)
            now = (now + stride * F.normalize(gradient, p=torch.inf, eps=1e-300)).clamp(-1, 1)
        return (now * STEPS).round().to(torch.int8)
