"""Trees that are written out, for y = |x| − 1 as two ReLUs: the entries are x, then x and −x."""

import math
import random
from dataclasses import replace

import pytest
import torch

from certgsvd.core.crown.region import Region
from certgsvd.core.errors import ProofFailure
from certgsvd.core.trees import check
from certgsvd.core.trees.check import check_tree, leaf_count
from certgsvd.core.trees.tree import ABOVE, BELOW, CASE, REST
from tests.nets import mlp
from tests.trees.made import doubles, ints, on_boxes, proved_by, step, tree_of

GRAPH = mlp([[[1.0], [-1.0]], [[1.0, 1.0]]], [doubles([0, 0]), doubles([-1])]).graph
X, PLUS, MINUS = range(3)


def at_most(*limits, boxes=((-2, 3),), regions=None):
    """For each limit, the clause y ≤ limit. The least y is −1, at 0."""
    low, high = zip(*(([a], [b]) for a, b in boxes), strict=True)
    rows = [[limit] for limit in limits]
    return on_boxes(GRAPH, low, high, [[[1.0]]] * len(limits), rows, regions=regions)


def case(parent=0, clause=0):
    return parent, CASE, clause, 0.0


def rest(parent):
    return parent, REST, 0, 0.0


def halved(kind=ABOVE, value=0.0):
    return tree_of([case(), (1, kind, X, value), rest(1)], step([2, 3], refines=True))


def assert_fails(obligation, tree, reason="does not hold"):
    with pytest.raises(ProofFailure, match=reason):
        check_tree(obligation, tree)


@pytest.mark.parametrize("kind", [ABOVE, BELOW])
def test_two_halves_prove_what_is_true_and_nothing_else(kind):
    assert proved_by(at_most(-1.001), halved(kind)) == [0] and leaf_count(halved(kind)) == 2
    assert_fails(at_most(-1.0), halved(kind))


@pytest.mark.parametrize("kind", [ABOVE, BELOW])
@pytest.mark.parametrize("value", [-1.0, 1.0])
def test_a_side_and_its_rest_lie_on_opposite_sides(kind, value):
    """The half without 0 holds, so a tree that took it twice would pass."""
    assert_fails(at_most(-0.9), halved(kind, value))


def test_a_gap_fails():
    sides = [case(), (1, ABOVE, X, 1.0), (1, BELOW, X, -1.0)]
    assert_fails(at_most(-0.9), tree_of(sides, step([2, 3], refines=True)))
    assert_fails(at_most(-0.9), tree_of([*sides, rest(1)], step([2, 3, 4], refines=True)))
    assert_fails(at_most(-9.0), tree_of([case()]))
    assert_fails(at_most(-9.0), tree_of([case(), (1, ABOVE, X, 0.0), rest(1)], step([2])))


def test_a_rest_has_the_opposite_of_every_side_and_of_no_case():
    nodes = [case(), (1, ABOVE, X, 0.0), (1, BELOW, X, 1e-9), rest(1)]
    assert proved_by(at_most(-1.001), tree_of(nodes, step([2, 3], refines=True))) == [0]
    # A case has an entry and a value too: read as a side, they would leave x ≤ −1.
    nodes = [(0, CASE, 0, -1.0), rest(0), case(2, 1)]
    assert_fails(at_most(-9.0, -0.9), tree_of(nodes, step([1, 3], refines=True)))


def test_a_single_point_is_not_empty():
    nodes = [case(), (1, ABOVE, X, 0.0), rest(1), (3, BELOW, X, -1.0), rest(3)]
    assert_fails(at_most(-1.0, boxes=[(0, 0)]), tree_of(nodes))
    nodes = [case(), (1, BELOW, X, 0.0), rest(1)]
    assert_fails(at_most(-1.0, boxes=[(0, 0)]), tree_of(nodes))


def test_a_negative_weight_counts_as_none():
    assert_fails(at_most(9.0), tree_of([case()], step([1], weights=[-1.0])))


def test_a_cut_clips_the_children():
    """The root's lines give y ≥ x − 1, so the clause leaves x ≤ −1; the side beyond is then empty."""
    nodes, true = [case(), (1, ABOVE, X, -0.9), rest(1)], at_most(-2.0)
    assert proved_by(true, tree_of(nodes, step([1]), step([3], refines=True))) == [0]
    assert_fails(true, tree_of(nodes, step([3], refines=True)))


