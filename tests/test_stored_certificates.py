"""Certificates that earlier releases wrote, as tight as they made them. Every release must verify them."""

import dataclasses
import functools
from pathlib import Path
from unittest import mock

import pytest

import certgsvd
from certgsvd.storage.certificates import read_certificate
from certgsvd.storage.format1 import evidence, radii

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


def with_radius(stored, factor):
    claim = stored.document.claim
    samples = [sample.model_copy(update={"radius": factor * sample.radius}) for sample in claim.samples]
    return claim.model_copy(update={"samples": samples})


def test_a_true_radius_is_proved_anew_if_the_old_decisions_fall_short(monkeypatch):
    path, network = TIGHT / "pool.inf-fast.cert", load(TIGHT / "pool.onnx")
    monkeypatch.setattr(radii, "SAMPLE_WORK", 0)
    with mock.patch.object(radii, "_searched", wraps=radii._searched) as searched:
        converted = certgsvd.verify(path, network)
    assert searched.called
    stated = [sample.radius for sample in read_certificate(path).document.claim.samples]
    assert [sample.radius for sample in converted.document.claim.samples] == stated
    certgsvd.verify(converted, network)


def test_the_new_search_saves_no_false_radius():
    stored = read_certificate(TIGHT / "smooth.inf-fast.cert")
    forged = dataclasses.replace(stored, document=stored.sealed(claim=with_radius(stored, 50)).document)
    with pytest.raises(certgsvd.InvalidCertificate, match="larger radius than is proved"):
        certgsvd.verify(forged, load(TIGHT / "smooth.onnx"))


def test_a_conversion_may_not_weaken_the_claim(monkeypatch):
    conversions = evidence.conversions

    def weakened(*arguments):
        return (new.sealed(claim=with_radius(new, 0.5)) for new in conversions(*arguments))

    monkeypatch.setattr(evidence, "conversions", weakened)
    with pytest.raises(certgsvd.InvalidCertificate, match="changed the claim"):
        certgsvd.verify(TIGHT / "smooth.inf-fast.cert", load(TIGHT / "smooth.onnx"))


def test_only_format_1_is_about_a_model_without_its_default_normalisation():
    published = dataclasses.replace(
        load(TIGHT / "smooth.onnx", mean=0.5, std=0.2), default_normalization=True
    )
    converted = certgsvd.verify(TIGHT / "smooth.global.cert", published)
    assert "--mean 0 --std 1" in converted.document.notes[-1]
    with pytest.raises(certgsvd.InvalidCertificate, match="mean 0 and std 1"):
        certgsvd.verify(converted, published)
    certgsvd.verify(converted, load(TIGHT / "smooth.onnx", mean=0, std=1))
