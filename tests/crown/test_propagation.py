import itertools
import math
import typing
from fractions import Fraction

import numpy as np
import pytest
import torch

from certgsvd.core.crown import backward, batching, propagation, refinement
from certgsvd.core.crown.backward import BACKWARD_RULES
from certgsvd.core.crown.intervals import INTERVAL_RULES
from certgsvd.core.crown.region import Region
from certgsvd.core.errors import InputError, ProofFailure
from certgsvd.core.graph import ops
from certgsvd.core.graph.domain import Domain
from certgsvd.core.graph.evaluate import VALUE_RULES, evaluate
from certgsvd.core.graph.execution import EXECUTION_RULES, execution_error
from certgsvd.core.graph.graph import walk
from certgsvd.search.crown.recording import Recording
from certgsvd.search.crown.refining import refinement_cost
from tests.crown.passes import margin_bounds, node_ranges, optimise_slopes, refiner_of, slope_shapes, state_of
from tests.crown.zoo import ZOO, attack, graph_of, moved_by, region_of, specs_of
from tests.nets import mlp, random_layers

SETTINGS = [(math.inf, None), (2, None), (2, Domain(0, 1))]


def random_slopes(graph, region, specs):
    shapes = slope_shapes(graph, specs.shape[1], region.norm)
    return {
        key: torch.randint(-128, 128, (len(region), *shape), dtype=torch.int8)
        for key, shape in shapes.items()
    }


def product_balls(graph, weights, slope=1.0):
    """Lipschitz constants of an MLP's pre-activations."""
    norms = [torch.linalg.matrix_norm(weight, 2) * (1 + 1e-9) for weight in weights]
    feeding = [node.inputs[0] for node in graph.nodes if isinstance(node.op, ops.Activation)]
    return {index: math.prod(norms[: depth + 1]) * slope**depth for depth, index in enumerate(feeding)}


def textbook_crown(weights, biases, center, radius, norm):
    """CROWN's lower and upper bounds for a ReLU MLP, as in Zhang et al. (NeurIPS 2018)."""
    ranges = []
    for depth, (weight, bias) in enumerate(zip(weights, biases, strict=True)):
        a, constant = torch.cat([weight, -weight]), torch.cat([bias, -bias])
        for earlier in reversed(range(depth)):
            low, high = ranges[earlier]
            chord = high.relu() / (high.relu() + (-low).relu())
            constant = constant + a.clamp(max=0) @ (chord * (-low).relu())
            a = a.clamp(max=0) * chord + a.relu() * (high > -low)
            a, constant = a @ weights[earlier], constant + a @ biases[earlier]
        low, high = (a @ center + constant - radius * a.norm(1 if norm == math.inf else 2, dim=1)).chunk(2)
        ranges.append((low, -high))
    return torch.cat([ranges[-1][0], -ranges[-1][1]])


@pytest.mark.parametrize("op", [op for op in typing.get_args(ops.Op) if op is not ops.Input])
def test_every_op_has_its_rules(op):
    assert op in BACKWARD_RULES and op in INTERVAL_RULES and op in EXECUTION_RULES


@pytest.mark.parametrize("name", ZOO)
@pytest.mark.parametrize(("norm", "domain"), SETTINGS)
def test_bounds_hold_at_attacked_and_random_points(name, norm, domain):
    graph = graph_of(name)
    region = region_of(graph, [0, 1e-4, 0.05, 2.0], norm, domain)
    specs = specs_of(graph, len(region))
    attacked, values = attack(graph, region, specs)
    plain = margin_bounds(graph, region, specs, arithmetic="real")
    assert (plain <= values).all()
    assert (plain[0] >= values[0] - 1e-7).all()
    slopes = random_slopes(graph, region, specs)
    assert (margin_bounds(graph, region, specs, arithmetic="real", slopes=slopes) <= values).all()
    points = torch.cat([attacked, moved_by(region, 3 * torch.randn(20, *region.centers.shape).double())])
    ranges = node_ranges(graph, region, arithmetic="real", work=math.inf)
    for node, value in walk(graph, VALUE_RULES, points.flatten(0, 1)):
        low, high = ranges[node.index]
        value = value.unflatten(0, points.shape[:2])
        assert ((low <= value) & (value <= high)).all(), node.index


@pytest.mark.parametrize("name", [name for name in ZOO if name != "pooled"])
def test_small_regions_are_bounded_to_first_order(name):
    graph = graph_of(name)
    region, specs = region_of(graph, [1e-6], math.inf), specs_of(graph, 1)
    values, at_center = attack(graph, region, specs, 1)[1], specs[0] @ evaluate(graph, region.centers)[0]
    bounds = margin_bounds(graph, region, specs, arithmetic="real")
    assert (at_center - bounds <= 1.01 * (at_center - values) + 1e-9).all()


