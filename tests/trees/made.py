"""Obligations and trees that are written out or drawn at random, and the engine with one kind of split."""

from unittest import mock

import torch

from certgsvd.core.crown.region import Region
from certgsvd.core.crown.slopes import TUNABLE
from certgsvd.core.errors import ProofFailure
from certgsvd.core.options import Arithmetic
from certgsvd.core.trees.check import check_tree
from certgsvd.core.trees.obligations import Clauses, Obligation
from certgsvd.core.trees.subproblems import Roots, ranged_nodes
from certgsvd.core.trees.tree import ABOVE, CASE, REST
from certgsvd.search.trees import engine
from tests.crown.passes import refiner_of

# The engine's FEWEST_INPUTS and FEW_INPUTS that leave it one kind of split.
SPLITS = {"inputs": 10**9, "neurons": 0}


def doubles(values):
    return torch.as_tensor(values, dtype=torch.float64)


def ints(values):
    return torch.as_tensor(values, dtype=torch.int32)


def on_boxes(graph, low, high, outputs, limits, inputs=None, regions=None, arithmetic="real"):
    """Clauses of shape (C, R, …) on the boxes (K, *shape). Each is about the first, unless `regions` say."""
    regions = torch.tensor(regions or [0] * len(limits))
    inputs = None if inputs is None else doubles(inputs)
    clauses = Clauses(regions, doubles(outputs), doubles(limits), inputs)
    return Obligation(graph, Region.of_boxes(doubles(low), doubles(high)), Arithmetic(arithmetic), clauses)


def roots_of(obligation):
    return Roots(obligation, torch.arange(len(obligation.region)), refiner_of(obligation.graph))


def tree_of(nodes, *steps, regions=(0,)):
    """`nodes` are (parent, kind, entry, value), and each of `steps` has the tensors of one group."""
    parent, kind, entry, value = zip(*nodes, strict=True)
    tree = {"region": ints(regions), "parent": ints(parent), "kind": ints(kind).byte()}
    tree |= {"entry": ints(entry), "value": doubles(value)}
    return tree | {f"steps/{i}/{key}": part for i, own in enumerate(steps) for key, part in own.items()}


def step(nodes, weights=(1.0,), refines=False, multipliers=()):
    """The same for each of the nodes. `multipliers` are pairs of an entry and a value."""
    tensors = {"node": ints(nodes), "weights": torch.tensor([weights] * len(nodes), dtype=torch.float32)}
    if multipliers:
        entries, values = zip(*multipliers, strict=True)
        tensors["weighed"] = ints([entries] * len(nodes))
        tensors["multipliers"] = torch.tensor([values] * len(nodes), dtype=torch.float32)
    return tensors | ({"refines": ints([1])} if refines else {})


def proved_by(obligation, tree):
    try:
        return check_tree(obligation, tree).tolist()
    except ProofFailure:
        return []


def random_tree(obligation, clause, depth):
    """A full tree of random splits within the ranges, whose leaves have random duals."""
    graph, region = obligation.graph, int(obligation.clauses.regions[clause])
    whole = roots_of(obligation).whole()[region]
    nodes, leaves = [(0, CASE, clause, 0.0)], [1]
    for _ in range(2**depth - 1):
        parent, entry = leaves.pop(0), int(torch.randint(len(whole.low), ()))
        value = float(whole.low[entry].lerp(whole.high[entry], float(torch.rand(()))).nan_to_num(0))
        nodes += [(parent, ABOVE, entry, value), (parent, REST, 0, 0.0)]
        leaves += [len(nodes) - 1, len(nodes)]
    tensors = step(leaves, [1.0] * obligation.clauses.limits.shape[1], refines=bool(torch.rand(()) < 0.7))
    for node in graph.nodes:
        if isinstance(node.op, TUNABLE) and torch.rand(()) < 0.5:
            tensors[f"tuned/{node.index}"] = torch.arange(node.size).int()
            tensors[f"slopes/{node.index}"] = torch.randint(-128, 128, (len(leaves), node.size)).char()
    if ranged_nodes(graph) and torch.rand(()) < 0.5:
        tensors["weighed"] = torch.randint(len(whole.low), (len(leaves), 3)).int()
        tensors["multipliers"] = torch.randn(len(leaves), 3) / 10
    return tree_of(nodes, tensors, regions=[region])


def perturbed(tree, size):
    """Each float moves by about that share, and about that share of the integers take another's value."""

    def moved(part):
        if part.is_floating_point():
            return part * (1 + size * torch.randn_like(part))
        shuffled = part.flatten()[torch.randperm(part.numel())].view_as(part)
        return part.where(torch.rand(part.shape) >= size / 4, shuffled)

    return {key: moved(part) for key, part in tree.items()}


def decided(obligation, splits, work, confirm=None, clauses=None):
    """The engine's outcome, and its trees that failed the check. Without `confirm`, no attack succeeds."""
    failed = []

    def check(obligation, tree, *others):
        try:
            return check_tree(obligation, tree, *others)
        except ProofFailure:
            failed.append(tree)
            raise

    confirm = confirm or (lambda points, clauses: [None] * len(points))
    few = SPLITS[splits]
    with mock.patch.multiple(engine, FEWEST_INPUTS=few, FEW_INPUTS=few, check_tree=check):
        outcome = engine.decide(
            obligation, confirm, engine.Limits(work), clauses=clauses, stop_at_counterexample=False
        )
    return outcome, failed
