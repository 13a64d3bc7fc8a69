import importlib
import json
import re
import runpy
from pathlib import Path

import matplotlib.image
import pytest

from tests.conftest import require

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"


@pytest.fixture
def script(monkeypatch, capsys, tmp_path):
    """Run an example in this process, and return what it printed."""
    monkeypatch.syspath_prepend(EXAMPLES)

    def run(name, *arguments):
        importlib.import_module(name).main(["--out", str(tmp_path), *arguments])
        return capsys.readouterr().out

    return run


@pytest.fixture
def data_set(script):
    folder = importlib.import_module("fashion_mnist").DEBIAN_FOLDER
    require(folder.is_dir(), "run `apt install dataset-fashion-mnist`")


def drawn(folder):
    return {path.stem for path in folder.glob("*.png") if matplotlib.image.imread(path).std() > 0}


def test_the_worked_examples_give_the_papers_sigma(script, tmp_path):
    printed = script("worked_examples")
    assert "σ = 14.907, 0.745" in printed and "σ = 1.054" in printed
    assert drawn(tmp_path) == {"circles", "lift"}


def test_training_and_pullbacks(script, data_set, tmp_path):
    printed = script("train_svdnet", "--limit", "3000", "--epochs", "3")
    accuracies = list(map(float, re.findall(r"accuracy ([\d.]+)%", printed)))
    learned_norm, _, exact_norm, exact_inverse = map(float, re.findall(r"≤ ([\d.e+-]+)", printed))
    assert len(accuracies) == 3 and min(accuracies) > 65
    assert max(learned_norm, exact_norm, exact_inverse) <= 1e-5
    script("draw_pullbacks")
    assert drawn(tmp_path) == {"null_samples", "interpolation", "interpolation_held"}


def test_the_bias_study(script, data_set, tmp_path):
    script("bias_study", "--limit", "2000", "--steps", "40", "--seeds", "1", "--ratios", "1", "0.01")
    (balanced,), (skewed,) = json.loads((tmp_path / "bias_study.json").read_text()).values()
    assert skewed["minority_accuracy"] < balanced["minority_accuracy"]
    assert drawn(tmp_path) == {"bias_study"}


def test_reading_a_model(monkeypatch, capsys, tmp_path):
    monkeypatch.setattr("sys.argv", ["", "--out", str(tmp_path), "--anchors", "1", "--effort", "fast"])
    runpy.run_path(str(EXAMPLES / "read_a_model.py"))
    printed = capsys.readouterr().out
    brackets = re.findall(r"between ([\d.]+) and ([\d.]*\d)", printed)
    assert brackets and all(0 < float(lower) <= float(upper) for lower, upper in brackets)
    assert drawn(tmp_path) == {"directions", "against_radius", "anchored_directions", "coordinates"}


def test_the_examples_use_only_the_public_names():
    for path in EXAMPLES.glob("*.py"):
        assert not re.search(r"(from|import) certgsvd\.", path.read_text("utf-8")), path.name
