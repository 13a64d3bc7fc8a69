"""Multipliers in closed form for potential blocks (lemma `potential-block`). Untrusted.

A *potential block* is x − 2KᵀT⁻¹σ(Kx + b) with a diagonal T, alone or between orthogonal maps. Convex
potential layers (CPL) and SDP-based Lipschitz layers (SLL) are such blocks, with KKᵀ ⪯ T and so the constant
1. Their best multipliers lie on the edge of what is admissible, which an ascent nears only slowly.
"""

from typing import Any

import torch
from torch import Tensor

from certgsvd.core.graph.graph import Graph, Node
from certgsvd.search.ellipsoids.ascent import IDLE, Multipliers, backward, forward, group_sums

PROBES = 4
# Orthogonal maps that are folded into K are often so only to a few digits.
LEAST_COSINE = 0.99


@torch.no_grad()
def potential_multipliers(graph: Graph) -> Multipliers | None:
    """For a relaxed graph with one sector; None unless it acts as a potential block.

    Any y, sent back through the linear nodes, reaches the sector's output as −2T⁻¹Ky. What the skip sends
    back, sent forward again, reaches its input as Ky. So the two are opposite, and their ratio gives T.
    """
    (sector,) = (graph.nodes[index].op for index in graph.nonlinear)
    seen: list[Tensor] = []

    def blocked(node: Node[Any], vectors: Tensor) -> Tensor:
        seen.append(vectors)
        return torch.zeros_like(vectors)

    generator = torch.Generator().manual_seed(0)
    y = torch.randn(PROBES, *graph.output.shape, generator=generator, dtype=torch.float64)
    forward(graph, backward(graph, y.to(graph.device), blocked), blocked)
    adjoint, operand = seen
    outward, inward = (group_sums(vectors.square(), sector.groups).sqrt() for vectors in seen)
    if not -(adjoint * operand).sum() > LEAST_COSINE * (outward * inward).sum():
        return None
    ratios = inward / (outward * sector.radius)
    usable = ratios[(ratios > 0) & ratios.isfinite()]
    least, most = map(float, usable.aminmax()) if len(usable) else (1.0, 1.0)
    return {sector.key: ratios.nan_to_num(most, most * IDLE).clamp(min=least / IDLE)}
