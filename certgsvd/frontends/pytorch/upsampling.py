"""Lowerings of F.interpolate and nn.Upsample."""

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import torch

from certgsvd.frontends.builder import Builder, Value
from certgsvd.frontends.pytorch.rule import Call, Rule, aten

# float32's error in the place of an output, and so in a weight, as a share of the input's length.
PLACE_ERROR = 16 * 2.0**-24
# float32 holds every whole number up to here.
MAX_NEAREST_POSITIONS = 2**24


def _new_space(call: Call, x: Value) -> tuple[int, ...]:
    shape = call.rerun(torch.empty(x.shape, device="meta")).shape
    call.builder.check_size(shape)
    return tuple(shape[2:])


def _nearest(
    call: Call, input: Value, output_size: Sequence[int] | None, scale_factors: Sequence[float] | None
) -> Value:
    """torch's choice of entry depends on its rounding, so torch makes it, in the model's precision."""
    count = math.prod(input.shape[2:])
    if max(count, math.prod(_new_space(call, input))) > MAX_NEAREST_POSITIONS:
        call.builder.refuse(
            f"it has more than {MAX_NEAREST_POSITIONS:,} entries a channel; check --input-shape"
        )
    positions = torch.arange(count, dtype=torch.promote_types(call.dtype, torch.float32))
    picks = call.rerun(positions.reshape(1, 1, *input.shape[2:]))[0, 0].long()
    return call.builder.rearrange(input, lambda entries: entries.flatten(2)[..., picks])


def _linear(
    call: Call,
    input: Value,
    output_size: Sequence[int] | None,
    align_corners: bool,
    scale_factors: Sequence[float] | None,
) -> Value:
    x, space = input, _new_space(call, input)
    for axis, new in enumerate(space, 2):
        old = x.shape[axis]
        # torch copies an axis whose length stays, whatever the factor.
        if new != old:
            factor = Fraction(scale_factors[axis - 2]) if scale_factors else Fraction(new, old)
            places = _places(old, new, factor, align_corners)
            x = _interpolate(call.builder, x, axis, places, terms=2 ** len(space))
    return x


def _places(old: int, new: int, factor: Fraction, align_corners: bool) -> list[Fraction]:
    """Where each output lies in the input."""
    if align_corners:
        return [Fraction(i * (old - 1), max(new - 1, 1)) for i in range(new)]
    half = Fraction(1, 2)
    return [min(max((i + half) / factor - half, Fraction(0)), Fraction(old - 1)) for i in range(new)]


def _interpolate(builder: Builder, x: Value, axis: int, places: list[Fraction], terms: int) -> Value:
    """Whole-number weights over one denominator, which float64 holds exactly."""
    old, denominator = x.shape[axis], math.lcm(*(place.denominator for place in places))
    builder.check_size((len(places), old))
    if denominator > 2**53 // old:
        denominator = 2**53 // old
        builder.assume(
            f"{builder.layer}: its interpolation weights are rounded, by at most {1 / denominator:.1e}."
        )
    numerators = torch.tensor([round(place * denominator) for place in places])
    distance = (numerators[:, None] - torch.arange(old) * denominator).abs().double()
    error = PLACE_ERROR * old * denominator
    y = builder.dense(
        x,
        (denominator - distance).clamp(min=0),
        axis=axis,
        executed_terms=terms,
        executed_error=(distance <= denominator + error).double() * error,
    )
    return builder.affine(y, divisor=float(denominator))


NEAREST = (
    *(aten.upsample_nearest1d.vec, aten.upsample_nearest2d.vec, aten.upsample_nearest3d.vec),
    *(
        aten._upsample_nearest_exact1d.vec,
        aten._upsample_nearest_exact2d.vec,
        aten._upsample_nearest_exact3d.vec,
    ),
)
LINEAR = (aten.upsample_linear1d.vec, aten.upsample_bilinear2d.vec, aten.upsample_trilinear3d.vec)

RULES: dict[Any, Rule] = {**dict.fromkeys(NEAREST, Rule(_nearest)), **dict.fromkeys(LINEAR, Rule(_linear))}
