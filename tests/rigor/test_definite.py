import math
from fractions import Fraction

import mpmath
import pytest
import torch

from certgsvd.core.errors import ProofFailure
from certgsvd.core.rigor import definite
from certgsvd.core.rigor.gram import gram_above


@pytest.fixture(params=[True, False], ids=["substitution", "residual"], autouse=True)
def both_proofs(request, monkeypatch):
    monkeypatch.setattr(definite, "substitutes", lambda matrices: request.param)


def rational(matrix):
    if matrix.is_complex():
        real, imaginary = matrix.real, matrix.imag
        matrix = torch.cat([torch.cat([real, -imaginary], 1), torch.cat([imaginary, real], 1)])
    return [[Fraction(entry) for entry in row] for row in matrix.tolist()]


def exactly_definite(rows):
    """Gaussian elimination in rational arithmetic."""
    while rows:
        (pivot, *top), *rest = rows
        if pivot <= 0:
            return False
        rows = [
            [entry - row[0] * above / pivot for entry, above in zip(row[1:], top, strict=True)]
            for row in rest
        ]
    return True


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_never_accepts_a_matrix_that_is_barely_indefinite(dtype):
    factors = torch.randn(300, 5, 4, dtype=dtype)
    matrices = definite.mirrored(factors @ factors.mH)
    exact = torch.tensor([exactly_definite(rational(matrix)) for matrix in matrices])
    assert ((torch.linalg.cholesky_ex(matrices).info == 0) & ~exact).any(), "plain Cholesky is fooled"
    assert not (definite.is_positive_definite(matrices) & ~exact).any()
    assert definite.is_positive_definite(matrices + 1e-11 * torch.eye(5)).all()


def test_scales_of_rows_do_not_matter():
    factor = (
        torch.randn(6, 9, dtype=torch.float64) * torch.logspace(-100, 100, 6, dtype=torch.float64)[:, None]
    )
    assert definite.is_positive_definite(factor @ factor.T)


@pytest.mark.parametrize(
    "rows",
    [
        [[math.inf, 5], [5, 1]],
        [[1, 0], [0, math.inf]],
        [[1, 0], [math.nan, 1]],
        [[1, 0], [math.inf, 1]],
        [[math.nan, 0], [0, 1]],
        [[1, 0], [100, 1]],
        [[0, 0], [0, 0]],
        [[5e-324, 0], [5e-324, 5e-324]],
    ],
)
def test_refuses(rows):
    assert not definite.is_positive_definite(torch.tensor(rows, dtype=torch.float64))


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_completion_is_definite_and_tight(dtype):
    for _ in range(20):
        factor, border = torch.randn(4, 4, dtype=dtype), torch.randn(4, 3, dtype=dtype)
        matrix = definite.mirrored(factor @ factor.mH) + 1e-3 * torch.eye(4)
        corner = definite.mirrored(definite.completion(matrix, border))
        whole = torch.cat([torch.cat([matrix, border], 1), torch.cat([border.mH, corner], 1)])
        assert exactly_definite(rational(whole))
        assert torch.allclose(corner, border.mH @ torch.linalg.solve(matrix, border), rtol=1e-7, atol=1e-7)


@pytest.mark.parametrize("diagonal, border", [(-1.0, 1.0), (1.0, math.nan), (1e-200, 1e200)])
def test_completion_fails_loudly(diagonal, border):
    with pytest.raises(ProofFailure):
        definite.completion(*(torch.tensor([[value]], dtype=torch.float64) for value in (diagonal, border)))


def exact_gap(above, factor):
    """above·aboveᵀ or `above`, minus factor·factorᵀ, as rationals."""
    with mpmath.workprec(1200):
        gap = above - mpmath.matrix(factor.tolist()) * mpmath.matrix(factor.tolist()).T
        return min(mpmath.eigsy(gap, eigvals_only=True))


def test_gram_above_holds_every_matrix_of_the_ball():
    for radius in (0.0, 1e-9, 0.1):
        mid = torch.randn(5, 3, dtype=torch.float64)
        gram = gram_above(mid, torch.full((5,), radius * 3**0.5).double())
        corner = mid + 0.999 * radius * torch.randn_like(mid).sign()
        assert exact_gap(mpmath.matrix(gram.tolist()), corner) > 0
    assert torch.allclose(gram_above(mid, 0 * mid[:, 0]), mid @ mid.T, rtol=1e-8)


def test_root_above_a_singular_matrix():
    factor = torch.randint(-9, 9, (5, 2)).double()
    factor[1] = 0
    root = definite.root_above(factor @ factor.T)
    with mpmath.workprec(1200):
        assert exact_gap(mpmath.matrix(root.tolist()) * mpmath.matrix(root.tolist()).T, factor) > 0
    assert torch.allclose(root @ root.T, factor @ factor.T, atol=1e-9)
