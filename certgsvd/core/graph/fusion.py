"""What a runtime may fuse with a node, and how often a term is then rounded (lemma `float32-execution`)."""

import math
from collections.abc import Callable, Iterable
from typing import Any
from weakref import WeakKeyDictionary

from certgsvd.core.graph import ops
from certgsvd.core.graph.graph import Graph, Node
from certgsvd.core.graph.precision import SPLIT_TERMS, Precision

AFFINE_ROUNDINGS = 12
FOLDABLE = (ops.Affine, ops.Reshape, ops.Gather)
FUSABLE = (*FOLDABLE, ops.Add)
WEIGHTED = (ops.Dense, ops.Conv, ops.ConvTranspose)
# Below this, no product of two numbers overflows float32.
LIMIT = 2.0**60

_counted: WeakKeyDictionary[Graph, dict[bool, list[tuple[int, int]]]] = WeakKeyDictionary()


def folded_run(graph: Graph, node: Node[Any]) -> list[Node[Any]]:
    """The nodes before this one that may be folded into it, in order, and then the node itself."""
    run = [node]
    while _folds_into(source := graph.nodes[run[-1].inputs[0]], run[-1]):
        run.append(source)
    return run[::-1]


def _folds_into(source: Node[Any], node: Node[Any]) -> bool:
    one_window = all(isinstance(part.op, ops.Dense) and part.op.executed_terms for part in (node, source))
    return isinstance(source.op, FOLDABLE) or one_window


def growth(op: ops.Affine) -> float:
    """A bound on the constants that a runtime derives from the op's scale and divisor."""
    square = op.divisor.abs() if op.eps is None else op.divisor + op.eps
    if op.eps is not None and (op.divisor.abs() + abs(op.eps) > 2 * square).any():
        return math.inf  # the sum under the root cancels
    if ((square < 1 / LIMIT) | (square > LIMIT)).any():
        return math.inf
    divisor = square if op.eps is None else square.sqrt()
    return float((op.scale.abs().clamp(min=1) / divisor.clamp(max=1)).max())


def fused_roundings(graph: Graph, node: Node[Any], precision: Precision) -> tuple[int, int]:
    """The terms of the sum that the node may be part of, and how often each is rounded outside that sum."""
    # All nodes at once, since along a chain of skips each sum can be fused with every other.
    known, half = _counted.setdefault(graph, {}), precision.is_half
    if half not in known:
        known[half] = _count(graph, half)
    return known[half][node.index]


def product_roundings(graph: Graph, node: Node[Any]) -> int:
    """That second count for a weighted node's products alone, which no earlier Add rounds (`halved-sums`)."""
    met, waiting = {other.index for other in folded_run(graph, node)}, list(graph.consumers[node.index])
    while waiting:
        if (index := waiting.pop()) not in met and isinstance(graph.nodes[index].op, FUSABLE):
            met.add(index)
            waiting += graph.consumers[index]
    kinds = [type(graph.nodes[index].op) for index in met]
    return 4 + AFFINE_ROUNDINGS * kinds.count(ops.Affine) + kinds.count(ops.Add)


def _count(graph: Graph, half: bool) -> list[tuple[int, int]]:
    before = _reached(graph, graph.nodes, lambda node: node.inputs)
    after = _reached(graph, reversed(graph.nodes), lambda node: graph.consumers[node.index])
    affines, adds = (
        sum(1 << node.index for node in graph.nodes if isinstance(node.op, kind))
        for kind in (ops.Affine, ops.Add)
    )
    terms: list[int] = []
    counts = []
    for node in graph.nodes:
        inherited = max(terms[source] for source in node.inputs) if isinstance(node.op, FUSABLE) else 0
        terms.append(_terms(node) + half * SPLIT_TERMS * _stored_terms(node) or inherited)
        around = 1 << node.index | before[node.index] | after[node.index]
        fused = AFFINE_ROUNDINGS * (around & affines).bit_count() + (around & adds).bit_count()
        counts.append((terms[-1], 4 + fused))
    return counts


def _reached(
    graph: Graph, order: Iterable[Node[Any]], step: Callable[[Node[Any]], Iterable[int]]
) -> list[int]:
    """For each node, as bits, the fusable nodes that `step` reaches from it through no others."""
    found = [0] * len(graph.nodes)
    for node in order:
        for index in step(node):
            if isinstance(graph.nodes[index].op, FUSABLE):
                found[node.index] |= 1 << index | found[index]
    return found


def _stored_terms(node: Node[Any]) -> int:
    """How many terms torch's kernels add straight into a 16-bit result, each like a whole slice."""
    op = node.op
    if isinstance(op, ops.ConvTranspose):
        return op.weight[0, 0].numel()
    return op.executed_terms if isinstance(op, ops.Dense) and len(node.shape) == 5 else 0


def _terms(node: Node[Any]) -> int:
    op = node.op
    if isinstance(op, ops.Dense):
        return max(op.weight.shape[1], op.executed_terms)
    if isinstance(op, ops.MatMul):
        return node.input_shapes[0][-1]
    if isinstance(op, ops.Conv):
        return op.weight[0].numel()
    return op.weight[:, 0].numel() // op.groups if isinstance(op, ops.ConvTranspose) else 0
