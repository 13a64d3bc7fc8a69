import math
from dataclasses import replace
from decimal import Decimal
from fractions import Fraction

import pytest
from rich.console import Console

from certgsvd.reporting import terminal
from certgsvd.reporting.advice import Bracket, RadiusBrackets, Spectrum, advise
from certgsvd.reporting.text import percent
from tests.cli.conftest import EXAMPLE


@pytest.mark.parametrize(
    "result, problem, remedy",
    [
        (Bracket(1.0, Decimal(50), "ellipsoid"), "may be loose", "--effort thorough"),
        (Bracket(0.0, Decimal(5), "ellipsoid"), "no slope", "--box"),
        (Bracket(1.0, Decimal(5000), "blocks"), "of no use for robustness", "--method ellipsoid"),
        (Bracket(5e-324, Decimal("9e999999999"), ""), "of no use for robustness", "certgsvd radius"),
        (Bracket(1e9, Decimal("2e9"), "ellipsoid"), "the model itself", "--mean"),
        (Spectrum([1e20, 1.0], "ellipsoid"), "of no use for robustness", "--box"),
        (Spectrum([2.0, 1.0], "gains"), "may be loose", "--construction ellipsoid"),
        (RadiusBrackets([], None, "float32"), "No sample", "labels"),
        (RadiusBrackets([(0.0, 1.0), (0.9, 1.0)], None, "float32"), "1 of 2", "--arithmetic real"),
        (RadiusBrackets([(0.0, math.inf)], 0.1, "real"), "radius 0", "--effort thorough"),
        (RadiusBrackets([(0.0, 1.0)], None, "bfloat16"), "bfloat16 rounds so coarsely", "full float32"),
        (RadiusBrackets([(0.01, 1.0)], None, "tf32"), "far below", "whether TF32's rounding"),
        (
            RadiusBrackets([(0.0, 1.0)], None, "float32", labelled=False),
            "1 of 1 samples have",
            "--arithmetic real",
        ),
        (RadiusBrackets([(0.01, 1.0), (0.01, math.inf)], None, "float32"), "far below", "--effort thorough"),
        (
            RadiusBrackets([(0.4, 1.0), (0.6, 1.0)], 0.5, "float32"),
            "neither certified nor falsified",
            "--box",
        ),
    ],
)
def test_a_loose_result_gets_its_cause_and_a_way_out(result, problem, remedy):
    assert problem in advise(result).problem and remedy in advise(result).remedy


@pytest.mark.parametrize(
    "result",
    [
        Bracket(20.0, Decimal(24), "ellipsoid"),
        Bracket(0.0, Decimal(0), "blocks"),
        Spectrum([2.0, 1.0], "ellipsoid"),
        RadiusBrackets([(0.5, 1.0), (0.1, math.inf)], None, "float32"),
        RadiusBrackets([(0.01, 1.0), (0.0, 0.005)], 0.01, "float32"),
    ],
)
def test_a_useful_result_gets_no_warning(result):
    assert advise(result) is None


@pytest.mark.parametrize("lower, upper", [(3.0, "10"), (0.1, "1.5e400"), (7e300, "7." + "1" * 39 + "e300")])
def test_the_gap_is_rounded_up(lower, upper):
    exact = Fraction(upper) / Fraction(lower)
    assert exact <= Fraction(Bracket(lower, Decimal(upper), "").gap) <= exact * (1 + Fraction(1, 10**20))


def test_a_share_is_rounded_down():
    assert [percent(9999, 10000), percent(2, 3), percent(5, 5)] == ["99.9%", "66.6%", "100%"]


def test_the_terminal_and_the_report_give_the_same_warning(results, written):
    radii = replace(results["radius"], radius=results["radius"].radius / 1e4, eps=None)
    console = Console(width=1000)
    with console.capture() as shown:
        console.print(terminal.of_radii(radii))
    [warning] = [line for line in shown.get().splitlines() if "far below" in line]
    assert warning in written(radii)


def test_piped_output_is_not_wrapped(run, tmp_path):
    model = tmp_path / f"{'long name ' * 20}.onnx"
    model.write_bytes(EXAMPLE.read_bytes())
    first = run("lipschitz", model, "--effort", "fast", "--method", "blocks").stdout.splitlines()[0]
    assert first.startswith(model.name) and "≤ L2 Lipschitz constant ≤" in first and len(first) < 300


def test_a_box_is_not_advised_to_one_who_gave_it():
    assert "--box" not in advise(RadiusBrackets([(0.01, 1.0)], None, "float32", has_box=True)).remedy