@pytest.mark.parametrize(
    "name", ["relu", "gelu", "clamp", "residual", "pooled", "rearranged", "layer norm", "transformer", "lstm"]
)
def test_bounds_hold_when_every_node_errs_as_much_as_float32_may(name):
    graph = graph_of(name)
    region, specs = region_of(graph, [0.0] * 6, math.inf), specs_of(graph, 1)[0][:, None]
    exact = {node.index: (v, v) for node, v in walk(graph, VALUE_RULES, region.centers)}
    allowed = [0.99 * execution_error(graph, node, exact, "float32") for node in graph.nodes]

    def margins(errors):
        rules = {
            op: lambda node, *xs: VALUE_RULES[type(node.op)](node, *xs) + errors[node.index]
            for op in VALUE_RULES
        }
        *_, (_, output) = walk(graph, rules, region.centers + errors[0])
        return (specs @ output.view(6, -1, 1))[..., 0]

    zeros = [torch.zeros_like(error).requires_grad_() for error in allowed]
    signs = torch.autograd.grad(margins(zeros).sum(), zeros)
    worst = margins([-error * sign.sign() for error, sign in zip(allowed, signs, strict=True)])
    assert (margin_bounds(graph, region, specs, arithmetic="float32") <= worst).all()
    assert (margin_bounds(graph, region, specs, arithmetic="real") > worst).all()


@pytest.mark.parametrize("norm", [2, math.inf])
def test_plain_bounds_match_textbook_crown(norm):
    weights, biases = random_layers(10, 40, 40, 40, 3)
    biases = [bias - 0.4 for bias in biases]
    graph = mlp(weights, biases).graph
    region = region_of(graph, [0.003, 0.01, 0.02, 0.03], norm)
    expected = torch.stack(
        [
            textbook_crown(weights, biases, c, r, norm)
            for c, r in zip(region.centers, region.radii, strict=True)
        ]
    )
    bounds = margin_bounds(graph, region, specs_of(graph, 4), arithmetic="real")
    assert (bounds >= expected - 1e-4).all()
    assert (bounds - expected).median().abs() < 1e-9


def test_cancelling_weights_do_not_hide_a_sign_change():
    weights = [torch.tensor([[1.0], [1e4], [1e4]]), torch.tensor([[-1.0, 1e4, -1e4]])]
    graph = mlp(weights, [torch.zeros(3), torch.tensor([1.05]).double()]).graph
    region = Region(torch.ones(1, 1).double(), torch.tensor([0.5]).double(), math.inf)
    low, negated_high = margin_bounds(graph, region, specs_of(graph, 1), arithmetic="real")[0]
    assert -0.451 < low <= -0.45 - 4e-8 and 0.55 - 5e-8 <= -negated_high < 0.551
    ends = torch.tensor([[0.5], [1.0], [1.5]])
    executed = evaluate(graph.to(dtype=torch.float32), ends)
    low, negated_high = margin_bounds(graph, region, specs_of(graph, 1), arithmetic="float32")[0]
    assert low <= min(executed.min(), -0.45) and -negated_high >= max(executed.max(), 1.05)


@pytest.mark.parametrize("scale", [1e-170, 1e-12, 1.0, 1e12, 1e140])
def test_our_own_rounding_is_covered_in_exact_arithmetic(scale):
    first, second = (weight * scale for weight in random_layers(3, 30, 2)[0])
    graph = mlp([first, second]).graph
    region = region_of(graph, [2.0**-50], math.inf)
    bounds = margin_bounds(graph, region, specs_of(graph, 1), arithmetic="real")[0]
    assert bounds.isfinite().all()
    exact = np.vectorize(Fraction, otypes=[object])
    for signs in itertools.product((-1, 1), repeat=3):
        x = exact(region.centers[0].numpy()) + np.array(signs) * Fraction(2) ** -50
        y = exact(second.numpy()) @ np.maximum(exact(first.numpy()) @ x, 0)
        assert (exact(bounds.numpy()) <= np.concatenate([y, -y])).all()


