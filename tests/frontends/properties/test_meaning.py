"""A property means what its formula does, in rationals."""

import math
import random
from fractions import Fraction

import pytest
import torch

from certgsvd import Domain, InputError, Property
from tests.frontends.properties.oracle import NAMES, excess, model, random_formula, reader, text_of, value_of

BOX = ("and", ("<=", "-1", "X_0", "1"), ("<=", "-1", "X_1", "1"))
NUMBERS = ["0", "1", "-1", "0.5", "2", "3", "0.1"]
GRID = [Fraction(n, 2) for n in (-3, -2, -2, -1, 0, 0, 1, 2, 2)]
NETWORK = (
    "(vnnlib-version <2.0>) (declare-network f (declare-input X real [1, 2]) (declare-output Y real [2,1]))"
)
INDEXED = {"X_0": "X[0,0]", "X_1": "X[0, 1]", "Y_0": "Y [0,0]", "Y_1": "Y[ 1 , 0 ]", "(= ": "(== "}


@pytest.fixture
def read(tmp_path):
    return reader(tmp_path)


def tensor(values):
    return torch.tensor([float(value) for value in values], dtype=torch.float64)


def stated(formula, source, read):
    text = f"(assert {text_of(BOX)}) (assert {text_of(formula)})"
    if source == "version 2":
        for old, new in INDEXED.items():
            text = text.replace(old, new)
        return read(NETWORK + text)
    if source == "version 1":
        return read(text)

    def unsafe(x, y):
        return value_of(lifted(formula), dict(zip(NAMES, [*x, *y], strict=True)) | {"zero": 0 * x[0]})

    return Property.of(model(), Domain(-1, 1), unsafe=unsafe)


def lifted(tree):
    """With no comparison of bare numbers, which Python would decide by itself."""
    if tree[0] in ("and", "or", "not", "=>"):
        return (tree[0], *map(lifted, tree[1:]))
    return (tree[0], *(("+", side, "zero") for side in tree[1:]))


@pytest.mark.parametrize("source", ["version 1", "version 2", "python"])
def test_random_formulas(read, source):
    rng, seen = random.Random(source), []
    for _ in range(120):
        formula = random_formula(rng, NUMBERS, rng.randint(0, 2))
        points = [rng.choices(GRID, k=4) for _ in range(15)]
        truths = [value_of(("and", BOX, formula), dict(zip(NAMES, p, strict=True))) for p in points]
        try:
            claim = stated(formula, source, read)
        except InputError as error:
            assert "no condition" in str(error) or ("say nothing" in str(error) and not any(truths))
            continue
        for point, truth in zip(points, truths, strict=True):
            assert claim.violated_by(tensor(point[:2]), tensor(point[2:])) == truth, (formula, point)
            # Off the grid no comparison is a tie, so there the clauses must say just what the formula does.
            moved = [value + Fraction(rng.randint(-(10**6), 10**6), 10**9) for value in point]
            holds = value_of(("and", BOX, formula), dict(zip(NAMES, moved, strict=True)))
            assert (excess(claim, moved[:2], moved[2:]) <= 0) == holds, (formula, moved)
            assert not truth or excess(claim, point[:2], point[2:]) <= 0, (formula, point)
        seen += truths
    assert 300 < sum(seen) < len(seen) - 300


@pytest.mark.parametrize("digits", [1, 6, 20])
def test_rows_hold_their_boundary_and_little_more(read, digits):
    rng = random.Random(digits)
    for _ in range(40):
        names = [*rng.sample(NAMES[:3], rng.randint(0, 3)), "Y_1"]
        *weights, limit = (f"{rng.choice('+-')}{rng.randint(1, 10**digits)}e-{digits}" for _ in [*names, 0])
        left = ("+", *(("*", weight, name) for weight, name in zip(weights, names, strict=True)))
        box = "(assert (or (= X_0 0) (<= -70.1 X_0 0.3))) (assert (<= -0.7 X_1 90.3))"
        claim = read(f"{box} (assert (<= {text_of(left)} {limit}))")
        assert len(claim.clauses) == 2 or digits == 20
        for _ in range(8):
            x = [Fraction(rng.choice(["-70.1", "0.3"])), Fraction(rng.choice(["-0.7", "90.3"]))]
            y = [Fraction(rng.choice([-(10**6), -1, 0, 1, 10**6])), Fraction(0)]
            gap = Fraction(limit) - value_of(left, dict(zip(NAMES, x + y, strict=True)))
            y[1] = gap / Fraction(weights[-1])
            assert excess(claim, x, y) <= 0
            y[1] += (100 + abs(y[0]) + abs(y[1])) / 10**14 / Fraction(weights[-1])
            assert excess(claim, x, y) > 0


