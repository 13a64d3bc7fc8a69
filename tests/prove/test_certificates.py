"""Forged certificates of properties, each with a fresh seal."""

import dataclasses
from fractions import Fraction

import numpy as np
import pytest
import torch

import certgsvd
from certgsvd import InvalidCertificate
from certgsvd.core.certificate.file import Certificate
from certgsvd.core.claims.properties import Statement
from certgsvd.core.graph.execution import FROM_THE_LEFT
from certgsvd.core.options import Arithmetic
from certgsvd.core.trees.obligations import Clauses
from tests.forgeries import field_changes, tensor_changes, with_field, write_forgery
from tests.nets import mlp
from tests.prove.cases import stated, triangle, write_model
from tests.reporting.reports import edited


def floats(*values):
    return torch.tensor(values, dtype=torch.float64)


def rejects(certificate, network, reason, **options):
    with pytest.raises(InvalidCertificate, match=reason):
        certgsvd.verify(certificate, network, **options)


def violated_at(certificate, x):
    """For each clause, whether it holds at some point of x (N, 2), by the model's closed form."""
    stored = Statement.stored(certificate, certificate.document.claim)
    clauses, y = stored.clauses, torch.stack(triangle(x.T))
    low, high = (end[clauses.regions, None] for end in (stored.low, stored.high))
    meets = (clauses.outputs @ y <= clauses.limits[..., None]).all(1)
    return (meets & ((low <= x) & (x <= high)).all(2)).any(1)


@pytest.mark.parametrize("kind", ["proof", "refutation"])
def test_a_changed_claim_is_refused_or_still_true(kind, network, tmp_path, request):
    certificate = request.getfixturevalue(kind).certificate()
    fields, tensors = certificate.document.model_dump(), dict(certificate.tensors)
    changes = [
        (with_field(fields, *change), tensors) for change in field_changes(fields["claim"], ("claim",))
    ]
    changes += [(fields, new) for key, new in tensor_changes(tensors) if not key.startswith("trees/")]
    refused, grid = 0, torch.cartesian_prod(*[torch.linspace(-2, 2, 41, dtype=torch.float64)] * 2)
    for change in changes:
        try:
            valid = certgsvd.verify(write_forgery(tmp_path / "forged.cert", *change), network)
        except InvalidCertificate:
            refused += 1
            continue
        if kind == "proof":
            assert not violated_at(valid, grid).any()
        else:
            assert violated_at(valid, valid.tensors["counterexample"][None]).any()
    assert refused > 0.75 * len(changes)


def test_every_clause_needs_a_tree(proof, network):
    certificate = proof.certificate()
    own = {key: value for key, value in certificate.tensors.items() if not key.startswith("trees/")}
    rejects(Certificate(certificate.document, own).sealed(), network, "no tree proves clause 0")
    longer = {key: torch.cat([value, value[:1]]) for key, value in own.items() if key.startswith("clauses/")}
    rejects(edited(certificate, {"clauses": 4}, tensors=longer), network, "no tree proves clause 3")


def test_a_proof_covers_only_its_own_arithmetic(network, files):
    exact = certgsvd.prove(network, files / "close.vnnlib", arithmetic="real").certificate()
    rejects(edited(exact, {"arithmetic": "float32"}), network, "could not be proved")


def test_a_proof_for_an_execution_states_its_assumptions(proof, network):
    graph = dataclasses.replace(network.graph, assumptions=(f"It multiplies {FROM_THE_LEFT}",))
    rejects(proof.certificate(), dataclasses.replace(network, graph=graph), "leaves out an assumption")


def test_nothing_rides_along(proof, refutation, network):
    proved, refuted, ends = proof.certificate(), refutation.certificate(), floats(0, 0)
    trees = {key: value for key, value in proved.tensors.items() if key.startswith("trees/")}
    rejects(edited(refuted, tensors=trees), network, "no step uses")
    rejects(edited(proved, tensors={"counterexample": ends}), network, "no step uses")
    rejects(edited(proved, tensors={"trees/9/more": ends}), network, "could not be proved")
    for certificate in (proved, refuted):
        rejects(edited(certificate, tensors={"multipliers/1": ends}), network, "no step uses")
        rejects(edited(certificate, tensors={"domain/low": ends, "domain/high": ends}), network, "a domain")


