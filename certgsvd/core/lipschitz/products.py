"""Block rules for products of computed tensors, and for attention (lemmas `product` and `attention`).

Each gives one weight for each operand: ‖Δout‖ ≤ Σ weight·‖Δoperand‖.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from certgsvd.core.errors import UnsupportedModel
from certgsvd.core.graph import linear, ops
from certgsvd.core.graph.graph import Graph, Node
from certgsvd.core.lipschitz.chains import chain_norm
from certgsvd.core.lipschitz.magnitudes import Magnitude
from certgsvd.core.rigor.rounding import inflate, norm_up, up
from certgsvd.core.rigor.scalar import UpperBound

Nodes = Sequence[Node[Any]]


def attention_ending_at(graph: Graph, last: Node[Any]) -> tuple[Node[Any], ...]:
    """The nodes of softmax(scale·Q·Kᵀ + bias)·V, if they end here and nothing else reads them."""
    if not isinstance(last.op, ops.MatMul):
        return ()
    nodes, matrices, after_softmax = [last], last.input_shapes[0][-2:], True
    while True:
        node = graph.nodes[nodes[-1].inputs[0]]
        if len(graph.consumers[node.index]) > 1 or node.shape[-2:] != matrices:
            return ()
        nodes.append(node)
        op = node.op
        if isinstance(op, ops.MatMul) and not after_softmax:
            return tuple(reversed(nodes))
        if isinstance(op, ops.Softmax) and after_softmax and not op.log and op.axis == len(node.shape) - 1:
            after_softmax = False
        elif not isinstance(op, ops.Reshape) and (
            after_softmax or not isinstance(op, ops.Affine) or linear.gain(op).numel() > 1
        ):
            return ()


def operands(nodes: Nodes) -> tuple[int, ...]:
    """Of a product, or the queries, keys and values of an attention."""
    return nodes[0].inputs + (nodes[-1].inputs[1:] if len(nodes) > 1 else ())


def weights_of(nodes: Nodes, known: Mapping[int, Magnitude]) -> tuple[UpperBound, ...]:
    factors = [known[index] for index in operands(nodes)]
    if len(nodes) > 1:
        return _attention(nodes, *factors)
    bound = _largest_entry if isinstance(nodes[0].op, ops.Multiply) else _spectral_norm
    return tuple(_finite(nodes[0], bound(other)) for other in reversed(factors))


def spectral_norms(sizes: Tensor) -> Tensor:
    """For each matrix, a bound on the norm of any matrix whose entries are at most that large."""
    by_sums = [inflate(sizes.sum(axis), sizes.shape[axis]).amax(-1) for axis in (-1, -2)]
    schur = up(up(by_sums[0].sqrt()) * up(by_sums[1].sqrt()))
    return schur.fmin(norm_up(sizes.flatten(-2))).nan_to_num(math.inf, math.inf)


def _largest_entry(x: Magnitude) -> float:
    return float(x.size.max())


def _spectral_norm(x: Magnitude) -> float:
    counts = {-1: x.low.shape[-2], -2: x.low.shape[-1]}
    by_fibres = [
        math.nextafter(x.fibre_norm(axis) * math.nextafter(math.sqrt(count), math.inf), math.inf)
        for axis, count in counts.items()
    ]
    return min(float(spectral_norms(x.size).max()), *by_fibres)


def _finite(node: Node[Any], size: float) -> UpperBound:
    if not math.isfinite(size):
        raise UnsupportedModel(
            node.name,
            "it multiplies computed tensors, and one of them has no bound on this domain; "
            "restrict the inputs with --box LOW HIGH, or to a smaller box",
        )
    return UpperBound.of(size)


def _attention(
    nodes: Nodes, queries: Magnitude, keys: Magnitude, values: Magnitude
) -> tuple[UpperBound, ...]:
    softmax = next(node for node in nodes if isinstance(node.op, ops.Softmax))
    keep = torch.ones((), dtype=torch.bool) if softmax.op.keep is None else softmax.op.keep
    root = UpperBound.of(int(keep.expand(softmax.shape).sum(-2).max())).sqrt()
    spread = _finite(nodes[-1], values.fibre_norm(-1, centered=True))
    for node in nodes:
        if isinstance(node.op, ops.Affine):
            spread *= chain_norm([node], values.low.device)
    key_spread, query_size = keys.fibre_norm(-2, centered=True), queries.fibre_norm(-1)
    return spread * _finite(nodes[0], key_spread), spread * _finite(nodes[0], query_size) * root, root
