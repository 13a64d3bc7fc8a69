import math

import mpmath
import pytest
import torch

from certgsvd.core.errors import ProofFailure
from certgsvd.core.rigor import norms
from certgsvd.core.rigor.ball import Ball
from certgsvd.core.rigor.rounding import UNIT
from certgsvd.core.rigor.symbols import PHASE_ROUNDINGS, circular_norm, half_spectrum, phases


def exact_norm(matrix):
    with mpmath.workprec(200):
        return max(mpmath.svd_r(mpmath.matrix(matrix.tolist()), compute_uv=False))


@pytest.mark.parametrize("shape", [(1, 1), (1, 7), (7, 1), (6, 6), (4, 9)])
@pytest.mark.parametrize("scale", [1.0, 1e-30, 1e-200, 1e200])
@pytest.mark.parametrize("entries", [norms.BLOCK_ENTRIES, 8])
def test_matrix_norm_brackets_the_exact_one(shape, scale, entries, monkeypatch):
    monkeypatch.setattr(norms, "BLOCK_ENTRIES", entries)
    matrix = scale * torch.randn(shape, dtype=torch.float64)
    bound, exact = float(norms.matrix_norm(Ball.exact(matrix[None]))), exact_norm(matrix)
    assert exact <= bound <= exact * (1 + 1e-12)


@pytest.mark.parametrize("spectrum", [torch.ones(300), torch.linspace(1 - 1e-6, 1, 300), torch.eye(300)[0]])
def test_large_matrices_with_hard_spectra(spectrum):
    rotation = torch.linalg.qr(torch.randn(300, 300, dtype=torch.float64)).Q
    assert 1 <= float(norms.matrix_norm(Ball.exact((rotation * spectrum)[None]))) <= 1 + 1e-9


def test_a_low_estimate_is_never_believed(monkeypatch):
    monkeypatch.setattr(norms, "_estimate", lambda matrix, carefully: 0.5)
    monkeypatch.setattr(norms, "MOST_RETRIES", 3)
    with pytest.raises(ProofFailure):
        norms.largest_eigenvalue([torch.eye(3, dtype=torch.float64)[None]])


@pytest.mark.parametrize("entries", [norms.BLOCK_ENTRIES, 3])
def test_the_radius_counts(entries, monkeypatch):
    monkeypatch.setattr(norms, "BLOCK_ENTRIES", entries)
    ones = torch.ones(1, 3, 3, dtype=torch.float64)
    assert 3.3 <= float(norms.matrix_norm(Ball(ones, ones / 10))) <= 3.3001
    assert 3 <= float(norms.matrix_norm(Ball(0 * ones, ones))) <= 3.0001
    assert float(norms.matrix_norm(Ball.exact(0 * ones))) == 0
    taps = Ball(ones.view(9, 1, 1, 1), ones.view(9, 1, 1, 1) / 10)
    assert 9.9 <= float(circular_norm(taps, torch.arange(9)[:, None], [12])) <= 9.9001


@pytest.mark.parametrize("bad", [math.inf, math.nan])
def test_no_bound_from_an_overflow(bad):
    with pytest.raises(ProofFailure):
        norms.matrix_norm(Ball.exact(torch.tensor([[[1.0, bad]]])))
    with pytest.raises(ProofFailure):
        norms.largest_eigenvalue([torch.eye(2).double()[None], torch.full((1, 2, 2), bad).double()])


def test_phases_are_within_their_stated_error():
    grid, offsets = (7, 12, 5), torch.randint(-20, 20, (4, 3))
    frequencies = half_spectrum(grid)[::9]
    with mpmath.workprec(200):
        for frequency, row in zip(
            frequencies.tolist(), phases(frequencies, offsets, grid).tolist(), strict=True
        ):
            for offset, value in zip(offsets.tolist(), row, strict=True):
                turns = sum(mpmath.mpf(f * o) / n for f, o, n in zip(frequency, offset, grid, strict=True))
                assert abs(mpmath.expjpi(2 * turns) - value) <= PHASE_ROUNDINGS * UNIT


def test_circular_norm_against_the_circulant_matrix():
    taps, offsets = torch.randn(3, 1, 2, 3, dtype=torch.float64), torch.tensor([[-1], [0], [2]])
    shifts = [torch.eye(5, dtype=torch.float64).roll(int(offset), 1) for offset in offsets]
    exact = exact_norm(sum(torch.kron(shift, tap[0]) for shift, tap in zip(shifts, taps, strict=True)))
    assert exact <= float(circular_norm(Ball.exact(taps), offsets, [5])) <= exact * (1 + 1e-11)
