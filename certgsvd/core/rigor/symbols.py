"""Circular convolutions in the frequency domain, and their proved norm (lemma `convolution-norm`)."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence

import mpmath
import torch
from torch import Tensor

from certgsvd.core.rigor.ball import Ball
from certgsvd.core.rigor.norms import frobenius_norm, largest_eigenvalue, matrix_norm, scaled_near_one
from certgsvd.core.rigor.rounding import TINY, gamma, inflate
from certgsvd.core.rigor.scalar import UpperBound

# A factor from `phases` is within this many roundings of the exact one, in modulus.
PHASE_ROUNDINGS = 16
CHUNK_ENTRIES = 2**20


def half_spectrum(grid: Sequence[int]) -> Tensor:
    """One frequency of each pair ±ω, as (count, axes). A real kernel's other blocks are conjugates."""
    every = torch.tensor(list(itertools.product(*map(range, grid))), dtype=torch.int64)
    return every[flat_position(every, grid) <= flat_position(-every, grid)]


def flat_position(points: Tensor, grid: Sequence[int]) -> Tensor:
    """Where each point (…, axes), wrapped around, comes in the grid's row-major order."""
    strides = [math.prod(grid[axis + 1 :]) for axis in range(len(grid))]
    return (points % points.new_tensor(grid) * points.new_tensor(strides)).sum(-1)


@functools.lru_cache(maxsize=64)
def _roots_of_unity(count: int) -> Tensor:
    with mpmath.workprec(100):
        roots = [complex(mpmath.expjpi(mpmath.mpf(2 * k) / count)) for k in range(count)]
    return torch.tensor(roots, dtype=torch.complex128)


def phases(frequencies: Tensor, offsets: Tensor, grid: Sequence[int]) -> Tensor:
    """exp(2πi·Σ frequency·offset/size), as (frequencies, offsets), for at most three axes."""
    factors = [
        _roots_of_unity(size)[frequencies[:, None, axis] * offsets[None, :, axis] % size]
        for axis, size in enumerate(grid)
    ]
    return functools.reduce(torch.mul, factors)


def circular_norm(taps: Ball, offsets: Tensor, grid: Sequence[int]) -> UpperBound:
    """t ≥ ‖C‖₂ for the convolution C: x ↦ Σₜ taps[t]·x(· + offsets[t]) on a circular grid of that shape.

    The DFT turns C into one matrix for each frequency ω, its symbol Σₜ taps[t]·exp(iω·offsets[t]), and ‖C‖₂
    is their largest norm. `taps` is (taps, groups, out, in), and `offsets` (taps, axes).
    """
    count = len(offsets)
    if count == 1:
        return matrix_norm(taps.rearranged(lambda t: t[0]))
    mid, scale = scaled_near_one(taps)
    moved = frobenius_norm(inflate(taps.rad.sum(0), count) * taps.rad.any())
    if not taps.mid.any():
        return moved
    wide = mid if mid.shape[-2] <= mid.shape[-1] else mid.mT
    lags, sums = _autocorrelation(wide, offsets)
    size = frobenius_norm(inflate(wide.abs().sum(0), count))
    roundings = wide.shape[-1] + count + len(lags) + PHASE_ROUNDINGS + 4
    error = UpperBound.of(2 * gamma(roundings)) * size * size + UpperBound.of(TINY)
    square = UpperBound.of(largest_eigenvalue(_gram_blocks(lags, sums, grid))) + error
    return square.sqrt() * scale + moved


def _autocorrelation(taps: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor]:
    """Lags ℓ and matrices Aₗ such that the symbol's Gram matrix is H + Hᴴ, H = Σ Aₗ·exp(iωℓ)."""
    firsts, seconds = torch.triu_indices(len(taps), len(taps))
    lags, slots = (offsets[seconds] - offsets[firsts]).unique(dim=0, return_inverse=True)
    sums = taps.new_zeros(len(lags), *taps.shape[1:-1], taps.shape[-2])
    for first, own_slots in enumerate(slots.to(taps.device).split(list(range(len(taps), 0, -1)))):
        products = taps[first:] @ taps[first].mT
        products[0] /= 2
        sums.index_add_(0, own_slots, products)
    return lags, sums


def _gram_blocks(lags: Tensor, sums: Tensor, grid: Sequence[int]) -> Iterator[Tensor]:
    size = sums.shape[-1]
    even, odd = (sums + sums.mT).flatten(1), (sums - sums.mT).flatten(1)
    frequencies = half_spectrum(grid)
    # In a random order the peak so far soon stops changing, and with it the failed factorisations.
    order = torch.randperm(len(frequencies), generator=torch.Generator().manual_seed(0))
    for chunk in frequencies[order].split(max(CHUNK_ENTRIES // max(even.shape[1], len(lags)), 4)):
        factors = phases(chunk, lags, grid).to(sums.device)
        real, imaginary = factors.real.contiguous() @ even, factors.imag.contiguous() @ odd
        yield torch.complex(real, imaginary).view(-1, size, size)
