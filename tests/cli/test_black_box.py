import matplotlib.image
import numpy as np
import onnx
import pytest
import torch

import certgsvd
from tests.cli.conftest import EXAMPLE, EXAMPLES
from tests.frontends.onnx_models import make_model

SAMPLES = EXAMPLES / "fashion_samples.npz"
FACTORY = """
import numpy as np, torch

class Odd(torch.nn.Module):
    def forward(self, x):
        x = x.detach().numpy()
        return torch.from_numpy(np.sin(x) if x.sum() > -99 else x)

class Single(torch.nn.Module):
    def forward(self, x):
        return torch.tan(x.view(3)) * torch.cos(x.view(3))
"""
BRANCHES = """
y = If(yes) <then_branch = a () => (float[N,3] s) { s = Sin(h) },
             else_branch = b () => (float[N,3] c) { c = Cos(h) }>
"""


@pytest.fixture
def data(tmp_path):
    np.save(tmp_path / "x.npy", torch.rand(12, 3).numpy())
    return tmp_path / "x.npy"


@pytest.fixture(params=["op", "branches", "other domain", "numpy", "one sample"])
def sine(request, tmp_path):
    """The arguments that name sin(x), in a form that cannot be imported."""
    if request.param in ("numpy", "one sample"):
        (tmp_path / "odd.py").write_text(FACTORY)
        return f"{tmp_path}/odd.py:{'Odd' if request.param == 'numpy' else 'Single'}", "--input-shape", 3
    bodies = {
        "op": "t = Tan(x) c = Cos(x) y = Mul(t, c)",
        "branches": "h = Identity(x)" + BRANCHES,
        "other domain": "h = ai.onnx.ml.Imputer<imputed_value_floats = [0.0]>(x) y = Sin(h)",
    }
    model = make_model(bodies[request.param], ("N", 3), yes=np.array(True))
    model.opset_import.add(domain="ai.onnx.ml", version=1)
    onnx.save(model, tmp_path / "sine.onnx")
    return (tmp_path / "sine.onnx",)


def test_both_commands_take_models_that_cannot_be_imported(answer, sine, data):
    document = answer("estimate", sine[0], data, *sine[1:], "--queries", 600)
    assert document["gains"] == pytest.approx([1, 1, 1], abs=0.02)
    assert document["certified_sigma"] is None and "No certified GSVD" in document["notes"][0]
    attacks = answer("attack", sine[0], data, *sine[1:], "--box", 0, 1, "--limit", 3, "--task", "classify")
    top = np.sort(np.load(data)[:3])
    expected = (top[:, 2] - top[:, 1]) / 2**0.5
    assert [sample["distance"] for sample in attacks["samples"]] == pytest.approx(expected, rel=0.03)
    assert attacks["detector"] is None and "at least 10" in attacks["notes"][0]


def test_a_bare_model_normalises_as_an_imported_one_does():
    x, options = torch.rand(2, 1, 28, 28), {"mean": [0.3], "std": [0.4]}
    expected = certgsvd.load(EXAMPLE, **options)(x).float()
    torch.testing.assert_close(certgsvd.load_bare(EXAMPLE, **options)(x), expected, rtol=1e-4, atol=1e-4)


def test_estimate_is_marked_uncertified_beside_the_certified_spectrum(run, answer, tmp_path):
    arguments = "estimate", EXAMPLE, SAMPLES, "--effort", "fast", "--queries", 400
    document = answer(*arguments, "--plot", tmp_path / "spectra.png")
    assert (document["construction"], document["certified"]) == ("estimated", False)
    assert document["distortion"] == [None, None] and document["slack"] == 0.1
    assert document["queries"] <= 400 and document["held_out"] == 20
    assert document["sigma"] == sorted(document["sigma"], reverse=True)
    assert max(document["gains"]) < document["certified_sigma"][0]
    assert matplotlib.image.imread(tmp_path / "spectra.png").std() > 0
    shown = run(*arguments).stdout
    assert "NOT certified" in shown and "certified σ" in shown


def test_saved_counterexamples_replay_on_the_original(run, answer, tmp_path):
    saved, picture = tmp_path / "found.npz", tmp_path / "roc.png"
    arguments = "attack", EXAMPLE, SAMPLES, "--box", 0, 1
    document = answer(*arguments, "--limit", 14, "--counterexamples", saved, "--plot", picture)
    found, clean = np.load(saved), np.load(SAMPLES)["x"]
    assert document["success_rate"] == 1 and found["x"].min() >= 0 and found["x"].max() <= 1
    assert (certgsvd.load(EXAMPLE).original(torch.tensor(found["x"])).argmax(1).numpy() != found["y"]).all()
    gaps = (found["x"].astype(float) - clean[found["index"]]).reshape(len(found["x"]), -1)
    assert found["distance"] == pytest.approx(np.linalg.norm(gaps, axis=1))
    assert 0 <= document["detector"]["auc"] <= 1 and matplotlib.image.imread(picture).std() > 0
    assert "changes the class of 1 of 1" in run(*arguments, "--limit", 1, "--unguided").stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("estimate", "missing.onnx", SAMPLES), "not a file"),
        (("estimate", EXAMPLE, SAMPLES, "--plot", "spectra.txt"), "must end in"),
        (("attack", EXAMPLE, SAMPLES, "--box", 0, 0.5), "lies outside the box"),
        (("attack", EXAMPLE, SAMPLES, "--no-detect", "--plot", "roc.png"), "drop --no-detect"),
    ],
)
def test_refusals(run, arguments, message):
    result = run(*arguments)
    assert result.exit_code == 2 and message in result.stderr
