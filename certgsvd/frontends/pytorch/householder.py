"""Recognises the Householder activation (Singla, Singla and Feizi), and lowers it (lemma `householder`).

It keeps a pair (x, y) on one side of a line at the angle θ/2, and reflects it on the other. Libraries write
that with comparisons, each of which jumps. The whole is continuous only because both use the same θ.
"""

from typing import Any

import torch
from torch import Tensor, fx

from certgsvd.core.graph.graph import Node
from certgsvd.core.graph.precision import CURVE_ERROR
from certgsvd.core.rigor.rounding import FLOAT32_UNIT
from certgsvd.frontends import moves
from certgsvd.frontends.builder import Builder, Value
from certgsvd.frontends.pytorch.rule import aten

# An output errs by at most so many times the error of a sine, times ‖(x, y)‖, even on the wrong side.
ERROR_GROWTH = 4.5

# A pattern is an op and the patterns of its arguments, a number, or the name of an operand.
MUL, ADD, SUB = aten.mul.Tensor, aten.add.Tensor, aten.sub.Tensor
SIN, COS = aten.sin.default, aten.cos.default
HALF = (MUL, "theta", 0.5)
SIDE = (SUB, (MUL, "x", (SIN, HALF)), (MUL, "y", (COS, HALF)))
REFLECTED = {
    "x": (ADD, (MUL, "x", (COS, "theta")), (MUL, "y", (SIN, "theta"))),
    "y": (SUB, (MUL, "x", (SIN, "theta")), (MUL, "y", (COS, "theta"))),
}
OUTPUTS = [
    (ADD, (MUL, kept, (aten.le.Scalar, SIDE, 0)), (MUL, reflected, (aten.gt.Scalar, SIDE, 0)))
    for kept, reflected in REFLECTED.items()
]


def operands(node: fx.Node) -> list[fx.Node] | None:
    """x, y and θ, if the node is the concatenation that ends the activation."""
    if node.target is not aten.cat.default or node.kwargs:
        return None
    parts: Any = node.args[0]
    found: dict[str, fx.Node] = {}
    if len(parts) != 2 or not all(_matches(*pair, found) for pair in zip(parts, OUTPUTS, strict=True)):
        return None
    return [found[name] for name in ("x", "y", "theta")]


def _matches(node: Any, pattern: Any, found: dict[str, fx.Node]) -> bool:
    if not isinstance(node, fx.Node):
        return bool(node == pattern)
    if isinstance(pattern, str):
        return found.setdefault(pattern, node) is node
    if (
        not isinstance(pattern, tuple)
        or node.kwargs
        or (node.target, len(node.args) + 1) != (pattern[0], len(pattern))
    ):
        return False
    return all(_matches(*pair, found) for pair in zip(node.args, pattern[1:], strict=True))


def lower(builder: Builder, x: Any, y: Any, theta: Any, axis: int = 0) -> Value:
    """A rotation that takes the line to the first axis, |·| on the second, and the rotation back."""
    if not (isinstance(x, Node) and isinstance(y, Node) and isinstance(theta, Tensor) and x.shape == y.shape):
        builder.refuse("a Householder activation needs two computed halves of one shape, and constant angles")
    if theta.dtype not in (torch.float32, torch.float64):
        builder.refuse("at 16 bits the two sides of a Householder activation do not meet; keep it in float32")
    axis = builder.axis(x, axis)
    along = [length if own == axis else 1 for own, length in enumerate(x.shape)]
    if torch.broadcast_shapes(theta.shape, along) != tuple(along):
        builder.refuse("its Householder angles vary along another axis than the one it splits; use that one")
    builder.check_size((2 * x.shape[axis],) * 2)
    builder.assume(f"{builder.layer}: a Householder activation's sines and cosines are taken in float64.")
    angles = theta.double().expand(along).flatten()
    cos, sin = (angles / 2).cos().diag(), (angles / 2).sin().diag()
    rotation = torch.cat([torch.cat([cos, sin], 1), torch.cat([-sin, cos], 1)])
    slopes = torch.cat([torch.ones(along), -torch.ones(along)], axis)
    rotated = builder.dense(moves.concat(builder, [x, y], axis), rotation, axis=axis)
    folded = builder.activation(rotated, "leaky_relu", slopes)
    error = (ERROR_GROWTH * (CURVE_ERROR + FLOAT32_UNIT * angles.abs())).diag().repeat(2, 2)
    return builder.dense(folded, rotation.T, axis=axis, executed_error=error)
