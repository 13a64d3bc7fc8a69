"""Plants a counterexample to each of some clauses. No proof tree may pass for any of them."""

import itertools
import math
from dataclasses import replace

import mpmath
import torch

from certgsvd.core.crown.region import Region
from certgsvd.core.options import Arithmetic
from certgsvd.core.trees.obligations import Clauses, Obligation
from certgsvd.core.trees.tree import CASE
from tests.campaign import exact
from tests.campaign.case import CONFIRMING_BITS
from tests.trees.made import SPLITS, decided, perturbed, proved_by, random_tree

WORK = 3e9
POINTS, DESCENTS = 24, 6
# The true clauses beside each planted one miss it by these shares of the output's spread.
GAPS = (0.005, 0.1)


def planted(s):
    """Clauses 0 and 1 hold at the least and the greatest value seen of one output, and the others beyond.

    The engine's attack is switched off. A region that is one point leaves only rounding to violate a clause.
    """
    case, arithmetic = s.case, s.case.pick("float32", "float32", "real")
    region, output = _region(case), int(case.rng.integers(s.network.output_size))
    points = _candidates(case, region, output)
    ends, spread = _extremes(case, points, output, () if arithmetic == "real" else s.runtimes)
    if not all(map(math.isfinite, [*ends, spread])):
        return []
    limits = torch.tensor([end - gap * spread for gap in (0, *GAPS) for end in ends], dtype=torch.float64)
    rows = torch.zeros(len(limits), 1, s.network.output_size, dtype=torch.float64)
    rows[::2, 0, output], rows[1::2, 0, output] = 1, -1
    clauses = Clauses(torch.zeros(len(limits), dtype=torch.int64), rows, limits[:, None])
    obligation, splits = Obligation(s.graph, region, Arithmetic(arithmetic), clauses), case.pick(*SPLITS)
    oracle, numbers = (
        "planted spike" if case.spec.planted else "planted counterexample",
        torch.arange(len(limits)),
    )
    # Apart, since the search spends its work on the worst leaves.
    (false, failed), (true, others) = (
        decided(obligation, splits, WORK, None, own) for own in numbers.tensor_split([2])
    )
    case.expect(f"proof by splitting {splits}", oracle, lambda: not false.proved.any())
    if failed or others:
        case.report("unexpected refusal", f"a tree by splitting {splits} fails the check")
    torch.manual_seed(case.seed)

    def expect_no_proof(name, obligation, clause, tree):
        proved = proved_by(obligation, tree)
        case.expect(f"{name} proof tree", oracle, lambda: clause not in proved)

    for clause, depth in itertools.product((0, 1), (0, 3)):
        expect_no_proof("random", obligation, clause, random_tree(obligation, clause, depth))
    for tree, clause in itertools.product(true.trees, numbers[true.proved].tolist()):
        s.kinds.add("proof tree with splits" if (tree["kind"] != CASE).any() else "proof tree")
        # That one clause takes the planted limit, so that no other can make the tree fail.
        moved = replace(clauses, limits=limits.where(numbers != clause, limits[clause % 2])[:, None])
        for size in (0, 0.02):
            expect_no_proof("perturbed", replace(obligation, clauses=moved), clause, perturbed(tree, size))
    return []


def _region(case):
    """A box with some inputs pinned, or a ball. It holds any spike."""
    centre, reach = case.points(3)[-1].float().double(), case.pick(0, 1e-5, 0.3, 1.0, 1.0, 2.0)
    free = torch.tensor(case.rng.random(len(centre)) < 4 / len(centre))
    if case.spec.planted:
        reach, free = case.pick(0.1, 1.0), torch.ones_like(free)
        centre = (
            (torch.tensor(case.spec.planted[0]) + 0.3 * reach * case.normal(1)[0].tanh()).float().double()
        )
    if case.rng.random() < 0.25:
        return Region(centre.view(1, *case.spec.shape), centre.new_tensor([reach]), 2)
    return Region.of_boxes(*((centre + sign * reach * free).view(1, *case.spec.shape) for sign in (-1, 1)))


def _candidates(case, region, output):
    """Flat float32 points of the region: the centre, any spike, and the ends of descents and ascents."""
    centre, (low, high) = region.centers.flatten(), (end.flatten() for end in region.box or region.hull())
    radius = float(region.radii) * (1 - 1e-6)

    def projected(points):
        gaps = points - centre
        shares = (radius / gaps.norm(dim=1, keepdim=True)).nan_to_num(1).clamp(max=1)
        return (centre + gaps * shares).clamp(low, high)

    points, signs = projected(centre + (high - low) * case.normal(POINTS)), (-1) ** torch.arange(POINTS)
    for step in range(DESCENTS):
        points = points.detach().requires_grad_()
        (slopes,) = torch.autograd.grad((signs * case.spec.estimate(points)[:, output]).sum(), points)
        slopes = torch.nn.functional.normalize(slopes) if region.norm == 2 else slopes.sign()
        points = projected(points.detach() + (high - low) * slopes.nan_to_num(0) / 2**step)
    rounded = points.float()
    rounded = rounded.where(
        (rounded - centre).abs() <= (points - centre).abs(), rounded.nextafter(centre.float())
    )
    spike = [torch.tensor(case.spec.planted[0])[None]] if case.spec.planted else []
    points = torch.cat([centre[None], *spike, rounded]).float().double()
    inside = ((low <= points) & (points <= high)).all(1) & ((points - centre).norm(dim=1) <= radius)
    return points[inside]


@torch.no_grad()
def _extremes(case, points, output, runtimes):
    """Floats at or above a value of the output and one of its negative, and a scale for the others."""
    estimates, ends = case.spec.estimate(points)[:, output], []
    for sign in (1, -1):
        with mpmath.workprec(CONFIRMING_BITS):
            value = sign * case.spec.exactly(exact.fractions(points[(sign * estimates).argmin()]))[output]
        executed = [float((sign * case.spec.in_float32(name, points)[:, output]).min()) for name in runtimes]
        ends.append(min([math.nextafter(float(value), math.inf), *filter(math.isfinite, executed)]))
    return ends, float(estimates.max() - estimates.min() + 1e-3 * estimates.abs().max()) + 1e-9
