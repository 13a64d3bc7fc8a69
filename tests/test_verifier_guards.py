"""False claims that one check of the verifier alone stands against, and how true ones are printed."""

import dataclasses
import math
import re
from decimal import Decimal

import pydantic
import pytest
import torch
from rich.console import Console

import certgsvd
from certgsvd import Domain, InvalidCertificate
from certgsvd.core.certificate.digest import graph_digest
from certgsvd.core.certificate.schema import GSVDClaim, LipschitzClaim, RadiusClaim, SampleClaim
from certgsvd.core.radii import query
from certgsvd.reporting import sections, stored, terminal
from certgsvd.reporting.claims import statement
from certgsvd.search.radii.outputs import usual_rule
from certgsvd.search.radii.proofs import RadiusProof, as_stored, batched
from certgsvd.storage.contents import new_certificate
from tests.nets import build, mlp
from tests.rigor.exact import floats

IDENTITY = mlp([floats([[1.0]])])


def radius_certificate(radii, x=1.0, predicted=1, domain=Domain()):  # noqa: B008
    records, proofs = as_stored(batched([[RadiusProof("crown", 0.5)]] * len(radii)))
    samples = [
        SampleClaim(
            label=1, predicted=predicted, radius=r, attack_radius=None, route="crown" if r else "none"
        )
        for r in radii
    ]
    tensors = dict.fromkeys(("samples", "counterexamples"), floats([[x]] * len(radii)))
    claim = RadiusClaim(
        norm="2", arithmetic="real", samples=samples, proofs=records, rule=usual_rule(IDENTITY.graph)
    )
    return new_certificate(IDENTITY, domain.fitted((1,)), claim, tensors | proofs)


@pytest.mark.parametrize("chunk", [1, 2])
def test_every_sample_of_every_chunk_is_checked(chunk, monkeypatch):
    monkeypatch.setitem(query.CHUNK_SAMPLES, "cpu", chunk)
    certgsvd.verify(radius_certificate([0.5, 0.5]), IDENTITY, device="cpu")
    with pytest.raises(InvalidCertificate, match="sample 1 has a larger radius"):
        certgsvd.verify(radius_certificate([0.5, math.nextafter(0.5, 1)]), IDENTITY, device="cpu")


def test_a_sample_lies_in_the_ball_and_not_only_in_its_hull():
    domain = Domain(center=[0.0], within=1.0)
    with pytest.raises(InvalidCertificate, match="outside the domain"):
        certgsvd.verify(radius_certificate([0.5], math.nextafter(1, 2), domain=domain), IDENTITY)


def test_a_near_tie_is_no_tie():
    network, tied = mlp([floats([[1.0], [1 - 1e-6]])]), radius_certificate([0.0])
    claim = tied.document.claim.model_copy(update={"rule": usual_rule(network.graph)})
    certificate = new_certificate(network, Domain(), claim, tied.tensors)
    with pytest.raises(InvalidCertificate, match="not predicted"):
        certgsvd.verify(certificate, network)


def test_an_assumption_cannot_be_left_out():
    assuming = dataclasses.replace(IDENTITY, graph=dataclasses.replace(IDENTITY.graph, assumptions=("So.",)))
    with pytest.raises(InvalidCertificate, match="leaves out an assumption"):
        certgsvd.verify(radius_certificate([0.5]), assuming)


def test_the_seal_covers_the_tensors():
    moved = dataclasses.replace(radius_certificate([0.5]), tensors=radius_certificate([0.5], 2.0).tensors)
    with pytest.raises(InvalidCertificate, match="changed after"):
        certgsvd.verify(moved, IDENTITY)


@pytest.mark.parametrize("tensor", [floats([math.nan]), floats([[1.0]]), torch.ones(1, dtype=torch.int8)])
def test_a_tensor_is_finite_floats_of_its_shape(tensor):
    with pytest.raises(InvalidCertificate, match="damaged"):
        dataclasses.replace(radius_certificate([0.5]), tensors={"key": tensor}).tensor("key", 1)


def test_the_digest_tells_apart_ops_wires_shapes_and_fields():
    def joined(join, first):
        return lambda b, x: getattr(b, join)(*[x, b.activation(x, "relu")][::first])

    bodies = [joined("add", 1), joined("add", -1), joined("multiply", 1)]
    bodies += [lambda b, x, shape=shape: b.reshape(x, shape) for shape in ((1, 2), (2, 1))]
    bodies += [lambda b, x, eps=eps: b.affine(x, divisor=4.0, eps=eps) for eps in (None, 0.0)]
    bodies += [lambda b, x, size=size: b.dense(x, size * torch.eye(2)) for size in (1, 2)]
    assert len({graph_digest(build((2,), body).graph) for body in bodies}) == len(bodies)


def numbers(pattern, text):
    return [Decimal(number) for number in re.search(pattern.replace("#", r"(\d+(?:\.\d+)?)"), text).groups()]


def test_a_statement_is_no_stronger_than_its_claim():
    def said(claim, **tensors):
        return statement(new_certificate(IDENTITY, Domain(), claim, tensors))

    lower, upper = numbers("between # and #", said(LipschitzClaim(lower=2 / 3, upper="1.0000001")))
    (sigma,) = numbers(
        "σ₁ = #", said(GSVDClaim(construction="gains", slack=0.1), sigma=floats([1 / 3]), U=floats([[1.0]]))
    )
    (mean,) = numbers("over all is #", statement(radius_certificate([2 / 3])))
    assert lower <= 2 / 3 and upper > 1 and sigma >= 1 / 3 and mean <= 2 / 3


def shown(renderable):
    console = Console(width=200)
    with console.capture() as capture:
        console.print(renderable)
    return capture.get()


def test_the_terminal_rounds_each_figure_to_its_safe_side():
    network = mlp([floats([[2 / 3]])])
    (lower,) = numbers("# ≤ L2", shown(terminal.of_bound(certgsvd.lipschitz(network, effort="fast"))))
    assert lower <= 2 / 3
    svd = certgsvd.gsvd(network, slack=0.6, effort="fast")
    text = shown(terminal.of_gsvd(svd))
    low, high = numbers("distances by # to #", text)
    assert low**2 <= 0.6 and high**2 >= 4 / 0.6 - 3
    assert min(*numbers("from # down to #", text), *numbers(r"\n *1 +# +0", text)) >= float(svd.sigma)
    found = certgsvd.radius(network, floats([[1.0]]), effort="fast")
    text = shown(
        terminal.of_radii(dataclasses.replace(found, radius=floats([2 / 3]), attack_radius=floats([4 / 3])))
    )
    (mean,), (radius, attack) = numbers("L2 radius #", text), numbers(r"\n0 +\S+ +1 +# +#", text)
    assert max(mean, radius) <= 2 / 3 and attack >= 4 / 3


def test_a_report_s_bracket_is_no_narrower_than_its_claim():
    claim = LipschitzClaim(lower=2 / 3, upper="1.0000001")
    certificate = new_certificate(IDENTITY, Domain(), claim, {"witness": floats([[0.0], [1.0]])})
    upper, lower, _ = sections.SECTIONS["lipschitz"](stored.read(certificate)).figures
    assert Decimal(lower.value) <= 2 / 3 and Decimal(upper.value) > 1


@pytest.mark.parametrize("change", [{"label": -1}, {"radius": math.inf}, {"proved": True}], ids=str)
def test_a_claim_s_fields_mean_one_thing(change):
    """A negative class would be read as one from the end."""
    with pytest.raises(pydantic.ValidationError):
        SampleClaim(**radius_certificate([0.5]).document.claim.samples[0].model_dump() | change)
