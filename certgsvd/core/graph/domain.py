"""The set of inputs that a claim is about."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from certgsvd.core.errors import InputError
from certgsvd.core.graph.ops import Shape
from certgsvd.core.rigor.ball import Ball
from certgsvd.core.rigor.rounding import down, norm_up, up


def as_numbers(values: Any, what: str) -> Tensor:
    """Real numbers in float64."""
    try:
        if "complex" in str(getattr(values, "dtype", "")):
            raise TypeError("they are complex")
        return torch.as_tensor(values, dtype=torch.float64)
    except (TypeError, ValueError, OverflowError) as error:
        raise InputError(f"{what} must be real numbers, as a tensor, an array or lists ({error})") from error


def as_batch(values: Any, shape: Shape, what: str) -> Tensor:
    """A batch of finite float64 samples. Only axes of length 1 and flatness may differ from the shape."""
    batch = as_numbers(values, what)
    axes = [length for length in batch.shape[1:] if length != 1]
    wanted = [length for length in shape if length != 1]
    reordered = axes != wanted and len(axes) > 1 and len(wanted) > 1
    if not batch.ndim or math.prod(axes) != math.prod(shape) or reordered:
        raise InputError(f"{what} has shape {tuple(batch.shape[1:])} per sample, but it must be {shape}")
    if not batch.isfinite().all():
        raise InputError(f"{what} holds a NaN or an infinity")
    return batch.reshape(len(batch), *shape)


def as_sample(values: Any, shape: Shape, what: str) -> Tensor:
    """One sample as `as_batch` takes them, copied to the CPU."""
    return as_batch(as_numbers(values, what)[None], shape, what)[0].detach().cpu().clone()


@dataclass(frozen=True, eq=False)
class Domain:
    """The inputs x with low ≤ x ≤ high and ‖x − center‖₂ ≤ within. Either part may be left out, or both.

    `low` and `high` are numbers or samples, and `center` is a sample: one input, with no batch axis.
    An entry is *pinned* where its ends are equal. `pinned`, a sample of booleans, also pins entries whose
    ends are neighbouring floats: each stands for one number between them, such as the decimal 0.1. A
    Lipschitz claim then holds whichever that is, for pairs of inputs that share it.
    """

    low: Any = None
    high: Any = None
    center: Any = None
    within: float | None = None
    pinned: Any = None

    def fitted(self, shape: Shape, device: torch.device | None = None) -> Domain:
        """The same set, checked, with float64 tensors of that shape: what the methods below need."""
        if (self.low is None) != (self.high is None) or (self.center is None) != (self.within is None):
            raise InputError("a box needs both ends, and a ball needs both --center and --within")
        low = high = center = pinned = None
        if self.low is not None:
            ends = [as_numbers(end, "the box") for end in (self.low, self.high)]
            low, high = (
                as_sample(end.expand(shape) if end.ndim == 0 else end, shape, "the box").to(device)
                for end in ends
            )
            if (low > high).any():
                raise InputError("the box is empty: its lower end lies above its upper end")
        if self.within is not None:
            center = as_sample(self.center, shape, "the centre").to(device)
            if as_numbers(self.within, "--within").ndim or not 0 < self.within < math.inf:
                raise InputError(f"--within must be a positive number, not {self.within}")
            if low is not None and high is not None and ((center < low) | (center > high)).any():
                raise InputError("the centre lies outside the box: widen --box, or rescale the sample")
        if self.pinned is not None:
            pinned = as_sample(self.pinned, shape, "the mask of pinned inputs").to(device) != 0
            if low is None or high is None or (pinned & (high > up(low))).any():
                raise InputError("a pinned input needs a box whose ends are equal, or neighbouring floats")
        return Domain(low, high, center, None if self.within is None else float(self.within), pinned)

    @property
    def free(self) -> Tensor | None:
        """A mask of the inputs that are not pinned, or None if that is all of them."""
        if self.low is None:
            return None
        free = self.low < self.high if self.pinned is None else (self.low < self.high) & ~self.pinned
        return None if free.all() else free

    def enclosure(self, points: Tensor) -> Ball:
        """A ball around the points (batch, *shape), with any number that a `pinned` entry can stand for."""
        if self.pinned is None:
            return Ball.exact(points)
        thin = Ball.between(self.low, self.high)
        return Ball(thin.mid.where(self.pinned, points), (thin.rad * self.pinned).expand_as(points))

    @property
    def is_bounded(self) -> bool:
        return self.low is not None or self.center is not None

    def middle(self, shape: Shape) -> Tensor:
        """The ball's centre, else the box's, else zeros."""
        if self.center is not None:
            return self.center
        if self.low is not None:
            return (self.low / 2 + self.high / 2).clamp(self.low, self.high)
        return torch.zeros(shape, dtype=torch.float64)

    def hull(self) -> tuple[Tensor, Tensor]:
        """The ends of a box that holds a bounded domain."""
        if self.center is None:
            return self.low, self.high
        low, high = down(self.center - self.within), up(self.center + self.within)
        return (low, high) if self.low is None else (low.maximum(self.low), high.minimum(self.high))

    def contains(self, points: Tensor) -> Tensor:
        """For float64 points (batch, *shape), which are proved to lie in the domain, as (batch,)."""
        inside = points.isfinite().flatten(1).all(1)
        if self.low is not None:
            inside &= ((points >= self.low) & (points <= self.high)).flatten(1).all(1)
        if self.within is not None:
            gap = self.enclosure(points) - Ball.exact(self.center)
            inside &= norm_up(gap.magnitude.flatten(1)) <= self.within
        return inside


EVERYWHERE = Domain()
