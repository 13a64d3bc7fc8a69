"""Lowerings of F.interpolate and nn.Upsample."""

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import torch

from certgsvd.frontends.builder import Value
from certgsvd.frontends.interpolation import check_length, interpolate
from certgsvd.frontends.pytorch.rule import Call, Rule, aten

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
    channels = positions.reshape(*input.shape[2:], 1).expand(*input.shape[2:], min(input.shape[1], 4))
    # Four channels or more, stored last, get another kernel.
    layouts = channels.movedim(-1, 0).contiguous(), channels.contiguous().movedim(-1, 0)
    picks, others = (call.rerun(layout[None])[0, 0].long() for layout in layouts)
    if not torch.equal(picks, others):
        call.builder.refuse(
            "at this scale, torch's choice of entry depends on the memory layout; give the output's size"
        )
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
            check_length(call.builder, new)
            factor = Fraction(scale_factors[axis - 2]) if scale_factors else Fraction(new, old)
            places = _places(old, new, factor, align_corners)
            x = interpolate(call.builder, x, axis, places, terms=2 ** len(space))
    return x


def _places(old: int, new: int, factor: Fraction, align_corners: bool) -> list[Fraction]:
    """Where each output lies in the input."""
    if align_corners:
        return [Fraction(i * (old - 1), max(new - 1, 1)) for i in range(new)]
    half = Fraction(1, 2)
    return [min(max((i + half) / factor - half, Fraction(0)), Fraction(old - 1)) for i in range(new)]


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
