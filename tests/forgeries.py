"""Changed copies of a certificate, and an oracle that looks for a flaw in a claim by plain evaluation."""

import copy
import json
import math
import zipfile
from decimal import Decimal

import pydantic
import safetensors.torch
import torch

from certgsvd.core.certificate.file import Certificate
from certgsvd.core.certificate.schema import Document
from certgsvd.domains import project
from tests.random_graphs import randn

MISSING = object()
WORDS = [
    ("2", "inf"),
    ("float32", "real"),
    ("ellipsoid", "gains"),
    ("gsvd", "radius", "lipschitz"),
    ("lipschitz", "crown", "crown-optimized", "anchored-ellipsoid"),
]


def write_forgery(path, fields, tensors, seal=True):
    """Write those contents as a forger would: with a fresh seal, wherever the schema allows one."""
    try:
        if seal:
            fields = {**fields, "seal": Certificate(Document(**fields), tensors).sealed().document.seal}
    except pydantic.ValidationError:
        pass
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("claim.json", json.dumps(fields))
        archive.writestr("tensors.safetensors", safetensors.torch.save(tensors))
    return path


def with_field(fields, place, value):
    *way, last = place
    parent = fields = copy.deepcopy(fields)
    for step in way:
        parent = parent[step]
    if value is MISSING:
        del parent[last]
    else:
        parent[last] = value
    return fields


def field_changes(value, place=()):
    """(place, new value) for every field but the inside of `figures`, in several ways each."""
    if place:
        yield from ((place, other) for other in [MISSING, None, {}, *_other_values(value)])
    if isinstance(value, dict | list) and place != ("claim", "figures"):
        for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
            yield from field_changes(inner, (*place, key))


def _other_values(value):
    if isinstance(value, int):
        return [value + 1, value - 1, 2**52, 10**30]
    if isinstance(value, float):
        return [0.0, value / 3, 9 * value, 1.7e308, math.nan]
    if isinstance(value, str):
        others = [word for group in WORDS if value in group for word in group if word != value]
        return others or ["\ud800", *(["0", "3", "1e999999999", "NaN"] if value[0].isdigit() else [""])]
    return [[], value * 2] if isinstance(value, list) else [0.5, 1e300]


def tensor_changes(tensors):
    """(key, changed tensors) for every tensor, in several ways each."""
    for key, tensor in tensors.items():
        yield key, {other: value for other, value in tensors.items() if other != key}
        changed = [-tensor, tensor[None], tensor[:0], tensor.half()]
        if tensor.is_floating_point():
            changed += [tensor / 3, tensor + 0.3, 1e300 * tensor, math.nan * tensor, tensor.to(torch.int8)]
        else:
            changed += [torch.full_like(tensor, -128), 9 * tensor.float()]
        yield from ((key, {**tensors, key: value.clone()}) for value in changed)


def assert_true_of(network, certificate):
    claim, domain, subject = certificate.document.claim, certificate.domain, certificate.document.model
    assert (subject.mean, subject.std) == (list(network.mean), list(network.std))
    if claim.kind == "radius":
        cases = certificate.tensors["samples"].double(), certificate.counterexamples(claim.samples)
        for sample, x, counterexample in zip(claim.samples, *cases, strict=True):
            _assert_radius(network, domain, float(claim.norm), sample, x[None], counterexample[None])
        return
    points = project(domain, 2 * randn(200, *network.input_shape))
    slopes = (
        torch.autograd.functional.jacobian(lambda x: network(x).sum(0), points).flatten(2).transpose(0, 1)
    )
    if claim.kind == "lipschitz":
        pair = certificate.tensors["witness"].double()
        assert Decimal(float(torch.linalg.matrix_norm(slopes, 2).max())) <= Decimal(claim.upper)
        rise, run = (ends.diff(dim=0).norm() for ends in (network(pair), pair))
        assert claim.lower == 0 or (domain.contains(pair).all() and 0 < claim.lower * run <= rise)
    else:
        U, sigma, anchor = (certificate.tensors[key].double() for key in ("U", "sigma", "anchor"))
        assert (U.T @ U - torch.eye(len(U))).norm() <= 1e-8 and (sigma.diff() <= 0).all() and sigma[-1] > 0
        assert (torch.linalg.matrix_norm(U.T @ slopes / sigma[:, None], 2) ** 2 <= 1 - claim.slack).all()
        assert domain.contains(anchor[None])


def _assert_radius(network, domain, norm, sample, x, counterexample):
    assert domain.contains(x) and network(x)[0, sample.predicted] == network(x).max()
    steps = randn(500, x.numel())
    steps = sample.radius * steps / steps.norm(norm, dim=1, keepdim=True)
    points = project(domain, x + steps.view(-1, *x.shape[1:]))
    assert sample.radius == 0 or (network(points).argmax(1) == sample.label).all()
    if sample.attack_radius is not None and sample.label == sample.predicted:
        assert domain.contains(counterexample) and network(counterexample).argmax() != sample.label
        assert sample.radius < (counterexample - x).flatten().norm(norm) <= sample.attack_radius
