"""Tensors of intervals in midpoint-radius form (lemma `ball-arithmetic`)."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from certgsvd.core.rigor.rounding import UNIT, down, gamma, inflate, up


@dataclass(frozen=True)
class Ball:
    """The float64 tensors within `rad` of `mid`, entry by entry.

    For a ∈ A, b ∈ B and each operation ∘, the exact a ∘ b lies in A ∘ B. An overflow leaves an infinity or
    a NaN behind, so a conclusion needs `is_finite`, or a comparison in the direction that a NaN fails.
    """

    mid: Tensor
    rad: Tensor

    @staticmethod
    def exact(value: Tensor) -> Ball:
        value = value.to(torch.float64)
        return Ball(value, torch.zeros_like(value))

    @staticmethod
    def between(low: Tensor, high: Tensor) -> Ball:
        mid = low / 2 + high / 2
        return Ball(mid, up(torch.maximum(high - mid, mid - low)))

    @property
    def low(self) -> Tensor:
        return self._unless_overflowed(down(self.mid - self.rad))

    @property
    def high(self) -> Tensor:
        return self._unless_overflowed(up(self.mid + self.rad))

    @property
    def magnitude(self) -> Tensor:
        """An upper bound on each entry's absolute value."""
        return up(self.mid.abs() + self.rad)

    @property
    def least_magnitude(self) -> Tensor:
        """A lower bound on each entry's absolute value."""
        return self._unless_overflowed(down(self.mid.abs() - self.rad).clamp(min=0))

    def _unless_overflowed(self, bound: Tensor) -> Tensor:
        # A partial sum can overflow though the whole sum is small, or has the other sign.
        return bound.masked_fill(self.mid.isinf(), math.nan)

    def is_finite(self) -> bool:
        return bool(self.mid.isfinite().all() & self.rad.isfinite().all())

    def rearranged(self, move: Callable[[Tensor], Tensor]) -> Ball:
        """Apply a function that only moves, copies or drops entries."""
        return Ball(move(self.mid), move(self.rad))

    def __neg__(self) -> Ball:
        return Ball(-self.mid, self.rad)

    def __add__(self, other: Ball) -> Ball:
        mid = self.mid + other.mid
        return Ball(mid, inflate(self.rad + other.rad + UNIT * mid.abs(), 3))

    def __sub__(self, other: Ball) -> Ball:
        return self + -other

    def __mul__(self, other: Ball) -> Ball:
        mid = self.mid * other.mid
        spread = self.mid.abs() * other.rad + self.rad * other.magnitude
        return Ball(mid, inflate(spread + UNIT * mid.abs(), 4))

    def __matmul__(self, other: Ball) -> Ball:
        terms = self.mid.shape[-1]
        spread = self.mid.abs() @ inflate(other.rad + gamma(terms) * other.mid.abs(), 2)
        return Ball(self.mid @ other.mid, inflate(spread + self.rad @ other.magnitude, terms + 1))

    def sum(self, axis: int, keepdim: bool = False) -> Ball:
        terms = self.mid.shape[axis]
        spread = (self.rad + gamma(terms) * self.mid.abs()).sum(axis, keepdim)
        return Ball(self.mid.sum(axis, keepdim), inflate(spread, terms + 2))

    def row_mean(self) -> Ball:
        """The mean along the last axis, which shrinks to length 1."""
        share = self.mid.new_full((), 1 / self.mid.shape[-1])
        return self.sum(-1, keepdim=True) * Ball.between(down(share), up(share))
