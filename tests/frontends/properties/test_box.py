import math
from fractions import Fraction

import pytest

from certgsvd import read_vnnlib
from certgsvd.core.errors import InputError

DECLARED = "(declare-const X_0 Real) ; the input (one)\n(declare-const Y_0 Real)\n"
BOX = "(assert (>= X_0 -1)) (assert (<= X_0 2))"


@pytest.fixture
def read(tmp_path):
    def read_text(text, shape=(1,), **saving):
        (tmp_path / "p.vnnlib").write_text(DECLARED + text, **saving)
        return read_vnnlib(tmp_path / "p.vnnlib", shape)

    return read_text


@pytest.mark.parametrize(
    "text",
    [
        BOX + "(assert (or (and (>= Y_0 3)) (not (<= Y_0 (* 2 Y_0))))) (check-sat)",
        "(assert (and (< (- 1.0) X_0) (> 2e0 X_0)))",
        "(assert (<= -1 X_0 (/ 4 2)))",
        "(assert (not (or (< X_0 -1) (> (+ X_0 X_0) 4))))",
        BOX + "(assert (<= X_0 5)) (assert (>= X_0 -7))",
        "(assert (or (and (>= X_0 -1) (<= X_0 2) (<= Y_0 0)) (and (< X_0 2.0) (>= X_0 -1) (>= Y_0 1))))",
    ],
)
def test_spellings_of_one_box(read, text):
    box = read(text, encoding="utf-8-sig", newline="\r\n")
    assert (box.low.tolist(), box.high.tolist()) == ([-1], [2])


@pytest.mark.parametrize("number", ["0.1", "-0.1", "0.3", "0.5", "1e-400", "-1e-400", "9007199254740993"])
def test_ends_are_the_nearest_floats_outside(read, number):
    box = read(f"(assert (= X_0 {number}))")
    low, high = box.low.item(), box.high.item()
    assert low <= Fraction(number) < math.nextafter(low, math.inf)
    assert math.nextafter(high, -math.inf) < Fraction(number) <= high


def test_inputs_fill_the_shape_by_number(read):
    box = read(
        "".join(f"(declare-const X_{i} Real)(assert (= X_{i} {i}))" for i in range(11, -1, -1)), (2, 6)
    )
    assert box.low.tolist() == [list(range(6)), list(range(6, 12))]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("(assert (<= X_0 1))", "X_0 has no lower bound"),
        ("(assert (<= 2 X_0 1))", "empty"),
        ("(assert (<= 0 X_0 1e999))", "range of float64"),
        ("(assert (or (<= 0 X_0 1) (<= 2 X_0 3)))", "different input boxes"),
        (BOX + "(assert (or (<= X_0 1) (<= Y_0 3)))", "different input boxes"),
        (BOX + "(assert (<= (* X_0 X_0) 1))", "not linear"),
        (BOX + "(assert (<= X_0 Y_0))", "only a box"),
        (BOX + "(assert (not (= X_0 1)))", "only a box"),
        (BOX + "(assert (<= X_0 (/ 1 0)))", "divides by 0"),
        (BOX + "(assert (<= X_0 1e999999999))", "neither a number"),
        (BOX + "(declare-const X_1 Real)", "2 inputs, but the model takes 1"),
        (BOX + "(declare-network f)", "VNN-LIB 1"),
        (BOX[:-1], "truncated"),
        (BOX + ")", "line 3 closes"),
        ("(" * 5000, "nested"),
    ],
    ids=lambda value: value[-30:],
)
def test_refusals(read, text, message):
    with pytest.raises(InputError, match=message):
        read(text)


def test_acas_xu(corpus):
    box = read_vnnlib(corpus / "acasxu_prop_1.vnnlib", (1, 1, 5)).fitted((1, 1, 5))
    assert box.low.flatten().tolist() == pytest.approx([0.6, -0.5, -0.5, 0.45, -0.5], rel=1e-15)
    assert box.high.flatten().tolist() == pytest.approx([0.679857769, 0.5, 0.5, 0.5, -0.45], rel=1e-15)
