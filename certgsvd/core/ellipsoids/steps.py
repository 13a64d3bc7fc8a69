"""The two proved steps on a batch of Hermitian matrices M: through a sector, and through linear nodes.

For a sector Δout = c∘Δin + w with |w| ≤ r∘|Δin|, and multipliers D ≻ M on the diagonal, the output's matrix
is c(M + M(D − M)⁻¹M)c + r²D. Each step returns a matrix above the exact one, in the semidefinite order.
"""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from certgsvd.core.ellipsoids.sectors import Sector
from certgsvd.core.ellipsoids.stages import Stage, Width
from certgsvd.core.errors import ProofFailure
from certgsvd.core.graph.graph import Node
from certgsvd.core.graph.ops import Shape
from certgsvd.core.rigor.definite import add_to_diagonal_, completion, cover, diagonal, mirrored
from certgsvd.core.rigor.rounding import TINY, down, gamma, inflate, up

# Added to every length, so that an underflow in a product of two is a small relative error.
LEAST_LENGTH = math.sqrt(TINY)


@dataclass(frozen=True)
class Weights:
    """A sector and its multipliers, one entry for each coordinate.

    `limits` are the multipliers D on the input's `uncertain` coordinates. `noise` is r²D, rounded up.
    """

    uncertain: Tensor
    limits: Tensor
    center: Tensor | None
    noise: Tensor


def weigh(sector: Sector, multipliers: Tensor, inputs: Shape, outputs: Shape) -> Weights:
    """The multipliers, of the shape `sector.groups`, spread over the flat input and output."""
    form = (multipliers.shape, multipliers.dtype) if isinstance(multipliers, Tensor) else None
    if form != (sector.groups, torch.float64):
        raise ProofFailure(f"the multipliers of node {sector.key} have the wrong shape or type")
    multipliers = multipliers.to(sector.radius.device)
    if not ((multipliers > 0) & multipliers.isfinite()).all():
        raise ProofFailure(f"the multipliers of node {sector.key} are not all positive numbers")
    if not sector.radius.isfinite().all():
        raise ProofFailure(f"node {sector.key} has no bound on this domain")
    uncertain = (sector.radius != 0).expand(inputs).reshape(-1).nonzero()[:, 0]
    noise = up(up(sector.radius * multipliers) * sector.radius)
    center = None if sector.center is None else sector.center.expand(outputs).reshape(-1)
    limits = multipliers.expand(inputs).reshape(-1)[uncertain]
    return Weights(uncertain, limits, center, noise.expand(outputs).reshape(-1))


def through_sector(matrices: Tensor, stage: Stage, weights: Weights, width: Width) -> Tensor:
    """M for the stage's sources, from M for the tensors before it (lemma `sector-step`).

    Where the sector has no centre, its output is left out: it is independent, with M = diag(noise).
    """
    operand, passing = (
        stage.positions(nodes, width, matrices.device) for nodes in ([stage.operand], stage.sources[:-1])
    )
    uncertain, kept = operand[weights.uncertain], passing
    if weights.center is not None:
        kept = torch.cat([passing, operand])
    result = _block(matrices, kept, kept)
    if len(uncertain):
        room = -_block(matrices, uncertain, uncertain)
        diagonal(room).copy_(down(diagonal(room) + weights.limits))
        result = mirrored(completion(room, _block(matrices, uncertain, kept))).add_(result)
    if weights.center is None:
        return add_to_diagonal_(result.clone(), cover(diagonal(result), gamma(4), len(kept)))
    factors = F.pad(weights.center, (len(passing), 0), value=1)
    # A product of two factors that underflows errs by TINY, relative to the entry that it scales.
    error = cover(inflate((factors.square() + TINY) * diagonal(result), 3), gamma(8), len(kept))
    result = result * (factors[:, None] * factors)
    return add_to_diagonal_(result, up(error + F.pad(weights.noise, (len(passing), 0))))


def with_noise(matrices: Tensor, noise: Tensor) -> Tensor:
    """Each M with independent coordinates appended."""
    result = F.pad(matrices, (0, len(noise), 0, len(noise)))
    diagonal(result)[..., matrices.shape[-1] :] = noise
    return result


def _block(matrices: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    for axis, index in ((-2, rows), (-1, columns)):
        if len(index) and bool((index.diff() == 1).all()):
            matrices = matrices.narrow(axis, int(index[0]), len(index))
        else:
            matrices = matrices.index_select(axis, index)
    return matrices


def lengths(squares: Tensor) -> Tensor:
    """Upper bounds on the roots, and never below LEAST_LENGTH."""
    return up(inflate(squares, 2).sqrt())


def matrix_above(product: Tensor, squares: Tensor, relative: float) -> Tensor:
    """A matrix above every Hermitian one within relative·√(squaresᵢ·squaresⱼ) of `product`, entrywise.

    With `squares` from the magnitudes of a congruence, this is lemma `linear-step`.
    """
    result = add_to_diagonal_(mirrored(product), cover(squares, relative + gamma(4), product.shape[-1]))
    if not (squares.isfinite().all() and result.sum().isfinite()):
        raise ProofFailure("the ellipsoid overflowed")
    return result


def total_roundings(stage: Stage, own: Callable[[Node[Any]], int]) -> int:
    """The most roundings along any path through the stage's linear nodes."""
    depth: dict[int, int] = defaultdict(int)
    for node in stage.linear:
        depth[node.index] = own(node) + max(depth[source] for source in node.inputs)
    return max(depth[node.index] for node in stage.after)
