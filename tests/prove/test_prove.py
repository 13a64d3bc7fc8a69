import dataclasses
import itertools
import math
import time
from fractions import Fraction

import numpy as np
import pytest
import torch

import certgsvd
from certgsvd import InputError
from certgsvd.analyses.prove.replay import Replay
from certgsvd.core.options import Arithmetic
from certgsvd.search.trees.engine import WORK
from tests.nets import mlp
from tests.prove.cases import FALSE, TRUE, stated, triangle, write_model

SUM = {"body": "y = MatMul(x, w)", "w": np.float32([[1], [1]])}
# On this box x₀ + x₁ reaches 1 + 0.75·2⁻²³, which float32 rounds up to 1 + 2⁻²³.
SLIVER = [(1, 1), (0, 0.75 * 2**-23)]
CORNER = torch.tensor([[1, 0.75 * 2**-23]], dtype=torch.float64)


def test_a_true_property_is_proved_by_splitting(proof, network):
    assert proof and (proof.verdict, proof.share, proof.arithmetic) == ("proved", 1, "float32")
    assert proof.counterexample is None and proof.leaves > 3 and not proof.remedies
    assert (
        certgsvd.verify(proof.certificate(), network, property=proof.claim).document.claim.kind == "property"
    )
    with pytest.raises(InputError, match="no counterexample"):
        proof.save_counterexample("unused.npz")


def test_a_counterexample_is_a_float32_input_that_violates_the_property(refutation):
    x = refutation.counterexample
    y = triangle(map(Fraction, x.tolist()))
    assert refutation.verdict == "refuted" and not refutation
    assert x.abs().max() <= 1 and x.float().double().equal(x) and y[0] <= -1.5 and y[1] >= 1
    assert refutation.output.tolist() == pytest.approx(list(map(float, y)))


@pytest.mark.parametrize(("limit", "verdict"), [(-2.001, "proved"), (-1.999, "refuted")])
def test_the_verdict_turns_at_the_true_minimum(network, tmp_path, limit, verdict):
    assert certgsvd.prove(network, stated(tmp_path, network, f"(<= Y_0 {limit})")).verdict == verdict


def test_the_original_model_must_confirm_a_counterexample(network, tmp_path, little_work):
    other = dataclasses.replace(network, original=lambda x: 0 * network.original(x))
    answer = certgsvd.prove(other, stated(tmp_path, network, FALSE))
    assert (answer.verdict, answer.counterexample) == ("unknown", None) and "disagree" in answer.reason
    with pytest.raises(InputError, match="no certificate"):
        answer.save(tmp_path / "unknown.cert")


def test_a_tie_violates_only_a_closed_condition(network, tmp_path):
    corner, first = torch.tensor([[1.0, -1.0]], dtype=torch.float64), torch.tensor([0])
    closed, strict = (
        Replay(network, stated(tmp_path, network, f"({sign} Y_1 2)"), Arithmetic.FLOAT32)
        for sign in (">=", ">")
    )
    assert closed(corner * 1.01, first)[0].equal(corner[0]) and strict(corner, first) == [None]


def test_rounding_that_blocks_a_proof_is_named(network, files, little_work):
    answer = certgsvd.prove(network, files / "close.vnnlib")
    assert answer.verdict == "unknown" and answer.share < 1 and not answer.timed_out
    assert "holds in exact arithmetic" in answer.reason and "--arithmetic real" in answer.remedies[0]
    assert certgsvd.prove(network, files / "close.vnnlib", arithmetic="real").verdict == "proved"


def test_a_violation_by_rounding_alone_refutes_only_an_arithmetic_that_covers_it(tmp_path):
    network = certgsvd.load(write_model(tmp_path / "sum.onnx", **SUM))
    claim = stated(tmp_path, network, f"(>= Y_0 {1 + 0.9 * 2**-23})", SLIVER)
    half = dataclasses.replace(network, dtypes=frozenset({torch.float32, torch.float16}))
    for model, arithmetic, counts in [
        (network, "float32", True),
        (network, "real", False),
        (half, "float32", False),
        (half, "float16", True),
    ]:
        replay = Replay(model, claim, Arithmetic(arithmetic))
        assert (replay(CORNER, torch.tensor([0]))[0] is not None) == counts != replay.borderline
    answer = certgsvd.prove(network, claim)
    assert answer.verdict == "refuted" and "only by rounding" in answer.notes[0]
    assert certgsvd.verify(answer.certificate(), network, property=claim).document.claim.executed
    assert certgsvd.prove(network, claim, arithmetic="real").verdict == "proved"


def test_a_pinned_decimal_is_refuted_at_its_nearest_float(network, tmp_path):
    claim = stated(tmp_path, network, "(>= Y_1 1)", [(0.1, 0.1), (-1, 1)])
    answer = certgsvd.prove(network, claim, arithmetic="real")
    assert answer.counterexample[0] == float(np.float32(0.1))
    assert not certgsvd.verify(answer.certificate(), network, property=claim).document.claim.executed


