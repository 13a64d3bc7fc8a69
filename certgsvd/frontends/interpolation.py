"""Linear interpolation along one axis, with weights that are exact."""

import math
from collections.abc import Sequence
from fractions import Fraction

import torch

from certgsvd.frontends.builder import Builder, Value

# A float32 runtime's error in the place of an output, and so in a weight, as a share of the input's length.
PLACE_ERROR = 16 * 2.0**-24
# Each output's place is worked out in exact fractions, which is slow.
MAX_RESIZED_LENGTH = 2**18


def check_length(builder: Builder, length: int) -> None:
    if length > MAX_RESIZED_LENGTH:
        builder.refuse(
            f"it resizes an axis to {length:,} entries, past the limit of {MAX_RESIZED_LENGTH:,}; "
            "check --input-shape"
        )


def interpolate(builder: Builder, x: Value, axis: int, places: Sequence[Fraction], terms: int) -> Value:
    """x at those places, by whole-number weights over one denominator, which float64 holds exactly.

    `terms` is how many entries the source model adds up for one output, over all the axes that it resizes.
    """
    old, denominator = x.shape[axis], math.lcm(*(place.denominator for place in places))
    builder.check_size((len(places), old))
    if denominator > 2**53 // old:
        denominator = 2**53 // old
        builder.assume(
            f"{builder.layer}: its interpolation weights are rounded, by at most {1 / denominator:.1e}."
        )
    numerators = torch.tensor([round(place * denominator) for place in places])
    distance = (numerators[:, None] - torch.arange(old) * denominator).abs().double()
    weight, error = (denominator - distance).clamp(min=0), PLACE_ERROR * old * denominator
    near = (distance <= denominator + error).double()
    y = builder.dense(x, weight, axis=axis, executed_terms=terms, executed_error=near * error)
    return builder.affine(y, divisor=float(denominator))
