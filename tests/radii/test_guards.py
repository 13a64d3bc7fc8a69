"""Stored proofs of radii that are ill-formed, or that say more than they prove."""

import pytest
import torch

import certgsvd
from certgsvd import InvalidCertificate
from certgsvd.core.certificate.file import Certificate
from certgsvd.core.certificate.schema import ProofBatch
from certgsvd.core.crown import refinement
from certgsvd.core.errors import InputError, ProofFailure
from certgsvd.core.options import silent
from certgsvd.core.radii import anchored
from certgsvd.core.radii.routes import CROWN, Proofs, proved_radii, stored_batches
from certgsvd.core.verifier import check_claim
from tests.crown.passes import refiner_of
from tests.nets import mlp
from tests.radii.single_routes import query_of
from tests.rigor.exact import floats
from tests.rigor.test_machine import flushing
from tests.test_verifier_guards import IDENTITY, radius_certificate

NETWORK = mlp([torch.ones(2, 1), torch.eye(2)])
FIRST = torch.arange(1)


@pytest.mark.parametrize(
    ("radii", "decisions"),
    [(floats([1.0, 1.0]), {}), (torch.ones(1), {}), (floats([1.0]), {"refined": torch.zeros(2, 1)})],
)
def test_a_proof_has_one_float64_radius_and_one_row_of_each_decision(radii, decisions):
    with pytest.raises(ProofFailure, match="one row for each"):
        Proofs(CROWN, FIRST, radii, decisions)


@pytest.mark.parametrize("sample", [-1, 2])
def test_a_proof_is_about_a_sample_of_the_claim(sample):
    tensors = {"proofs/0/sample": torch.tensor([sample]), "proofs/0/radius": floats([1.0])}
    with pytest.raises(ProofFailure, match="not there"):
        stored_batches([ProofBatch(route=CROWN, lookback=None)], tensors, 2)


def test_a_decision_that_this_release_lacks_is_refused():
    proofs = Proofs(CROWN, FIRST, floats([0.1]), {"splits": torch.zeros(1)})
    with pytest.raises(ProofFailure, match="takes no 'splits'"):
        proved_radii(query_of(NETWORK, 2), floats([[1.0]]), FIRST, [proofs])


@pytest.mark.parametrize(
    "marks", [torch.zeros(1, 1).int(), torch.zeros(2, 1).byte(), torch.zeros(1, 2).byte()]
)
def test_marks_are_bytes_that_fit_the_model(marks):
    refinement.stored(NETWORK.graph, torch.zeros(1, 1).byte(), 1, None)
    with pytest.raises(ProofFailure, match="do not fit"):
        refinement.stored(NETWORK.graph, marks, 1, None)


@pytest.mark.parametrize(("norm", "share"), [(2, 0.0), (2, -0.5), (2, 1.5), (torch.inf, 0.5)])
def test_an_anchored_ellipsoid_is_for_l2_and_a_share_of_its_radius(norm, share):
    query = query_of(NETWORK, norm)
    with pytest.raises(ProofFailure, match="L2 radii only"):
        anchored.Anchored(query, floats([1.0]), 0.1, refiner_of(query.graph), share)


def test_an_anchored_ellipsoid_has_a_largest_size(monkeypatch):
    query = query_of(NETWORK, 2)
    monkeypatch.setattr(anchored, "MOST_ENTRIES", 1)
    with pytest.raises(ProofFailure, match="too large"):
        anchored.Anchored(query, floats([1.0]), 0.1, refiner_of(query.graph), 0.5)


def with_claim(certificate, **changes):
    return certificate.sealed(claim=certificate.document.claim.model_copy(update=changes))


@pytest.mark.parametrize(("radius", "route"), [(0.5, "lipschitz"), (0.0, "crown")])
def test_a_sample_names_the_route_that_proves_it(radius, route):
    stored = radius_certificate([radius])
    sample = stored.document.claim.samples[0].model_copy(update={"route": route})
    with pytest.raises(InvalidCertificate, match="names a route"):
        certgsvd.verify(with_claim(stored, samples=[sample]), IDENTITY)


def test_an_unlabelled_sample_is_about_its_prediction():
    wrong = radius_certificate([0.0], x=-1.0, predicted=0)
    certgsvd.verify(wrong, IDENTITY)
    with pytest.raises(InvalidCertificate, match="though none were given"):
        certgsvd.verify(with_claim(wrong, labelled=False), IDENTITY)


def test_radii_that_need_no_global_bound_hold_no_evidence_for_one():
    stored = radius_certificate([0.5])
    extra = Certificate(stored.document, {**stored.tensors, "multipliers/0": floats([1.0])}).sealed()
    with pytest.raises(InvalidCertificate, match="no step uses"):
        certgsvd.verify(extra, IDENTITY)


def test_the_core_s_own_entry_point_checks_the_machine():
    stored = radius_certificate([0.5])
    with flushing(), pytest.raises(InputError, match="flushes subnormal"):
        check_claim(stored, IDENTITY, torch.device("cpu"), silent)