@pytest.mark.parametrize(("scale", "arithmetic"), [(1e200, "real"), (1e15, "float32")])
@pytest.mark.parametrize("norm", [2, math.inf])
def test_an_overflow_proves_nothing(scale, arithmetic, norm):
    graph = mlp([weight * scale for weight in random_layers(3, 5, 5, 2)[0]]).graph
    region = region_of(graph, [0.1], norm)
    assert (margin_bounds(graph, region, specs_of(graph, 1), arithmetic=arithmetic) == -math.inf).all()
    low, high = node_ranges(graph, region, arithmetic=arithmetic, work=1e6)[graph.output.index]
    assert (low == -math.inf).all() and (high == math.inf).all()


def test_a_nan_margin_proves_nothing():
    graph = graph_of("relu")
    specs = specs_of(graph, 1) * math.nan
    assert (margin_bounds(graph, region_of(graph, [0.1], 2), specs, arithmetic="float32") == -math.inf).all()


@pytest.mark.parametrize("name", ["residual", "odd 1d", "odd 2d", "3d"])
@pytest.mark.parametrize(("norm", "domain"), SETTINGS)
def test_receptive_fields_change_nothing(name, norm, domain, monkeypatch):
    graph = graph_of(name)
    region = region_of(graph, [0.3], norm, domain)
    monkeypatch.setattr(batching, "TILE_FILL", 0)
    monkeypatch.setattr(batching, "TILE_ROWS", 0)
    sparse = node_ranges(graph, region, arithmetic="float32", work=math.inf)
    monkeypatch.setattr(batching, "TILE_ROWS", math.inf)
    torch.testing.assert_close(
        sparse, node_ranges(graph, region, arithmetic="float32", work=math.inf), rtol=0, atol=1e-9
    )


@pytest.mark.parametrize("name", ["relu", "silu", "residual", "pooled", "transformer"])
def test_a_sample_s_bound_is_independent_of_batch_and_chunks(name, monkeypatch):
    graph = graph_of(name)
    region, specs = region_of(graph, [0.01, 0.5, 0.1], 2, Domain(0, 1)), specs_of(graph, 3)
    slopes, options = (
        random_slopes(graph, region, specs),
        {"arithmetic": "float32", "work": refinement_cost(graph) / 8},
    )
    together = margin_bounds(graph, region, specs, slopes=slopes, **options)
    monkeypatch.setitem(batching.CHUNK_ENTRIES, "cpu", 3 * max(node.size for node in graph.nodes))
    alone = margin_bounds(
        graph, region[2:], specs[2:], slopes={k: v[2:] for k, v in slopes.items()}, **options
    )
    torch.testing.assert_close(alone, together[2:], rtol=0, atol=1e-9)


def test_running_out_of_memory_shrinks_the_chunk(monkeypatch):
    graph = graph_of("relu")
    region, specs, whole = region_of(graph, [0.1] * 7, 2), specs_of(graph, 7), propagation.propagate
    expected = margin_bounds(graph, region, specs, arithmetic="float32")

    def cramped(problem, samples, *rest):
        if len(problem.region[samples]) > 2:
            raise torch.OutOfMemoryError
        return whole(problem, samples, *rest)

    monkeypatch.setattr(propagation, "propagate", cramped)
    torch.testing.assert_close(margin_bounds(graph, region, specs, arithmetic="float32"), expected)


def test_more_work_narrows_the_ranges():
    graph = graph_of("residual")
    region, last = region_of(graph, [0.02], math.inf), graph.output.index - 3
    widths = []
    for work in (0, refinement_cost(graph) / 50, refinement_cost(graph)):
        low, high = node_ranges(graph, region, arithmetic="real", work=work)[last]
        widths.append((high - low).sum())
    assert widths[0] > widths[1] > widths[2]


def test_a_linear_map_on_a_whole_domain_has_its_closed_form():
    weight, (low, high) = torch.randn(3, 50).double(), torch.randn(2, 50).double().sort(0).values
    graph = mlp([weight]).graph

    def lowest(domain):
        return margin_bounds(
            graph, Region.of_domain(domain.fitted((50,))), specs_of(graph, 1), arithmetic="real"
        )[0, :3]

    torch.testing.assert_close(lowest(Domain(low, high)), weight.relu() @ low + weight.clamp(max=0) @ high)
    torch.testing.assert_close(lowest(Domain(center=low, within=2)), weight @ low - 2 * weight.norm(dim=1))
    # From a corner of the box, only the entries that may fall the helpful way count.
    corner = Domain(0, 10, torch.zeros(50), 2)
    torch.testing.assert_close(lowest(corner), -2 * weight.clamp(max=0).norm(dim=1))


