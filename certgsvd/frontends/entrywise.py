"""Products, quotients and powers of computed tensors, entry by entry."""

from functools import reduce

from torch import Tensor

from certgsvd.frontends import gates, spelled_norms
from certgsvd.frontends.builder import Builder, Value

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
    inverse = builder.activation(b, "reciprocal")
    if not isinstance(a, Tensor):
        return multiply(builder, a, inverse)
    return builder.broadcast(inverse, a.shape) if (a == 1).all() else builder.affine(inverse, scale=a)


def power(builder: Builder, x: Value, exponent: float) -> Value:
    if not 0 < abs(exponent) <= HIGHEST_POWER:
        builder.refuse(
            f"a power with the exponent {exponent} is not supported; "
            f"use one between ±{HIGHEST_POWER}, other than 0"
        )
    if exponent % 1 and abs(exponent) != 0.5:
        return builder.activation(x, "power", exponent)
    if exponent < 0:
        return builder.activation(power(builder, x, -exponent), "reciprocal")
    if exponent == 0.5:
        return spelled_norms.square_root(builder, x)
    return reduce(builder.multiply, [x] * int(exponent))
