from types import SimpleNamespace

import pytest
import torch

from certgsvd.reporting.failures import Subject, on_bound, on_radii

NETWORK = SimpleNamespace(output_size=4, graph=SimpleNamespace(input=SimpleNamespace(size=100)))


def bound(upper, norm=2, leaves=0):
    return SimpleNamespace(network=NETWORK, upper=upper, norm=norm, leaves=leaves)


def radii(norm=2, task="classify", tolerance=None):
    rule = SimpleNamespace(task=task, tolerance=tolerance)
    return SimpleNamespace(network=NETWORK, norm=norm, rule=rule, correct=torch.tensor([True, False]))


@pytest.mark.parametrize(
    ("found", "verdict", "effort", "start", "goal"),
    [
        (bound(9), "refuted", "fast", "No effort can prove it", "--max 5 "),
        (bound(9), "not proved", "fast", "A higher effort may", "--max 5 "),
        (bound(9), "not proved", "thorough", "The highest effort has not", "--max 5 "),
        (bound(99), "not proved", "fast", "More effort is unlikely", "--max 5 "),
        (bound(99, leaves=8), "not proved", "fast", "A higher effort may", "--max 5 "),
        (bound(9, norm=1), "refuted", "fast", "No effort", "--max 2.5 "),
        (bound(9, norm=torch.inf), "refuted", "fast", "No effort", "--max 0.5 "),
    ],
)
def test_a_failed_constant(found, verdict, effort, start, goal):
    advice = on_bound(found, 5, verdict, effort, Subject())
    assert advice.startswith(start) and f"certgsvd harden MODEL TRAINING_DATA {goal}" in advice


@pytest.mark.parametrize(
    ("found", "goal"),
    [
        (radii(torch.inf), "--eps 1 "),
        (radii(task="multilabel"), "--task multilabel --eps 0.1 "),
        (radii(task="regression", tolerance=0.3), "--task regression --max 3 "),
    ],
)
def test_failed_radii(found, goal):
    assert f"TRAINING_DATA {goal}" in on_radii(found, 0.1, 1, "refuted", "fast", Subject())


def test_hardening_is_not_advised_where_accuracy_is_what_lacks():
    advice = on_radii(radii(), 0.1, 0, "refuted", "fast", Subject())
    assert "misclassified" in advice and "harden" not in advice


def test_a_model_file_cannot_be_trained_and_options_are_quoted():
    options = {"model": "a.onnx", "data": "my test.npz", "box": (0.0, 1.0), "mean": [0.5, 0.25], "seed": 3}
    assert on_radii(radii(), 0.1, 1, "refuted", "fast", Subject(options)).endswith(
        "FILE.py:FACTORY TRAINING_DATA --weights CHECKPOINT --input-shape SHAPE --mean 0.5,0.25 --box 0 1 "
        "--held-out 'my test.npz' --eps 0.1 -o hardened.safetensors"
    )
