"""Recognises the products x·gate(x) that exporters write for SiLU, Mish, Hardswish and GELU.

Exporters round constants such as 1/6 and √2. Each product becomes the curve between two scalings,
so that it is exactly the function in the file and not merely the one that was meant. The tanh form
of GELU has two such constants, which no scalings undo, so reading it as that curve is an assumption.
"""

import math
from collections.abc import Callable
from functools import partial

import numpy as np
from numpy.polynomial import Polynomial

from certgsvd.core.graph import ops
from certgsvd.frontends.builder import Builder, Value
from certgsvd.frontends.pending import ERF, SIGN, is_activation

# The tanh form of GELU is ½u·(1 + tanh p(u)), for the polynomial with these coefficients.
TANH_CUBIC = math.sqrt(2 / math.pi) * np.array([0, 1, 0, 0.044715])
# What rounding to float32 leaves of those, and how many nodes any spelling of p takes from u.
CUBIC_TOLERANCE, CUBIC_DEPTH = 2.0**-21, 6
# Float32 could overflow or underflow between scalings that are further from 1 than this factor.
CUBIC_SCALING = 2.0**6

# A gate's argument u, and what builds u·gate(u).
Match = tuple[Value, Callable[[], Value]]


def stretched(builder: Builder, x: Value, kind: str, factor: float) -> Value:
    """kind(factor·x)/factor."""
    if factor == 1:
        return builder.activation(x, kind)
    return builder.affine(builder.activation(builder.affine(x, scale=factor), kind), divisor=factor)


def self_gated(builder: Builder, a: Value, b: Value) -> Value | None:
    """a·b, if one is a multiple of some x and the other is a multiple of a known gate of a multiple of x."""
    for factor, scaled_gate in ((a, b), (b, a)):
        if _is(scaled_gate, SIGN) and _is_size_of(builder, factor, builder.source(scaled_gate)):
            return builder.source(scaled_gate)
        gate, gate_scalings = _unscaled(builder, scaled_gate)
        for matcher in (_silu, _mish, _hardswish, _relu6_swish, _gelu, _gelu_tanh):
            if match := matcher(builder, gate):
                argument, product = match
                if factor is argument:
                    return _rescaled(builder, product(), gate_scalings, [])
                (x, scalings), (inner_x, inner_scalings) = (_unscaled(builder, v) for v in (factor, argument))
                if x is inner_x:
                    return _rescaled(builder, product(), scalings + gate_scalings, inner_scalings)
    return None


def _is_size_of(builder: Builder, y: Value, x: Value) -> bool:
    """Whether y is relu(|x|). Torch's LPPool writes x as sign(x) times that."""
    size = builder.source(y) if _is(y, "relu") else y
    return _is(size, "leaky_relu", -1.0) and builder.source(size) is x


def _silu(builder: Builder, gate: Value) -> Match | None:
    if not _is(gate, "sigmoid"):
        return None
    u = builder.source(gate)
    return u, lambda: builder.activation(u, "silu")


def _mish(builder: Builder, gate: Value) -> Match | None:
    if not (_is(gate, "tanh") and _is(builder.source(gate), "softplus")):
        return None
    u = builder.source(builder.source(gate))
    return u, lambda: builder.activation(u, "mish")


def _hardswish(builder: Builder, gate: Value) -> Match | None:
    if not (_is(gate, "clamp", 0.0, 1.0) and _is_line(line := builder.source(gate), shift=0.5)):
        return None
    # Six times a float32 is exact in float64.
    slope = line.op.scale
    if line.op.divisor != 1 or slope.float() != slope:
        return None
    u = builder.source(line)
    return u, lambda: stretched(builder, u, "hardswish", 6 * float(slope))


def _relu6_swish(builder: Builder, gate: Value) -> Match | None:
    """u·relu6(u + 3) = 6·hardswish(u)."""
    if not (_is(gate, "clamp", 0.0, 6.0) and _is_line(line := builder.source(gate), shift=3.0)):
        return None
    if line.op.scale != line.op.divisor:
        return None
    u = builder.source(line)
    return u, lambda: builder.affine(builder.activation(u, "hardswish"), scale=6.0)


