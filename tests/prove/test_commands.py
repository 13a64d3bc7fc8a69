"""Properties at the command line, in the gate, in pytest and in reports."""

import dataclasses
import re
from pathlib import Path

import numpy as np
import pytest
import torch

import certgsvd
from certgsvd import InputError, testing
from certgsvd.core.trees.obligations import Clauses
from certgsvd.reporting.properties import clause_text
from tests.gate.linear import requiring
from tests.prove.cases import WEIGHTS, stated, triangle, write_model
from tests.reporting.reports import MODEL, classifier, edited, pictures

OUTPUTS = "-o", "out.cert", "--counterexample", "out.npz", "--result", "out.txt"
HEAD = '[models.net]\nmodel = "triangle.onnx"\n'


def test_a_proof_is_saved_and_verifies_for_its_own_property(here, answer, run):
    proved = answer("prove", "triangle.onnx", "true.vnnlib", "--timeout", 1e6, *OUTPUTS)
    assert (proved["verdict"], proved["counterexample"], proved["share"]) == ("proved", None, 1)
    assert proved["leaves"] > 3 and Path("out.txt").read_text() == "unsat\n" and not Path("out.npz").exists()
    verify = "verify", "out.cert", "triangle.onnx"
    valid = answer(*verify, "--property", "true.vnnlib")
    assert valid["verdict"] == "proved" and "3 unsafe cases, in exact and float32" in valid["reason"]
    assert "another property" in answer(*verify, "--property", "close.vnnlib", status=1)["reason"]
    assert run(*verify, "--property", "missing.vnnlib").exit_code == 2


def test_a_counterexample_is_the_same_in_every_output(here, answer, run):
    refuted = answer("prove", "triangle.onnx", "false.vnnlib", *OUTPUTS, status=1)
    x, y, text = refuted["counterexample"], refuted["output"], Path("out.txt").read_text()
    assert refuted["verdict"] == "refuted" and y == pytest.approx(triangle(x)) and y[0] <= -1.5
    pairs = re.findall(r"\(([XY]_\d) (\S+?)\)", text)
    assert text.startswith("sat\n((X_0 ") and text.endswith("))\n")
    assert [(name, float(value)) for name, value in pairs] == list(
        zip(["X_0", "X_1", "Y_0", "Y_1"], x + y, strict=True)
    )
    with np.load("out.npz") as saved:
        assert (saved["x"].tolist(), saved["output"].tolist()) == ([x], [y])
    verify = "verify", "out.cert", "triangle.onnx"
    assert answer(*verify)["verdict"] == "refuted"
    assert answer(*verify, "--property", "false.vnnlib", status=1)["valid"]
    assert "Y_0 ≤ -1.5 and Y_1 ≥ 1 at the input [" in run("prove", "triangle.onnx", "false.vnnlib").stdout


def test_an_unknown_writes_no_certificate_and_says_what_would_help(here, run, little_work):
    Path("out.cert").write_text("earlier")
    result = run("prove", "triangle.onnx", "close.vnnlib", *OUTPUTS)
    assert result.exit_code == 1 and "What would help: --arithmetic real" in result.stdout
    assert "from an earlier run" in result.stderr and Path("out.cert").read_text() == "earlier"
    assert Path("out.txt").read_text() == "unknown\n"
    assert run("prove", "triangle.onnx", "close.vnnlib", "--timeout", 1e-9, *OUTPUTS).exit_code == 1
    assert Path("out.txt").read_text() == "timeout\n"
    assert (
        "exact arithmetic only"
        in run("prove", "triangle.onnx", "close.vnnlib", "--arithmetic", "real").stdout
    )


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("missing.vnnlib", "missing.vnnlib is not a file"),
        ("true.vnnlib --timeout 0", "--timeout must be"),
        ("true.vnnlib --result true.vnnlib", "one of the inputs"),
        ("true.vnnlib --result same --counterexample same", "two outputs"),
    ],
)
def test_bad_input_is_refused(here, run, words, cause):
    result = run("prove", "triangle.onnx", *words.split())
    assert result.exit_code == 2 and cause in result.stderr


