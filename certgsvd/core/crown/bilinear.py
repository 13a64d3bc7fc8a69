"""Planes below and above a product of two computed tensors (lemma `product-planes`)."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from certgsvd.core.crown.intervals import Enclosure
from certgsvd.core.crown.relaxations import Substitution, padding
from certgsvd.core.crown.rows import Rows, dot
from certgsvd.core.crown.windows import Part
from certgsvd.core.graph import ops
from certgsvd.core.graph.evaluate import VALUE_RULES
from certgsvd.core.graph.graph import Node, rule_for
from certgsvd.core.rigor.rounding import TINY

# Coefficients on the product, moved to its left factor and to its right one, given the other's value.
ADJOINTS: dict[type, tuple[Callable[[Tensor, Tensor], Tensor], ...]] = {
    ops.Multiply: (torch.mul, torch.mul),
    ops.MatMul: (lambda a, right: a @ right.mT, lambda a, left: left.mT @ a),
}


def about_middle(x: Enclosure, rounding: float) -> tuple[Tensor, Tensor]:
    """A midpoint, and a positive radius around it that holds the box."""
    return (x.low + x.high) / 2, (x.high - x.low) / 2 + rounding * x.size + TINY


def product(
    node: Node[Any], u: Enclosure, v: Enclosure, y: Enclosure, rounding: float, tunable: bool
) -> Substitution:
    """The tangent at the middle of the factors' boxes. A parameter of ±1 turns it into a McCormick plane."""
    times, (to_left, to_right) = partial(rule_for(node, VALUE_RULES), node), rule_for(node, ADJOINTS)
    (u_mid, u_rad), (v_mid, v_rad) = about_middle(u, rounding), about_middle(v, rounding)
    u_off, v_off = u.reference - u_mid, v.reference - v_mid
    level = times(u_off, v_mid) + times(u_mid, v.reference) - y.reference
    gap = area = times(u_rad, v_rad)
    if isinstance(node.op, ops.Multiply) and node.inputs[0] == node.inputs[1]:
        # A square lies above its tangent, and no tilt keeps it there.
        level, gap, tunable = level + gap / 2, gap / 2, False
    u_top, v_top = u_mid.abs() + u_rad, v_mid.abs() + v_rad
    allowance = times(u.allowance, v_top) + times(u_top, v.allowance)
    gap = gap + padding(allowance, 8 * times(u.size + TINY, v.size + TINY), y, rounding)
    lifts = (times(u_off, v_rad), times(u_rad, v_off)) if tunable else ()

    def substitute(a: Tensor, rows: Rows, part: Part, tuning: Tensor | None) -> Any:
        def moved(adjoint: Callable[..., Tensor], each: Tensor, other: Tensor) -> Tensor:
            shaped = each.reshape(*a.shape[:2], *node.shape)
            return adjoint(shaped, other[rows.samples, None]).reshape(*a.shape[:2], -1)

        size, (levels, gaps) = a.abs(), rows.read(None, level, gap)
        left, right = moved(to_left, a, v_mid), moved(to_right, a, u_mid)
        constant = dot(a, levels) - dot(size, gaps)
        if tuning is None or not lifts:
            return (left, right), constant
        signed, unsigned, (left_lift, right_lift) = tuning * a, tuning * size, rows.read(None, *lifts)
        parts = left + moved(to_left, signed, v_rad), right + moved(to_right, unsigned, u_rad)
        if y.projected is not None:
            # Lemma `correlated-factors`.
            apart, together, whole = rows.read(None, *y.projected, area)
            spared = (1 - tuning.square() - apart.where(a > 0, together)).relu()
            constant = constant + dot(size * spared, whole)
        return parts, constant + dot(signed, left_lift) + dot(unsigned, right_lift)

    return substitute