def _gelu(builder: Builder, gate: Value) -> Match | None:
    """u·(1 + erf u) = √2·gelu(√2·u)."""
    if not (
        _is_line(gate, shift=1.0) and gate.op.scale == gate.op.divisor and _is(builder.source(gate), ERF)
    ):
        return None
    u = builder.source(builder.source(gate))

    def times_root_two(x: Value) -> Value:
        return builder.affine(x, scale=2.0, divisor=1.0, eps=1.0)

    return u, lambda: times_root_two(builder.activation(times_root_two(u), "gelu"))


def _gelu_tanh(builder: Builder, gate: Value) -> Match | None:
    if not (
        _is_line(gate, shift=1.0) and gate.op.scale == gate.op.divisor and _is(builder.source(gate), "tanh")
    ):
        return None
    cubic = u = builder.source(builder.source(gate))
    for _ in range(CUBIC_DEPTH):
        if not u.inputs:
            break
        u = builder.source(u)
        # With the signs dropped too: terms that cancel would leave their rounding errors behind.
        readings = [_polynomial(builder, cubic, u, CUBIC_DEPTH, read) for read in (float, abs)]
        if all(p and len(p) == 4 and np.allclose(p.coef, TANH_CUBIC, CUBIC_TOLERANCE, 0) for p in readings):
            return u, partial(_twice_gelu_tanh, builder, u)
    return None


def _twice_gelu_tanh(builder: Builder, u: Value) -> Value:
    builder.assume("Where the model spells out GELU's tanh form, its rounded constants are taken as exact.")
    return builder.affine(builder.activation(u, "gelu_tanh"), scale=2.0)


def _polynomial(
    builder: Builder, y: Value, u: Value, depth: int, read: Callable[[float], float]
) -> Polynomial | None:
    """y as a polynomial in u, entry by entry, if so few nodes make it one. Constants go through `read`."""
    if y is u:
        return Polynomial([0, 1])
    op = y.op
    if not depth or not isinstance(op, ops.Add | ops.Multiply | ops.Affine):
        return None
    parts = [
        _polynomial(builder, builder.source(y, which), u, depth - 1, read) for which in range(len(y.inputs))
    ]
    if parts[0] is None or parts[-1] is None:
        return None
    if not isinstance(op, ops.Affine):
        return parts[0] + parts[-1] if isinstance(op, ops.Add) else parts[0] * parts[-1]
    if op.shift.numel() > 1 or not _is_line(y, shift=float(op.shift)):
        return None
    if not all(1 / CUBIC_SCALING <= abs(factor) <= CUBIC_SCALING for factor in (op.scale, op.divisor)):
        return None
    return parts[0] * read(float(op.scale / op.divisor)) + read(float(op.shift))


def _is(x: Value, kind: str, *parameters: float) -> bool:
    if not is_activation(x, kind):
        return False
    return all((own == wanted).all() for own, wanted in zip(x.op.parameters, parameters, strict=True))


def _is_line(x: Value, shift: float) -> bool:
    """Whether x is its source times one nonzero number, plus the shift."""
    op = x.op
    if not isinstance(op, ops.Affine) or op.eps is not None or op.scale.numel() * op.divisor.numel() > 1:
        return False
    return bool(op.scale != 0 and (op.center == 0).all() and (op.shift == shift).all())


def _unscaled(builder: Builder, x: Value) -> tuple[Value, list[ops.Affine]]:
    """What x is a multiple of, and the scalings that lead from there to x."""
    scalings = []
    while _is_line(x, shift=0.0):
        scalings.append(x.op)
        x = builder.source(x)
    return x, scalings


def _rescaled(builder: Builder, x: Value, applied: list[ops.Affine], undone: list[ops.Affine]) -> Value:
    for op in undone:
        x = builder.affine(x, scale=op.divisor, divisor=op.scale)
    for op in applied:
        x = builder.affine(x, scale=op.scale, divisor=op.divisor)
    return x
