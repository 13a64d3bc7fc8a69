"""The engine's verdicts and narrowed ranges, against one linear program for each pattern of activations."""

import itertools
import math
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch

from certgsvd.core.graph.evaluate import evaluate
from certgsvd.core.options import silent
from certgsvd.core.trees.subproblems import Roots
from certgsvd.core.trees.tree import CASE, Steps
from certgsvd.search.crown import refining
from certgsvd.search.crown.recording import Recording
from certgsvd.search.trees import narrowing
from certgsvd.search.trees.builder import Builder
from certgsvd.search.trees.relaxed import Relaxed
from certgsvd.search.trees.run import Limits, Run
from tests import linear_programs
from tests.crown import zoo
from tests.nets import build, mlp, random_layers
from tests.trees.made import SPLITS, decided, on_boxes, perturbed, proved_by

GAP, REACH, WORK = 1e-3, 2.0, 4e10


@cache
def tiny(seed):
    """Four clauses on one net, with the least limits at which they hold. The last ones have two rows."""
    torch.manual_seed(seed)
    weights, biases = random_layers(3, 4, 4, 2)
    outputs, inputs = torch.randn(4, 2, 2).double(), torch.randn(4, 2, 3).double() / 4
    outputs[:2, 1], inputs[:3] = outputs[:2, 0], 0
    box, least = [(-REACH, REACH)] * 3, np.full(4, math.inf)
    for A, b, W, c in linear_programs.patterns(weights, biases):
        if linear_programs.least(np.zeros(3), A, b, box) == 0:
            for i, (on_y, on_x) in enumerate(zip(outputs.numpy(), inputs.numpy(), strict=True)):
                rows = np.c_[np.r_[A, on_y @ W + on_x], np.r_[0 * b, -1, -1]]
                found = linear_programs.least([0, 0, 0, 1], rows, np.r_[b, -on_y @ c], [*box, (None, None)])
                least[i] = min(least[i], found)
    graph, ends = mlp(weights, biases).graph, torch.full((1, 3), REACH)
    return on_boxes(graph, -ends, ends, outputs, least[:, None].repeat(2, 1), inputs, arithmetic="float32")


def shifted(obligation, by):
    return replace(obligation, clauses=replace(obligation.clauses, limits=obligation.clauses.limits + by))


def confirming(obligation):
    def confirm(points, numbers):
        own, y = obligation.clauses[numbers], evaluate(obligation.graph, points)
        met = ((own.outputs @ y[..., None] + own.inputs @ points[..., None])[..., 0] <= own.limits).all(1)
        return [x if real and x.abs().max() <= REACH else None for x, real in zip(points, met, strict=True)]

    return confirm


@cache
def proof_of(seed, splits):
    return decided(shifted(tiny(seed), -GAP), splits, WORK)


@pytest.mark.parametrize("splits", SPLITS)
@pytest.mark.parametrize("seed", [0, 1])
def test_clauses_just_short_of_the_optimum_are_proved(seed, splits):
    outcome, failed = proof_of(seed, splits)
    assert outcome.proved.all() and not failed
    (tree,) = outcome.trees
    split = tree["entry"][tree["kind"] < 2]
    assert len(split) and ((split < 3) == (splits == "inputs")).all()


@pytest.mark.parametrize("splits", SPLITS)
@pytest.mark.parametrize("seed", [0, 1])
def test_clauses_just_past_the_optimum_are_refuted(seed, splits):
    false = shifted(tiny(seed), GAP)
    outcome, _ = decided(false, splits, WORK, confirming(false))
    assert sorted(outcome.counterexamples) == [0, 1, 2, 3] and not outcome.proved.any()


@pytest.mark.parametrize("splits", SPLITS)
def test_without_an_attack_they_stay_unproved(splits):
    outcome, failed = decided(shifted(tiny(0), 1e-9), splits, WORK / 10)
    assert not (outcome.proved.any() or failed)


@pytest.mark.parametrize("splits", SPLITS)
def test_a_proof_fails_for_each_false_clause_however_it_is_altered(splits):
    (tree,) = proof_of(0, splits)[0].trees
    for clause in range(4):
        false = shifted(tiny(0), torch.where(torch.arange(4) == clause, 1e-9, -9.0)[:, None])
        for size in (0, 0.01, 0.3):
            assert clause not in proved_by(false, perturbed(tree, size))


@pytest.mark.parametrize("splits", SPLITS)
def test_a_proof_fails_without_the_weights_of_a_group(splits):
    (tree,) = proof_of(0, splits)[0].trees
    bare = {key: 0 * part for key, part in tree.items() if key.endswith("weights")}
    assert proved_by(shifted(tiny(0), -GAP), tree | bare) == []


@pytest.mark.parametrize(
    ("name", "splits"), [*itertools.product(["tanh", "square"], SPLITS), ("pool", "inputs")]
)
def test_other_layers_are_split_until_a_clause_near_the_optimum_is_proved(name, splits):
    layer = {
        "tanh": lambda b, x: b.activation(x, "tanh"),
        "square": lambda b, x: b.multiply(x, x),
        "pool": lambda b, x: zoo.layers.max_pool(
            b, b.reshape(x, (1, 1, 4)), [zoo.layers.sliding_windows(b, 4, 2, 2, 1, (0, 0), False)]
        ),
    }[name]
    graph = build((2,), lambda b, x: zoo.dense(b, layer(b, zoo.dense(b, x, 4)), 1)).graph
    axis = torch.linspace(-REACH, REACH, 101).double()
    y = evaluate(graph, torch.cartesian_prod(axis, axis))
    limits = torch.stack([y.min(), -y.max()])[:, None] - 0.03 * (y.max() - y.min())
    outcome, failed = decided(
        on_boxes(graph, [[-REACH] * 2], [[REACH] * 2], [[[1]], [[-1]]], limits), splits, WORK
    )
    assert outcome.proved.all() and not failed


@cache
def narrowed(splits):
    """The second layer's ranges before and after, and its true ones. The check must accept the narrowing."""
    torch.manual_seed(0)
    weights, biases = random_layers(3, 6, 5, 1)
    graph, first, ends = mlp(weights, biases).graph, torch.arange(1), torch.full((1, 3), REACH)
    obligation = on_boxes(graph, -ends, ends, [[[1]]], [[-99]], arithmetic="float32")
    recording = Recording(graph, refining.within_budget(graph))
    roots = Roots(obligation, first, recording.refiner)
    builder = Builder(first, recording.marks, roots.lookback)
    run = Run(obligation, None, Limits(), first == 0, 0, silent, True)
    model, node = narrowing.narrowed(run, builder, Relaxed(roots, roots.whole()).build(), first, splits)
    builder.record(Steps(cases := builder.cases(node, first), False, torch.ones(1, 1), {}, None))
    tree = builder.tree(cases)
    assert proved_by(obligation, tree) == [0] and (tree["kind"] != CASE).sum() > 1
    true = map(torch.from_numpy, linear_programs.output_ranges(weights[:2], biases[:2], -REACH, REACH))
    return [(parts.low[0, -5:], parts.high[0, -5:]) for parts in (roots.whole(), model.base)], tuple(true)


@pytest.mark.parametrize("splits", [0, 8])
def test_narrowing_gives_true_ranges(splits):
    (before, after), (low, high) = narrowed(splits)
    assert (after[0] <= low).all() and (high <= after[1]).all()
    excess = [float((top - bottom - (high - low)).sum()) for bottom, top in (before, after)]
    assert excess[1] < excess[0] * (0.3 if splits else 0.9)
