"""Bounds on the entries and the norms of a system's matrices J (lemmas `secant-chords` and `secant-norms`).

Along a fixed direction Δx, each symbol has |w| ≤ |q|, and |q| lies below its chord on the range of q. So a
linear function of the symbols is bounded by substituting chords back, block by block, as CROWN does for a
network; Shi et al. (NeurIPS 2022) do so on a network's backward graph. A *row* is such a function: a
constant, and then a coefficient for each symbol.
"""

import math

import torch
from torch import Tensor

from certgsvd.core.jacobians.secants import MOST_TERMS, System
from certgsvd.core.rigor.ball import Ball
from certgsvd.core.rigor.definite import is_positive_definite
from certgsvd.core.rigor.rounding import (
    TINY,
    down,
    gamma,
    inflate,
    known_above,
    norm_up,
    power_of_two_near,
    up,
)

# Covers each chain of roundings in a system's bounds twice over.
ROUNDING = gamma(8 * MOST_TERMS)
# A largest eigenvalue is proved at this share above its estimate.
EIGENVALUE_MARGIN = 2.0**-30
# Directions are taken in groups of about so many coefficients, which changes a bound only in its last bits.
MOST_COEFFICIENTS = 2**24


class _Images:
    """Of the directions (B, D, inputs) under every J: `low` and `high` (B, D, outputs) hold them."""

    low: Tensor
    high: Tensor

    def __init__(self, system: System, directions: Tensor) -> None:
        inputs, first = system.matrix[..., : system.inputs].mT, 0
        starts, reaches = directions @ inputs, directions.abs() @ inputs.abs()
        self._chords: list[Tensor] = []
        sizes = starts[..., :0]
        for width in (*system.widths, system.central.shape[1]):
            if first:
                self._chords.append(self._below_chords(_abs_slopes(self.low, self.high), 1))
            own = slice(first, first + width)
            self._terms, self._starts = (
                system.matrix[:, None, own, system.inputs :][..., :first],
                starts[..., own],
            )
            reach = reaches[..., own] + sizes @ self._terms[:, 0].abs().mT
            self._underflow = TINY * (1 + sizes.sum(2, keepdim=True))
            self._pad = ROUNDING * reach + self._underflow
            terms = torch.cat([self._terms, -self._terms], 2).expand(-1, starts.shape[1], -1, -1)
            ends = torch.cat([self._pad + self._starts, self._pad - self._starts], 2)
            high, low = self._largest(torch.cat([ends[..., None], terms], 3)).chunk(2, 2)
            self.low, self.high = -low, high
            sizes, first = torch.cat([sizes, high.maximum(low)], 2), first + width

    def powers(self, power: int) -> Tensor:
        """At least the sum of each image's magnitudes, or for the power 2 of its squares: (B, D)."""
        slopes = _abs_slopes(self.low, self.high) if power == 1 else self.low + self.high
        by_chords = self._largest(self._below_chords(slopes, power).sum(2, keepdim=True))[..., 0]
        by_ends = self.high.maximum(-self.low) ** power
        return by_chords.minimum(known_above(inflate(by_ends.sum(2), by_ends.shape[2] + 1)))

    def _below_chords(self, slopes: Tensor, power: int) -> Tensor:
        """For each t of the last block, a row with that slope in t that is at least |t| to the power."""
        ends = torch.stack([self.low, self.high])
        heights, lines = ends.abs() ** power, slopes * ends
        pad = slopes.abs() * self._pad + ROUNDING * (heights + lines.abs()).amax(0) + self._underflow
        constants = (heights - lines).amax(0) + slopes * self._starts + pad
        return torch.cat([constants[..., None], slopes[..., None] * self._terms], 3)

    def _largest(self, rows: Tensor) -> Tensor:
        for chords in reversed(self._chords):
            kept = chords.shape[3]
            rows = (rows[..., kept:].abs() @ chords).add_(rows[..., :kept])
        return known_above(rows[..., 0])


def _abs_slopes(low: Tensor, high: Tensor) -> Tensor:
    return (low + high) / (low.abs() + high.abs())


def _images(system: System, directions: Tensor, power: int | None) -> list[Tensor]:
    """`low`, `high` and, with a power, `powers`."""
    each = len(directions) * system.matrix.shape[1] * (system.symbols + 1)
    groups = (_Images(system, own) for own in directions.split(max(MOST_COEFFICIENTS // each, 1), 1))
    found = [(own.low, own.high, *([own.powers(power)] if power else [])) for own in groups]
    return [torch.cat(parts, 1) for parts in zip(*found, strict=True)]


def axes_of(system: System) -> Tensor:
    """The directions of the inputs' axes."""
    eye = torch.eye(system.inputs, dtype=torch.float64, device=system.error.device)
    return eye.expand(len(system.error), -1, -1)


def entry_bounds(system: System) -> Tensor:
    """Upper bounds on each entry of J, and then of −J: (B, 2, outputs, inputs)."""
    low, high = _images(system, axes_of(system), None)
    return known_above(up(torch.stack([high, -low], 1).mT + system.error[:, None, None, None]))


def norm_bounds(system: System, norm: float, bases: Tensor) -> Tensor:
    """Upper bounds (B,) on the operator norm of J. In L2 the directions are the rows of `bases`.

    Any bases (B, inputs, inputs) are sound. The best ones are about the right singular vectors of J.
    """
    if norm == 2:
        found = _spectral(bases, *_images(system, bases, 2))
    elif norm == 1:
        found = _images(system, axes_of(system), 1)[2].amax(1)
    else:
        low, high = _images(system, axes_of(system), None)
        found = inflate(high.maximum(-low).sum(1), system.inputs).amax(1)
    return known_above(up(found + system.error))


def _spectral(bases: Tensor, low: Tensor, high: Tensor, squares: Tensor) -> Tensor:
    """From a matrix that bounds the magnitudes of the images' inner products."""
    lengths, ball = up(squares.sqrt()), Ball.between(low, high)
    products = (ball @ ball.rearranged(lambda t: t.mT)).magnitude
    products = products.fmin(up(lengths[:, :, None] * lengths[:, None, :]))
    products.diagonal(dim1=1, dim2=2).copy_(squares)
    eye, exact = torch.eye(bases.shape[1]).to(bases), Ball.exact(bases)
    skew = norm_up((exact @ exact.rearranged(lambda t: t.mT) - Ball.exact(eye)).magnitude.flatten(1))
    return up(up(_largest_eigenvalues(products, eye) / down(1 - skew)).sqrt()).where(skew < 0.5, math.inf)


def _largest_eigenvalues(matrices: Tensor, eye: Tensor) -> Tensor:
    """Upper bounds on the spectral radii of matrices with no negative entry."""
    scale = power_of_two_near(matrices.amax((1, 2), keepdim=True))
    finite, scaled = matrices.isfinite().all((1, 2)), (matrices / scale).nan_to_num(0, 0) + TINY
    scaled = scaled.maximum(scaled.mT)
    level = torch.linalg.eigvalsh(scaled)[:, -1, None, None] * (1 + EIGENVALUE_MARGIN)
    proved = is_positive_definite(down(level - scaled).where(eye > 0, -scaled))
    return up(level * scale)[:, 0, 0].where(finite & proved, math.inf)
