"""Proved spectral norms and eigenvalue bounds (lemma `spectral-norm`)."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from certgsvd.core.errors import ProofFailure
from certgsvd.core.rigor.ball import Ball
from certgsvd.core.rigor.definite import ERROR_MULTIPLE, diagonal, is_positive_definite, product_error
from certgsvd.core.rigor.lanczos import estimate_largest
from certgsvd.core.rigor.rounding import TINY, down, gamma, norm_up, power_of_two_near
from certgsvd.core.rigor.scalar import ZERO, UpperBound

# Up to this size a full eigensolver is quicker than Lanczos steps.
DIRECT_SIZE = 160
POWER_STEPS = 4
MOST_RETRIES = 12
BLOCK_ENTRIES = 2**22


def largest_eigenvalue(batches: Iterable[Tensor]) -> float:
    """t ≥ 0 with A ⪯ t·I, for every Hermitian A in the (count, n, n) batches.

    A Cholesky factorisation of t·I − A is the proof. The t so far is tried on each new batch, and only where
    that fails is an eigenvalue estimated.
    """
    peak = 0.0
    for batch in batches:
        pending, retries = _not_below(batch, peak) if peak else batch, 0
        while len(pending):
            size = pending.shape[-1]
            margin = 2 * ERROR_MULTIPLE * size * product_error(size, pending) * 16**retries
            aim = _estimate(_likely_peak(pending), carefully=retries > 0) * (1 + margin) + TINY
            if not math.isfinite(aim) or retries > MOST_RETRIES:
                raise ProofFailure("an eigenvalue could not be bounded")
            peak = max(peak, aim)
            remaining = _not_below(pending, peak)
            retries = retries + 1 if len(remaining) == len(pending) else 0
            pending = remaining
    return peak


def _not_below(matrices: Tensor, level: float) -> Tensor:
    gaps = -matrices
    diagonal(gaps).copy_(down(diagonal(gaps) + level))
    return matrices[~is_positive_definite(gaps)]


def _random_vectors(matrices: Tensor) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randn(matrices.shape[-1], generator=generator, dtype=torch.float64).to(matrices)


def _likely_peak(matrices: Tensor) -> Tensor:
    vectors = _random_vectors(matrices).expand(matrices.shape[:-1])[..., None]
    growth = diagonal(matrices).amax(-1)
    for _ in range(POWER_STEPS if len(matrices) > 1 else 0):
        vectors = matrices @ (vectors / vectors.norm(dim=1, keepdim=True).clamp(min=TINY))
        growth = vectors.norm(dim=1)[:, 0].maximum(growth)
    return matrices[growth.argmax()]


def _estimate(matrix: Tensor, carefully: bool) -> float:
    if not matrix.sum().isfinite():
        return math.inf
    if carefully or len(matrix) <= DIRECT_SIZE:
        return max(float(torch.linalg.eigvalsh(matrix)[-1]), 0.0)
    # The steps take norms, whose squares would leave float64's range long before the matrix does.
    start, unit = _random_vectors(matrix)[None], float(power_of_two_near(diagonal(matrix).abs().max()))
    scaled = estimate_largest(lambda v: v @ matrix.mT / unit, start, most_steps=256, tolerance=1e-13)
    return float(scaled) * unit


def scaled_near_one(ball: Ball) -> tuple[Tensor, UpperBound]:
    """The midpoint over a power of two, so that its squares neither overflow nor vanish, and that power.

    Entries that underflow here move by less than the TINY that every later bound allows.
    """
    if not ball.is_finite():
        raise ProofFailure("a weight overflowed")
    scale = power_of_two_near(ball.mid.abs().max())
    return ball.mid / scale, UpperBound.of(float(scale))


def frobenius_norm(matrices: Tensor) -> UpperBound:
    """An upper bound on the Frobenius norm of each matrix of a batch."""
    return UpperBound.of(float(norm_up(matrices.flatten(1)).max())) if matrices.any() else ZERO


def matrix_norm(matrices: Ball) -> UpperBound:
    """t ≥ ‖W‖₂ for every W in a ball of shape (count, rows, columns), from the Gram matrix WWᵀ."""
    wide = (
        matrices if matrices.mid.shape[-2] <= matrices.mid.shape[-1] else matrices.rearranged(lambda t: t.mT)
    )
    count, rows, columns = wide.mid.shape
    # Some columns at a time, so that no copy of a large weight is made.
    mids, rads = (part.split(max(BLOCK_ENTRIES // (count * rows), 1), -1) for part in (wide.mid, wide.rad))
    if not all(Ball(mid, rad).is_finite() for mid, rad in zip(mids, rads, strict=True)):
        raise ProofFailure("a weight overflowed")
    moved = _frobenius_of_blocks(rads) if wide.rad.any() else ZERO
    if not wide.mid.any():
        return moved
    scale = power_of_two_near(torch.stack([mid.abs().max() for mid in mids]).max())
    gram = wide.mid.new_zeros(count, rows, rows)
    for block in (mid / scale for mid in mids):
        gram.baddbmm_(block, block.mT)
    size = _frobenius_of_blocks(mid / scale for mid in mids)
    error = UpperBound.of(gamma(columns + 1)) * size * size + UpperBound.of(TINY)
    square = UpperBound.of(largest_eigenvalue([gram])) + error
    return square.sqrt() * UpperBound.of(float(scale)) + moved


def _frobenius_of_blocks(blocks: Iterable[Tensor]) -> UpperBound:
    return frobenius_norm(torch.stack([norm_up(block.flatten(1)) for block in blocks], 1))
