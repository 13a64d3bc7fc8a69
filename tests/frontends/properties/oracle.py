"""Formulas as nested tuples: random ones, their text, and their value in rationals."""

import functools
import itertools
import math
import operator
from fractions import Fraction
from types import SimpleNamespace

import torch

import certgsvd
from certgsvd import Network

NAMES = ("X_0", "X_1", "Y_0", "Y_1")
COMPARISONS = {"<=": operator.le, "<": operator.lt, ">=": operator.ge, ">": operator.gt, "=": operator.eq}
ARITHMETIC = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}


def model(shape=(2,), outputs=2, dtypes=(torch.float32,)):
    """All that a property needs to know of a network."""
    graph = SimpleNamespace(input=SimpleNamespace(shape=shape), output=SimpleNamespace(size=outputs))
    return Network(graph, None, "model", dtypes=frozenset(dtypes))


def reader(folder):
    def read(text, network=None):
        (folder / "p.vnnlib").write_text(text)
        return certgsvd.read_property(folder / "p.vnnlib", network or model())

    return read


def random_term(rng, numbers, depth=2):
    kind = rng.choice(["name", "name", "name", "number", "number", *"+-*/"][: 9 if depth else 5])
    if kind in ("name", "number"):
        return rng.choice(NAMES if kind == "name" else numbers)
    if kind in "+-":
        return (kind, *(random_term(rng, numbers, depth - 1) for _ in range(rng.randint(1, 3))))
    factors = [random_term(rng, numbers, depth - 1), rng.choice([n for n in numbers if Fraction(n)])]
    return (kind, *(rng.sample(factors, 2) if kind == "*" else factors))


def random_formula(rng, numbers, depth=3):
    kind = rng.choice(["compare", "and", "or", "or", "not", "=>"]) if depth else "compare"
    if kind == "compare":
        sides = [random_term(rng, numbers, rng.randint(0, 2)) for _ in range(rng.choice([2, 2, 2, 3]))]
        return (rng.choice([*COMPARISONS, "distinct"]), *sides)
    count = 1 if kind == "not" else rng.choice([2, 2, 3])
    return (kind, *(random_formula(rng, numbers, depth - 1) for _ in range(count)))


def text_of(tree):
    return tree if isinstance(tree, str) else f"({' '.join(map(text_of, tree))})"


def value_of(tree, point):
    """`point` gives the names their values. They may be the stand-ins of a property in Python."""
    if isinstance(tree, str):
        return point[tree] if tree in point else Fraction(tree)
    head, parts = tree[0], [value_of(part, point) for part in tree[1:]]
    if head in ARITHMETIC:
        return -parts[0] if (head, len(parts)) == ("-", 1) else functools.reduce(ARITHMETIC[head], parts)
    if head in COMPARISONS:
        head, parts = "and", [COMPARISONS[head](*pair) for pair in itertools.pairwise(parts)]
    elif head == "distinct":
        head, parts = "and", [left != right for left, right in itertools.combinations(parts, 2)]
    elif head in ("not", "=>"):
        denied = len(parts) - (head == "=>")
        parts[:denied] = [not part if isinstance(part, bool) else ~part for part in parts[:denied]]
    return functools.reduce(operator.and_ if head == "and" else operator.or_, parts)


def excess(claim, x, y):
    """By how much the rational point misses the nearest clause: at most 0 if it meets one."""
    clauses, found = claim.clauses, math.inf
    inputs = clauses.inputs if clauses.inputs is not None else torch.zeros(*clauses.limits.shape, len(x))
    rows = torch.cat([inputs, clauses.outputs, clauses.limits[..., None]], 2).tolist()
    ends = torch.stack([claim.low.flatten(1), claim.high.flatten(1)], 2).tolist()
    outside = [
        max(max(Fraction(a) - v, v - Fraction(b)) for v, (a, b) in zip(x, box, strict=True)) for box in ends
    ]
    for region, clause in zip(clauses.regions.tolist(), rows, strict=True):
        sums = (sum(Fraction(c) * v for c, v in zip(row, [*x, *y, -1], strict=True) if c) for row in clause)
        found = min(found, max(outside[region], *sums))
    return found
