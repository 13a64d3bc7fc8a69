"""Proved positive definiteness, for batches of real or complex float64 matrices (lemma `cholesky`).

Only lower triangles are read: a matrix here *is* the Hermitian matrix with that lower triangle and
the real part of that diagonal. So a caller's error bound must cover the mirrored entries too.
"""

import torch
from torch import Tensor

from certgsvd.core.errors import ProofFailure
from certgsvd.core.rigor.rounding import TINY, down, gamma, inflate, up


def diagonal(matrices: Tensor) -> Tensor:
    """The real part of the diagonal, as a view that can be written to."""
    return matrices.diagonal(dim1=-2, dim2=-1).real


def add_to_diagonal_(matrices: Tensor, amounts: Tensor) -> Tensor:
    """Raise the diagonal in place by at least those amounts."""
    diagonal(matrices).copy_(up(diagonal(matrices) + amounts))
    return matrices


def mirrored(matrices: Tensor) -> Tensor:
    """The Hermitian matrices that the lower triangles stand for."""
    below = matrices.tril(-1)
    whole = below + below.mH
    diagonal(whole).copy_(diagonal(matrices))
    return whole


def product_error(terms: int, like: Tensor) -> float:
    """The error of a sum of that many products of `like`'s dtype, relative to the sum of their moduli."""
    return 3 * gamma(2 * terms + 8) if like.is_complex() else gamma(terms + 4)


def cover(squares: Tensor, relative: float, size: int) -> Tensor:
    """A diagonal above every Hermitian E of that size with |Eᵢⱼ| ≤ relative·√(squaresᵢ·squaresⱼ)."""
    return inflate((squares + TINY) * (relative * size), 3)


def is_positive_definite(matrices: Tensor) -> Tensor:
    """For each A of (…, n, n), whether A ≻ 0 is proved. False may also mean: too close to call."""
    return _factor(matrices, matrices.shape[-1])[1]


def completion(matrices: Tensor, borders: Tensor) -> Tensor:
    """For A (…, n, n) and B (…, n, k), T (…, k, k) just above BᴴA⁻¹B: A ≻ 0 and [[A, B], [Bᴴ, T]] ⪰ 0."""
    inner, size = matrices.shape[-1], matrices.shape[-1] + borders.shape[-1]
    lower, proved = _factor(matrices, size)
    if not proved.all():
        raise ProofFailure("a matrix that must be positive definite could not be proved so")
    solved = torch.linalg.solve_triangular(lower, borders, upper=False)
    corner = solved.mH @ solved
    squares, error = diagonal(corner), product_error(inner, matrices)
    proved = squares.isfinite().all()
    if not substitutes(matrices):
        proved &= _is_small(borders - lower @ solved, diagonal(matrices), squares, error).all()
    if not proved:
        raise ProofFailure("a triangular solve overflowed or was inaccurate")
    return add_to_diagonal_(corner, cover(squares, ERROR_MULTIPLE * error, size))


def root_above(matrices: Tensor) -> Tensor:
    """For matrices A ⪰ 0 of (…, n, n), lower triangles L with LLᴴ ⪰ A."""
    size = matrices.shape[-1]
    # Four times the shift that the factorisation takes off again, so that a singular A succeeds too.
    margin = cover(diagonal(matrices).abs(), 4 * ERROR_MULTIPLE * product_error(size, matrices), size)
    lower, proved = _factor(add_to_diagonal_(matrices.clone(), margin), size)
    if not proved.all():
        raise ProofFailure("a matrix that must be positive semidefinite could not be factored")
    return lower


# One product error for the factorisation, one for checking its residual, and room for the second order.
ERROR_MULTIPLE = 3


def substitutes(matrices: Tensor) -> bool:
    """Whether the device's Cholesky and triangular solves are plain substitution, in some order.

    GPU libraries invert diagonal blocks instead, so there the residuals are checked.
    """
    return matrices.device.type == "cpu"


def _factor(matrices: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """Cholesky factors after a shift that pays for these rows' errors within a matrix of that size."""
    squares, error = diagonal(matrices), product_error(matrices.shape[-1], matrices)
    shifted = matrices.clone()
    lowered = down(squares - cover(squares.abs(), ERROR_MULTIPLE * error, size))
    shifted.diagonal(dim1=-2, dim2=-1).copy_(lowered)
    lower, failures = torch.linalg.cholesky_ex(shifted)
    # An infinity or a NaN anywhere in a row, of the matrix or of its factor, reaches that row's pivot.
    pivots = diagonal(lower)
    proved = (failures == 0) & (pivots.isfinite() & (pivots > 0)).all(-1)
    if not substitutes(matrices):
        proved &= _is_small((shifted - lower @ lower.mH).tril(), squares, squares, error)
    return lower, proved


def _is_small(residuals: Tensor, row_squares: Tensor, column_squares: Tensor, relative: float) -> Tensor:
    rows, columns = ((squares + TINY).sqrt() for squares in (row_squares, column_squares))
    return (residuals.abs() <= relative * rows[..., :, None] * columns[..., None, :]).flatten(-2).all(-1)
