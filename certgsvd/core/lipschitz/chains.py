"""The proved spectral norm of a chain (lemmas `linear-map` and `rearrangement`).

A *chain* is a run of linear nodes of one input, each read by the next alone. Its norm is at most the
product of its nodes' norms. Writing it out as one matrix is tighter, and costs more.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from certgsvd.core.errors import InputError
from certgsvd.core.graph import kernels, linear
from certgsvd.core.graph.graph import Node, rule_for
from certgsvd.core.graph.ops import Affine, Conv, ConvTranspose, Dense, Gather, Reshape
from certgsvd.core.rigor.ball import Ball
from certgsvd.core.rigor.norms import matrix_norm
from certgsvd.core.rigor.rounding import gamma, inflate
from certgsvd.core.rigor.scalar import ONE, ZERO, UpperBound
from certgsvd.core.rigor.symbols import circular_norm

Chain = Sequence[Node[Any]]

# No evidence can make a checking pass hold a matrix of more entries.
MOST_ENTRIES = 2**27


def chain_norm(chain: Chain, device: torch.device, as_matrix: bool = False) -> UpperBound:
    """An upper bound on ‖A‖₂, where the chain computes Ax + b."""
    pieces = _product_of_pieces([node for node in chain if not isinstance(node.op, Reshape)])
    if not as_matrix or not (matrix := chain_matrix(chain, device)).is_finite():
        return pieces
    return min(pieces, matrix_norm(matrix.rearranged(lambda t: t[None])))


def matrix_entries(chain: Chain) -> int:
    """The most entries that `chain_matrix` holds in one tensor."""
    sizes = [math.prod(chain[0].input_shapes[0]), *(node.size for node in chain)]
    return min(sizes[0], sizes[-1]) * max(sizes)


def chain_matrix(chain: Chain, device: torch.device) -> Ball:
    """An enclosure of A, as (outputs, inputs), worked out from its shorter side."""
    if matrix_entries(chain) > MOST_ENTRIES:
        raise InputError(f"layer '{chain[-1].name}' is too large to write out as a matrix")
    forward = math.prod(chain[0].input_shapes[0]) < chain[-1].size
    shape = chain[0].input_shapes[0] if forward else chain[-1].shape
    ball = Ball.exact(torch.eye(math.prod(shape), dtype=torch.float64, device=device).view(-1, *shape))
    for node in chain if forward else reversed(chain):
        ball = linear.enclose_forward(node, ball) if forward else linear.enclose_adjoint(node, ball)[0]
    return ball.rearranged(lambda t: t.reshape(len(t), -1).T if forward else t.reshape(len(t), -1))


def _product_of_pieces(nodes: Chain) -> UpperBound:
    """The product of the nodes' norms, with each per-channel scaling folded into a neighbour's weight."""
    weights = {
        position: Ball(node.op.weight, node.op.weight.new_zeros(()).expand_as(node.op.weight))
        for position, node in enumerate(nodes)
        if isinstance(node.op, Dense | Conv)
    }
    product = ONE
    for position, node in enumerate(nodes):
        if position not in weights and not _folded(nodes, position, weights):
            product *= rule_for(node, NORM_RULES)(node)
    for position, weight in weights.items():
        product *= rule_for(nodes[position], NORM_RULES)(nodes[position], weight)
    return product


def _folded(nodes: Chain, position: int, weights: dict[int, Ball]) -> bool:
    """Try to fold the node into the weight before it, else the one after it."""
    node = nodes[position]
    if not isinstance(node.op, Affine):
        return False
    gain = _gain(node.op)
    for neighbour in (place for place in (position - 1, position + 1) if place in weights):
        op, follows = nodes[neighbour].op, neighbour < position
        shape = nodes[neighbour].shape if follows else nodes[neighbour].input_shapes[0]
        axis = op.axis if isinstance(op, Dense) else 1
        if shape == node.shape and 1 < gain.mid.numel() == gain.mid.shape[axis]:
            scaled = _scaled(weights[neighbour], gain, getattr(op, "groups", 1), follows)
            if scaled.is_finite():
                weights[neighbour] = scaled
                return True
    return False


def _scaled(weight: Ball, gain: Ball, groups: int, outputs: bool) -> Ball:
    shape = weight.mid.shape
    grouped = weight.rearranged(lambda t: t.reshape(groups, shape[0] // groups, shape[1], -1))
    factors = gain.rearranged(lambda t: t.view(groups, -1, 1, 1) if outputs else t.view(groups, 1, -1, 1))
    return (grouped * factors).rearranged(lambda t: t.reshape(shape))


def _gain(op: Affine) -> Ball:
    gain = linear.gain(op)
    return Ball(gain, inflate(gamma(2 * linear.GAIN_ROUNDINGS) * gain.abs(), 1) * (gain != 0))


def _affine_norm(node: Node[Affine]) -> UpperBound:
    gain = _gain(node.op)
    if node.op.eps is None and (node.op.divisor == 1).all():
        return UpperBound.of(float(gain.mid.abs().max()))
    return UpperBound.of(float(gain.magnitude.max())) if gain.mid.any() else ZERO


def _dense_norm(node: Node[Dense], weight: Ball) -> UpperBound:
    return matrix_norm(weight.rearranged(lambda t: t[None]))


def _conv_norm(node: Node[Conv | ConvTranspose], weight: Ball) -> UpperBound:
    op, offsets = node.op, kernels.offsets_of(node.op)
    (mid, kept), (rad, _) = (
        kernels.without_stride(kernels.taps_of(part, op.groups), offsets, op.stride)
        for part in (weight.mid, weight.rad)
    )
    # Along an axis with one tap, every frequency has the same block up to a phase.
    grid = [
        size if len(along.unique()) > 1 else 1
        for size, along in zip(kernels.least_grid(node), kept.T, strict=True)
    ]
    return circular_norm(Ball(mid, rad), kept, grid)


NORM_RULES: dict[type, Callable[..., UpperBound]] = {
    Dense: _dense_norm,
    Conv: _conv_norm,
    ConvTranspose: lambda node: _conv_norm(node, Ball.exact(node.op.weight)),
    Affine: _affine_norm,
    Gather: lambda node: UpperBound.of(linear.copies(node)).sqrt(),
    Reshape: lambda node: ONE,
}
