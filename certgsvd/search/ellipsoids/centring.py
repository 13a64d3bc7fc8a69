"""Chooses the nodes whose sectors are worth centring at their Jacobians. Untrusted."""

import contextlib
from typing import Any

from certgsvd.core.ellipsoids.centring import CENTRED_RULES
from certgsvd.core.ellipsoids.relaxation import relax_node
from certgsvd.core.ellipsoids.sectors import Builder
from certgsvd.core.errors import ProofFailure
from certgsvd.core.graph.graph import Graph, Node
from certgsvd.core.graph.ops import Reshape
from certgsvd.core.lipschitz.rules import Ranges

# A centre brings a gain of its own, so it must shrink the radius to this share.
MOST_SHARE = 0.5


def worth_centring(graph: Graph, ranges: Ranges) -> frozenset[int]:
    """Those whose inputs have ranges so narrow that the Jacobian hardly varies."""
    chosen = set()
    for node in graph.nodes if ranges else ():
        if type(node.op) in CENTRED_RULES:
            with contextlib.suppress(ProofFailure):
                if _radius(graph, node, ranges, True) < MOST_SHARE * _radius(graph, node, ranges, False):
                    chosen.add(node.index)
    return frozenset(chosen)


def _radius(graph: Graph, node: Node[Any], ranges: Ranges, centred: bool) -> float:
    """The sum, over the node's sectors, of their mean radii."""
    builder = Builder(node.input_shapes[0], graph.device)
    inputs = [builder.add(node.name, Reshape(), builder.nodes[:1], shape) for shape in node.input_shapes]
    relax_node(builder, node, ranges, inputs, centred)
    return sum(float(own.op.radius.mean()) for own in builder.nodes[1:] if not own.is_linear)
