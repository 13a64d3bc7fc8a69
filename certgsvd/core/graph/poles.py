"""Where a range leaves the part of the line on which its curve is Lipschitz (lemma `poles`)."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from certgsvd.core.errors import UnsupportedModel
from certgsvd.core.graph.activations import CURVES, LOCAL, Interval
from certgsvd.core.graph.graph import Graph, Node
from certgsvd.core.graph.ops import Activation
from certgsvd.core.rigor.scalar import text_down, text_up

NEEDS = {
    "exp": "it takes an exponential, whose argument must stay below 700",
    "log": "it takes a logarithm, whose argument must stay above 0",
    "reciprocal": "it divides by a computed tensor, which must stay away from 0",
    "power": "it takes a root or a fractional power, whose base must stay above 0",
    "square": "it squares a computed tensor, which must be bounded",
}


def is_local(node: Node[Any]) -> bool:
    """Whether the node is a curve that is Lipschitz on only a part of the line."""
    return isinstance(node.op, Activation) and node.op.kind in LOCAL


def covered(node: Node[Activation], low: Tensor, high: Tensor) -> Tensor:
    """Which entries of a local curve's input stay within that part."""
    covers = CURVES[node.op.kind].covers
    assert covers is not None
    return covers(low, high, *node.op.parameters)


def require_covered(graph: Graph, ranges: Mapping[int, Interval]) -> None:
    """Refuse the first local curve whose input's range is missing, or leaves that part."""
    for node in filter(is_local, graph.nodes):
        far = torch.full(node.shape, math.inf, dtype=torch.float64, device=graph.device)
        low, high = ranges.get(node.inputs[0], (-far, far))
        if (outside := ~covered(node, low, high)).any():
            least, most = (float(end[outside][0]) for end in (low, high))
            raise UnsupportedModel(
                node.name,
                f"{NEEDS[node.op.kind]}, but on this domain that is only known to lie in "
                f"[{text_down(least)}, {text_up(most)}]; restrict the inputs with --box LOW HIGH or to a "
                "smaller box, or clamp it in the model",
            )
