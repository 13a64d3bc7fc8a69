"""Format 2 carries its whole proof: nothing outside the core bears on whether a certificate verifies."""

import dataclasses
import functools
import importlib
import pkgutil
import re
import sys
from pathlib import Path

import pytest
import torch

import certgsvd
from certgsvd import InvalidCertificate
from certgsvd.core.certificate.file import Certificate
from certgsvd.core.radii.routes import ROUTES
from certgsvd.storage.certificates import read_certificate
from tests.nets import build, mlp

FIXTURES = Path(__file__).parent / "fixtures"
SAMPLES = sorted((FIXTURES / "format-2").glob("*.cert"))
FORMAT_CONSTANTS = {"VERSION", "MOST_BYTES", "FREE_BYTES", "MOST_EXPANSION"}
# How the core splits its work. These move a bound in its last bits alone.
CHUNKING = re.compile(
    r"CHUNK_\w+|SAMPLE_ROOM|SPARSE_\w+|TILE_\w+|(REPLAY|PATCH|BLOCK)_ENTRIES|BLOCK|WEIGHTS_AT_ONCE"
)
# None runs in `verify`, and Ray must not be imported before a cluster starts.
OPTIONAL = ("certgsvd.search.auto_lirpa", *(f"certgsvd.runs.{m}" for m in ("cluster", "clauses", "workers")))
PACKAGE = Path(certgsvd.__file__).parent


@functools.cache
def model(name):
    return certgsvd.load(FIXTURES / "format-1" / "tight" / f"{name.partition('.')[0]}.onnx")


def sample(name):
    return read_certificate(FIXTURES / "format-2" / f"{name}.cert")


def scaled(value, factor):
    """With every number in it changed, also within tables and records."""
    if type(value) in (int, float):
        return type(value)((value or 1) * factor) or 1
    if type(value) in (tuple, list):
        return type(value)(scaled(part, factor) for part in value)
    if type(value) is dict:
        return {key: scaled(part, factor) for key, part in value.items()}
    if dataclasses.is_dataclass(value) and type(value).__module__.startswith("certgsvd.search"):
        return dataclasses.replace(value, **scaled(dict(vars(value)), factor))
    return value


def tuning_constants():
    for found in pkgutil.walk_packages([str(PACKAGE)], "certgsvd."):
        if not found.name.startswith(("certgsvd.__main__", *OPTIONAL)):
            module = importlib.import_module(found.name)
            for name, value in vars(module).items():
                if found.name.startswith("certgsvd.core") and not CHUNKING.fullmatch(name):
                    continue
                # The format's version and its limits on sizes are part of the format.
                if name.isupper() and name not in FORMAT_CONSTANTS and scaled(value, 3) is not value:
                    yield module, name, value


@pytest.mark.parametrize("factor", [1e-3, 37])
def test_every_sample_verifies_whatever_the_tuning_constants(factor, monkeypatch):
    had_ray = "ray" in sys.modules
    networks, constants = [model(path.name) for path in SAMPLES], list(tuning_constants())
    assert ("ray" in sys.modules) == had_ray
    assert {"MATRIX_SIDE", "READOUT_ENTRIES", "WANTED_BITS", "BUDGETS", "TILE_FILL"} <= {
        name for _, name, _ in constants
    }
    for module, name, value in constants:
        monkeypatch.setattr(module, name, scaled(value, factor))
    for path, network in zip(SAMPLES, networks, strict=True):
        assert certgsvd.verify(path, network).document == read_certificate(path).document


@pytest.mark.parametrize("path", SAMPLES, ids=lambda path: path.stem)
def test_verifying_runs_no_search_and_no_converter(path):
    network, verify, files = model(path.name), certgsvd.verify, set()
    sys.setprofile(lambda frame, event, argument: files.add(frame.f_code.co_filename))
    try:
        verify(path, network)
    finally:
        sys.setprofile(None)
    assert str(PACKAGE / "core" / "verifier.py") in files
    untrusted = PACKAGE / "search", PACKAGE / "storage" / "format1"
    assert [file for file in files if any(map(Path(file).is_relative_to, untrusted))] == []


@pytest.mark.parametrize(
    ("name", "field"),
    [("conv.global", "matrices"), ("conv.gains", "matrices"), ("conv.gains", "readouts")],
)
def test_the_claims_rest_on_the_stored_matrices(name, field):
    with pytest.raises(InvalidCertificate, match=r"but only|σ is smaller"):
        certgsvd.verify(sample(name).sealed(**{field: []}), model(name))


