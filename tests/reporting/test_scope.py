"""Every statement of radii says what they are about, and claims no accuracy without labels."""

import json

import pytest
import torch
from rich.console import Console

import certgsvd
from certgsvd.reporting import documents, terminal
from certgsvd.reporting.claims import label_text, statement
from tests.nets import mlp
from tests.reporting.reports import classifier, edited, images


@pytest.fixture
def statements(written):
    """What the terminal, `verify` and both reports say."""

    def said(radii):
        console = Console(width=10**4)
        with console.capture() as shown:
            console.print(terminal.of_radii(radii))
        markdown = written(radii).replace("\\", "")
        return shown.get(), statement(radii.certificate()), markdown, written(radii, ".html")

    return said


def test_without_labels_nothing_is_called_correct(statements, written):
    network = classifier(0)
    options = {"eps": 0.05, "effort": "fast", "domain": certgsvd.Domain(0, 1), "arithmetic": "bfloat16"}
    radii = certgsvd.radius(network, images(network)[0], **options)
    for said in statements(radii):
        assert "the box [0.0, 1.0], in exact and bfloat16 arithmetic; the class is the largest output" in said
        assert "No labels were used" in said and "classified" not in said and "ccuracy" not in said
    document = documents.of_radii(radii)
    assert [document[f"{kind}accuracy"] for kind in ("", "certified_", "attacked_")] == [None] * 3
    assert document["certified_share"] == radii.status(0.05).count("certified") / 8
    other = certgsvd.radius(classifier(1), *images(network), **options)
    assert all("in exact arithmetic" in statements(other)[place] for place in (0, 2, 3))
    comparison = written([radii, other]).split("\n## ")[1]
    assert "differ in their labels." in comparison and "Accuracy" not in comparison
    assert "No labels were used" in comparison and "Labels were given" in comparison


def test_multilabel_rows_are_shown_as_sets(statements):
    network = classifier(0)
    x = images(network)[0]
    y = (network(x) > 0.25).long()
    y[0, 2] ^= 1
    radii = certgsvd.radius(network, x, y, task="multilabel", threshold=0.25, eps=0.01, effort="fast")
    shown, verified, *reports = statements(radii)
    assert "7 of 8 samples are classified correctly" in shown and "7 of 8 samples keep" in verified
    for said in (shown, *reports):
        assert "each label is 1 where its output exceeds 0.25" in said and label_text(y[1].tolist()) in said
    document = json.loads(json.dumps(documents.of_radii(radii)))
    assert (document["task"], document["threshold"], document["accuracy"]) == ("multilabel", 0.25, 7 / 8)
    assert [sample["label"] for sample in document["samples"]] == y.tolist()
    assert [label_text(label) for label in (3, [1, 0, 1], [0, 0])] == ["3", "{0, 2}", "{}"]


def test_a_radius_that_only_exceeds_the_domain_says_so(statements):
    x = torch.tensor([[1.0, 0.0]])
    radii = certgsvd.radius(mlp([torch.eye(2)]), x, [0], domain=certgsvd.Domain(center=x[0], within=0.001))
    assert radii.mean_radius > 1
    assert all("The domain is only 0.002 across" in said for said in statements(radii))


def test_a_certificate_that_is_silent_on_labels_gets_an_accuracy_only_if_one_is_wrong(certificates, written):
    old = edited(certificates["radius"], dict.fromkeys(("rule", "labelled", "eps_only")))
    assert "Accuracy" in written(old)
    samples = [s.model_copy(update={"label": s.predicted}) for s in old.document.claim.samples]
    text = written(
        edited(old, {"samples": samples}, tensors={"counterexamples": old.tensors["samples"].clone()})
    )
    assert "Accuracy" not in text and "does not say whether labels" in text
