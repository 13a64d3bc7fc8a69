"""Each subproblem is drawn closely around one run that meets its clause. No step may lose that run."""

import math
from dataclasses import replace

import pytest
import torch

import certgsvd
from certgsvd.core.crown import batching
from certgsvd.core.crown.region import Region
from certgsvd.core.crown.slopes import TUNABLE
from certgsvd.core.graph import ops
from certgsvd.core.graph.evaluate import VALUE_RULES
from certgsvd.core.graph.execution import execution_error
from certgsvd.core.graph.graph import rule_for
from certgsvd.core.options import Arithmetic
from certgsvd.core.trees.obligations import Clauses, Obligation
from certgsvd.core.trees.subproblems import NO_CLAUSE, Duals, ranged_nodes
from tests.crown import zoo
from tests.nets import build
from tests.trees.made import roots_of

RUNS, ROWS = 24, 2


def rectified_input(b, x):
    """Its dead neurons leave the rows all the way to the input."""
    x = b.dense(zoo.relu(b, b.affine(x, shift=torch.linspace(-2, 0, 8))), torch.randn(8, 8))
    return b.dense(zoo.relu(b, x), torch.randn(3, 8))


def with_custom(b, x):
    x = b.custom(zoo.dense(b, x, 4), ops.Custom(1.0, 1e-6, "tanh", torch.nn.Tanh()), (1, 4))
    return zoo.dense(b, zoo.relu(b, x), 3)


NETS = zoo.ZOO | {
    "residual": ((2, 6, 6), zoo.residual),
    "odd 2d": ((1, 1, 8, 7), zoo.odd_convolutions),
    "rectified input": ((8,), rectified_input),
    "curved input": ((3,), lambda b, x: zoo.dense(b, b.activation(x, "gelu"), 2)),
    "custom": ((4,), with_custom),
}
del NETS["3d"]


def worst_runs(graph, points, arithmetic):
    """The entries and outputs of runs in which each node errs by nearly all that it may, either way."""
    values, ranges = [], {0: (points, points)}
    for node in graph.nodes:
        exact = (
            rule_for(node, VALUE_RULES)(node, *(values[i] for i in node.inputs)) if node.inputs else points
        )
        error = execution_error(graph, node, ranges, arithmetic).nan_to_num(0, 0)
        values.append(exact + 0.99 * error * torch.randn_like(exact).sign())
        ranges[node.index] = values[-1], values[-1]
    entries = [points, *(values[index] for index in ranged_nodes(graph))]
    return torch.cat([part.reshape(len(points), -1) for part in entries], 1), values[-1].reshape(RUNS, -1)


