import decimal
import math
from fractions import Fraction

import mpmath
import pytest
from hypothesis import given
from hypothesis import strategies as st

from certgsvd.core.errors import ProofFailure
from certgsvd.core.rigor.scalar import ONE, ZERO, UpperBound, text_down, text_up

finite = st.floats(allow_nan=False, allow_infinity=False)
sizes = finite.map(abs)


def just_above(bound, exact):
    return exact <= bound <= exact * (1 + Fraction(1, 10**27))


@given(sizes, sizes)
def test_arithmetic_rounds_up(a, b):
    x, y = UpperBound.of(a), UpperBound.of(b)
    assert just_above(Fraction(x.value), Fraction(a))
    assert just_above(Fraction((x + y).value), Fraction(a) + Fraction(b))
    assert just_above(Fraction((x * y).value), Fraction(a) * Fraction(b))
    assert just_above(Fraction(x.sqrt().value) ** 2, Fraction(a))


@given(sizes)
def test_float_is_the_next_one_at_or_above(a):
    bound = UpperBound.of(a) * UpperBound.of("0.3")
    assert math.nextafter(float(bound), -math.inf) < Fraction(bound.value) <= float(bound)


@given(sizes.filter(bool))
def test_log10_rounds_up(a):
    bound = UpperBound.of(a)
    with mpmath.workprec(300):
        excess = bound.log10 - mpmath.log10(mpmath.mpf(str(bound.value)))
        assert 0 <= excess <= 2 * math.ulp(bound.log10)


def test_exact_results_stay_exact():
    assert UpperBound.of(4).sqrt() == ONE + ONE
    assert ZERO.sqrt() == ZERO * ONE == ZERO
    assert ZERO.log10 == -math.inf


def test_bounds_leave_float64s_range():
    huge, tiny = UpperBound.of("1e300") * UpperBound.of("1e300"), UpperBound.of("1e-600")
    assert (float(huge), float(tiny)) == (math.inf, 5e-324)
    assert 600 <= huge.log10 < 600.000001
    assert huge * tiny == ONE
    assert str(huge) == "1e+600"


def test_the_callers_decimal_context_has_no_effect():
    with decimal.localcontext(prec=2, rounding=decimal.ROUND_FLOOR):
        root = (UpperBound.of(1.5) + UpperBound.of(0.5)).sqrt()
        assert str(root) == "1.41422"
    assert just_above(Fraction(root.value) ** 2, 2)


@pytest.mark.parametrize("number", [math.nan, math.inf, -1e-300, "NaN"])
def test_no_bound_comes_from_a_failed_computation(number):
    with pytest.raises(ProofFailure):
        UpperBound.of(number)


@given(finite)
def test_text_rounds_outward(a):
    low, high = Fraction(text_down(a)), Fraction(text_up(a))
    assert low <= a <= high
    assert high - low <= abs(Fraction(a)) / 10**5


@pytest.mark.parametrize(
    ("number", "low", "high"),
    [(0.1, "0.1", "0.100001"), (100.0, "100", "100"), (999999.5, "999999", "1e+6"), (-0.0, "0", "0")],
)
def test_text_is_short(number, low, high):
    assert (text_down(number), text_up(number)) == (low, high)