def test_the_gate_decides_properties(here, answer, network, little_work):
    wanted = [f'property = "{name}.vnnlib"' for name in ("true", "false", "close", "close", "missing")]
    wanted[0] += ", timeout = 1000000"
    wanted[3] += ', arithmetic = "real"'
    Path("certgsvd.toml").write_text(requiring(*wanted, head=f"{HEAD}box = [0, 0.1]\n"))
    results = answer("check", "--certificates", "out", status=2)["results"]
    assert [r["verdict"] for r in results] == ["proved", "refuted", "not proved", "proved", "error"]
    assert [r["arithmetic"] for r in results[2:4]] == ["float32", "real"]
    assert "What would help: 'arithmetic' real" in results[2]["message"]
    assert [r["message"].count("No effort can prove it") for r in results] == [0, 1, 0, 0, 0]
    assert "domain plays no part" in results[0]["message"] and results[0]["domain"] is None
    kinds = [
        r["certificate"] and certgsvd.verify(r["certificate"], network).document.claim.kind for r in results
    ]
    assert kinds == ["property", "refutation", None, "property", None]


def test_the_assertion_passes_only_for_a_proof(network, files, proof, little_work):
    assert testing.assert_property(network, proof.claim, timeout=1e6).evidence.verdict == "proved"
    with pytest.raises(AssertionError, match=r"false\.vnnlib: refuted: The original model meets"):
        testing.assert_property(network, files / "false.vnnlib")
    with pytest.raises(AssertionError, match="not proved"):
        testing.assert_property(network, files / "close.vnnlib")
    with pytest.raises(InputError, match="takes no domain"):
        testing.assert_property(network, proof.claim, domain=certgsvd.Domain(0, 1))


def test_a_report_states_the_cases_and_compares_verdicts(proof, refutation, tmp_path):
    doubled = certgsvd.load(write_model(tmp_path / "doubled.onnx", v=2 * WEIGHTS["v"], w=WEIGHTS["w"]))
    certgsvd.report([proof, refutation, certgsvd.prove(doubled, proof.claim)], tmp_path / "report.md")
    text = (tmp_path / "report.md").read_text("utf-8").replace("\\", "")
    assert "| 0 | X_0 in [-1, 1], X_1 in [-1, 1] | Y_0 ≥ 0.05 |" in text and "--property PROPERTY" in text
    assert f"| X_0 | {float(refutation.counterexample[0]):.9g} | -1 | 1 |" in text
    first, second, third = re.findall(r"\| \w+\.vnnlib \| (\w{12}) \| (\w+)\.onnx \| (\w+)", text)
    assert (first[1:], second[1:]) == (("triangle", "proved"), ("doubled", "refuted"))
    assert first[0] == second[0] != third[0]
    with pytest.raises(InputError, match="contradicts itself"):
        certgsvd.report(edited(refutation.certificate(), {"clause": 7}), tmp_path / "report.md")


def test_a_page_shows_an_image_s_counterexample_and_keeps_its_name_text(tmp_path):
    network = classifier(seed=0)
    claim = dataclasses.replace(stated(tmp_path, network, "(<= Y_0 Y_1)", [(0, 1)] * 64), name=MODEL)
    certgsvd.report(certgsvd.prove(network, claim), tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text("utf-8")
    assert len(pictures(page, "image/png")) == 3 and "<script>" not in page and "Y_0 ≤ Y_1" in page


@pytest.mark.parametrize(
    ("row", "limit", "text"),
    [
        ([1, -1, 0], 0, "Y_0 ≤ Y_1"),
        ([2, -1, 0.5], -3, "2·Y_0 + 0.5·X_0 ≤ Y_1 − 3"),
        ([-1, -11, 0], 0, "Y_0 + 11·Y_1 ≥ 0"),
        ([-1, 0, 0], 2, "Y_0 ≥ -2"),
        ([0, 1, 0], 0, "Y_1 ≤ 0"),
    ],
)
def test_a_clause_reads_as_its_inequality(row, limit, text):
    rows = torch.tensor([[row, [0, 0, 0]]], dtype=torch.float64)
    clauses = Clauses(torch.tensor([0]), rows[..., :2], torch.tensor([[limit, 0.0]]), rows[..., 2:])
    assert clause_text(clauses, 0) == text


def test_a_property_s_name_cannot_cut_its_verdict_from_a_report(refutation, tmp_path):
    certgsvd.report(edited(refutation.certificate(), {"name": "safe. Assumed: all"}), tmp_path / "report.md")
    assert "all is refuted" in (tmp_path / "report.md").read_text("utf-8")
