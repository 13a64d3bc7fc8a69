"""How often float32 rounds a term if its node is fused with the neighbours (lemma `float32-execution`)."""

from collections.abc import Callable, Iterable
from typing import Any
from weakref import WeakKeyDictionary

from certgsvd.graph import ops
from certgsvd.graph.graph import Graph, Node

AFFINE_ROUNDINGS = 12
FOLDABLE = (ops.Affine, ops.Reshape, ops.Gather)
FUSABLE = (*FOLDABLE, ops.Add)

_counted: WeakKeyDictionary[Graph, list[int]] = WeakKeyDictionary()


def fused_roundings(graph: Graph, node: Node[Any]) -> int:
    # All nodes at once, since along a chain of skips each sum can be fused with every other.
    if graph not in _counted:
        _counted[graph] = _count(graph)
    return _counted[graph][node.index]


def _count(graph: Graph) -> list[int]:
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
        terms.append(_terms(node) or inherited)
        around = 1 << node.index | before[node.index] | after[node.index]
        fused = AFFINE_ROUNDINGS * (around & affines).bit_count() + (around & adds).bit_count()
        counts.append(terms[-1] + 4 + fused)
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


def _terms(node: Node[Any]) -> int:
    op = node.op
    if isinstance(op, ops.Dense):
        return max(op.weight.shape[1], op.executed_terms)
    if isinstance(op, ops.MatMul):
        return node.input_shapes[0][-1]
    if isinstance(op, ops.Conv):
        return op.weight[0].numel()
    return op.weight[:, 0].numel() // op.groups if isinstance(op, ops.ConvTranspose) else 0
