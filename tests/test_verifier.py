import dataclasses
import errno
import functools
import json
import math
import os
import subprocess
import sys
import zipfile
from pathlib import Path
from unittest import mock

import onnx
import pytest
import torch
from onnx import numpy_helper
from typer.testing import CliRunner

import certgsvd
from certgsvd import Domain, InputError, InvalidCertificate
from certgsvd.analyses.radius import analysis
from certgsvd.cli import app
from certgsvd.core.certificate.schema import RadiusClaim, SampleClaim
from certgsvd.core.radii.routes import ANCHORED, CONSTANTS, FORM, OPTIMISED, ROUTES, SPLITTING
from certgsvd.reporting.claims import statement
from certgsvd.search.radii.outputs import usual_rule
from certgsvd.search.radii.proofs import RadiusProof, as_stored, batched
from certgsvd.storage.certificates import read_certificate, write_certificate
from certgsvd.storage.contents import new_certificate
from tests.forgeries import assert_true_of, field_changes, tensor_changes, with_field, write_forgery
from tests.nets import build, mlp

SAMPLES = Path(__file__).parent / "fixtures" / "format-1"
MODEL = SAMPLES / "model.onnx"
KINDS = ["lipschitz", "gsvd", "gains", "radius"]
NEW_ROUTES = {FORM, SPLITTING}
FAST = {"effort": "fast", "device": "cpu"}
BALL_IN_BOX = Domain(0.0, 1.0, [0.5] * 4, 0.75)
X = torch.tensor([[0.25, 0.5, 0.5, 0.75], [0.75, 0.25, 0.5, 0.25]])


@pytest.fixture(scope="module")
def network():
    return certgsvd.load(MODEL, mean=[0.5], std=[0.25])


@functools.cache
def converted(kind):
    return certgsvd.verify(SAMPLES / f"{kind}.cert", certgsvd.load(MODEL, mean=[0.5], std=[0.25]))


@functools.cache
def by_new(route):
    """One sample, proved by a route that format 1 lacks."""
    network = certgsvd.load(MODEL, mean=[0.5], std=[0.25])
    with mock.patch.object(
        analysis, "with_routes", lambda job, *_: dataclasses.replace(job, routes=(route,))
    ):
        return certgsvd.radius(network, X[:1], domain=Domain(0.0, 1.0)).certificate()


def contents(name):
    """A sample certificate's fields and tensors. A route's name gives the one sample that it proves."""
    kind, _, route = name.partition(":")
    stored = by_new(route) if route in NEW_ROUTES else converted(kind)
    fields, tensors = stored.document.model_dump(), dict(stored.tensors)
    if route not in ("", *NEW_ROUTES):
        claim = fields["claim"]
        row, batch = ([each["route"] for each in claim[key]].index(route) for key in ("samples", "proofs"))
        claim["samples"], claim["proofs"] = [claim["samples"][row]], [claim["proofs"][batch]]
        tensors = {key: value for key, value in tensors.items() if not key.startswith("proofs/")}
        tensors |= {key: tensors[key][row, None].clone() for key in ("samples", "counterexamples")}
        tensors |= {f"proofs/0/{key}": value for key, value in stored.group(f"proofs/{batch}/").items()}
        tensors["proofs/0/sample"] = torch.tensor([0])
        if route not in (CONSTANTS, OPTIMISED):
            fields |= {"sections": [], "matrices": [], "readouts": []}
            tensors = {key: value for key, value in tensors.items() if not key.startswith("multipliers/")}
    return fields, tensors


def command(*arguments):
    result = CliRunner().invoke(app, ["verify", *map(str, arguments), "--json"], catch_exceptions=False)
    return result.exit_code, json.loads(result.stdout or "null")


@pytest.mark.parametrize("kind", KINDS)
def test_format_1_still_verifies(kind, network):
    assert_true_of(network, certgsvd.verify(SAMPLES / f"{kind}.cert", network))
    status, answer = command(SAMPLES / f"{kind}.cert", MODEL)
    assert status == 0 and answer["valid"] and "mean [0.5] and std [0.25]" in answer["reason"]