def test_the_samples_cover_every_route_and_kind():
    claims = [read_certificate(path).document.claim for path in SAMPLES]
    assert {claim.kind for claim in claims} >= {
        "lipschitz",
        "gsvd",
        "anchored-gsvd",
        "radius",
        "property",
        "refutation",
        "range",
    }
    assert {proofs.route for claim in claims for proofs in getattr(claim, "proofs", ())} == set(ROUTES)


@pytest.mark.parametrize(
    ("name", "decision"), [("conv.inf-fast", "refined"), ("deep.inf-fast", "refined"), ("pool.inf", "slopes")]
)
def test_the_radii_rest_on_the_stored_decisions(name, decision):
    stored = sample(name)
    tensors = {key: value for key, value in stored.tensors.items() if f"/{decision}" not in key}
    with pytest.raises(InvalidCertificate, match="larger radius than is proved"):
        certgsvd.verify(Certificate(stored.document, tensors).sealed(), model(name))


@pytest.mark.parametrize("key", ["splits", "refined/splits", "slopes"])
def test_a_decision_of_an_unknown_kind_is_refused(key):
    stored = sample("conv.inf-fast")
    tensors = {**stored.tensors, f"proofs/0/{key}": stored.tensors["proofs/0/refined"]}
    with pytest.raises(InvalidCertificate, match=f"takes no '{key}'"):
        certgsvd.verify(Certificate(stored.document, tensors).sealed(), model("conv"))


def test_the_witness_rests_on_the_stored_digits():
    stored = sample("wide.global")
    claim = stored.document.claim
    with pytest.raises(InvalidCertificate, match="witness shows only"):
        certgsvd.verify(stored.sealed(claim=claim.model_copy(update={"digits": 0})), model("wide"))


ONE = torch.ones(1, dtype=torch.float64)
UNUSED = {
    "a tensor": lambda c: Certificate(c.document, {**c.tensors, "splits": ONE}).sealed(),
    "a proof": lambda c: Certificate(c.document, {**c.tensors, "proofs/9/radius": ONE}).sealed(),
    "multipliers": lambda c: Certificate(c.document, {**c.tensors, "multipliers/0": ONE}).sealed(),
    "a matrix": lambda c: c.sealed(matrices=[*c.document.matrices, 0]),
    "a read-out": lambda c: c.sealed(readouts=[*c.document.readouts, 0]),
}


@pytest.mark.parametrize("extra", UNUSED)
@pytest.mark.parametrize("kind", ["global", "gsvd", "gains", "inf-fast", "l2-fast"])
def test_unused_evidence_is_refused(kind, extra):
    network, stored = model("smooth"), sample(f"smooth.{kind}")
    with pytest.raises(InvalidCertificate, match="no step uses"):
        certgsvd.verify(UNUSED[extra](stored), network)


def test_ranges_are_refined_only_on_a_bounded_domain():
    stored, marks = sample("smooth.global"), sample("smooth.local").tensors["refined"]
    refined = Certificate(stored.document, {**stored.tensors, "refined": marks}).sealed()
    for forged in (refined, stored.sealed(lookback=3)):
        with pytest.raises(InvalidCertificate, match="no step uses"):
            certgsvd.verify(forged, model("smooth"))


@pytest.mark.parametrize("field", ["matrices", "readouts"])
def test_a_small_file_cannot_have_a_huge_chain_written_out(field):
    network = build((10**5,), lambda b, x: b.affine(x, divisor=4.0))
    stored = certgsvd.lipschitz(network, method="blocks", effort="fast").certificate()
    with pytest.raises(InvalidCertificate, match="too large to write out"):
        certgsvd.verify(stored.sealed(**{field: [1]}), network)


def test_a_masked_class_does_not_hide_a_wrong_prediction():
    network = mlp([[[1.0], [-1.0], [0.0]]], [torch.tensor([0.0, 0.0, -1e10])])
    stored = certgsvd.radius(network, torch.ones(1, 1), torch.tensor([1]), effort="fast").certificate()
    claim = stored.document.claim
    samples = [claim.samples[0].model_copy(update={"predicted": 1, "attack_radius": None})]
    with pytest.raises(InvalidCertificate, match="is not predicted"):
        certgsvd.verify(stored.sealed(claim=claim.model_copy(update={"samples": samples})), network)
