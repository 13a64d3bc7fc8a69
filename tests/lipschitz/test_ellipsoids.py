"""Ellipsoids on any graph: sound against secants, Jacobians and enumeration, and tight where they can be."""

import itertools
import math
import typing

import numpy as np
import pytest
import torch
from hypothesis import given, settings, strategies
from scipy.optimize import linprog

import certgsvd
from certgsvd.core.ellipsoids import dense
from certgsvd.core.ellipsoids.check import Evidence, check, check_section
from certgsvd.core.ellipsoids.relaxation import relax
from certgsvd.core.errors import ProofFailure
from certgsvd.core.graph import ops
from certgsvd.core.graph.domain import EVERYWHERE, Domain
from certgsvd.frontends import layers
from certgsvd.search.ellipsoids import ascent as search
from certgsvd.search.ellipsoids import prover
from tests.crown.passes import ranges_on
from tests.lipschitz.ellipsoid_helpers import (
    assert_close,
    assert_holds,
    assert_within,
    block_bound,
    climbed,
    matrix_of,
    proved,
    searched,
    slopes_in,
    whole,
)
from tests.nets import build, mlp, random_layers
from tests.random_graphs import random_domain, random_graph


def test_the_random_graphs_use_every_op():
    used = {type(node.op) for seed in range(30) for node in random_graph(seed).graph.nodes}
    # A user's own layer has a rule that is assumed, not proved.
    assert used == set(typing.get_args(ops.Op)) - {ops.Custom}


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(strategies.integers(0, 2**20))
def test_nothing_leaves_the_ellipsoid_or_its_constants(seed):
    network = random_graph(seed)
    graph, domain = network.graph, random_domain(seed, network.input_shape)
    ranges, slopes = ranges_on(graph, domain), slopes_in(network, domain)
    proof, _ = proved(graph, ranges)
    assert (torch.linalg.matrix_norm(slopes[1], 2) <= float(proof.upper)).all()
    assert check(graph, ranges, proof.evidence).upper == proof.upper
    outputs = torch.eye(graph.output.size, dtype=torch.float64)
    margins = (outputs[:, None] - outputs).flatten(0, 1)
    for ellipsoid in (proof.ellipsoid, climbed(relax(graph, whole(graph), ranges))[0]):
        assert_holds(ellipsoid, *slopes)
        assert_within(outputs, ellipsoid.output_constants(), *slopes)
        assert_within(margins, ellipsoid.margin_constants().flatten(), *slopes)


@pytest.mark.parametrize("seed", range(30))
def test_the_factor_form_agrees_with_the_full_one(seed, monkeypatch):
    network = random_graph(seed)
    graph = network.graph
    relaxation = relax(graph, whole(graph), ranges_on(graph, random_domain(seed, network.input_shape)))

    def factor(stage, variances):
        return dense.linear_factor(stage, variances.sqrt())

    monkeypatch.setattr(dense, "from_diagonal", factor)
    factored, multipliers = climbed(relaxation)
    monkeypatch.setattr(dense, "from_diagonal", lambda *arguments: dense.as_matrix(factor(*arguments)))
    full = check_section(relaxation, Evidence((), multipliers).proposals)
    assert_close(matrix_of(factored), matrix_of(full))


def exact_constant(weights, biases):
    """The steepest Jacobian over the activation patterns that hold on an open set."""
    weights, biases = ([part.numpy() for part in parts] for parts in (weights, biases))
    steepest = 0.0
    for pattern in itertools.product(*(itertools.product((0, 1), repeat=len(b)) for b in biases[:-1])):
        affine, rows = np.c_[weights[0], biases[0]], []
        for active, weight, bias in zip(map(np.array, pattern), weights[1:], biases[1:], strict=True):
            rows.append((1 - 2 * active)[:, None] * affine)
            affine = weight @ (active[:, None] * affine)
            affine[:, -1] += bias
        norm, signs = np.linalg.norm(affine[:, :-1], 2), np.concatenate(rows)
        if norm > steepest:
            limits = {"A_ub": signs[:, :-1], "b_ub": -signs[:, -1] - 1e-6, "bounds": (None, None)}
            steepest = norm if linprog(np.zeros(weights[0].shape[1]), **limits).success else steepest
    return steepest


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("widths", [(2, 6, 2), (2, 4, 3, 1), (3, 3, 2, 3, 2)])
def test_never_below_the_enumerated_constant(widths, seed):
    torch.manual_seed(seed)
    weights, biases = random_layers(*widths)
    graph = mlp(weights, biases).graph
    assert exact_constant(weights, biases) <= float(proved(graph)[0].upper) < float(block_bound(graph))


