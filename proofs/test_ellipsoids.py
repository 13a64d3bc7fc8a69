"""The algebraic steps of ellipsoids.md, and of `ellipsoid-construction`, checked symbolically."""

import pytest
import sympy
from sympy import I, Matrix, diag, eye, symbols


def is_zero(expression):
    return Matrix([expression]).applyfunc(lambda entry: sympy.cancel(sympy.expand(entry))).is_zero_matrix


def real_matrix(name, rows, columns):
    return Matrix(rows, columns, symbols(f"{name}:{rows * columns}", real=True))


def test_sector_relaxation_holds_exactly_the_slopes_between_its_ends():
    a, b, slope, z = symbols("a b slope z", real=True)
    center, radius = (a + b) / 2, (b - a) / 2
    assert is_zero((radius * z) ** 2 - (slope * z - center * z) ** 2 - (slope - a) * (b - slope) * z**2)


def test_sector_step_sums_the_constraints():
    G, u, w = real_matrix("g", 2, 2), real_matrix("u", 2, 1), real_matrix("w", 2, 1)
    r, d = symbols("r:2", positive=True), symbols("d:2", positive=True)
    A, z = eye(2) - G.T * diag(*d).inv() * G, G * u
    used = u.dot(A * u) + sum(w[i] ** 2 / (r[i] ** 2 * d[i]) for i in range(2))
    spare = sum(((r[i] * z[i]) ** 2 - w[i] ** 2) / (r[i] ** 2 * d[i]) for i in range(2))
    assert is_zero(u.dot(u) - used - spare)


def test_sector_step_is_woodburys_identity():
    G, D = real_matrix("g", 2, 2), diag(*symbols("d:2", positive=True))
    A, room = eye(2) - G.T * D.inv() * G, D - G * G.T
    assert is_zero(A * (room.det() * eye(2) + G.T * room.adjugate() * G) - room.det() * eye(2))


def test_linear_step_magnitudes_factor():
    Phi, lengths = real_matrix("p", 2, 3), real_matrix("l", 3, 1)
    assert is_zero(Phi * (lengths * lengths.T) * Phi.T - (Phi * lengths) * (Phi * lengths).T)


def test_factor_step_is_cauchy_schwarz_over_three_parts():
    """For a readout that meets the parts by h, e and f, the gap is a sum of squares."""
    h, e, f, u, w = symbols("h e f u w", real=True)
    room, reserve, noise = symbols("room reserve noise", positive=True)
    matrix = h**2 / room + e**2 / reserve + f**2 * noise
    budget = room * u**2 + reserve * u**2 + w**2 / noise
    parts = [(h, u, room), (e, u, reserve), (f, w, 1 / noise)]
    squares = sum(
        (a * q * y - b * p * x) ** 2 / (p * q) for i, (a, x, p) in enumerate(parts) for b, y, q in parts[:i]
    )
    assert is_zero(matrix * budget - (h * u + e * u + f * w) ** 2 - squares)


def circulant(taps, size, stride=1):
    """Output j reads stride·j + offset, around the circle."""
    return Matrix(
        size // stride,
        size,
        lambda j, k: sum(tap for offset, tap in taps.items() if (stride * j + offset - k) % size == 0),
    )


def modes(size):
    """The unitary matrix whose columns are the modes, for a size that divides 4."""
    return Matrix(size, size, lambda j, k: I ** (4 // size * j * k)) / sympy.sqrt(size)


def test_frequency_embedding_needs_its_mask():
    first, second = ({q: symbols(f"{name}{q + 1}") for q in (-1, 0, 1)} for name in "pq")
    padded = [Matrix(3, 3, lambda j, k, taps=taps: taps.get(k - j, 0)) for taps in (first, second)]
    masked = circulant(second, 4) * diag(1, 1, 1, 0) * circulant(first, 4)
    assert is_zero(masked[:3, :3] - padded[1] * padded[0])
    assert not is_zero((circulant(second, 4) * circulant(first, 4))[:3, :3] - padded[1] * padded[0])


@pytest.mark.parametrize("stride", [1, 2, 4])
def test_frequency_blocks_take_the_mean_over_aliases(stride):
    taps, blocks = {q: symbols(f"p{q + 1}", real=True) for q in (-1, 0, 1)}, symbols("m:4", real=True)
    coarse = 4 // stride
    Phi = modes(coarse).H * circulant(taps, 4, stride) * modes(4)
    K = [sum(tap * I ** (k * q) for q, tap in taps.items()) for k in range(4)]
    means = [
        sum(K[k] * blocks[k] * K[k].conjugate() for k in range(n, 4, coarse)) / stride for n in range(coarse)
    ]
    assert is_zero(Phi * diag(*blocks) * Phi.H - diag(*means))


def test_frequency_blocks_hand_over_with_half_the_spectrum():
    A, (m0, m1, m2) = real_matrix("a", 2, 4), symbols("m:3", real=True)
    S = [A * Matrix([I ** (k * j) for j in range(4)]) for k in range(3)]
    half = m0 * S[0] * S[0].H + 2 * m1 * S[1] * S[1].H + m2 * S[2] * S[2].H
    dense = A * modes(4) * diag(m0, m1, m2, m1) * modes(4).H * A.T
    assert is_zero(dense - (half + half.conjugate()) / 8)


def test_ellipsoid_construction_is_a_congruence():
    U, G, sigma = real_matrix("u", 2, 2), real_matrix("g", 2, 2), diag(*symbols("sigma:2", positive=True))
    s, eps = symbols("s eps", positive=True)
    B = s * sigma.inv() * U.T * G
    condition = (1 - eps) * sigma**2 - s**2 * U.T * G * G.T * U
    assert is_zero(sigma * ((1 - eps) * eye(2) - B * B.T) * sigma - condition)
