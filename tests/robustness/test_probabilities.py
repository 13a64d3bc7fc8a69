"""Models with one output that is not a logit."""

import pytest
import torch

import certgsvd
from tests.nets import build

X = torch.tensor([[-1.0, 0.5], [2.0, 0.5]])


def second(b, x):
    return b.rearrange(x, lambda positions: positions[1:])


def sigmoid(b, x):
    return b.activation(x, "sigmoid")


PROBABILITIES = {
    "of a softmax": lambda b, x: second(b, b.softmax(x, 0)),
    "of two sigmoids": lambda b, x: second(b, sigmoid(b, x)),
    "clamped": lambda b, x: b.activation(sigmoid(b, second(b, x)), "clamp", 0.01, 0.99),
    "of an ensemble": lambda b, x: b.dense(sigmoid(b, x), torch.full((1, 2), 0.5)),
    "of a log-softmax": lambda b, x: second(b, b.softmax(x, 0, log=True)),
    "log-sigmoid": lambda b, x: b.affine(b.activation(second(b, x), "softplus"), scale=-1.0),
}
LOGITS = {
    "centred": lambda b, x: b.affine(sigmoid(b, second(b, x)), shift=-0.5),
    "tanh": lambda b, x: b.activation(second(b, x), "tanh"),
    "relu": lambda b, x: b.activation(second(b, x), "relu"),
    "softplus": lambda b, x: b.affine(b.activation(second(b, x), "softplus"), scale=-1.0, shift=0.7),
}


@pytest.mark.parametrize("name", PROBABILITIES)
def test_a_probability_is_not_read_by_its_sign(name):
    with pytest.raises(certgsvd.InputError, match="read by its sign"):
        certgsvd.radius(build((2,), PROBABILITIES[name]), X, effort="fast")


@pytest.mark.parametrize("name", LOGITS)
def test_an_output_whose_sign_changes_is_a_logit(name):
    radii = certgsvd.radius(build((2,), LOGITS[name]), X, effort="fast").radius
    assert ((radii > 0.4) & (radii <= 0.5)).all()
