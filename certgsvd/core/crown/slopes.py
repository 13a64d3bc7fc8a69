"""The untrusted parameters of a pass: which there are, and how they are stored.

`"T/S"` is (B, slots, entries): for the rows that bound node T, where each line of activation S, or
each plane of product S, lies between its extremes. `"T/S/ball"` is (B, slots, 1), for norm 2: the
multiplier of S's ball. T is `out` for the margins. All are int8, and t stands for t/127, cut to [−1, 1].
Rows that are neighbours share a slot. The shapes depend on the graph with its lookback, the norm
and the number of margins alone.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from certgsvd.core.crown.windows import Plan, plan_from, range_plan
from certgsvd.core.errors import ProofFailure
from certgsvd.core.graph import ops
from certgsvd.core.graph.graph import Graph
from certgsvd.core.graph.ops import Shape
from certgsvd.core.rigor.rounding import divided

Slopes = Mapping[str, Tensor]

BYTES_PER_SAMPLE = 2**19
STEPS = 127
MARGINS = "out"

TUNABLE = (ops.Activation, *ops.PRODUCTS)
EXACT_BOXES = (ops.Input, ops.Activation, ops.MaxPool)


def targets_of(graph: Graph) -> set[int]:
    """The nodes whose ranges are worth refining: the inputs of nonlinear nodes, unless their box is exact."""
    fed = {source for node in graph.nodes[1:] if not node.is_linear for source in node.inputs}
    return {index for index in fed if not isinstance(graph.nodes[index].op, EXACT_BOXES)}


def slope_shapes(graph: Graph, margins: int, norm: float) -> dict[str, Shape]:
    """Each key's shape for one sample. The margins are served first, and the last layers among them."""

    def sources(plan: Plan) -> list[int]:
        return [i for i in plan.windows if i > plan.horizon and isinstance(graph.nodes[i].op, TUNABLE)]

    shapes: dict[str, Shape] = {}
    room, last = BYTES_PER_SAMPLE, sources(plan_from(graph, graph.output.index, one_hot=False))
    slots = max(min(margins, room // max(sum(graph.nodes[index].size for index in last), 1)), 1)
    for source in last:
        if slots * graph.nodes[source].size <= room:
            shapes[f"{MARGINS}/{source}"] = (slots, graph.nodes[source].size)
            room -= slots * graph.nodes[source].size
    plans = {target: range_plan(graph, target, one_hot=False) for target in sorted(targets_of(graph))}
    pairs = [(target, source) for target, plan in plans.items() for source in sources(plan)]
    slots = room // max(sum(graph.nodes[source].size + 1 for _, source in pairs), 1) // 2 * 2
    for target, source in pairs if slots else ():
        shapes[f"{target}/{source}"] = (min(slots, 2 * graph.nodes[target].size), graph.nodes[source].size)
    if norm == 2:
        shapes |= {f"{key}/ball": (shape[0], 1) for key, shape in shapes.items()}
    return shapes


def check_slopes(slopes: Slopes, shapes: Mapping[str, Shape], samples: int) -> None:
    if set(slopes) != set(shapes):
        raise ProofFailure("the slopes do not name the layers of this model")
    for key, shape in shapes.items():
        if slopes[key].shape != (samples, *shape) or slopes[key].dtype != torch.int8:
            raise ProofFailure(f"the slopes '{key}' are not int8 of shape {(samples, *shape)}")


def decoded(stored: Tensor, dtype: torch.dtype) -> Tensor:
    """Parameters in [−1, 1]. The search passes its own, which are floats in that range already."""
    return stored if stored.is_floating_point() else divided(stored.to(dtype), STEPS).clamp(-1, 1)


def encoded(parameters: Tensor) -> Tensor:
    return (parameters.detach() * STEPS).round().to(torch.int8)