@pytest.mark.parametrize(("kind", "slope"), [("relu", 1), ("tanh", 1), ("sigmoid", 0.25), ("gelu", 1.13)])
@pytest.mark.parametrize("arithmetic", ["real", "float32"])
def test_ball_offsets_are_sound_and_tighter(kind, slope, arithmetic):
    weights, biases = random_layers(60, 60, 60, 2)
    graph = mlp(weights, biases, kind).graph
    region, specs = region_of(graph, [0.3, 1.0, 3.0], 2), specs_of(graph, 3)
    options = {"arithmetic": arithmetic, "balls": product_balls(graph, weights, slope)}
    values, plain = (
        attack(graph, region, specs, 15)[1],
        margin_bounds(graph, region, specs, arithmetic=arithmetic),
    )
    bounds = margin_bounds(graph, region, specs, **options)
    assert (bounds <= values).all()
    assert ((values - bounds)[1] < 0.8 * (values - plain)[1]).all()
    for slopes in (
        random_slopes(graph, region, specs),
        optimise_slopes(graph, region, specs, steps=4, **options),
    ):
        assert (margin_bounds(graph, region, specs, slopes=slopes, **options) <= values).all()


def test_a_ball_offset_reaches_the_exact_bound_of_a_sum_of_relus():
    weights = [torch.eye(16).double(), -torch.ones(1, 16).double()]
    graph = mlp(weights).graph
    region, specs = Region(torch.zeros(1, 16).double(), torch.ones(1).double(), 2), torch.ones(1, 1, 1)
    options = {"arithmetic": "real", "balls": product_balls(graph, weights)}
    slopes = optimise_slopes(graph, region, specs, steps=30, **options)
    assert -4.02 < margin_bounds(graph, region, specs, slopes=slopes, **options) <= -4
    assert margin_bounds(graph, region, specs, arithmetic="real") < -9.9


@pytest.mark.parametrize("name", ["relu", "leaky_relu", "tanh", "gelu", "odd 1d", "lstm"])
@pytest.mark.parametrize("deep", [False, True])
def test_optimised_slopes_beat_plain_crown(name, deep):
    graph = graph_of(name)
    region, specs = region_of(graph, [0.6, 0.6], math.inf), specs_of(graph, 2)
    with torch.no_grad():
        slopes = optimise_slopes(graph, region, specs, arithmetic="float32", steps=4, deep=deep)
    plain = margin_bounds(graph, region, specs, arithmetic="float32").amin(1)
    tuned = margin_bounds(graph, region, specs, arithmetic="float32", slopes=slopes)
    assert (tuned <= attack(graph, region, specs)[1]).all()
    assert (tuned.amin(1) >= plain - 1e-3).all() and (tuned.amin(1) - plain).sum() > 1e-3


@pytest.mark.parametrize(
    "damage",
    [
        lambda slopes, key: slopes | {"out/1": slopes[key]},
        lambda slopes, key: slopes | {key: slopes[key][:, :0]},
        lambda slopes, key: slopes | {"other": slopes[key]},
        lambda slopes, key: slopes | {key: slopes[key][..., 1:]},
        lambda slopes, key: slopes | {key: slopes[key] * math.nan},
    ],
)
def test_slopes_of_the_wrong_form_are_refused(damage):
    graph = graph_of("relu")
    region, specs = region_of(graph, [0.1], math.inf), specs_of(graph, 1)
    slopes = random_slopes(graph, region, specs)
    with pytest.raises(ProofFailure):
        margin_bounds(graph, region, specs, arithmetic="float32", slopes=damage(slopes, next(iter(slopes))))


@pytest.mark.parametrize(
    ("radius", "norm", "domain", "message"),
    [
        (-1, 2, None, "radius"),
        (math.nan, 2, None, "radius"),
        (1, 1, None, "norm"),
        (1, 2, Domain(2, 3), "outside"),
    ],
)
def test_bad_regions_are_refused(radius, norm, domain, message):
    with pytest.raises(InputError, match=message):
        region_of(graph_of("relu"), [radius], norm, domain)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")
@pytest.mark.parametrize("name", ZOO)
@pytest.mark.parametrize(("norm", "domain"), SETTINGS)
def test_cuda_agrees_with_the_cpu(name, norm, domain):
    graph, cuda = graph_of(name), torch.device("cuda")
    region, specs = region_of(graph, [0.01, 0.2], norm, domain), specs_of(graph, 2)
    there = Region(
        region.centers.cuda(), region.radii.cuda(), norm, region.domain.fitted(graph.input.shape, cuda)
    )
    for slopes in (None, optimise_slopes(graph.to(cuda), there, specs.cuda(), arithmetic="float32", steps=2)):
        found = margin_bounds(graph.to(cuda), there, specs.cuda(), arithmetic="float32", slopes=slopes)
        expected = margin_bounds(graph, region, specs, arithmetic="float32", slopes=slopes)
        torch.testing.assert_close(found.cpu(), expected, rtol=1e-8, atol=1e-8)


