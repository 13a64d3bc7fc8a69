"""How closely the two factors of an entrywise product move together (lemma `correlated-factors`).

Let α and β be the factors, each scaled so that its range is [−1, 1]. Intervals allow αβ = −1 and αβ = 1. But
αβ = ((α + β)² − (α − β)²)/4, so bounds on α − β and α + β can rule out either end, as in a quadratic form.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from certgsvd.core.crown.backward import State, entry_bounds
from certgsvd.core.crown.bilinear import about_middle
from certgsvd.core.crown.refinement import horizon_of
from certgsvd.core.crown.relaxations import padding
from certgsvd.core.crown.rows import Rows, dot
from certgsvd.core.crown.windows import Part
from certgsvd.core.graph import ops
from certgsvd.core.graph.graph import Node


def correlate(state: State, node: Node[Any], lookback: int | None) -> None:
    """Give a product of a finished pass its `projected`: bounds on (α − β)²/4 and on (α + β)²/4."""
    if isinstance(node.op, ops.Multiply) and node.inputs[0] != node.inputs[1]:
        halves = torch.stack([_reach(state, node, sign, lookback) for sign in (-1, 1)]) / 2
        state.known[node.index] = replace(state.known[node.index], projected=halves.square().nan_to_num(1.0))


def _reach(state: State, node: Node[Any], sign: int, lookback: int | None) -> Tensor:
    """A bound on |α + sign·β|, by back-substitution of that sum times both radii."""
    u, v, y = (state.known[index] for index in (*node.inputs, node.index))
    (u_mid, u_rad), (v_mid, v_rad) = about_middle(u, state.rounding), about_middle(v, state.rounding)
    allowance, size = v_rad * u.allowance + u_rad * v.allowance, v_rad * u.size + u_rad * v.size
    tables = v_rad, sign * u_rad, padding(allowance, 8 * size, y, state.rounding)

    def substitute(a: Tensor, rows: Rows, part: Part, tuning: Tensor | None) -> Any:
        left, right, pad = rows.read(None, *tables)
        return (a * left, a * right), -dot(a.abs(), pad)

    as_sum = replace(state, relaxed=state.relaxed | {(node.index, False): substitute})
    wanted = y.low.new_ones(len(y.low), 2 * node.size, dtype=torch.bool)
    found = -entry_bounds(as_sum, node, horizon_of(state.graph, node.index, lookback), wanted)
    below, above = found.view(-1, 2, *node.shape).unbind(1)
    at_reference = v_rad * (u.reference - u_mid) + sign * u_rad * (v.reference - v_mid)
    return torch.maximum(below - at_reference, above + at_reference) / u_rad / v_rad