def test_the_inputs_are_those_before_normalisation(files, tmp_path):
    network, box = certgsvd.load(files / "triangle.onnx", mean=[10], std=[2]), [(8, 12), (8, 12)]
    assert certgsvd.prove(network, stated(tmp_path, network, TRUE, box)).verdict == "proved"
    x = certgsvd.prove(network, stated(tmp_path, network, FALSE, box)).counterexample
    assert triangle(((x - 10) / 2).tolist())[0] <= -1.5
    with pytest.raises(InputError, match="normalised already"):
        certgsvd.prove(dataclasses.replace(network, default_normalization=True), tmp_path / "stated.vnnlib")


@pytest.mark.parametrize(
    ("unsafe", "on_logits", "verdict"),
    [
        ("(or (and (<= Y_0 Y_1)) (and (<= Y_0 Y_2)))", True, "proved"),
        ("(or (and (<= Y_1 Y_0)) (and (<= Y_1 Y_2)))", True, "refuted"),
        # The logits are apart, but both probabilities round to 0.
        ("(<= Y_1 Y_2)", False, "refuted"),
        ("(<= Y_0 0.9)", False, "proved"),
    ],
)
def test_a_property_is_about_the_results_of_a_last_softmax(tmp_path, unsafe, on_logits, verdict):
    weights = {"w": np.float32([[1, 0, 0], [0, 1, 1]]), "b": [200.0, 5.0, 0.0]}
    path = write_model(tmp_path / "softmax.onnx", "h = Gemm(x, w, b) y = Softmax(h)", **weights)
    network = certgsvd.load(path)
    answer = certgsvd.prove(network, stated(tmp_path, network, unsafe), effort="fast")
    assert (answer.on_logits, answer.verdict) == (on_logits, verdict) and "softmax" in answer.notes[0]
    certgsvd.verify(answer.certificate(), network)


def test_a_timeout_takes_the_place_of_the_limit_on_work(network, files, monkeypatch):
    for effort in WORK:
        monkeypatch.setitem(WORK, effort, 0)
    assert "--effort thorough" in certgsvd.prove(network, files / "true.vnnlib").remedies
    assert certgsvd.prove(network, files / "true.vnnlib", timeout=1e6).verdict == "proved"
    # Each look at this clock takes a second.
    monkeypatch.setattr(time, "monotonic", itertools.count().__next__)
    answer = certgsvd.prove(network, files / "close.vnnlib", timeout=0.5)
    assert answer.verdict == "unknown" and answer.timed_out and "longer --timeout" in answer.remedies[0]


@pytest.mark.parametrize("timeout", [0, -1, math.nan, math.inf, "1", True])
def test_a_timeout_is_a_positive_number(proof, network, timeout):
    with pytest.raises(InputError, match="timeout must be"):
        certgsvd.prove(network, proof.claim, timeout=timeout)


def test_a_property_must_be_made_for_the_model(proof, network):
    with pytest.raises(InputError, match="make it again for this model"):
        certgsvd.prove(mlp([torch.eye(3)]), proof.claim)
    with pytest.raises(InputError, match="make it again for this model"):
        certgsvd.prove(network, dataclasses.replace(proof.claim, dtype=torch.float16))
    with pytest.raises(InputError, match="not a Domain"):
        certgsvd.prove(network, certgsvd.Domain(0, 1))


@pytest.mark.parametrize(("dtype", "arithmetic"), [(torch.float16, "float16"), (torch.float64, "float32")])
def test_a_module_is_decided_in_its_own_type(tmp_path, dtype, arithmetic):
    module = torch.nn.Linear(1, 1, bias=False, dtype=dtype).eval()
    torch.nn.init.constant_(module.weight, 3)
    network = certgsvd.trace(module, torch.zeros(1, 1, dtype=dtype))
    proof, refutation = (
        certgsvd.prove(network, stated(tmp_path, network, f"(>= Y_0 {limit})", [(0.1, 0.7)]))
        for limit in (2.2, 2)
    )
    x = refutation.counterexample
    assert (proof.verdict, proof.arithmetic) == ("proved", arithmetic)
    assert x.to(dtype).double().equal(x) and 0.1 <= x <= 0.7 and module(x.to(dtype)) >= 2
    for answer in (proof, refutation):
        certgsvd.verify(answer.certificate(), network, property=answer.claim)


def test_progress_shows_the_share_that_is_proved(proof, network):
    seen = []
    certgsvd.prove(network, proof.claim, progress=lambda *shown: seen.append(shown))
    shares = [done for doing, done in seen if doing == f"Splitting: {int(100 * done)}%"]
    assert shares == sorted(shares) and shares[0] < shares[-1] == 1
