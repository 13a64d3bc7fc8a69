"""A report shows no figure that `verify` leaves unchecked: every leaf of a certificate is edited in turn."""

import dataclasses
import json
import zipfile
from decimal import Decimal

import pytest
import safetensors.torch
import torch

import certgsvd
from certgsvd import InvalidCertificate
from certgsvd.core.certificate.digest import digest
from certgsvd.core.graph.graph import Graph
from certgsvd.reporting import sections, stored
from certgsvd.storage.certificates import read_certificate
from tests.forgeries import with_field, write_forgery
from tests.nets import build
from tests.test_format_2 import FIXTURES, model

OLD = FIXTURES / "format-1"
# Labels and notes, which are no figures.
TEXT = {"name", "layer", "notes", "written_by", "seal"}
# The claim itself. An edit that verifies is another true claim, as tests/test_verifier.py shows.
CLAIM = {"lower", "upper", "slack", "within", "samples", "eps", "eps_only", "labelled", "arithmetic"}


def members(path):
    with zipfile.ZipFile(path) as archive:
        tensors = safetensors.torch.load(archive.read("tensors.safetensors"))
        return json.loads(archive.read("claim.json")), tensors


def edits(value, place=()):
    """(place, new value): each number up and down, in its fourth digit or its second decimal."""
    if isinstance(value, dict | list):
        for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
            if key not in TEXT and (key not in CLAIM or "details" in place):
                yield from edits(inner, (*place, key))
    elif isinstance(value, int | float):
        step = 1 if isinstance(value, int) else 0.01
        yield from ((place, value + change) for change in (step, -step))
    elif isinstance(value, str) and value[0].isdigit():
        yield from ((place, f"{Decimal(value) * Decimal(factor):.6g}") for factor in ("1.001", "0.999"))
    else:
        yield place, "Dense" if value else "2"
        yield place, 0.5


def forged(path, fields, tensors):
    """Sealed again, as either format is."""
    seal = digest([{key: value for key, value in fields.items() if key != "seal"}, tensors])
    return write_forgery(path, fields | {"seal": seal}, tensors, seal=False)


def shown(path):
    read = stored.read(path)
    section = sections.SECTIONS[read.claim.kind](read)
    return read.statement, dataclasses.replace(section, exhibits=())


def assert_no_edit_is_shown(path, network, tmp_path):
    (fields, tensors), original, refused = members(path), shown(path), 0
    certgsvd.verify(forged(tmp_path / "c", fields, tensors), network)
    for place, value in edits(fields):
        try:
            certgsvd.verify(forged(tmp_path / "c", with_field(fields, place, value), tensors), network)
        except InvalidCertificate:
            refused += 1
        else:
            claim, section = original
            # A table of format 1 that can no longer be read is left out.
            allowed = [section, dataclasses.replace(section, table=None)][: 1 + ("details" in place)]
            assert shown(tmp_path / "c") in [(claim, one) for one in allowed], (place, value)
    assert refused


def branching():
    """With a join of each kind, a product, and a chain of two layers."""
    first, second = torch.randn(2, 2, 2, generator=torch.Generator().manual_seed(0))

    def body(b, x):
        gate = b.activation(b.dense(x, first), "sigmoid")
        joined = b.concat([b.add(x, b.multiply(gate, gate)), gate], 0)
        return b.dense(b.dense(joined, second.repeat(1, 2)), first)

    return build((2,), body)


@pytest.mark.parametrize("analysis", [certgsvd.lipschitz, certgsvd.gsvd], ids=["lipschitz", "gsvd"])
def test_no_edit_of_format_2_is_shown(analysis, tmp_path):
    network = branching()
    analysis(network, domain=certgsvd.Domain(-1.0, 1.0), effort="fast").save(tmp_path / "new")
    assert_no_edit_is_shown(tmp_path / "new", network, tmp_path)


def test_no_edit_of_radii_is_shown(tmp_path):
    network = branching()
    certgsvd.radius(network, torch.tensor([[0.5, 1.0]]), eps=0.01, effort="fast").save(tmp_path / "new")
    assert_no_edit_is_shown(tmp_path / "new", network, tmp_path)


@pytest.mark.parametrize("name", ["smooth.global", "smooth.local"])
def test_no_edit_of_format_1_is_shown(name, tmp_path):
    assert_no_edit_is_shown(OLD / "tight" / f"{name}.cert", model(name), tmp_path)


def test_an_eps_of_format_1_is_shown_only_where_a_proof_is_at_it(tmp_path):
    fields, tensors = members(OLD / "tight" / "smooth.inf-fast.cert")
    tried = fields["claim"]["samples"][0]["probes"][0]["radius"]
    for eps, expected in [(tried, tried), (0.123, None), ("x", None), (-1, None)]:
        path = forged(tmp_path / "c", with_field(fields, ("details", "eps"), eps), tensors)
        assert stored.read(path).eps == expected


ODD = [None, True, -1, 1e308, "", "x" * 9999, [], [None], [[1]], {"a": {}}, [{"name": 1}], ["\0"]]


@pytest.mark.parametrize("name", ["smooth.global", "smooth.gsvd", "smooth.inf-fast"])
def test_details_of_any_shape_leave_the_claim_valid_and_shown(name, tmp_path):
    fields, tensors = members(path := OLD / "tight" / f"{name}.cert")
    for value in ODD:
        details = dict.fromkeys([*fields["details"], "unknown"], value)
        certgsvd.verify(forged(tmp_path / "c", fields | {"details": details}, tensors), model(name))
        assert shown(tmp_path / "c")[0] == shown(path)[0]


def test_format_1_shows_its_block_table_and_all_figures_once_converted(run, tmp_path):
    old, new = OLD / "tight" / "smooth.global.cert", tmp_path / "new.cert"
    assert run("verify", old, OLD / "tight" / "smooth.onnx", "-o", new).exit_code == 0
    assert members(new)[0]["version"] == 2
    assert certgsvd.verify(new, model("smooth")).document == read_certificate(new).document
    (claim, before), (same, after) = shown(old), shown(new)
    assert claim == same and len(before.table.rows) > 5 and before.table.rows == after.table.rows
    assert (before.plot, before.formula) == (None, "") and len(after.plot.series) == 3
    assert after.formula.partition(" ≥ ")[2] == members(old)[0]["details"]["formula"]


def test_an_invalid_certificate_is_not_written(run, tmp_path):
    arguments = OLD / "tight" / "smooth.gsvd.cert", OLD / "tight" / "pool.onnx", "-o", tmp_path / "new.cert"
    assert run("verify", *arguments).exit_code == 1 and not list(tmp_path.iterdir())


def test_layer_names_are_only_labels():
    network = branching()
    nodes = tuple(dataclasses.replace(node, name=f"other{node.index}") for node in network.graph.nodes)
    renamed = dataclasses.replace(network, graph=Graph(nodes))
    bound = certgsvd.lipschitz(network, effort="fast")
    assert certgsvd.verify(bound.certificate(), renamed).document.claim.figures == bound.figures
