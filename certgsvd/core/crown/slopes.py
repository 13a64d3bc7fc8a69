"""The tunable parameters of a pass, as in α-CROWN (Xu et al., 2021). Any values are sound.

`"T/S"` is (B, slots, entries): for the rows that bound node T, where each line of activation S, or each plane
of product S, lies between its extremes. `"T/S/ball"` is (B, slots, 1), for norm 2: the multiplier of S's
ball. T is `out` for the margins. All are int8, and t stands for t/127, cut to [−1, 1]. Of n rows, row i
takes the slot ⌊i·slots/n⌋. Where a key is left out, the rule's own lines are used.
"""

import re
from collections.abc import Mapping

import torch
from torch import Tensor

from certgsvd.core.errors import ProofFailure
from certgsvd.core.graph import ops
from certgsvd.core.graph.graph import Graph

Slopes = Mapping[str, Tensor]

STEPS = 127
MARGINS = "out"
TUNABLE = (ops.Activation, *ops.PRODUCTS)
KEY = re.compile(rf"(?:{MARGINS}|[0-9]{{1,9}})/([0-9]{{1,9}})(/ball)?")


def check_slopes(graph: Graph, slopes: Slopes, samples: int) -> None:
    for key, value in slopes.items():
        match = KEY.fullmatch(key)
        node = graph.nodes[int(match[1])] if match and int(match[1]) < len(graph.nodes) else None
        if match is None or node is None or not isinstance(node.op, TUNABLE):
            raise ProofFailure(f"the slopes '{key}' name no layer of this model")
        entries = 1 if match[2] else node.size
        if (
            value.dtype != torch.int8
            or value.ndim != 3
            or value.shape[::2] != (samples, entries)
            or not value.numel()
        ):
            raise ProofFailure(f"the slopes '{key}' are not int8 of shape ({samples}, slots, {entries})")


def decoded(stored: Tensor, dtype: torch.dtype) -> Tensor:
    """Parameters in [−1, 1]. A search passes its own, which are floats in that range already."""
    if stored.is_floating_point():
        return stored
    # A GPU divides by a plain number through its reciprocal, which would give it other slopes than a CPU.
    return (stored.to(dtype) / stored.new_full((), STEPS, dtype=dtype)).clamp(-1, 1)
