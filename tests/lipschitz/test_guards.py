"""Evidence that the checking pass must refuse before it does the work, or because no step uses it."""

import pytest
import torch

from certgsvd.core.ellipsoids import check
from certgsvd.core.ellipsoids.check import Evidence, Section
from certgsvd.core.errors import InputError, ProofFailure
from certgsvd.core.lipschitz import chains
from certgsvd.core.lipschitz.blocks import Matrices
from tests.nets import mlp
from tests.rigor.exact import floats

GRAPH = mlp([torch.ones(2, 2)]).graph


@pytest.mark.parametrize(
    "evidence", [Evidence(multipliers={"7": floats([1.0])}), Evidence(matrices=Matrices(frozenset({7})))]
)
def test_unused_evidence_is_refused(evidence):
    with pytest.raises(ProofFailure, match="no step uses"):
        check.check(GRAPH, {}, evidence)


def test_a_section_has_a_largest_size(monkeypatch):
    monkeypatch.setattr(check, "MOST_ENTRIES", 1)
    with pytest.raises(ProofFailure, match="too large"):
        check.check(GRAPH, {}, Evidence((Section(0, 0, 1),)))


def test_a_chain_s_matrix_has_a_largest_size(monkeypatch):
    monkeypatch.setattr(chains, "MOST_ENTRIES", 1)
    with pytest.raises(InputError, match="too large"):
        chains.chain_matrix(GRAPH.nodes[1:], GRAPH.device)