def by_neurons(multipliers=((PLUS, -1.0),)):
    """Where x ≥ 0 the lines give y ≥ x − 1, and the multiplier brings in the split."""
    nodes = [case(), (1, ABOVE, PLUS, 0.0), rest(1)]
    slopes = {"tuned/2": ints([1]), "slopes/2": ints([[127]]).char()}
    return tree_of(nodes, step([2], multipliers=multipliers), step([3], multipliers=[(PLUS, 1.0)]) | slopes)


def test_neuron_splits_need_their_multipliers_and_slopes():
    tree, true = by_neurons(), at_most(-1.001)
    assert proved_by(true, tree) == [0]
    assert_fails(at_most(-1.0), tree)
    assert_fails(true, by_neurons([(PLUS, 1.0)]))
    assert_fails(true, tree | {"steps/1/slopes/2": -tree["steps/1/slopes/2"]})


def test_repeated_multipliers_add_up():
    assert proved_by(at_most(-1.001), by_neurons([(PLUS, -0.5), (X, 7.0), (PLUS, -0.5)])) == [0]


def on_the_trunk(value, sides):
    """Claims −x ≤ value for every input, from which y ≥ −1 follows for the case below."""
    nodes = [(0, ABOVE, MINUS, value), rest(0), case(2)]
    return tree_of(nodes, sides, step([3], refines=True))


def test_a_side_of_the_trunk_must_be_empty_whatever_the_clause():
    narrowing = step([1], multipliers=[(MINUS, -1.0)])
    assert proved_by(at_most(-9.0), on_the_trunk(2.001, narrowing)) == [0]
    assert_fails(at_most(-9.0), on_the_trunk(1.999, narrowing))
    assert_fails(at_most(-9.0), on_the_trunk(1.999, step([1], refines=True)))


def test_a_step_on_the_trunk_takes_no_clause():
    tree = tree_of([rest(0), case(1)], step([1]), step([2], refines=True))
    assert_fails(at_most(-0.9, -99.0), tree)
    assert proved_by(at_most(-9.0, -99.0), tree) == [0]


@pytest.mark.parametrize(
    "nodes",
    [
        [(0, ABOVE, X, 1.0), case(1)],
        [case(0, 1), case(1)],
        [case(0, 1), rest(1), case(2)],
        [(0, ABOVE, X, 1.0), rest(1), case(2)],
    ],
    ids=["of a side", "of a case", "of a case's rest", "of a side's rest"],
)
def test_a_case_off_the_trunk_is_refused(nodes):
    nodes = [*nodes, rest(nodes[-1][0])]
    assert_fails(at_most(-0.9, -0.9), tree_of(nodes), "on less than its region")


def test_a_case_of_another_region_is_refused():
    both = at_most(-0.9, -0.9, boxes=[(1, 2), (-1, 1)], regions=[0, 1])
    assert proved_by(both, tree_of([case(1)], step([2]), regions=[1, 0])) == [0]
    assert_fails(both, tree_of([case(0, 1)], step([1])), "on less than its region")


def test_a_case_below_a_closed_node_proves_nothing():
    tree = tree_of([case(), case(1, 1)], step([1]))
    assert proved_by(at_most(-9.0, 9.0), tree) == [0]


def comb(teeth, loose=None):
    """A side for each slice from the top down. The one at the place `loose` has no step."""
    nodes, leaves = [case()], []
    for value in torch.linspace(2.5, 0, teeth).tolist():
        parent = len(nodes)
        nodes += [(parent, ABOVE, X, value), rest(parent)]
        leaves.append(parent + 1)
    leaves.append(len(nodes))
    return tree_of(nodes, step([leaf for i, leaf in enumerate(leaves) if i != loose], refines=True))


@pytest.mark.parametrize("size", [1, 3])
def test_no_node_is_lost_between_batches(monkeypatch, size):
    monkeypatch.setattr(check, "samples_at_once", lambda *_: size)
    monkeypatch.setattr(check, "WAITING_PER_HALVING", 2)
    assert proved_by(at_most(-1.001), comb(4)) == [0]
    for loose in range(5):
        assert_fails(at_most(-1.001), comb(4, loose))
    nodes = [case(0, clause) for clause in range(7)]
    assert proved_by(at_most(*[-9.0] * 7), tree_of(nodes, step(range(1, 8)))) == [*range(7)]


def test_depth_has_a_limit_that_does_not_depend_on_the_batches():
    def chain(depth):
        return tree_of([case(), *map(rest, range(1, depth))], step([1]))

    assert proved_by(at_most(-9.0), chain(4096)) == [0]
    assert_fails(at_most(-9.0), chain(4097), "too deep")


