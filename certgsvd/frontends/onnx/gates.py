"""Recognises the products x·gate(x) that exporters write for SiLU, Mish, Hardswish and GELU.

Exporters round constants such as 1/6 and √2. Each product becomes the curve between two scalings,
so that it is exactly the function in the file and not merely the one that was meant.
"""

from collections.abc import Callable

from certgsvd.errors import UnsupportedModel
from certgsvd.frontends.builder import Builder, Value
from certgsvd.frontends.onnx.activations import stretched
from certgsvd.frontends.onnx.call import Call
from certgsvd.graph import ops
from certgsvd.graph.graph import Graph

# No analysis knows this kind: `refuse_lone_erf` makes sure that every such node became part of a GELU.
ERF = "erf"

# A gate's argument u, and what builds u·gate(u).
Match = tuple[Value, Callable[[], Value]]


def erf(call: Call) -> Value:
    return call.builder.activation(call.x, ERF)


def refuse_lone_erf(graph: Graph) -> None:
    for node in graph.nodes:
        if _is(node, ERF):
            raise UnsupportedModel(
                node.name, "Erf is supported only in a GELU; export with opset 20 or later"
            )


def self_gated(builder: Builder, a: Value, b: Value) -> Value | None:
    """a·b, if one is a multiple of some x and the other is a multiple of a known gate of a multiple of x."""
    for factor, scaled_gate in ((a, b), (b, a)):
        gate, gate_scalings = _unscaled(builder, scaled_gate)
        for matcher in (_silu, _mish, _hardswish, _gelu):
            if match := matcher(builder, gate):
                argument, product = match
                if factor is argument:
                    return _rescaled(builder, product(), gate_scalings, [])
                (x, scalings), (inner_x, inner_scalings) = (_unscaled(builder, v) for v in (factor, argument))
                if x is inner_x:
                    return _rescaled(builder, product(), scalings + gate_scalings, inner_scalings)
    return None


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


def _is(x: Value, kind: str, *parameters: float) -> bool:
    if not isinstance(x.op, ops.Activation) or x.op.kind != kind:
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
