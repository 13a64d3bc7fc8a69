"""The claims that certgsvd is asked for, and how often.

The searches behind the public functions cost far more than the proofs that they end in. So every graph gets
each kind of claim from the proving code and a short search, and a share of the graphs gets it in full.
"""

import contextlib
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import partial

import torch

import certgsvd
from certgsvd.analyses.gsvd.result import GSVD
from certgsvd.core.certificate.schema import GSVDClaim
from certgsvd.core.crown.region import Region
from certgsvd.core.ellipsoids.centring import CENTRED_RULES
from certgsvd.core.ellipsoids.check import Evidence, conclude
from certgsvd.core.ellipsoids.relaxation import Section, relax
from certgsvd.core.errors import ProofFailure
from certgsvd.core.graph.enclose import enclose
from certgsvd.core.lipschitz.blocks import compose
from certgsvd.core.lipschitz.output import coordinate_gains
from certgsvd.core.lipschitz.rules import feeds_max_pool
from certgsvd.core.lipschitz.witness import enclosed_rise, slopes_down
from certgsvd.core.options import silent
from certgsvd.core.radii.query import Query
from certgsvd.core.radii.routes import ANCHORED, CONSTANTS, CROWN, FORM, OPTIMISED, proved_radii
from certgsvd.core.rigor.ball import Ball
from certgsvd.options import Effort, Method
from certgsvd.search.ellipsoids.costs import check_cost
from certgsvd.search.ellipsoids.matrices import block_bounds
from certgsvd.search.ellipsoids.methods import upper_bound
from certgsvd.search.ellipsoids.planner import BUDGETS, plan
from certgsvd.search.factors import from_ellipsoid, from_gains
from certgsvd.search.radii.outputs import usual_rule
from certgsvd.search.radii.proofs import batched
from certgsvd.search.witness.digits import Witness, proved_witness
from tests.campaign import exact, jacobians, local, questions, radii, ranges, slopes, spectra, trees
from tests.crown.passes import margin_bounds, ranges_on
from tests.nets import classifier_of
from tests.radii.forms import constants_with, perturbed, short_attempt
from tests.radii.single_routes import best_radii, form_proofs, proved_at, proved_by_norms, query_of

MOST_GSVD_OUTPUTS = 16
SHORT_SEARCH = 4
EFFORTS = (*["fast"] * 7, "balanced", "balanced", "thorough")
# Shares of 1.25 times the distance to a linear model's boundary: closest together around that distance.
RUNGS = torch.tensor([1, 0.85, 0.801, 0.7999, 0.79, 0.75, 0.65, 0.5, 0.3, 0.1, 0.01], dtype=torch.float64)


class Subject:
    """One imported graph of a case. `claims` about slopes are collected, to share their secants."""

    def __init__(self, case, network, folder):
        self.case, self.network, self.graph, self.folder = case, network, network.graph, folder
        self.runtimes, self.claims, self.kinds = (), [], set()
        self.ranges = self.units = self.proof = None

    def effort(self, function):
        effort = self.case.pick(*EFFORTS)
        self.case.tally.counts["effort", f"{function}, {effort}"] += 1
        return effort

    def verify(self, result):
        """An honest certificate must be accepted: a rejection is reported as a crash."""
        result.save(self.folder / "model.cert")
        certgsvd.verify(self.folder / "model.cert", self.network)


def _values(s):
    """The imported graph's enclosure holds the model's value, so the two agree to float64's last digits."""
    point = s.case.points(3)[-1]
    ball = enclose(s.graph, Ball.exact(point.view(1, *s.case.spec.shape)))
    if ball.is_finite():
        middle, reach = exact.fractions(ball.mid.flatten()), exact.fractions(ball.rad.flatten())
        s.case.expect(
            f"import for {' and '.join(s.runtimes)}",
            "exact value",
            lambda: all(abs(s.case.spec.exactly(exact.fractions(point)) - middle) <= reach),
        )
    return []


def _local(s, name):
    return f"local {name}" if s.case.domain.is_bounded else name


def _of_proof(name, proof):
    return slopes.bounded(name, proof.upper.value) + slopes.constants(proof.ellipsoid)


def _blocks(s):
    s.ranges = ranges_on(s.graph, s.case.domain.fitted(s.case.spec.shape))
    s.units = block_bounds(s.graph, s.ranges)
    s.kinds.add(_local(s, "bound"))
    return slopes.bounded(_local(s, "block bound"), compose(s.units)[s.graph.output.index].value)