def test_several_inexact_coefficients_of_outputs(read):
    rng = random.Random(0)
    for _ in range(30):
        weights = [Fraction(rng.randint(-(10**20), 10**20), 10**20) for _ in range(6)]
        terms = " ".join(f"(* (/ {w.numerator} {w.denominator}) Y_{j})" for j, w in enumerate(weights))
        claim = read(f"(assert (= X_0 0)) (assert (<= (+ {terms}) 0))", model((1,), 6))
        assert len(claim.clauses) <= 6
        for _ in range(4):
            y = [Fraction(rng.choice([-1, -1, -1, 1])) for _ in range(5)]
            y.insert(0, -sum(w * v for w, v in zip(weights[1:], y, strict=True)) / weights[0])
            assert excess(claim, [0], y) <= 0


@pytest.mark.parametrize("number", ["0.1", "-0.3", "0.5", "1e-400", "0." + "3" * 40, "(/ 1 3)"])
def test_ends_and_limits_are_the_nearest_floats_outside(read, number):
    claim = read(f"(assert (= X_0 {number})) (assert (= Y_0 {number}))", model((1,), 1))
    exact = Fraction(1, 3) if "/" in number else Fraction(number)
    limits = dict(
        zip(claim.clauses.outputs.flatten().tolist(), claim.clauses.limits[0].tolist(), strict=True)
    )
    for low, high in ((claim.low.item(), claim.high.item()), (-limits[-1], limits[1])):
        assert low <= exact < math.nextafter(low, math.inf)
        assert math.nextafter(high, -math.inf) < exact <= high


def test_long_decimals_are_compared_exactly(read):
    claim = read(f"(assert (= X_0 0)) (assert (>= Y_0 1.{'0' * 50}1))", model((1,), 1))
    assert not claim.violated_by(tensor([0]), tensor([1]))
    assert claim.violated_by(tensor([0]), tensor([1 + 2**-52]))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize(
    ("relation", "low", "high"),
    [("<=", "0.1", "0.7"), ("<", "-0.5", "1"), ("<=", "-0.5", "1"), ("<", "0.3", "0.9")],
)
def test_nearest_inputs_are_the_last_floats_inside(read, dtype, relation, low, high):
    formula = (relation, low, "X_0", high)
    claim = read(f"(assert {text_of(formula)}) (assert (<= Y_0 0))", model((1,), 1, [dtype]))
    for far in (-1e300, 1e300):
        x = claim.nearest_input(tensor([far]), 0)
        past = x.to(dtype).nextafter(tensor([far]).to(dtype)).double()
        for point, inside in ((x, True), (past, False)):
            assert value_of(formula, {"X_0": Fraction(point.item())}) == inside
            assert claim.violated_by(point, tensor([0])) == inside
    assert claim.nearest_input(tensor([0.55]), 0).equal(tensor([0.55]).to(dtype).double())
    assert claim.violated_by(tensor([0.55]), tensor([0])) == (dtype == torch.float64)


@pytest.mark.parametrize("bounds", ["(= X_0 0.1)", "(= X_0 0.7)", "(< 0.3 X_0 0.3000000001)"])
def test_an_interval_without_a_float_takes_the_nearest(read, bounds):
    claim = read(f"(assert {bounds}) (assert (<= Y_0 0))", model((1, 1), 1, [torch.float16, torch.float32]))
    nearest = torch.tensor([[round(claim.low.item(), 1)]], dtype=torch.float32)
    assert claim.violated_by(nearest, tensor([0]))
    for far in (-1.0, 1.0):
        assert claim.nearest_input(torch.tensor([[far]]), 0).equal(nearest.double())
        assert not claim.violated_by(nearest.nextafter(torch.tensor(far)), tensor([0]))


def test_clauses_share_their_boxes(read):
    boxes = "(assert (or (<= 0 X_0 1) (<= 2 X_0 3) (and (<= X_0 1.00) (<= -5 X_0) (<= (/ 0 2) X_0))))"
    claim = read(f"{boxes} (assert (or (<= Y_0 0) (<= 1 Y_0 2)))", model((1,), 1))
    assert (claim.low.tolist(), claim.high.tolist()) == ([[0], [2]], [[1], [3]])
    assert claim.clauses.regions.tolist() == [0, 0, 1, 1, 0, 0]
    assert claim.clauses.inputs is None and not claim.notes
    assert [claim.nearest_input(tensor([1.5]), clause).item() for clause in (1, 2)] == [1, 2]


def test_what_is_not_finite_is_no_counterexample(read):
    claim = read("(assert (<= 0 X_0 1)) (assert (<= Y_0 0))", model((1,), 2))
    for x, y in ([math.nan], [0, 0]), ([0], [-math.inf, 0]), ([0], [0, math.nan]):
        assert not claim.violated_by(tensor(x), tensor(y))
    with pytest.raises(InputError, match="1 inputs and 2 outputs"):
        claim.violated_by(tensor([0, 0]), tensor([0]))