def test_the_samples_cover_every_route_and_both_forms():
    assert {s["route"] for s in contents("radius")[0]["claim"]["samples"]} == set(ROUTES) - NEW_ROUTES
    assert all(by_new(route).document.claim.samples[0].route == route for route in NEW_ROUTES)
    [(start, handover, stop)] = contents("lipschitz")[0]["sections"]
    assert start < handover < stop


ANALYSES = {
    "lipschitz": lambda network, domain: certgsvd.lipschitz(network, domain=domain, **FAST),
    "gsvd": lambda network, domain: certgsvd.gsvd(network, X[0], domain=domain, **FAST),
    "gains": lambda network, domain: certgsvd.gsvd(network, construction="gains", domain=domain),
    "radius": lambda network, domain: certgsvd.radius(network, X, domain=domain, **FAST),
    "radius-inf": lambda network, domain: certgsvd.radius(
        network, X, [0, 1], norm="inf", eps=0.05, domain=domain
    ),
}


@pytest.mark.parametrize(
    ("kind", "local"), [*((kind, True) for kind in ANALYSES), ("gsvd", False), ("radius", False)]
)
def test_round_trip(kind, local, network, tmp_path):
    found = ANALYSES[kind](network, BALL_IN_BOX if local else Domain())
    found.save(tmp_path / "c")
    assert_true_of(network, certgsvd.verify(tmp_path / "c", network))
    if isinstance(found, certgsvd.GSVD):
        loaded = certgsvd.load_gsvd(tmp_path / "c", network)
        assert torch.equal(loaded.sigma, found.sigma) and torch.equal(loaded.lift(X), found.lift(X))


def test_load_gsvd_takes_no_other_kind(network):
    with pytest.raises(InputError, match="lipschitz, not a GSVD"):
        certgsvd.load_gsvd(SAMPLES / "lipschitz.cert", network)


def test_a_bound_of_zero_survives_the_file(tmp_path):
    """Its figures have infinite logarithms, which JSON cannot."""
    constant = mlp([torch.zeros(2, 2), torch.ones(1, 2)])
    certgsvd.lipschitz(constant, **FAST).save(tmp_path / "c")
    assert float(certgsvd.verify(tmp_path / "c", constant).document.claim.upper) < 1e-30


def test_a_new_process_with_other_threads_agrees(network, tmp_path):
    certgsvd.gsvd(network, domain=BALL_IN_BOX, **FAST).save(tmp_path / "c")
    threads = {"OMP_NUM_THREADS": str(torch.get_num_threads() % 2 + 1), "OMP_WAIT_POLICY": "passive"}
    arguments = [sys.executable, "-m", "certgsvd", "verify", tmp_path / "c", MODEL, "--json"]
    assert json.loads(subprocess.check_output(arguments, env=os.environ | threads))["valid"]


def test_another_model_is_refused(tmp_path):
    model = onnx.load(MODEL)
    weight = numpy_helper.to_array(model.graph.initializer[0]).copy()
    weight.view("int32").flat[0] += 1
    model.graph.initializer[0].CopyFrom(numpy_helper.from_array(weight, model.graph.initializer[0].name))
    onnx.save(model, tmp_path / "other.onnx")
    for arguments, reason in [([tmp_path / "other.onnx"], "weights"), ([MODEL, "--std", 1], "std [0.25]")]:
        status, answer = command(SAMPLES / "radius.cert", *arguments)
        assert status == 1 and not answer["valid"] and reason in answer["reason"]


FIRST = ("claim", "samples", 0)