@pytest.mark.parametrize("widths", [(2, 5, 2), (4, 3, 3, 1), (3, 2, 3, 2, 4)])
def test_positive_weights_reach_the_enumerated_constant(widths):
    weights, biases = random_layers(*widths)
    weights = [weight.abs() for weight in weights]
    upper = float(proved(mlp(weights, biases).graph, effort="balanced")[0].upper)
    assert 1 <= upper / exact_constant(weights, biases) <= 1.002


def minus_input(kind, *parameters):
    return lambda b, x: b.add(b.activation(x, kind, *parameters), b.affine(x, scale=-1.0))


def pooled(builder, x):
    return layers.max_pool(builder, x, [layers.sliding_windows(builder, 4, 3, 2, 1, (1, 1), False)])


# A network on four inputs, and its constant, which the relaxation loses nothing of.
EXACT = {
    "relu(x) − x": (minus_input("relu"), 1),
    "leaky(x) − x": (minus_input("leaky_relu", -0.5), 1.5),
    "|x|": (lambda b, x: b.add(b.activation(x, "relu"), b.activation(b.affine(x, scale=-1.0), "relu")), 1),
    "sigmoid beside x": (lambda b, x: b.concat([x, b.activation(x, "sigmoid")], 1), math.sqrt(17) / 4),
    "softmax": (lambda b, x: b.softmax(x, 2), 0.5),
    "x + softmax": (lambda b, x: b.add(x, b.softmax(x, 2)), 1.5),
    "log-softmax": (lambda b, x: b.softmax(x, 2, log=True), 2),
    "x + normalize": (lambda b, x: b.add(x, b.normalize(x, 0.25, centered=True)), 3),
    "max-pool": (pooled, math.sqrt(2)),
    "max-pool of sigmoid": (lambda b, x: pooled(b, b.activation(x, "sigmoid")), math.sqrt(2) / 4),
}


@pytest.mark.parametrize("case", EXACT)
def test_each_sector_is_reached(case):
    body, constant = EXACT[case]
    graph = build((1, 1, 4), body).graph
    assert constant <= float(searched(relax(graph, whole(graph), {}), 100).radius) <= 1.002 * constant


def test_a_region_without_kinks_has_its_jacobians_norm():
    network = mlp(*random_layers(4, 8, 8, 3))
    domain = Domain(center=torch.ones(4), within=1e-4).fitted((4,))
    exact = float(torch.linalg.matrix_norm(slopes_in(network, domain)[1][0], 2))
    assert 1 <= float(proved(network.graph, ranges_on(network.graph, domain))[0].upper) / exact <= 1.00001


AWKWARD = {
    "dead neurons": lambda weights: (weights[1][:, :3].zero_(), weights[2][:, 1].zero_()),
    "zero rows": lambda weights: (weights[0][:2].zero_(), weights[1][3].zero_(), weights[2][0].zero_()),
    "all large": lambda weights: [weight.mul_(1e12) for weight in weights],
    "all small": lambda weights: [weight.mul_(1e-12) for weight in weights],
    "large, then small": lambda weights: (weights[0].mul_(1e12), weights[1].mul_(1e-12)),
    "uneven neurons": lambda weights: (weights[0][:3].mul_(1e12), weights[1][:, :3].mul_(1e-12)),
}


@pytest.mark.parametrize("case", AWKWARD)
def test_awkward_weights_still_beat_block_rules(case):
    weights, _ = random_layers(5, 8, 8, 3)
    AWKWARD[case](weights)
    network = mlp(weights)
    proof, notes = proved(network.graph)
    assert not notes and 0 < float(proof.upper) < 0.95 * float(block_bound(network.graph))
    assert_holds(proof.ellipsoid, *slopes_in(network, EVERYWHERE))


@pytest.mark.parametrize("owner, name", [(search.Ascent, "step"), (prover, "check_section")])
def test_a_failure_falls_back_on_block_rules_and_says_so(owner, name, monkeypatch):
    def fail(*arguments):
        raise ProofFailure("it went wrong")

    monkeypatch.setattr(owner, name, fail)
    bound = certgsvd.lipschitz(mlp(*random_layers(3, 5, 5, 2)), effort="fast")
    assert bound.method == "blocks" and bound.lower <= bound.upper <= float(bound.block_bound)
    assert len(bound.notes) == 1 and "'fc0' to 'fc2'" in bound.notes[0] and "it went wrong" in bound.notes[0]


@pytest.mark.parametrize("seed", range(3))
def test_more_effort_is_never_worse(seed):
    torch.manual_seed(seed)
    graph = mlp(*random_layers(4, 10, 10, 3)).graph
    fast, balanced, thorough = (proved(graph, effort=e)[0].upper for e in ("fast", "balanced", "thorough"))
    assert thorough <= balanced <= fast < block_bound(graph)
