import math
from dataclasses import replace
from decimal import Decimal
from fractions import Fraction

import numpy as np
import onnx
import pytest
from rich.console import Console

from certgsvd.options import Effort, Method
from certgsvd.reporting import advice, derivatives, ranges, terminal
from certgsvd.reporting.advice import Bracket, RadiusBrackets, Spectrum, Tried, advise
from certgsvd.reporting.text import percent
from tests.cli.conftest import EXAMPLE
from tests.frontends.onnx_models import make_model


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


def test_a_method_is_not_advised_to_one_who_tried_it():
    loose = Bracket(1.0, Decimal(5000), "blocks")
    assert "--method" not in advise(loose, Tried(Effort.FAST, method=Method.ELLIPSOID)).remedy
    assert "--method ellipsoid" in advise(loose, Tried(Effort.THOROUGH, method=Method.BLOCKS)).remedy


def test_a_certificate_does_not_say_its_effort():
    assert "--effort thorough, if the run used less" in advise(Bracket(1.0, Decimal(50), "ellipsoid")).remedy


@pytest.mark.parametrize("command", ["lipschitz", "gsvd", "range", "jacobian", "radius"])
def test_a_run_is_not_advised_the_work_that_it_had(command, run, tmp_path, monkeypatch):
    model, data = tmp_path / "net.onnx", tmp_path / "x.npy"
    onnx.save(make_model("y = MatMul(x, a)", ("N", 2), a=np.float32([[2, 0], [0, 1]])), model)
    np.save(data, np.float32([[0.5, 0.25]]))
    # Every result then counts as loose.
    for module, name in (
        (advice, "LOOSE_GAP"),
        (advice, "LOOSE_RADII"),
        (ranges, "LOOSE"),
        (derivatives, "LOOSE"),
    ):
        monkeypatch.setattr(module, name, -1)

    def remedy(*options):
        said = run(command, model, *[data] * (command == "radius"), "--box", 0, 1, *options).stdout
        [line] = [line for line in said.splitlines() if line.startswith("What would help")]
        return line

    assert "--effort thorough;" in remedy("--effort", "fast")
    assert "--effort" not in remedy("--effort", "thorough")
    if command in ("range", "jacobian"):
        assert remedy("--timeout", 100).startswith("What would help: a longer --timeout; a smaller")
