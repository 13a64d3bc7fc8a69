"""The decision rule: stated by the user, inferred where the outputs are plain, and refused otherwise."""

import math

import pytest
import torch
from torch import nn

import certgsvd
from certgsvd import testing
from certgsvd.core.certificate.file import Certificate
from certgsvd.core.certificate.schema import DecisionRule
from certgsvd.storage.format1 import Unconverted
from tests.nets import build, mlp

X = torch.tensor([[-1.0, 0.5], [2.0, -0.25]])


def radius(network, x=X, y=None, **options):
    return certgsvd.radius(network, x, y, effort="fast", **options)


def second(b, x):
    return b.rearrange(x, lambda positions: positions[1:])


def sigmoid(b, x):
    return b.activation(x, "sigmoid")


def twice(b, x):
    return b.rearrange(x, lambda positions: torch.stack([positions, positions.flip(0)]))


def as_released(certificate):
    """The certificate without the fields that release 0.2.0 did not write."""
    claim = certificate.document.claim
    bare = type(claim)(**claim.model_dump(exclude={"rule", "labelled", "eps_only"}))
    sealed = Certificate(
        certificate.document.model_copy(update={"claim": bare}), certificate.tensors
    ).sealed()
    return Unconverted(sealed.document, sealed.tensors)


# Each output crosses its threshold where the second input is 0.
ONE_SIDED = {
    "complement": (lambda b, x: b.affine(sigmoid(b, second(b, x)), scale=-1.0, shift=1.0), 0.5),
    "percentage": (lambda b, x: b.affine(sigmoid(b, second(b, x)), scale=100.0), 50),
    "clamped": (lambda b, x: b.activation(sigmoid(b, second(b, x)), "clamp", 0.01, 0.99), 0.5),
    "one of two sigmoids": (lambda b, x: second(b, sigmoid(b, x)), 0.5),
    "mean": (
        lambda b, x: b.dense(
            sigmoid(b, b.dense(x, torch.tensor([[0, 1.0], [0, 2]]))), torch.full((1, 2), 0.5)
        ),
        0.5,
    ),
    "log-sigmoid": (lambda b, x: b.affine(b.activation(second(b, x), "softplus"), scale=-1.0), -math.log(2)),
}
BENT = {
    "centred": (lambda b, x: b.affine(sigmoid(b, second(b, x)), shift=-0.5), 0),
    "tanh": (lambda b, x: b.activation(second(b, x), "tanh"), 0),
}
PLAIN = {"logit": second, "sigmoid": lambda b, x: sigmoid(b, second(b, x))}
NO_SCORES = {
    "sigmoids": sigmoid,
    "scaled sigmoids": lambda b, x: b.affine(sigmoid(b, x), scale=100.0),
    "hard sigmoids": lambda b, x: b.activation(x, "clamp", 0.0, 1.0),
    "means of sigmoids": lambda b, x: b.dense(sigmoid(b, x), torch.tensor([[0.5, 0.5], [0.25, 0.75]])),
    "scaled hard sigmoids": lambda b, x: b.affine(
        b.activation(x, "clamp", -3.0, 3.0), scale=16.0, shift=48.0
    ),
    "log-sigmoids": lambda b, x: b.affine(b.activation(x, "softplus"), scale=-1.0),
    "softmax for each pixel": lambda b, x: b.softmax(twice(b, x), 1),
    "the same, flattened": lambda b, x: b.reshape(b.softmax(twice(b, x), 1), (4,)),
    "logits for each pixel": twice,
}
DOUBTFUL_SCORES = {
    "tanh": lambda b, x: b.activation(x, "tanh"),
    "flattened map": lambda b, x: b.reshape(b.affine(twice(b, x), scale=torch.tensor([[1.0], [2.0]])), (4,)),
}
SCORES = {
    "logits": lambda b, x: b.affine(x, scale=2.0),
    "relu": lambda b, x: b.activation(x, "relu"),
    "softmax": lambda b, x: b.softmax(x, 0),
    "percentages": lambda b, x: b.affine(b.softmax(x, 0), scale=100.0),
    "clipped logits": lambda b, x: b.activation(x, "clamp", -9.0, 9.0),
    "log-softmax": lambda b, x: b.softmax(x, 0, log=True),
    "ensemble": lambda b, x: b.affine(
        b.add(b.softmax(x, 0), b.softmax(b.affine(x, scale=2.0), 0)), scale=0.5
    ),
    "1 − p and p": lambda b, x: b.dense(
        sigmoid(b, second(b, x)), torch.tensor([[-1.0], [1]]), torch.tensor([1.0, 0])
    ),
}