def _by_method(s, method, name):
    s.proof, _ = upper_bound(s.graph, s.units, s.ranges, method, Effort.FAST, s.case.seed, silent)
    return _of_proof(_local(s, name if s.proof.evidence.sections else "block bound"), s.proof)


def _after_short_search(s, sections):
    ellipsoids = {}
    for section in sections:
        with contextlib.suppress(ProofFailure):
            ellipsoids[section] = short_attempt(relax(s.graph, section, s.ranges), SHORT_SEARCH).ellipsoid
    return conclude(s.graph, s.units, ellipsoids, Evidence())


def _short_ellipsoid(s):
    sections = plan(s.graph, s.units, BUDGETS[Effort.FAST])
    s.proof = _after_short_search(s, sections)
    return _of_proof(_local(s, "dense ellipsoid" if sections else "block bound"), s.proof)


def _frequency_sections(graph, units, ranges):
    """The planner keeps this form for large models, so it is forced: the longest stretch first."""
    cuts = [u.output for u in units if u.output in graph.cuts and not feeds_max_pool(graph, u.nodes[-1])]
    for handover in reversed(cuts):
        section = Section(0, handover, graph.output.index)
        with contextlib.suppress(ProofFailure):
            check_cost(relax(graph, section, ranges))
            yield section


def _frequency(s):
    for section in _frequency_sections(s.graph, s.units, s.ranges):
        if (proof := _after_short_search(s, [section])).sections:
            return _of_proof("frequency ellipsoid", proof)
    return []


def _hold_witness(s, witness):
    s.kinds.add("witness")
    slopes.hold_witness(s.case, witness)


def _witness(s):
    pair = slopes.rising_pair(s.case, least_rise=s.case.pick(1e-12, 1e-6, 1e-3)) or s.case.points(2)
    batch = torch.stack(tuple(pair)).view(2, *s.case.spec.shape)
    _hold_witness(s, Witness(*batch, float(slopes_down(enclosed_rise(s.graph, batch), batch))))
    return []


def _wide_witness(s):
    """A rise that float64 cannot tell is proved with more digits, which costs far more."""
    if pair := slopes.rising_pair(s.case, least_rise=1e-12):
        _hold_witness(s, proved_witness(s.graph, s.case.domain, *pair))
    return []


def _public_bracket(s):
    method, effort = s.case.pick(*["ellipsoid"] * 4, "blocks"), s.effort("lipschitz()")
    bound = certgsvd.lipschitz(s.network, domain=s.case.domain, effort=effort, method=method)
    _hold_witness(s, bound.witness)
    s.verify(bound)
    return slopes.bounded("lipschitz()", bound.upper) + slopes.constants(bound.proof.ellipsoid)


def _gsvd_options(case):
    return case.pick(0.1, 1e-12, 0.999), case.pick("ellipsoid", "ellipsoid", "gains")


def _of_gsvd(s, svd):
    case, U = s.case, exact.fractions(svd.U)
    s.kinds.add("GSVD")
    skew = exact.matmul(U.T, U) - exact.fractions(torch.eye(len(U)))
    case.expect(
        "GSVD's U", "exact value", lambda: exact.squared(skew) <= Fraction(svd.orthogonality_error) ** 2
    )
    points = case.points(4)
    lengths, wanted = svd.lift(points).norm(dim=1), (points - svd.anchor.flatten()).norm(dim=1)
    # The lift is computed in plain float64, so its length is right only to that rounding.
    case.expect("GSVD's lift", "float64", lambda: torch.allclose(lengths, wanted, rtol=1e-12, atol=0))
    return slopes.decomposition(f"GSVD by {svd.construction}", svd)


def _gsvd(s):
    (slack, construction), domain = _gsvd_options(s.case), s.case.domain.fitted(s.case.spec.shape)
    if construction == "gains":
        factors = from_gains(coordinate_gains(s.graph, s.units, s.ranges), slack)
    else:
        factors = from_ellipsoid(s.proof.ellipsoid, slack, linear=all(n.is_linear for n in s.graph.nodes[1:]))
    anchor = domain.middle(s.case.spec.shape)
    claim = GSVDClaim(construction=construction, slack=slack)
    return _of_gsvd(s, GSVD(s.network, domain, anchor, factors, claim, Evidence()))