@pytest.mark.parametrize(
    ("name", "place", "change", "reason"),
    [
        ("lipschitz", ("claim", "upper"), lambda old: str(float(old) * 0.9999), "but only"),
        ("lipschitz", ("claim", "lower"), lambda old: old * 1.01, "witness shows only"),
        ("lipschitz", ("sections", 0, 2), lambda old: old + 1, "sections do not follow"),
        ("lipschitz", ("version",), lambda old: old + 1, "newer .* upgrade"),
        ("gsvd", ("claim", "slack"), lambda old: old * 1.01, "σ is smaller"),
        ("gains", ("claim", "slack"), lambda old: old * 1.01, "σ is smaller"),
        *[(f"radius:{r}", (*FIRST, "radius"), lambda old: old * 1.01, "larger radius") for r in ROUTES],
        ("radius:crown", (*FIRST, "label"), lambda old: (old + 1) % 3, "larger radius"),
        ("radius:crown", (*FIRST, "label"), lambda old: 3, "a class that the model lacks"),
        ("radius:crown", (*FIRST, "predicted"), lambda old: (old + 1) % 3, "not predicted"),
        ("radius:crown", (*FIRST, "attack_radius"), lambda old: old * 0.999, "no counterexample"),
        ("radius:crown", ("claim", "norm"), lambda old: "inf", "larger radius"),
        (f"radius:{ANCHORED}", ("claim", "norm"), lambda old: "inf", "L2 radii only"),
    ],
)
def test_a_stronger_claim_fails_with_its_reason(name, place, change, reason, network, tmp_path):
    fields, tensors = contents(name)
    old = fields
    for step in place:
        old = old[step]
    path = write_forgery(tmp_path / "c", with_field(fields, place, change(old)), tensors)
    with pytest.raises(InvalidCertificate, match=reason):
        certgsvd.verify(path, network)


@pytest.mark.parametrize(
    ("name", "prefix", "factor", "reason"),
    [
        ("lipschitz", "multipliers/", 0.01, "could not be proved: at layer"),
        ("lipschitz", "multipliers/", -1, "not all positive"),
        ("lipschitz", "domain/high", 0.01, "witness shows only|but only|at layer"),
        ("gsvd", "sigma", 0.999, "σ is smaller"),
        ("gsvd", "U", 0.999, "not orthogonal"),
        ("gsvd", "domain/center", 9, "anchor lies outside"),
        ("radius:crown", "domain/high", 0.01, "outside the domain"),
        (f"radius:{ANCHORED}", "proofs/0/multipliers", math.nan, "not all positive"),
    ],
)
def test_changed_tensors_fail_with_their_reason(name, prefix, factor, reason, network, tmp_path):
    fields, tensors = contents(name)
    tensors |= {key: factor * value for key, value in tensors.items() if key.startswith(prefix)}
    with pytest.raises(InvalidCertificate, match=reason):
        certgsvd.verify(write_forgery(tmp_path / "c", fields, tensors), network)


def test_a_claim_does_not_spread_to_a_wider_domain_or_to_float32(tmp_path):
    identity = mlp([torch.ones(1, 1)])
    stored = certgsvd.radius(identity, [[1.0]], domain=Domain(0.5, 2.0), **FAST).certificate()
    wider = dataclasses.replace(stored, tensors={**stored.tensors, "domain/low": -torch.ones(1)})
    with pytest.raises(InvalidCertificate, match="larger radius"):
        certgsvd.verify(wider.sealed(), identity)
    shifted = mlp([torch.ones(1, 1)], [torch.tensor([-1e6])])
    stored = certgsvd.radius(shifted, [[1e6 + 1]], arithmetic="real", **FAST).certificate()
    fields = with_field(stored.document.model_dump(), ("claim", "arithmetic"), "float32")
    with pytest.raises(InvalidCertificate, match="larger radius"):
        certgsvd.verify(write_forgery(tmp_path / "c", fields, stored.tensors), shifted)


def test_an_edit_that_stays_true_needs_a_new_seal(network, tmp_path):
    fields, tensors = contents("radius")
    fields["claim"]["arithmetic"] = "real"
    with pytest.raises(InvalidCertificate, match="changed after it was written"):
        certgsvd.verify(write_forgery(tmp_path / "c", fields, tensors, seal=False), network)
    certgsvd.verify(write_forgery(tmp_path / "c", fields, tensors), network)


