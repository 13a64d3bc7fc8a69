"""Products, quotients and powers of computed tensors, entry by entry."""

from functools import reduce

from torch import Tensor

from certgsvd.frontends import gates, spelled_norms
from certgsvd.frontends.builder import Builder, Value
from certgsvd.frontends.pending import RECIPROCAL

HIGHEST_POWER = 16


def multiply(builder: Builder, a: Value, b: Value) -> Value:
    """A product that is one known curve, or a normalization, has a bound on all inputs."""
    return (
        spelled_norms.normalized(builder, a, b)
        or spelled_norms.normalized(builder, b, a)
        or gates.self_gated(builder, a, b)
        or builder.multiply(a, b)
    )


def divide(builder: Builder, a: Value | Tensor, b: Value) -> Value:
    inverse = builder.activation(b, RECIPROCAL)
    if not isinstance(a, Tensor):
        return multiply(builder, a, inverse)
    return builder.broadcast(inverse, a.shape) if (a == 1).all() else builder.affine(inverse, scale=a)


def power(builder: Builder, x: Value, exponent: float) -> Value:
    if exponent not in (-1, -0.5, 0.5, *range(1, HIGHEST_POWER + 1)):
        builder.refuse(
            f"a power with the exponent {exponent} is not supported; "
            f"use a whole one from 1 to {HIGHEST_POWER}"
        )
    if exponent < 0:
        return builder.activation(power(builder, x, -exponent), RECIPROCAL)
    if exponent == 0.5:
        return spelled_norms.square_root(builder, x)
    return reduce(builder.multiply, [x] * int(exponent))
