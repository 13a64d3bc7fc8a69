"""What bounding one piece costs, known before it is done, and the cheaper way to do it."""

import math
from typing import Any

from certgsvd.core.graph import ops
from certgsvd.core.graph.domain import Domain
from certgsvd.core.graph.graph import Graph, Node
from certgsvd.core.jacobians.check import Measure, free_positions, has_taylor_model
from certgsvd.core.lipschitz.rules import Ranges, slopes_on
from certgsvd.search.cost import pass_cost

# What a coefficient of a system costs on its way through the graph and through the chords, in multiply-adds.
FORWARD_COST, CHORD_COST = 3, 200
# A Taylor model's segments, and what one of those and one of its coefficients cost for each neuron.
SEGMENTS, SEGMENT_COST, COEFFICIENT_COST = 64, 1200, 2500
# With more free inputs, no piece that a search reaches is small enough for a Taylor model.
TAYLOR_INPUTS = 6
# L1 is tightest by columns and L∞ by rows. The other way is taken if it has this many times fewer.
FEWER = 4
# What one entry of each op's output or input adds to a system, at most.
SYMBOLS: dict[type, Any] = {
    ops.MaxPool: lambda node: node.size * (node.op.windows.shape[1] - 1),
    ops.Multiply: lambda node: 2 * node.size,
    ops.MatMul: lambda node: 2 * node.size * node.input_shapes[0][-1],
    ops.Length: lambda node: math.prod(node.input_shapes[0]),
    ops.Normalize: lambda node: 3 * node.size,
    ops.Softmax: lambda node: node.size * (node.shape[node.op.axis] - 1),
}
PIECEWISE_LINEAR = ("relu", "leaky_relu", "clamp")


def measure_for(graph: Graph, domain: Domain, norm: float | None) -> Measure:
    inputs, outputs = len(free_positions(graph, domain)), graph.output.size
    weight = {1.0: FEWER, math.inf: 1 / FEWER}.get(norm or 2.0, 1)
    kinds = [getattr(graph.nodes[index].op, "kind", None) for index in graph.nonlinear]
    curved = any(kind not in PIECEWISE_LINEAR for kind in kinds)
    expands = curved and inputs <= TAYLOR_INPUTS and has_taylor_model(graph, domain)
    return Measure(graph, domain, norm, outputs == 1 or weight * outputs <= inputs, SEGMENTS * expands)


def symbol_count(graph: Graph, ranges: Ranges) -> int:
    """About how many symbols the system has, on those ranges."""

    def count(node: Node[Any]) -> int:
        if not isinstance(node.op, ops.Activation):
            return SYMBOLS[type(node.op)](node)
        least, most = slopes_on(node, ranges.get(node.inputs[0]))
        return int((least != most).expand(node.shape).sum())

    return sum(count(graph.nodes[index]) for index in graph.nonlinear)


def piece_work(measure: Measure, symbols: int) -> float:
    """About what it costs to find and bound a system with so many symbols."""
    graph, inputs = measure.graph, len(measure.free)
    rows = symbols + (inputs if measure.transposed else graph.output.size)
    work = FORWARD_COST * (inputs + symbols + 4 * inputs * (measure.norm is None)) * pass_cost(graph)
    work += measure.directions * rows * (symbols + 1) * (CHORD_COST + symbols / 2)
    work += measure.directions**2 * (rows + 30 * measure.directions)
    if measure.segments:
        neurons = sum(graph.nodes[index].size for index in graph.nonlinear)
        work += neurons * (SEGMENT_COST * measure.segments + COEFFICIENT_COST * (1 + inputs) ** 2)
    return work
