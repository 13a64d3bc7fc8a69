"""Recognises the LayerNorm and RMSNorm that models spell out (lemma `spelled-norm`).

Each step of (x − mean x)/√(mean((x − mean x)²) + eps) is lowered as it comes, and leaves a fact about its
result in `Builder.facts`. The division reads those facts and starts again from x, so the steps fall away.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from fractions import Fraction

from torch import Tensor

from certgsvd.core.graph import ops
from certgsvd.frontends import layers, lengths, moves
from certgsvd.frontends.builder import Builder, Value
from certgsvd.frontends.pending import VARIANCE, is_activation


@dataclass(frozen=True)
class Total:
    """The sum of x over the axes, divided by `divisor`, plus eps. With no divisor it is their mean."""

    x: Value
    axes: tuple[int, ...]
    divisor: int | None
    eps: float = 0.0

    @property
    def count(self) -> int:
        return math.prod(self.x.shape[axis] for axis in self.axes)

    @property
    def kept_shape(self) -> ops.Shape:
        return tuple(1 if axis in self.axes else length for axis, length in enumerate(self.x.shape))


@dataclass(frozen=True)
class Root:
    """The root of that total, taken of the squares of its x."""

    of: Total


@dataclass(frozen=True)
class Deviation:
    """x minus that mean of it."""

    of: Total


def reduce(builder: Builder, x: Value, axes: Sequence[int], keepdim: bool, mean: bool) -> Value:
    y = layers.reduce_sum(builder, x, axes, keepdim, mean)
    if axes:
        builder.facts[y] = Total(x, builder.axes(x, axes), None if mean else 1)
    return y


def length(builder: Builder, x: Value, axes: Sequence[int], keepdim: bool) -> Value:
    y = lengths.length(builder, x, axes, keepdim)
    builder.facts[y] = Root(Total(x, builder.axes(x, axes), 1))
    return y


def sum_of_sizes(builder: Builder, x: Value, axes: Sequence[int], keepdim: bool) -> Value:
    """The L1 norm."""
    return reduce(builder, builder.activation(x, "leaky_relu", -1.0), axes, keepdim, mean=False)


def variance(builder: Builder, x: Value, axes: Sequence[int], keepdim: bool, correction: int) -> Value:
    """Pending, since only a norm's float32 error covers the ways in which runtimes work a variance out."""
    deviation = difference(builder, x, reduce(builder, x, axes, keepdim=True, mean=True))
    marked = builder.activation(deviation, VARIANCE)
    builder.facts[marked] = builder.facts.get(deviation)
    y = reduce(builder, builder.multiply(marked, marked), axes, keepdim, mean=not correction)
    if correction:
        total = builder.facts[y]
        y = builder.affine(y, divisor=float(max(total.count - correction, 0)))
        builder.facts[y] = replace(total, divisor=total.count - correction)
    return y


def difference(builder: Builder, a: Value, b: Value) -> Value:
    y, total = builder.add(a, builder.affine(b, scale=-1.0)), builder.facts.get(b)
    if isinstance(total, Total) and total == Total(a, total.axes, None) and b.shape == total.kept_shape:
        builder.facts[y] = Deviation(total)
    return y


def note_shift(builder: Builder, y: Value, x: Value, constant: Tensor) -> None:
    """y is x + constant."""
    total = builder.facts.get(x)
    if isinstance(total, Total) and not total.eps and constant.numel() == 1 and y.shape == x.shape:
        builder.facts[y] = replace(total, eps=float(constant))


def square_root(builder: Builder, x: Value) -> Value:
    try:
        y, total = lengths.root(builder, x), builder.facts.get(x)
    except lengths.NotALength:
        return builder.activation(x, "power", 0.5)
    # The product in a length is a square.
    if isinstance(total, Total) and isinstance(total.x.op, ops.Multiply):
        builder.facts[y] = Root(replace(total, x=builder.source(total.x)))
    return y


def normalized(builder: Builder, x: Value, factor: Value) -> Value | None:
    """x·factor, if the factor is one over the root mean square of x, or of what x is a weighted copy of."""
    if not is_activation(factor, "reciprocal"):
        return None
    root = builder.facts.get(builder.source(factor))
    if not isinstance(root, Root) or factor.shape != root.of.kept_shape or not root.of.eps:
        return None
    if y := _divided(builder, x, root.of):
        return y
    op = x.op
    if not isinstance(op, ops.Affine) or op.center.any() or op.shift.any():
        return None
    y = _divided(builder, builder.source(x), root.of)
    return y and builder.affine(y, scale=op.scale, divisor=op.divisor, eps=op.eps)


def _divided(builder: Builder, x: Value, total: Total) -> Value | None:
    """x over the root of that total of squares, if they are its own."""
    deviation = builder.facts.get(x)
    centered = isinstance(deviation, Deviation) and deviation.of.axes == total.axes
    # Some models subtract the mean twice over, once for each use.
    if x is not total.x and not (centered and deviation == builder.facts.get(total.x)):
        return None
    source = builder.facts[x].of.x if centered else x
    places = moves.reduced_rows(builder, x, total.axes, keepdim=False)[0]
    rows = builder.rearrange(source, lambda positions: positions.flatten()[places - 1])
    y, order = _unit_rows(builder, rows, total, centered), places.flatten().argsort()
    return builder.rearrange(y, lambda positions: positions.flatten()[order].view(x.shape))


def _unit_rows(builder: Builder, rows: Value, total: Total, centered: bool) -> Value:
    """With n entries a row, x/√(Σx²/d + eps) is d/√(dn) times the norm whose eps is eps·d/n."""
    if total.divisor is None:
        return builder.normalize(rows, total.eps, centered)
    eps = total.eps * total.divisor / total.count
    if Fraction(eps) * total.count != Fraction(total.eps) * total.divisor:
        builder.assume(f"{builder.layer}: its eps over the row's length is taken as rounded to float64.")
    y = builder.normalize(rows, eps, centered)
    return builder.affine(y, scale=float(total.divisor), divisor=float(total.divisor * total.count), eps=0.0)
