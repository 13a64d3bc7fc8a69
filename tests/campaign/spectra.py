"""The claims of a GSVD beside its bound on all pairs: anchored σ, witnesses and distances."""

from fractions import Fraction
from functools import partial

import torch

import certgsvd
from tests.campaign import exact, slopes

POINTS = 24
MOST_COLUMNS = 2


def anchored(s):
    case = s.case
    anchor = case.points(3)[-1]
    if not case.domain.fitted(case.spec.shape).contains(anchor.view(1, *case.spec.shape)):
        return []
    objective = case.pick("largest", "volume")
    svd = certgsvd.anchored_gsvd(s.network, anchor, domain=case.domain, objective=objective, effort="fast")
    s.verify(svd)
    (claim,), start = slopes.decomposition("anchored GSVD", svd), exact.fractions(anchor)
    # The search's witnesses are the steepest points known, and the best of some random ones joins them.
    points = torch.cat([case.points(POINTS), svd.witnesses.pairs[0].flatten(1)])
    with torch.no_grad():
        rises = (case.spec.estimate(points) - case.spec.estimate(anchor[None])).flatten(1) @ svd.U / svd.sigma
    steepest = (rises.norm(dim=1) / (points - anchor).norm(dim=1)).nan_to_num(0, 0).topk(3).indices
    for point in map(exact.fractions, points[steepest]):
        if case.contains(point):
            holds = partial(
                slopes.obeys, claim, slopes.Rise(case.spec, point, start), exact.squared(point - start)
            )
            case.expect(claim.name, "secant from the anchor", holds)
    hold_witnesses(case, svd)
    hold_distances(case, svd)
    return []


def hold_witnesses(case, svd):
    for column in range(min(len(svd.witnesses.slopes), MOST_COLUMNS)):
        first, second = (exact.fractions(point.flatten()) for point in svd.witnesses.pairs[:, column])
        slope, readout = Fraction(float(svd.sigma_witness[column])), exact.fractions(svd.U.T[column, None])

        def holds(first=first, second=second, slope=slope, readout=readout):
            rise = exact.squared(exact.matmul(readout, case.spec.exactly(first) - case.spec.exactly(second)))
            run, inside = exact.squared(first - second), case.contains(first) and case.contains(second)
            return not slope or (inside and run > 0 and rise >= slope**2 * run)

        case.expect("witness of σ", "exact value", holds)


def hold_distances(case, svd):
    """The first witness comes closest to these bounds."""
    pair = svd.witnesses.pairs[:, 0]
    first, second = (exact.fractions(point.flatten()) for point in pair)
    target = svd.function(pair[:1])
    if not target.isfinite().all():
        return
    found, start = svd.distance_to(target), exact.fractions(svd.anchor.flatten())

    def reaches(point):
        misses = case.spec.exactly(point) - exact.fractions(target[0])
        return all(abs(miss) <= Fraction(float(found.tolerance)) for miss in misses)

    least = Fraction(float(found.lower)) ** 2
    case.expect(
        "least distance", "exact value", lambda: not reaches(first) or least <= exact.squared(first - start)
    )
    if found.upper.isfinite():
        point, most = exact.fractions(found.pullback.flatten()), Fraction(float(found.upper)) ** 2
        case.expect(
            "pullback",
            "exact value",
            lambda: reaches(point) and least <= exact.squared(point - start) <= most,
        )
    if not svd.anchored:
        apart = Fraction(float(svd.coordinates(pair).least_distances()[0, 1])) ** 2
        case.expect("coordinates", "exact value", lambda: apart <= exact.squared(first - second))