@pytest.mark.parametrize("name", ["relu", "residual", "pooled", "transformer"])
@pytest.mark.parametrize(("norm", "domain"), SETTINGS)
def test_the_marks_repeat_a_pass_whatever_chose_them(name, norm, domain):
    graph = graph_of(name)
    problem, specs = (
        propagation.Problem(graph, region_of(graph, [0.01, 0.3], norm, domain), "float32"),
        specs_of(graph, 2),
    )
    first = Recording(graph, refiner_of(graph, refinement_cost(graph) / 4))
    found, marks = propagation.margin_bounds(problem, specs, first.refiner), first.marks
    second = Recording(graph, refinement.stored(graph, marks, 2, None))
    again = propagation.margin_bounds(problem, specs, second.refiner)
    torch.testing.assert_close(again, found, rtol=1e-11, atol=1e-11)
    assert torch.equal(marks, second.marks)
    values = attack(graph, problem.region, specs)[1]
    for other in (None, torch.randint_like(marks, 256), torch.full_like(marks, 255)):
        assert (
            propagation.margin_bounds(problem, specs, refinement.stored(graph, other, 2, 1)) <= values
        ).all()
    for damaged in (marks[:1], marks[:, 1:], marks.long()):
        with pytest.raises(ProofFailure, match="marks"):
            refinement.stored(graph, damaged, 2, None)


@pytest.mark.parametrize(("norm", "domain"), SETTINGS)
def test_dead_neurons_leave_the_matrices_and_change_nothing(norm, domain, monkeypatch):
    weights, biases = random_layers(6, 40, 40, 40, 3)
    graph = mlp(weights, [bias - 0.4 for bias in biases]).graph
    region, specs = region_of(graph, [0.01, 0.1, 0.5], norm, domain), specs_of(graph, 3)
    assert len(state_of(graph, region).live) == 3
    found, slopes = [], random_slopes(graph, region, specs)
    for rows in (0, math.inf):
        monkeypatch.setattr(batching, "SPARSE_ROWS", rows)
        found.append(margin_bounds(graph, region, specs, "float32", slopes))
    torch.testing.assert_close(*found, rtol=0, atol=1e-11)


def test_a_dead_neuron_s_own_error_is_paid_though_it_leaves_the_matrix(monkeypatch):
    graph = mlp([torch.ones(8, 1), torch.ones(1, 8)], [torch.full((8,), -9.0), torch.zeros(1)]).graph
    monkeypatch.setattr(batching, "SPARSE_ROWS", 0)
    monkeypatch.setattr(
        propagation,
        "execution_error",
        lambda _, node, *rest: torch.full((1, *node.shape), node.index == 2).double(),
    )
    state = state_of(graph, region_of(graph, [0.1], 2), "float32")
    below = backward.entry_bounds(state, graph.output, 0, torch.ones(1, 2, dtype=torch.bool))
    assert (below - state.known[graph.output.index].allowance <= -8).all()


@pytest.mark.parametrize("arithmetic", ["real", "float32", "tf32", "float16", "bfloat16"])
def test_a_bound_is_the_same_whether_or_not_dead_neurons_leave_the_matrices(arithmetic, monkeypatch):
    graph, found = mlp(*random_layers(8, 48, 48, 48, 3)).graph, []
    region, specs = region_of(graph, [0.03] * 4, math.inf), specs_of(graph, 4)
    for rows in (0, 10**9):
        monkeypatch.setattr(batching, "SPARSE_ROWS", rows)
        found.append(margin_bounds(graph, region, specs, arithmetic))
    torch.testing.assert_close(*found, rtol=1e-11, atol=1e-11)


def test_the_size_of_a_chunk_does_not_change_which_slopes_are_searched(monkeypatch):
    graph = mlp(*random_layers(6, 16, 16, 16, 3), kind="tanh").graph
    task, found = (graph, region_of(graph, [0.2], math.inf), specs_of(graph, 1), "real"), []
    for entries in (2**8, 2**20):
        monkeypatch.setitem(batching.CHUNK_ENTRIES, "cpu", entries)
        found.append(margin_bounds(*task, optimise_slopes(*task, steps=4)))
    torch.testing.assert_close(*found, rtol=1e-3, atol=1e-4)
