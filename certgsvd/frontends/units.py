"""Refuses samples that are probably in other units than the model takes."""

import math
from typing import Protocol

from torch import Tensor

from certgsvd.core.errors import InputError
from certgsvd.core.graph.domain import EVERYWHERE, Domain
from certgsvd.core.graph.network import Network
from certgsvd.core.graph.ops import Shape
from certgsvd.frontends.spool import pieces

# Bicubic resizing takes pixels about this far outside 0..1.
OVERSHOOT = 0.125


class Model(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def default_normalization(self) -> bool: ...


def require_meant_units(
    x: Tensor, network: Network, domain: Domain = EVERYWHERE, *, raw_pixels: bool = False
) -> None:
    """Raise InputError unless the batch x, of the network's input shape, looks like what it takes.

    Images of whole numbers up to 255 pass only if something says that they are meant: `raw_pixels`, a
    fitted domain whose box ends at 255, or a mean or std in those units. The data readers ask for --scale
    instead, so a caller whose samples came through one passes `raw_pixels=True`.
    """
    boxed = domain.high is not None and 255 <= float(domain.high.max()) <= 256
    if not (raw_pixels or in_pixel_units(network) or boxed) and look_like_bytes(x, network.input_shape):
        raise InputError(
            "the samples look like images of whole numbers up to 255, and their scale is not known; divide "
            "them by 255 if the model takes values from 0 to 1, or pass raw_pixels=True if it takes them "
            "as they are"
        )
    require_unnormalized(x, network)


def in_pixel_units(network: Network) -> bool:
    """Whether its mean or std is too large for pixels from 0 to 1."""
    return any(value > 1 for value in (*(network.mean or ()), *(network.std or ())))


def look_like_bytes(x: Tensor, shape: Shape) -> bool:
    """Whether samples for an input of that shape look like 8-bit images, whatever their type."""
    if not all((piece == piece.round()).all() for piece in pieces(x)):
        return False
    low, high = _extremes(x)
    return low >= 0 and _least_peak(shape) <= high <= 255


def _extremes(x: Tensor) -> tuple[float, float]:
    lows, highs = zip(*((float(piece.min()), float(piece.max())) for piece in pieces(x)), strict=True)
    return min(lows), max(highs)


def _least_peak(shape: Shape) -> int:
    """The less a shape is like an image's, the larger the values must be: tables hold counts too."""
    sides, size = sorted(shape)[-2:], math.prod(shape)
    if len(shape) >= 3 and sides[0] > 1:
        return 2
    squares = (channels * math.isqrt(size // channels) ** 2 for channels in (1, 3))
    return 32 if size >= 64 and (size in squares or (len(sides) == 2 and sides[0] >= 8)) else 250


def require_unclipped(low: Tensor, high: Tensor, network: Network) -> None:
    """Inputs between those two samples, of which the model clips one entry always, are in other units."""
    ends = zip(
        low.flatten().tolist(), high.flatten().tolist(), *network.input_limits or ((), ()), strict=False
    )
    for place, (first, last, least, most) in enumerate(ends):
        if least < most and (last < least or first > most):
            raise InputError(
                f"input {place} runs from {first:.6g} to {last:.6g}, wholly outside the limits that "
                f"{network.name} clips it to, {least:.6g} to {most:.6g}. If the numbers are normalised, pass "
                "--input normalized_input --output-name normalized_output"
            )


def require_unnormalized(x: Tensor, model: Model) -> None:
    """A model that applies its published mean and std takes pixels from 0 to 1."""
    if not model.default_normalization:
        return
    low, high = _extremes(x)
    if low < -OVERSHOOT or high > 1 + OVERSHOOT:
        raise InputError(
            f"{model.name} applies its own mean and std to pixels from 0 to 1, but the samples run from "
            f"{low:.3g} to {high:.3g}. If they are normalised already, pass --mean 0 --std 1; if they are "
            "pixels up to 255, pass --scale 255"
        )
