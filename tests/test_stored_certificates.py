"""Certificates that earlier releases wrote, as tight as they made them. Every release must verify them."""

import functools
from pathlib import Path

import pytest

import certgsvd

TIGHT = Path(__file__).parent / "fixtures" / "format-1" / "tight"
IN_THE_CORPUS = {
    "cifar_base": ("inf", "l2"),
    "cifar_resnet_2b": ("inf-fast", "local"),
    "mnist_256x2": ("gsvd", "inf", "l2", "local"),
    "mnist_maxpool": ("inf-fast",),
    "mnist_sigmoid_6x200": ("inf", "local"),
}

load = functools.cache(certgsvd.load)


def assert_verifies(path, models):
    model, kind, _ = path.name.split(".")
    claim = certgsvd.verify(path, load(models / f"{model}.onnx")).document.claim
    assert claim.kind == {"local": "lipschitz", "global": "lipschitz", "gsvd": "gsvd"}.get(kind, "radius")


@pytest.mark.parametrize("path", sorted(TIGHT.glob("*.cert")), ids=lambda path: path.stem)
def test_a_tight_sample_verifies(path):
    assert_verifies(path, TIGHT)


@pytest.mark.parametrize(
    "name", [f"{model}.{kind}" for model, kinds in IN_THE_CORPUS.items() for kind in kinds]
)
def test_a_certificate_of_the_corpus_verifies(name, corpus):
    assert len(list((corpus / "format-1").iterdir())) == sum(map(len, IN_THE_CORPUS.values()))
    assert_verifies(corpus / "format-1" / f"{name}.cert", corpus)
