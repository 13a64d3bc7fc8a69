"""The lowering of Resize and Upsample, one axis at a time and in exact fractions."""

import math
from collections.abc import Callable
from fractions import Fraction
from typing import Any

import numpy as np
import torch

from certgsvd.frontends.builder import Value
from certgsvd.frontends.interpolation import PLACE_ERROR, check_length, interpolate
from certgsvd.frontends.onnx.call import Call

# Where output i lies in the input, given the scale and the two lengths, all of one number type.
COORDINATES: dict[str, Callable[[Any, Any, Any, Any], Any]] = {
    "asymmetric": lambda i, scale, old, new: i / scale,
    "half_pixel": lambda i, scale, old, new: (2 * i + 1) / (2 * scale) - old / (2 * old),
    "pytorch_half_pixel": lambda i, scale, old, new: (
        COORDINATES["half_pixel"](i, scale, old, new) if new > 1 else i
    ),
    "half_pixel_symmetric": lambda i, scale, old, new: (
        (old - new / scale) / 2 + COORDINATES["half_pixel"](i, scale, old, new)
    ),
    "tf_half_pixel_for_nn": lambda i, scale, old, new: (2 * i + 1) / (2 * scale),
    "align_corners": lambda i, scale, old, new: i * (old - 1) / (new - 1) if new > 1 else i,
}
ROUNDINGS: dict[str, Callable[[Fraction], int]] = {
    "round_prefer_floor": lambda place: math.ceil(place - Fraction(1, 2)),
    "round_prefer_ceil": lambda place: math.floor(place + Fraction(1, 2)),
    "floor": math.floor,
    "ceil": math.ceil,
}


def resize(call: Call) -> Value:
    mode = call.choice("mode", ("nearest", "linear"))
    transform = call.choice("coordinate_transformation_mode", list(COORDINATES), default="asymmetric")
    rounding = call.choice("nearest_mode", list(ROUNDINGS), default="floor")
    call.choice("antialias", [0], default=0)
    call.choice("exclude_outside", [0], default=0)
    call.without_effect("cubic_coeff_a", "extrapolation_value")  # They belong to modes refused above.
    x, targets = call.x, _targets(call)
    for axis, (scale, new) in targets.items():
        old = x.shape[axis]
        call.builder.check_size((*x.shape[:axis], new, *x.shape[axis + 1 :]))
        check_length(call.builder, new)
        if scale * old != new and (transform == "align_corners" or new == old):
            call.refuse("runtimes disagree on the result at this scale; give the output's sizes instead")
        places = _places(transform, Fraction, scale, old, new)
        if mode == "linear":
            x = interpolate(call.builder, x, axis, places, terms=2 ** len(targets))
            continue
        picks = [ROUNDINGS[rounding](place) for place in places]
        in_float32 = [ROUNDINGS[rounding](place) for place in _places(transform, np.float32, scale, old, new)]
        on_edge = transform == "half_pixel_symmetric" and _on_an_edge(places, rounding, scale, old)
        if picks != in_float32 or on_edge or (call.version < 11 and scale < 1):
            call.refuse("runtimes disagree on the nearest entry at this scale; enlarge by a whole factor")
        x = _pick(call, x, axis, picks)
    return x


def _targets(call: Call) -> dict[int, tuple[Fraction, int]]:
    """The scale and the new length of each axis that changes."""
    shape, sizes = call.x.shape, []
    axes = [call.builder.axis(call.x, axis) for axis in call.attribute("axes", range(len(shape)))]
    call.choice("keep_aspect_ratio_policy", ["stretch"], default="stretch")
    if call.version < 11:
        scales = call.setting("scales", 1)
    else:
        call.constant(1)  # The region of interest counts only in a mode that is refused.
        scales, sizes = call.setting("scales", 2), call.setting("sizes", 3)
    if sizes:
        if axes[0] == 0 and sizes[0] == call.signature.batch and shape[0] == 1:
            sizes[0] = 1
        targets = [(Fraction(new, shape[axis]), new) for axis, new in zip(axes, sizes, strict=True)]
    else:
        # Runtimes and ONNX's shape inference take this product in float32.
        lengths = np.array(scales, np.float32) * np.array([shape[axis] for axis in axes], np.float32)
        targets = [(Fraction(scale), int(new)) for scale, new in zip(scales, lengths, strict=True)]
    return {axis: target for axis, target in zip(axes, targets, strict=True) if target[0] != 1}


def _places(
    transform: str, number: Callable[..., Any], scale: Fraction, old: int, new: int
) -> list[Fraction]:
    places = (COORDINATES[transform](*map(number, (i, scale, old, new))) for i in range(new))
    return [min(max(Fraction(*place.as_integer_ratio()), Fraction(0)), Fraction(old - 1)) for place in places]


def _on_an_edge(places: list[Fraction], rounding: str, scale: Fraction, old: int) -> bool:
    """Whether a rounding error could change a pick. Runtimes each have their own formula for these places."""
    if (scale.numerator * scale.denominator).bit_count() == 1 and (scale * old).denominator == 1:
        return False  # Nothing is rounded.
    error, pick = Fraction(PLACE_ERROR * old), ROUNDINGS[rounding]
    return any(
        pick(max(place - error, Fraction(0))) != pick(min(place + error, Fraction(old - 1)))
        for place in places
    )


def _pick(call: Call, x: Value, axis: int, picks: list[int]) -> Value:
    return call.builder.rearrange(x, lambda positions: positions.index_select(axis, torch.tensor(picks)))
