import importlib.util

import numpy as np
import pytest

from tests.conftest import require
from tests.frontends.onnx_models import make_model

# The logits are the inputs, so a sample's L∞ distance is half its gap.
X = np.array([[0.9, 0.1], [0.55, 0.45], [0.2, 0.8], [0.75, 0.25]], np.float32)
EPS = ("--eps", "0.25")


@pytest.fixture
def job(tmp_path):
    """The arguments of a radius command for that data."""
    model = make_model("h = Relu(x) y = MatMul(h, w)", (1, 2), w=np.eye(2, dtype=np.float32))
    (tmp_path / "model.onnx").write_bytes(model.SerializeToString())

    def arguments(x=X, y=(0, 0, 0, 0)):
        np.savez(tmp_path / "data.npz", x=x, y=y)
        return "radius", tmp_path / "model.onnx", tmp_path / "data.npz", "--norm", "inf", "--effort", "fast"

    return arguments


def column(document, name):
    return [sample[name] for sample in document["samples"]]


@pytest.mark.parametrize("only", [(), ("--eps-only",)])
def test_each_status(answer, job, only):
    """The last sample is tied at exactly eps, and argmax gives a tie to its label."""
    found = answer(*job(), *EPS, *only)
    assert column(found, "status") == ["certified", "falsified", "misclassified", "unknown"]
    assert found["certified_accuracy"] == 0.25 and column(found, "predicted") == [0, 0, 1, 0]
    radii = column(found, "radius")
    assert radii[2] == 0 and (0.25 if only else 0.396) <= radii[0] < 0.4
    assert found["mean_radius"] == pytest.approx(sum(radii) / 4)


@pytest.mark.parametrize(
    ("share", "status", "verdict"), [(0.25, 0, "proved"), (0.5, 1, "not proved"), (0.51, 1, "refuted")]
)
def test_min_certified(answer, job, share, status, verdict):
    assert answer(*job(), *EPS, "--eps-only", "--min-certified", share, status=status)["verdict"] == verdict


def test_counterexamples_and_certificate(answer, run, job, tmp_path):
    shown = run(*job(), "--limit", 3, "--counterexamples", tmp_path / "x.npz", "-o", tmp_path / "c")
    assert shown.exit_code == 0 and "L∞" in shown.stdout
    saved = np.load(tmp_path / "x.npz")
    points = saved["x"].reshape(-1, 2)
    assert saved["index"].tolist() == [0, 1] and (points.argmax(1) != saved["y"]).all()
    assert (np.abs(points - X[:2].astype(float)).max(1) <= saved["distance"]).all()
    assert "2 of 3 samples" in answer("verify", tmp_path / "c", tmp_path / "model.onnx")["reason"]


def test_auto_lirpa_is_not_called_certified(answer, run, job):
    require(importlib.util.find_spec("auto_LiRPA"), "auto_LiRPA is missing")
    found = answer(*job(), "--limit", 1, "--engine", "auto-lirpa")
    assert not found["certified"] and found["mean_radius"] == pytest.approx(0.4, rel=0.01)
    found = answer(*job(), *EPS, "--engine", "auto-lirpa")
    assert column(found, "status")[0] == "unchecked" and found["certified_accuracy"] == 0
    shown = run(*job(), *EPS, "--engine", "auto-lirpa").stdout
    assert "1 unchecked" in shown and "certified" not in shown


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ({"x": (255 * X).astype(np.uint8)}, (), "--scale"),
        ({}, ("--box", 0, 0.5), "--box"),
        ({"y": [0, 1, 2, 0]}, (), "label"),
        ({"y": [0, -1, 0, 0]}, (), "label"),
        ({}, ("--min-certified", 0.5), "--eps"),
        ({}, (*EPS, "--min-certified", 50), "share"),
        ({}, (*EPS, "--min-certified", 0), "above 0"),
        ({}, ("--eps", 8, "--min-certified", 0.25, "--box", 0, 1), "only 1 across"),
        ({}, ("--eps", "nan"), "--eps"),
        ({}, ("--engine", "auto-lirpa"), "need a proof"),
    ],
)
def test_refusals(run, job, tmp_path, data, options, message):
    result = run(*job(**data), *options, "-o", tmp_path / "c")
    assert result.exit_code == 2 and message in result.stderr
    assert not result.stdout and not (tmp_path / "c").exists()