FULL = by_neurons() | {"refined": ints([[15]]).byte(), "lookback": ints([0]), "steps/0/refines": ints([0])}
DAMAGE = {
    "unknown kind": ("kind", ints([CASE, ABOVE, 4]).byte()),
    "two rests": ("kind", ints([CASE, REST, REST]).byte()),
    "missing clause": ("entry", ints([1, PLUS, 0])),
    "missing entry": ("entry", ints([0, 3, 0])),
    "negative entry": ("entry", ints([0, -1, 0])),
    "missing region": ("region", ints([1])),
    "NaN": ("value", doubles([0, math.nan, 0])),
    "short": ("value", doubles([0, 0])),
    "float slopes": ("steps/1/slopes/2", torch.ones(1, 1)),
    "missing neuron": ("steps/1/tuned/2", ints([2])),
    "missing node": ("steps/1/node", ints([4])),
    "node of two groups": ("steps/1/node", ints([2])),
    "missing weighed entry": ("steps/1/weighed", ints([[3]])),
    "slopes of a linear node": ("steps/1/slopes/1", ints([[1]]).byte()),
    "skipped group": ("steps/3/node", ints([1])),
    "long marks": ("refined", ints([[1, 1]]).byte()),
}


@pytest.mark.parametrize("name", DAMAGE)
def test_a_damaged_tree_is_refused_before_any_bound(name):
    assert proved_by(at_most(-1.001), FULL) == [0]
    assert_fails(at_most(-1.001), FULL | dict([DAMAGE[name]]), "a tree|the marks")


def test_a_node_must_follow_its_parent():
    assert_fails(at_most(-9.0), tree_of([case(), rest(2)], step([1])), "not there")


def test_a_node_or_a_neuron_named_twice_is_refused():
    assert_fails(at_most(-9.0), tree_of([case()], step([1, 1])), "twice")
    twice = {"steps/1/tuned/2": ints([1, 1]), "steps/1/slopes/2": ints([[127, 127]]).char()}
    assert_fails(at_most(-1.001), FULL | twice, "twice")


def test_no_change_to_a_tensor_raises_another_error_or_proves_what_is_false():
    draw = random.Random(0)

    def poked(part):
        part, odd = part.clone(), [math.inf, 3e38, -3e38, 1e-40] if part.is_floating_point() else [127, 4]
        part.view(-1)[draw.randrange(part.numel())] = draw.choice([0, 1, 2, 3, *odd])
        return part

    changes = [
        *(lambda part: part[:0], lambda part: part[None], lambda part: part[0], lambda part: -part),
        *(lambda part: part.repeat_interleave(2, -1), lambda part: part.long(), *[poked] * 6),
    ]
    false = at_most(-1.0)
    for key, part in FULL.items():
        assert proved_by(false, {other: FULL[other] for other in FULL if other != key}) == []
        for change in changes:
            assert proved_by(false, FULL | {key: change(part)}) == []


@pytest.mark.parametrize(
    "change",
    [
        {"limits": doubles([[math.nan]])},
        {"outputs": torch.ones(1, 1, 1)},
        {"inputs": doubles([[[1, 1]]])},
        {"regions": torch.tensor([-1])},
        {"regions": torch.tensor([1])},
    ],
)
def test_clauses_that_do_not_fit_are_refused(change):
    with pytest.raises(ProofFailure, match="clause"):
        replace(at_most(0.0), clauses=replace(at_most(0.0).clauses, **change))


@pytest.mark.parametrize("end", [torch.zeros(1, 1), doubles([[0, 0]])])
def test_regions_that_do_not_fit_are_refused(end):
    with pytest.raises(ProofFailure, match="regions do not fit"):
        replace(at_most(0.0), region=Region.of_boxes(end, end))


def test_splits_do_not_hide_an_overflow():
    """In float32 the hidden value overflows at the top of the box, and the output is then no number."""
    graph = mlp([[[1e30]], [[0.0]]], [doubles([0]), doubles([1])]).graph
    real, rounded = (
        on_boxes(graph, [[0]], [[1e9]], [[[1]]], [[0]], arithmetic=a) for a in ("real", "float32")
    )
    for refines in (False, True):
        tree = tree_of([case(), (1, ABOVE, 1, 1.0), rest(1)], step([2, 3], refines=refines))
        assert proved_by(real, tree) == [0] and proved_by(rounded, tree) == []