@pytest.mark.parametrize("name", ONE_SIDED | BENT)
def test_one_bent_output_needs_its_threshold(name):
    body, threshold = (ONE_SIDED | BENT)[name]
    network = build((2,), body)
    for options in ({}, {"task": "classify"}, {"y": [1, 0]}):
        with pytest.raises(certgsvd.InputError, match="--threshold"):
            radius(network, **options)
    radii = radius(network, threshold=threshold)
    assert ((radii.radius > 0.9 * X[:, 1].abs()) & (radii.radius < X[:, 1].abs())).all()
    assert (radii.attack_radius < 1.01 * X[:, 1].abs()).all()
    assert certgsvd.verify(radii.certificate(), network).document.claim.rule.threshold == threshold


@pytest.mark.parametrize("name", PLAIN)
def test_a_logit_or_a_sigmoid_needs_no_option(name):
    network = build((2,), PLAIN[name])
    radii = radius(network, X[:1])
    assert 0.49 < radii.radius < 0.5 and radii.rule.threshold == {"logit": 0, "sigmoid": 0.5}[name]
    certgsvd.verify(as_released(radii.certificate()), network)


@pytest.mark.parametrize("arithmetic", ["real", "float32", "float16"])
@pytest.mark.parametrize("threshold", [0.001, 0.3, 0.9])
def test_a_sigmoid_s_threshold_moves_the_boundary(threshold, arithmetic):
    network = build((2,), PLAIN["sigmoid"])
    x = torch.tensor([[0, math.log(threshold / (1 - threshold)) + step] for step in (-1, 1)])
    radii = radius(network, x, threshold=threshold, arithmetic=arithmetic)
    least = 0.99 if arithmetic != "float16" and threshold > 0.01 else 0.7 if threshold > 0.01 else 0
    assert radii.label.tolist() == [0, 1] and ((radii.radius >= least) & (radii.radius < 1 + 1e-6)).all()
    if arithmetic != "real":
        edge = (x[:, 1] + radii.radius * torch.tensor([1, -1])).to(getattr(torch, arithmetic))
        assert (edge.sigmoid() > threshold).tolist() == [False, True]


@pytest.mark.parametrize("count", [1, 40])
def test_a_regression_is_not_read_by_its_sign(count):
    price, x = mlp([torch.tensor([[3.0, 1.0]])], [torch.tensor([80.0])]), torch.rand(count, 2)
    with pytest.raises(certgsvd.InputError, match="regression"):
        radius(price, x)
    assert (radius(price, x, threshold=70).radius < 14 / math.sqrt(10)).all()


def test_a_regression_that_changes_sign_far_from_the_data_is_refused_too():
    price, x = mlp([torch.tensor([[30.0, 20.0]])], [torch.tensor([50.0])]), torch.tensor([[10.0, 12], [8, 9]])
    with pytest.raises(certgsvd.InputError, match="regression"):
        radius(price, x)
    with pytest.raises(certgsvd.InvalidCertificate, match="regression"):
        certgsvd.verify(as_released(radius(price, x, threshold=0).certificate()), price)
    with pytest.raises(certgsvd.InputError, match="regression"):
        testing.assert_certified(price, x / 100 - 0.9, eps=0.01, ignore_labels=True)


@pytest.mark.parametrize("squash", [torch.sigmoid, lambda z: z.softmax(-1)])
def test_an_ensemble_s_sum_is_read_as_its_members_are(squash):
    class Ensemble(torch.nn.Module):
        def forward(self, x):
            return 100 * squash(torch.stack([x, 2 * x], 1)).sum(1)

    network = certgsvd.trace(Ensemble(), X)
    if squash is torch.sigmoid:
        with pytest.raises(certgsvd.InputError, match="--task multilabel"):
            radius(network)
    else:
        assert radius(network).rule.threshold is None


@pytest.mark.parametrize("threshold", [0, 50, math.nan, math.inf, "0.5", True])
def test_a_threshold_that_decides_nothing_is_refused(threshold):
    with pytest.raises(certgsvd.InputError, match=r"--threshold|threshold must be a number"):
        radius(build((2,), PLAIN["sigmoid"]), threshold=threshold)


@pytest.mark.parametrize("name", NO_SCORES | DOUBTFUL_SCORES)
def test_several_outputs_that_are_not_plainly_scores_need_a_task(name):
    network = build((2,), (NO_SCORES | DOUBTFUL_SCORES)[name])
    with pytest.raises(certgsvd.InputError, match=r"--task multilabel.*--task classify"):
        radius(network)
    assert radius(network, task="classify").rule == DecisionRule(task="classify", threshold=None)