def around_runs(name, norm, arithmetic, on_inputs=False, domain=None):
    """The roots, the subproblems, and the entries of the run that each holds."""
    graph, arithmetic = build(*NETS[name]).graph, Arithmetic(arithmetic)
    region, rows = zoo.region_of(graph, [0.3, 0.02], norm, domain), torch.arange(RUNS) % 2
    steps = torch.randn(RUNS // 2, *region.centers.shape, dtype=torch.float64)
    entries, y = worst_runs(graph, zoo.moved_by(region, steps / 4).flatten(0, 1), arithmetic)
    x = entries[:, : graph.input.size]
    outputs, inputs = (torch.randn(RUNS, ROWS, part.shape[1], dtype=torch.float64) for part in (y, x))
    limits = (outputs @ y[..., None] + on_inputs * inputs @ x[..., None])[..., 0] + 1e-12
    clauses = Clauses(rows, outputs, limits, inputs if on_inputs else None)
    roots = roots_of(Obligation(graph, region, arithmetic, clauses))
    whole, ends = roots.whole()[rows], []
    # From subproblems that are the whole region to ones that are nearly a point.
    chance = torch.tensor([0, 0.2, 0.7, 1, 1, 1]).repeat_interleave(RUNS // 6)[:, None]
    width = torch.tensor([0, 0.01, 0.1, 0.1, 1e-3, 0]).repeat_interleave(RUNS // 6)[:, None]
    for sign, end in ((-1, whole.low), (1, whole.high)):
        near = entries + sign * (width * torch.rand_like(entries) + 1e-12)
        ends.append(torch.where((torch.rand_like(entries) < chance) & (sign * (end - near) > 0), near, end))
    normal = torch.randn_like(x) * (torch.rand_like(x) < 0.7)
    level = (normal * x).sum(1) + 1e-12
    parts = replace(whole, clause=torch.arange(RUNS), low=ends[0], high=ends[1], normal=normal, level=level)
    return roots, parts, entries


def random_duals(graph, entries, count=3):
    weights = torch.randn(RUNS, count, ROWS) + 0.5
    tunable = [node for node in graph.nodes if isinstance(node.op, TUNABLE)]
    slopes = {node.index: torch.randint(-128, 128, (RUNS, 1, node.size)).char() for node in tunable}
    multipliers = torch.randn_like(entries) * (torch.rand_like(entries) < 3 / entries.shape[1])
    return [Duals(weights), Duals(weights, slopes), Duals(weights, slopes, multipliers)]


def assert_holds(parts, entries):
    assert ((parts.low <= entries) & (entries <= parts.high)).all()


def assert_no_run_is_lost(roots, parts, entries):
    x = entries[:, None, : roots.graph.input.size]
    assert_holds(parts := roots.clipped(parts), entries)
    narrowed, state = roots.refined(parts)
    assert_holds(narrowed, entries)
    for own in (state, roots.inherited(parts), roots.inherited(narrowed)):
        for duals in random_duals(roots.graph, entries):
            bounds, cut = roots.bound(parts, own, duals)
            assert (bounds <= 0).all() and ((cut.normal * x).sum(2) <= cut.level).all()


@pytest.mark.parametrize("name", NETS)
def test_no_step_loses_a_run(name):
    """The settings take turns, so that each meets several kinds of layer."""
    turn = list(NETS).index(name)
    arithmetic = (
        "float32" if name == "custom" else ("float16", "real", "bfloat16", "float32", "tf32")[turn % 5]
    )
    assert_no_run_is_lost(*around_runs(name, (2, math.inf)[turn % 2], arithmetic, on_inputs=turn % 3 == 0))


@pytest.mark.parametrize("arithmetic", Arithmetic)
@pytest.mark.parametrize("norm", [2, math.inf])
def test_no_step_loses_a_run_in_a_domain(norm, arithmetic):
    assert_no_run_is_lost(*around_runs("relu", norm, arithmetic, norm == 2, certgsvd.Domain(0.0, 1.0)))


@pytest.mark.parametrize("name", ["relu", "gelu", "pooled", "lstm", "layer norm", "curved input"])
@pytest.mark.parametrize("on_inputs", [False, True])
def test_the_bound_on_nearly_one_point_is_nearly_its_value(name, on_inputs):
    roots, parts, _ = around_runs(name, math.inf, "real", on_inputs)
    parts, state = roots.refined(parts[-4:])
    assert roots.bound(parts, state, Duals(torch.ones(4, 1, ROWS)))[0].min() > -1e-7


def test_without_a_clause_the_weights_count_for_nothing():
    roots, parts, _ = around_runs("relu", math.inf, "real")
    roots.obligation.clauses.limits.fill_(-1e6)
    state, duals = roots.inherited(parts), Duals(torch.ones(RUNS, 1, ROWS))
    assert (roots.bound(parts, state, duals)[0] > 0).all()
    parts.clause.fill_(NO_CLAUSE)
    assert (roots.bound(parts, state, duals)[0] <= 0).all()


def test_a_subproblem_inherits_the_projections_of_its_own_root():
    roots, parts, _ = around_runs("layer norm", math.inf, "real")
    known = roots.inherited(parts).known
    found = [
        (known[i].projected, x.projected) for i, x in roots.state.known.items() if x.projected is not None
    ]
    assert found and all(torch.equal(own, root[:, parts.root]) for own, root in found)


def test_a_cut_is_the_same_whether_or_not_dead_neurons_leave_the_rows():
    roots, parts, entries = around_runs("rectified input", math.inf, "real")
    parts, state = roots.refined(parts)
    assert state.live
    duals = random_duals(roots.graph, entries, batching.SPARSE_ROWS)[1]
    (bounds, cut), (dense, full) = (roots.bound(parts, s, duals) for s in (state, replace(state, live={})))
    assert torch.allclose(bounds, dense) and torch.allclose(cut.normal, full.normal)


def test_a_pass_with_a_cut_is_the_same_in_windows_as_in_whole_rows(monkeypatch):
    roots, parts, _ = around_runs("odd 1d", math.inf, "real")
    parts = replace(parts[:2], normal=torch.zeros_like(parts.normal[:2]), level=parts.level[:2])
    parts.normal[:, 20:22] = 1
    parts.level[:] = (parts.low[:, 20:22] + 0.1 * (parts.high - parts.low)[:, 20:22]).sum(1)
    found = []
    for fill in (0, math.inf):
        monkeypatch.setattr(batching, "TILE_FILL", fill)
        found.append(roots.refined(parts)[0].low)
    uncut = roots.refined(replace(parts, normal=0 * parts.normal, level=0 * parts.level))[0].low
    assert torch.allclose(*found) and (found[0] > uncut + 1e-3).any()


@pytest.mark.parametrize("name", ["tanh", "pooled", "transformer", "custom"])
def test_crossed_and_infinite_ranges_leave_the_other_subproblems_alone(name):
    roots, parts, entries = around_runs(name, math.inf, "float32")
    odd = replace(parts, low=parts.low.clone(), high=parts.high.clone())
    odd.low[0], odd.high[0], size = parts.high[0] + 1, parts.low[0] - 1, roots.graph.input.size
    odd.low[1, size:], odd.high[1, size:] = -math.inf, math.inf
    duals = random_duals(roots.graph, entries)[2]
    for state_of in (roots.inherited, lambda own: roots.refined(own)[1]):
        usual, found = (roots.bound(own, state_of(own), duals)[0] for own in (parts, odd))
        assert (found[1] <= 0).all() and torch.allclose(found[2:], usual[2:])


def test_an_unbounded_region_gives_no_bound_and_no_cut():
    roots, _, _ = around_runs("relu", math.inf, "real")
    region = roots.obligation.region
    roots = roots_of(replace(roots.obligation, region=Region(region.centers, region.radii * math.inf, 2)))
    parts = replace(roots.clipped(roots.whole()), clause=torch.arange(2))
    assert not (parts.level.any() or parts.low.isnan().any())
    for state in (roots.inherited(parts), roots.refined(parts)[1]):
        bounds, cut = roots.bound(parts, state, Duals(torch.ones(2, 1, ROWS)))
        assert (bounds == -math.inf).all() and not (cut.normal.any() or cut.level.any())