def _public_gsvd(s):
    (slack, construction), effort = _gsvd_options(s.case), s.effort("gsvd()")
    objective = s.case.pick("largest", "volume" if construction == "ellipsoid" else "largest")
    svd = certgsvd.gsvd(
        s.network,
        domain=s.case.domain,
        slack=slack,
        construction=construction,
        objective=objective,
        effort=effort,
    )
    s.verify(svd)
    spectra.hold_witnesses(s.case, svd)
    spectra.hold_distances(s.case, svd)
    return _of_gsvd(s, svd)


def _hold_radii(s, names, x, labels, found, norm, arithmetic):
    s.kinds.add("positive radius" if found.any() else "radii of 0")
    runtimes = () if arithmetic == "real" else s.runtimes
    for name, sample, label, radius in zip(names, x, labels.tolist(), found.tolist(), strict=True):
        claim = radii.Claim(f"radius by {name}", sample, label, radius, norm, runtimes)
        radii.hold(s.case, claim)
        s.case.tally.counts["radius", f"L{norm} {arithmetic}"] += radius > 0


def _public_radius(s):
    case = s.case
    x, norm, arithmetic = radii.samples(case), case.pick(2, math.inf), case.pick("float32", "float32", "real")
    if len(x):
        options = {"norm": norm, "arithmetic": arithmetic, "effort": s.effort("radius()")}
        # The whole of that effort's splitting takes minutes for a sample that no tree settles.
        options |= {"splitting": 0.02} if options["effort"] == "thorough" else {}
        options |= usual_rule(s.graph).model_dump()
        result = certgsvd.radius(s.network, x, domain=case.domain, **options)
        _hold_radii(s, result.method, x, result.label, result.radius, norm, arithmetic)
        s.verify(result)
    return []


def _one_route(s, routes):
    """With no attack to cap the radius, and no better route to hide this one."""
    case, route = s.case, s.case.pick(*routes)
    norm, arithmetic = 2 if route == ANCHORED else case.pick(2, math.inf), case.pick(*["float32"] * 2, "real")
    x, domain = radii.samples(case), case.domain.fitted(case.spec.shape)
    if route == CROWN:
        query = Query(classifier_of(s.graph, arithmetic), norm, domain, None)
    else:
        query = query_of(s.network, norm, arithmetic, domain)
    if query.constants is None and route in (CONSTANTS, ANCHORED):
        route = CROWN
    x = x[-2:-1] if route == ANCHORED else x
    if len(x):
        batch = x.view(-1, *case.spec.shape)
        labels, ceilings = query.classifier.predict(batch), 1.25 * radii.linear_distances(case, x, norm)
        with contextlib.suppress(ProofFailure):
            if route == CROWN:
                found = _on_a_ladder(query, batch, labels, ceilings)
            else:
                found = best_radii(query, route, batch, labels, ceilings, 2 if route == ANCHORED else 5)
            _hold_radii(s, [route] * len(x), x, labels, found, norm, arithmetic)
            if route == CONSTANTS:
                found = proved_by_norms(query, batch, labels, ceilings)
                _hold_radii(s, [f"{route} and norms"] * len(x), x, labels, found, norm, arithmetic)
    return []


def _by_form(s):
    """By block rules or with sections, and by the search's decisions or others near them."""
    case, arithmetic = s.case, s.case.pick("float32", "real")
    x, query = radii.samples(case), query_of(s.network, 2, arithmetic, case.domain)
    if query.constants is None or not len(x):
        return []
    batch, graph, units = x.view(-1, *case.spec.shape), query.graph, query.constants.units
    labels, ceilings = query.classifier.predict(batch), 1.25 * radii.linear_distances(case, x, 2)
    kind, sections = "block rules", []
    if case.spec.family == "image" and (section := next(_frequency_sections(graph, units, {}), None)):
        kind, sections = "frequency form", [section]
    elif case.pick(True, True, False):
        kind, sections = "dense sections", plan(graph, units, BUDGETS[Effort.FAST])
    with contextlib.suppress(ProofFailure):
        query = replace(query, constants=constants_with(graph, sections, SHORT_SEARCH))
        honest = batched(form_proofs(query, batch, labels, ceilings))
        torch.manual_seed(case.seed)
        others = [
            replace(proofs, decisions=perturbed(graph, proofs.decisions, size))
            for proofs in honest
            for size in (0.003, 0.03, 0.3)
        ]
        for name, batches in ((FORM, honest), (f"{FORM}, perturbed", others)):
            found = proved_radii(query, batch, labels, batches)
            _hold_radii(s, [name] * len(x), x, labels, found, 2, arithmetic)
            case.tally.counts["radius", f"{name}, from {kind}"] += int((found > 0).sum())
    return []