def test_a_counterexample_must_lie_in_its_box_and_meet_every_row(refutation, network):
    certificate = refutation.certificate()

    def at(*x, **claim):
        return edited(certificate, claim, tensors={"counterexample": floats(*x)})

    certgsvd.verify(at(0.75, -0.75), network)
    rejects(at(0.75 - 1e-7, -0.75), network, "does not violate")
    rejects(at(-1, 1), network, "does not violate")
    rejects(at(1, -1, clause=0), network, "does not violate")
    rejects(at(1, -1, clause=2), network, "not there")
    rejects(at(1 + 2**-23, -1), network, "outside its box")
    rejects(edited(at(1, -1), tensors={"boxes/low": floats([2, -1])}), network, "is empty")
    rejects(edited(at(1, -1), tensors={"clauses/regions": torch.tensor([0, -1])}), network, "no boxes")
    endless = {"clauses/outputs": 1e308 * certificate.tensors["clauses/outputs"]}
    rejects(edited(at(-1, 1), tensors=endless), network, "does not violate")
    silent = dataclasses.replace(network, original=lambda x: 0 * network.original(x))
    certgsvd.verify(at(1, -1), silent)
    rejects(at(1, -1, executed=True), silent, "does not violate")


def test_a_refutation_in_exact_arithmetic_is_evaluated_within_the_box(network, tmp_path):
    box, rounded = [(0.1, 0.1), (0, 0)], float(np.float32(0.1))
    certificate = certgsvd.prove(network, stated(tmp_path, network, "(>= Y_1 0)", box)).certificate()
    assert Fraction(rounded) > Fraction("0.100000001")
    beyond = {"clauses/limits": floats([-0.100000001])}
    rejects(edited(certificate, tensors=beyond), network, "does not violate")
    certgsvd.verify(edited(certificate, {"executed": True}, tensors=beyond), network)


def test_conditions_on_inputs_count_in_a_refutation(network, tmp_path):
    claim = stated(tmp_path, network, "(and (>= Y_1 0.5) (<= (+ X_0 X_1) -1))")
    certificate = certgsvd.prove(network, claim).certificate()
    certgsvd.verify(certificate, network, property=claim)
    rejects(edited(certificate, tensors={"counterexample": floats(1, 0)}), network, "does not violate")


def test_a_certificate_must_be_about_the_given_property(proof, refutation, network, tmp_path):
    rejects(proof.certificate(), network, "another property", property=refutation.claim)
    rejects(refutation.certificate(), network, "another property", property=proof.claim)
    smaller = {"boxes/high": floats([1, 0.5])}
    rejects(edited(proof.certificate(), tensors=smaller), network, "another property", property=proof.claim)
    on_inputs = {"clauses/inputs": torch.zeros(3, 3, 2, dtype=torch.float64)}
    rejects(edited(proof.certificate(), tensors=on_inputs), network, "another property", property=proof.claim)
    bound = certgsvd.lipschitz(network, method="blocks", effort="fast").certificate()
    rejects(bound, network, "about no property", property=proof.claim)
    tie = certgsvd.prove(network, stated(tmp_path, network, "(>= Y_1 2)")).certificate()
    rejects(tie, network, "as that is stated", property=stated(tmp_path, network, "(> Y_1 2)"))


@pytest.fixture(scope="module")
def softmax(files):
    path = write_model(files / "softmax.onnx", "h = MatMul(x, w) y = Softmax(h)", w=(2, 3))
    return certgsvd.load(path).graph


def comparisons(rows=((1, -1, 0), (1, 0, -1)), regions=(0, 0), limit=0.0, inputs=None):
    outputs = floats(*rows).view(len(regions), -1, 3)
    clauses = Clauses(torch.tensor(regions), outputs, torch.full_like(outputs[..., 0], limit), inputs)
    return Statement(floats([0, 0], [0, 0]), floats([1, 1], [1, 1]), clauses)


def test_logits_must_be_apart_by_more_than_a_softmax_rounds(softmax):
    scaled = comparisons([(4, -4, 0), (1, 0, -1)])
    rounded, exact = (scaled.obligation(softmax, Arithmetic(name), True) for name in ("float32", "real"))
    assert len(rounded.graph.nodes) < len(softmax.nodes)
    assert rounded.clauses.outputs.equal(comparisons().clauses.outputs)
    assert (rounded.clauses.limits == 2**-10).all() and not exact.clauses.limits.any()


@pytest.mark.parametrize(
    "changes",
    [
        {"rows": [(1, -1, 0), (1, -1, 0)]},
        {"rows": [(1, -1, 0), (0, 1, -1)]},
        {"regions": (0, 1)},
        {"rows": [(1, -2, 0), (1, 0, -1)]},
        {"rows": [(1, -1, -0.5), (1, 0, -1)]},
        {"rows": [(1, -1, 0), (0, 1, 0), (1, 0, -1), (0, 1, 0)]},
        {"limit": 0.1},
        {"inputs": torch.ones(2, 1, 2, dtype=torch.float64)},
    ],
)
def test_only_a_whole_decision_can_be_proved_on_the_logits(softmax, changes):
    with pytest.raises(InvalidCertificate, match="in terms of logits"):
        comparisons(**changes).obligation(softmax, Arithmetic.FLOAT32, on_logits=True)


def test_a_model_without_a_last_softmax_has_no_logits():
    assert not comparisons().keeps_classes(mlp([torch.ones(3, 2)]).graph)