@pytest.mark.parametrize("name", [*KINDS[:-1], *(f"radius:{route}" for route in ROUTES)])
def test_no_false_forgery_verifies(name, network, tmp_path):
    fields, tensors = contents(name)
    forgeries = [(change, with_field(fields, *change), tensors) for change in field_changes(fields)]
    forgeries += [(key, fields, changed) for key, changed in tensor_changes(tensors)]
    if name.startswith("radius") and name != "radius:crown":
        # The other fields are read the same way whatever the route.
        own = ("proofs", "route", "radius", "norm", "arithmetic", "label")
        own += ("sections", "multipliers/") if name == "radius:lipschitz" else ()
        forgeries = [case for case in forgeries if any(f"'{word}" in repr(case[0]) for word in own)]
    accepted = 0
    for change, *forged in forgeries:
        print(change)
        try:
            certificate = certgsvd.verify(write_forgery(tmp_path / "c", *forged), network, device="cpu")
        except InvalidCertificate:
            continue
        assert certificate.document.model.digest == fields["model"]["digest"] and statement(certificate)
        assert_true_of(network, certificate)
        accepted += 1
    assert 0 < accepted < len(forgeries) / 2


def test_damaged_bytes_are_invalid(network, tmp_path):
    whole = (SAMPLES / "gains.cert").read_bytes()
    for length in (0, 1, len(whole) // 2, len(whole) - 1):
        (tmp_path / "c").write_bytes(whole[:length])
        status, answer = command(tmp_path / "c", MODEL)
        assert status == 1 and "damaged" in answer["reason"]
    seal = read_certificate(SAMPLES / "gains.cert").document.seal
    for place in range(0, len(whole), 3):
        (tmp_path / "c").write_bytes(whole[:place] + bytes([whole[place] ^ 0x81]) + whole[place + 1 :])
        try:
            assert read_certificate(tmp_path / "c").sealed().document.seal == seal
        except InvalidCertificate:
            continue
    assert command(tmp_path / "absent", MODEL) == (2, None)


@pytest.mark.parametrize(
    ("claim", "method", "reason"),
    [
        (lambda: b" " * 2**24, zipfile.ZIP_DEFLATED, "past the limit"),
        (lambda: b"{}", zipfile.ZIP_BZIP2, "neither stored nor deflated"),
        (lambda: b"[" * 10**5, zipfile.ZIP_STORED, "damaged"),
        (lambda: b"{}", zipfile.ZIP_STORED, "not a certgsvd certificate"),
    ],
)
def test_odd_archives_are_refused_at_once(claim, method, reason, tmp_path):
    with zipfile.ZipFile(tmp_path / "c", "w", method) as archive:
        archive.writestr("claim.json", claim())
    with pytest.raises(InvalidCertificate, match=reason):
        read_certificate(tmp_path / "c")


def test_what_compresses_too_well_can_still_be_read(tmp_path):
    stored = read_certificate(SAMPLES / "gains.cert")
    write_certificate(
        tmp_path / "c", dataclasses.replace(stored, tensors={**stored.tensors, "U": torch.eye(2000)})
    )
    assert torch.equal(read_certificate(tmp_path / "c").tensors["U"], torch.eye(2000))


def test_a_huge_input_shape_is_refused_before_the_model_is_loaded(tmp_path):
    fields, tensors = contents("gains")
    fields["model"]["input_shape"] = [1, 2**27]
    with pytest.raises(InvalidCertificate, match="input shape"):
        read_certificate(write_forgery(tmp_path / "c", fields, tensors))


@pytest.mark.parametrize(("outputs", "reason"), [(1, "too large"), (10**5, "limit of 8,192 classes")])
def test_a_small_file_cannot_ask_for_a_huge_matrix(outputs, reason):
    wide = build((10**5,), lambda b, x: b.rearrange(b.activation(x, "relu"), lambda t: t[:outputs]))
    records, proofs = as_stored(batched([[RadiusProof(ANCHORED, 1.0, {"least_share": torch.tensor(1.0)})]]))
    sample = SampleClaim(label=0, predicted=0, radius=1.0, attack_radius=None, route=ANCHORED)
    claim = RadiusClaim(
        norm="2", arithmetic="real", samples=[sample], proofs=records, rule=usual_rule(wide.graph)
    )
    tensors = dict.fromkeys(("samples", "counterexamples"), torch.zeros(1, 10**5))
    with pytest.raises(InvalidCertificate, match=reason):
        certgsvd.verify(new_certificate(wide, Domain(), claim, tensors | proofs), wide)


def test_a_failed_write_leaves_the_old_file(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    (tmp_path / "c").write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(InputError, match="left as it was"):
        write_certificate(tmp_path / "c", read_certificate(SAMPLES / "gsvd.cert"))
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]