def _on_a_ladder(query, x, labels, ceilings):
    """CROWN's best of several radii. One batch costs far less than a bisection's passes."""
    tried = (RUNGS[:, None] * ceilings).flatten()
    found = proved_at(query, CROWN, torch.cat([x] * len(RUNGS)), labels.repeat(len(RUNGS)), tried)
    return found.view(len(RUNGS), -1).amax(0)


def _output_ranges(s):
    """The bounds behind CROWN's radii, which a change of class tests only beside a boundary."""
    case, arithmetic, norm = s.case, s.case.pick(*["float32"] * 3, "real"), s.case.pick(2, math.inf)
    x, reach = case.points(4).float().double(), torch.tensor([0, 0, 1e-4, 0.3], dtype=torch.float64)
    rows = torch.eye(s.network.output_size, dtype=torch.float64)[: slopes.MOST_OUTPUTS]
    region = Region(x.view(-1, *case.spec.shape), reach, norm)
    specs = torch.cat([rows, -rows]).expand(len(x), -1, -1)
    low, negated_high = margin_bounds(s.graph, region, specs, arithmetic=arithmetic).chunk(2, 1)
    radii.hold_ranges(case, x, reach, norm, (low, -negated_high), () if arithmetic == "real" else s.runtimes)
    s.kinds.add("output range")
    return []


def _always(s):
    return True


def _is_bounded(s):
    return s.units is not None


def _among(*families):
    return lambda s: _is_bounded(s) and s.case.spec.family in families


def _lacks_proof(s):
    return _is_bounded(s) and s.proof is None


def _decomposes(s):
    return s.proof is not None and s.network.output_size <= MOST_GSVD_OUTPUTS


def _has_ranges(s):
    return s.case.domain.is_bounded and s.network.output_size <= MOST_GSVD_OUTPUTS


def _mixes_entries(s):
    return _is_bounded(s) and any(type(node.op) in CENTRED_RULES for node in s.graph.nodes)


def _classifies(s):
    return s.case.spec.logits is not None


@dataclass(frozen=True)
class Part:
    """It runs on that share of the models that it fits, and returns its claims about slopes."""

    share: float
    fits: Callable
    claims: Callable


# For each front end's graph.
EVERY_GRAPH = {"values": Part(1, _always, _values), "blocks": Part(1, _always, _blocks)}
# For one of the two.
PARTS = {
    "sdp": Part(0.02, _among("planar", "vector"), partial(_by_method, method=Method.SDP, name="SDP")),
    "ellipsoid": Part(0.1, _is_bounded, partial(_by_method, method=Method.ELLIPSOID, name="dense ellipsoid")),
    "ellipsoid, short search": Part(1, _lacks_proof, _short_ellipsoid),
    "frequency": Part(0.6, _among("image"), _frequency),
    "output ranges": Part(0.6, _always, _output_ranges),
    "witness in float64": Part(1, _always, _witness),
    "witness in more digits": Part(0.03, _always, _wide_witness),
    "GSVD of that proof": Part(1, _decomposes, _gsvd),
    "radius by a cheap route": Part(1, _classifies, partial(_one_route, routes=(CONSTANTS, CROWN, CROWN))),
    "radius by a costly route": Part(0.04, _classifies, partial(_one_route, routes=(OPTIMISED, ANCHORED))),
    "lipschitz()": Part(0.01, _is_bounded, _public_bracket),
    "gsvd()": Part(0.025, _decomposes, _public_gsvd),
    "coarser arithmetics": Part(0.3, _always, questions.coarse_ranges),
    "several labels": Part(0.1, _decomposes, questions.several_labels),
    "regression": Part(0.1, _decomposes, questions.regression),
    "radius()": Part(0.015, _classifies, _public_radius),
    "radius by the form": Part(0.3, _classifies, _by_form),
    "output_range()": Part(0.03, _has_ranges, ranges.output_range),
    "pinned inputs": Part(0.05, _among("vector", "image", "products"), local.pinned),
    "near a point": Part(0.1, _mixes_entries, local.near_a_point),
    "anchored_gsvd()": Part(0.06, _has_ranges, spectra.anchored),
    "proof trees": Part(0.1, _always, trees.planted),
    "split constant": Part(0.04, jacobians.fits, jacobians.constant),
    "jacobian()": Part(0.04, jacobians.fits, jacobians.derivatives),
}