@pytest.mark.parametrize("name", SCORES)
def test_class_scores_need_no_option(name):
    network = build((2,), SCORES[name])
    radii = radius(network)
    assert (radii.radius > 0).all() and radii.rule.threshold is None
    certgsvd.verify(as_released(radii.certificate()), network)
    with pytest.raises(certgsvd.InputError, match="add --task multilabel"):
        radius(network, threshold=0.5)


@pytest.mark.parametrize("ending", [sigmoid, lambda b, x: x])
@pytest.mark.parametrize("norm", [2, "inf"])
@pytest.mark.parametrize("effort", ["fast", "balanced"])
def test_each_of_several_labels_counts(ending, norm, effort, tmp_path):
    """The first label is always the largest, and the second is the nearest to its threshold."""
    weight, bias = torch.tensor([[0, 0], [1.0, 0], [0, 1]]), torch.tensor([6.0, 0, -2])
    network = build((2,), lambda b, x: ending(b, b.dense(b.activation(x, "leaky_relu", 0.5), weight, bias)))
    x, y = torch.tensor([[0.1, 0], [-0.3, 4], [0.1, 0]]), [[1, 1, 0], [1, 0, 1], [1, 1, 1]]
    radii = certgsvd.radius(network, x, y, task="multilabel", norm=norm, effort=effort)
    assert radii.correct.tolist() == [True, True, False] and radii.predicted.shape == (3, 3)
    for found in (radii.radius, radii.attack_radius):
        assert found.tolist() == pytest.approx([0.1, 0.3, 0], abs=3e-3)
    assert (radii.radius <= x[:, 0].abs()).all()
    radii.save(tmp_path / "labels.cert")
    certgsvd.verify(tmp_path / "labels.cert", network)


def test_rows_of_labels_need_the_task():
    with pytest.raises(certgsvd.InputError, match="--task multilabel"):
        radius(build((2,), SCORES["logits"]), y=[[1, 1], [0, 1]])


def test_labels_that_are_neither_logits_nor_sigmoids_need_a_threshold():
    network = build((2,), NO_SCORES["scaled sigmoids"])
    with pytest.raises(certgsvd.InputError, match="--threshold"):
        radius(network, task="multilabel")
    assert radius(network, task="multilabel", threshold=50).label.tolist() == [[0, 1], [1, 0]]


@pytest.mark.parametrize("name", [*ONE_SIDED, *NO_SCORES, *BENT, *DOUBTFUL_SCORES])
def test_a_certificate_without_a_rule_verifies_unless_it_misleads(name, monkeypatch):
    body = (NO_SCORES | DOUBTFUL_SCORES).get(name) or (ONE_SIDED | BENT)[name][0]
    network = build((2,), body)
    with monkeypatch.context() as patch:
        for guard in ("doubt", "never_crosses"):
            patch.setattr(f"certgsvd.search.radii.outputs.{guard}", lambda *_: None)
        old = as_released(radius(network, task="classify").certificate())
    if name in ONE_SIDED or name in NO_SCORES:
        with pytest.raises(certgsvd.InvalidCertificate, match="states no decision rule"):
            certgsvd.verify(old, network)
    else:
        certgsvd.verify(old, network)


@pytest.mark.parametrize(
    "change",
    [
        {"rule": DecisionRule(task="classify", threshold=0.4)},
        {"rule": DecisionRule(task="classify", threshold=None)},
        {"rule": DecisionRule(task="multilabel", threshold=0.0)},
        {"arithmetic": "bfloat16"},
    ],
)
def test_a_proof_does_not_serve_another_question(change):
    network = build((2,), PLAIN["logit"])
    certificate = radius(network).certificate()
    claim = certificate.document.claim.model_copy(update=change)
    forged = Certificate(certificate.document.model_copy(update={"claim": claim}), certificate.tensors)
    with pytest.raises(certgsvd.InvalidCertificate):
        certgsvd.verify(forged.sealed(), network)


def test_an_output_that_crosses_only_through_huge_activations_is_a_logit():
    model = nn.Sequential(nn.Linear(1, 1), nn.ReLU(), nn.Linear(1, 1))
    for weight, value in zip(model.parameters(), (1e10, 0.0, -1e-10, 0.5), strict=True):
        weight.data.fill_(value)
    radii = certgsvd.radius(model, torch.tensor([[0.25], [1.0]]), [1, 0], effort="fast")
    assert radii.radius.tolist() == pytest.approx([0.25, 0.5], rel=0.01)
